"""What the monitor has to tell its user, said once, and how its own failures are kept from training."""

from __future__ import annotations

import logging
import math
import re
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import pairwise
from traceback import walk_tb

from monitor.wording import printable

# Not `warnings`: a filter can turn a warning into an exception inside the user's step.
logger = logging.getLogger("trainermon")

MAX_NOTES = 200
#: CUDA's words for the errors after which every call in the process fails.
_DEVICE_FAULT = re.compile(
    "device-side assert triggered|illegal memory access|illegal instruction|misaligned address|"
    "unspecified launch failure|uncorrectable (ECC|NVLink) error|launch timed out"
)


def to_console(message: str, level: int = logging.WARNING) -> None:
    with suppress(ValueError):  # logging reports a closed stderr on stderr, and then raises
        logger.log(level, "trainermon: %s", printable(message))


def _is_from_signal_handler(error: Exception) -> bool:
    """Such an error is the script's, though it strikes inside the monitor: a timeout, or a loader's dead worker.

    A handler is called with a number and the frame that it has interrupted.
    """
    for (outer, _), (inner, _) in pairwise(walk_tb(error.__traceback__)):
        values = [each for value in inner.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if any(type(number) is int and frame is outer for number, frame in pairwise(values)):
            return True
    return False


def owner_name(listener: Callable[..., object]) -> str:
    """What to call a listener when it fails: the class that it was written in."""
    return str(getattr(listener, "__qualname__", type(listener).__name__)).split("<locals>.")[-1].partition(".")[0]


def device_fault_in(error: Exception) -> str:
    found = _DEVICE_FAULT.search(str(error))
    return found[0] if found else ""


class Notes:
    """Logs each topic once, and keeps the messages until the writer thread stores them."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.is_muted = self.has_failed = False
        self.on_device_fault: Callable[[], None] = lambda: None
        self._topics: set[Hashable] = set()
        self._unstored: deque[tuple[float, str]] = deque()

    def say(self, message: str, topic: Hashable = None) -> None:
        """`topic` tells repeats apart where the message holds changing details."""
        topic = message if topic is None else topic
        if self.is_muted or topic in self._topics or len(self._topics) >= MAX_NOTES:
            return
        self._topics.add(topic)
        if len(self._topics) == MAX_NOTES:
            message = f"{MAX_NOTES} notes have been given. Further ones are left out."
        message = printable(message)
        self.keep(message)
        to_console(message)

    def keep(self, message: str) -> None:
        """For the stored run alone."""
        self._unstored.append((time.time(), message))

    def failure(self, part: str, error: Exception) -> None:
        """Reports the first failure of a part of the monitor. Under `strict`, raises it."""
        if _is_from_signal_handler(error):
            raise error
        self.has_failed = True
        if fault := device_fault_in(error):
            self.on_device_fault()
        if self.strict:
            raise error
        if fault:
            self.say(
                f"the GPU has failed ({fault}), so the last steps cannot be recorded. CUDA reports this after the "
                "kernel that caused it: to find that, run again with CUDA_LAUNCH_BLOCKING=1.",
                topic="device fault",
            )
            return
        self.say(
            f"{part} failed ({type(error).__name__}: {error}). Training goes on, without what it could not "
            "record. Set strict: true to see the traceback.",
            topic=("failure", part),
        )

    def take_unstored(self, until: float = math.inf) -> tuple[str, ...]:
        """`until` is the wall time of a step's end. The writer lags, and later notes belong to later steps."""
        taken = []
        while self._unstored and self._unstored[0][0] <= until:
            taken.append(self._unstored.popleft()[1])
        return tuple(taken)
