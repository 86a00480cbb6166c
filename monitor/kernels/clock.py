"""Points in time on a CUDA stream. They are set without waiting, and read on the writer thread."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass

import torch

from monitor.kernels import streams
from monitor.kernels.forks import kept_in_children

ANSWER_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Mark:
    """An event of torch 2.11 leaves its weak references dangling when it is freed, so they go to this instead."""

    event: torch.cuda.Event


def mark(device: int) -> Mark:
    """The moment at which the device gets to what the host is doing now."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(torch.cuda.current_stream(device))
    return kept_in_children(Mark(event))


@dataclass(frozen=True)
class Stretch:
    device: int
    start: Mark
    end: Mark

    def is_over(self) -> bool:
        with streams.beside_training(self.device):
            return bool(self.start.event.query() and self.end.event.query())

    def seconds(self) -> float:
        with streams.beside_training(self.device):
            self.start.event.synchronize()
            self.end.event.synchronize()
            # A script may change streams between the two.
            return max(float(self.start.event.elapsed_time(self.end.event)) / 1000, 0.0)


class Backlog:
    """Tells the heartbeat whether the device has yet to get to the host's last mark."""

    def __init__(self) -> None:
        self.last: Stretch | None = None
        self._asking: threading.Thread | None = None
        self._is_over = True

    def is_pending(self) -> bool:
        """A thread of its own asks, as a driver whose queue is full may not answer."""
        if (last := self.last) is None:
            return False
        if self._asking is None or not self._asking.is_alive():
            self._asking = threading.Thread(target=self._ask, args=[last], name="trainermon-backlog", daemon=True)
            self._asking.start()
        self._asking.join(ANSWER_SECONDS)
        return self._asking.is_alive() or not self._is_over

    def _ask(self, last: Stretch) -> None:
        self._is_over = False
        with suppress(RuntimeError):  # the writer reports a device that has failed
            self._is_over = last.is_over()


BACKLOG = Backlog()
