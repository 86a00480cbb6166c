"""Rows that the Triton kernel has written, or is about to, in a buffer on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from monitor import torch_private
from monitor.stats import COLUMNS, Column
from monitor.stats.moments import ROW_BYTES

#: The moments, then the device's clock when the tensor was begun and when it was finished, as int64 nanoseconds.
ROW_WIDTH = len(COLUMNS) + 2
#: What a device loses between two kernels, which their own clocks do not see.
LAUNCH_SECONDS = 2e-6


class DeviceRows:
    """Of one launch. A tensor for each would cost more than the launch does."""

    __slots__ = ("address", "count", "first", "slab")

    def __init__(self, slab: Tensor, first: int, count: int, address: int) -> None:
        self.slab = slab
        self.first = first
        self.count = count
        self.address = address

    def __len__(self) -> int:
        return self.count


class Windows:
    """Finds the stretch of each buffer that some launches wrote, and takes these apart again on the host."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int, int]] = []
        self._ranges: dict[int, tuple[int, int]] = {}

    def cut(self, launches: Sequence[DeviceRows]) -> list[Tensor]:
        self._places, windows = [(id(each.slab), each.first, each.count) for each in launches], []
        for key, slab in {id(each.slab): each.slab for each in launches}.items():
            own = [place for place in self._places if place[0] == key]
            first, end = self._ranges[key] = min(own)[1], sum(max(own)[1:])
            with torch_private.unobserved():
                windows.append(slab[first:end])
        return windows

    def split(self, arrived: Iterator[Column]) -> list[tuple[bytes, float]]:
        """Each launch's rows, and the seconds that it took."""
        windows = {}
        for key, (first, _) in self._ranges.items():
            matrix = next(arrived).reshape(-1, ROW_WIDTH)
            begun, finished = matrix.view(np.int64)[:, -2:].T.tolist()
            windows[key] = first, matrix[:, :-2].tobytes(), begun, finished
        launches = []
        for key, first, count in self._places:
            offset, rows, begun, finished = windows[key]
            first, end = first - offset, first - offset + count
            seconds = (max(finished[first:end]) - min(begun[first:end])) / 1e9 + LAUNCH_SECONDS
            launches.append((rows[first * ROW_BYTES : end * ROW_BYTES], seconds))
        return launches
