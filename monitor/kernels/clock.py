"""Points in time on a CUDA stream. They are set without waiting, and read on the writer thread."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from monitor.kernels import streams
from monitor.kernels.forks import kept_in_children


def mark(device: int) -> torch.cuda.Event:
    """The moment at which the device gets to what the host is doing now."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(torch.cuda.current_stream(device))
    return kept_in_children(event)


@dataclass(frozen=True)
class Stretch:
    device: int
    start: torch.cuda.Event
    end: torch.cuda.Event

    def is_over(self) -> bool:
        with streams.beside_training(self.device):
            return bool(self.start.query() and self.end.query())

    def seconds(self) -> float:
        with streams.beside_training(self.device):
            self.start.synchronize()
            self.end.synchronize()
            # A script may change streams between the two.
            return max(float(self.start.elapsed_time(self.end)) / 1000, 0.0)
