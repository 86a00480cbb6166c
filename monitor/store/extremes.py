"""Each row's lowest and highest statistics over a block of steps, so that drawing a long run reads little of it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from monitor.records import Frame
from monitor.stats import compute
from monitor.store.layout import EXTREME_STATISTICS

#: About how many written steps a block has.
BLOCK_WRITES = 25
_LARGEST = np.finfo(np.float32).max


def block_steps(write_every: int, every: int) -> int:
    return BLOCK_WRITES * max(write_every, every)


def as_float32(values: NDArray[np.floating]) -> NDArray[np.float32]:
    """A finite value stays finite."""
    narrow: NDArray[np.float32] = values.clip(-_LARGEST, _LARGEST).astype(np.float32)
    return narrow


class Block:
    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step, self.last_step = first_step, last_step
        #: By key id and statistic. NaN where there was no value.
        self.low: NDArray[np.float32] = np.empty((0, len(EXTREME_STATISTICS)), np.float32)
        self.high: NDArray[np.float32] = self.low

    def add(self, frame: Frame) -> None:
        if missing := len(frame.key_table.keys) - len(self.low):
            blank = np.full((missing, len(EXTREME_STATISTICS)), np.nan, np.float32)
            self.low, self.high = np.vstack([self.low, blank]), np.vstack([self.high, blank])
        values = as_float32(np.column_stack([compute(name, frame.moments) for name in EXTREME_STATISTICS]))
        self.low[frame.key_ids] = np.fmin(self.low[frame.key_ids], values)
        self.high[frame.key_ids] = np.fmax(self.high[frame.key_ids], values)

    def key_ids(self) -> NDArray[np.intp]:
        return np.flatnonzero(~np.isnan(self.high[:, EXTREME_STATISTICS.index("count")]))


class Blocks:
    """Only whole blocks are kept. A reader takes the steps before the first and after the last from `stats`."""

    def __init__(self, steps: int, first_step: int) -> None:
        self._steps, self._first_step = steps, first_step
        self._latest_step = first_step
        self._open: dict[int, Block] = {}

    def add(self, frame: Frame) -> list[Block]:
        """Returns the blocks that are now complete. Rows that come late give a second block for the same steps."""
        start = frame.step - frame.step % self._steps
        if len(frame.key_ids) and start > self._first_step:
            if start not in self._open:
                self._open[start] = Block(start, start + self._steps - 1)
            self._open[start].add(frame)
        self._latest_step = max(self._latest_step, frame.step)
        return [self._open.pop(each) for each in list(self._open) if each + self._steps <= self._latest_step]
