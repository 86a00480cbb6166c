"""Makes a `Collective` record of each call that the config wants, with its site and module."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

from torch import Tensor

from monitor import torch_private
from monitor.collectives.flights import Follower, Issue
from monitor.collectives.interception import COLLECTIVES, FLIGHTS
from monitor.collectives.sites import Site, SiteFinder
from monitor.config.schema import CollectiveOptions
from monitor.loop.locator import Locator
from monitor.notes import Notes
from monitor.records import ROOT, Collective


class Entry:
    """Keeps a record up to date until its call has landed."""

    __slots__ = ("record",)

    def __init__(self, record: Collective) -> None:
        self.record = record

    def add_blocked(self, seconds: float) -> None:
        self.record.seconds += seconds

    def land(self, outputs: Sequence[Tensor | None]) -> None:
        self.record.observed = True

    def abandon(self) -> None:
        pass


class Ledger:
    """A subclass says, in `enter`, where each record goes."""

    def __init__(self, options: CollectiveOptions, notes: Notes) -> None:
        self.notes = notes
        self.locator = Locator(notes)
        self._sites = SiteFinder(options)
        self._order = count()

    def install(self, stack: ExitStack) -> None:
        self.locator.attach(stack)
        stack.enter_context(COLLECTIVES.joined(self))

    def follow(self, issue: Issue) -> Follower | None:
        tops = [issue.caller]
        if FLIGHTS.backward_thread not in (None, threading.get_ident()) and torch_private.graph_task_id() >= 0:
            # A device's backward runs on a thread of its own, while the user's stack waits on another.
            tops.append(torch_private.top_frame_of(FLIGHTS.backward_thread))
        if (site := self._sites.find(tops)) is None:
            return None
        module, phase = self.locator.name_and_phase()
        group = issue.group
        record = Collective(
            issue.seq,
            issue.operation.name,
            group.label,
            site.text,
            # A bucket holds many modules' gradients, and starts at whichever was ready last.
            ROOT if issue.is_reducer else module,
            issue.bytes,
            phase,
            group.members,
            issue.peer,
            next(self._order),
        )
        return self.enter(record, issue, site)

    def enter(self, record: Collective, issue: Issue, site: Site) -> Follower | None:
        raise NotImplementedError
