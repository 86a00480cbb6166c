"""What this rank has communicated since attaching, for the probes that count it and for its heartbeat."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from functools import partial

from monitor.records import Collective

RECENT_COLLECTIVES = 256


class Traffic:
    """It outlasts the probes, which a reload builds anew."""

    def __init__(self) -> None:
        #: The last collectives in each group, recorded or not.
        self.recent: dict[str, deque[Collective]] = defaultdict(partial(deque, maxlen=RECENT_COLLECTIVES))
        #: Counts of all collectives, of those in backward, and of those among only some ranks.
        self.calls = self.backward_calls = self.partial_calls = 0
        #: As in `Heartbeat`.
        self.messages: Counter[str] = Counter()
        #: False once a reload has turned `collectives` on or off, which each rank does at a step of its own.
        self.has_counted_alike = True
        self.order = itertools.count()
