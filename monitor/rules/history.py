"""What a rule keeps between steps, as columns over the ids of rows or subjects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.stats import Column
from monitor.stats.moments import Indices

Mask = NDArray[np.bool_]


class Memory:
    """A value for each id, which a rule keeps between steps. It grows as ids appear."""

    def __init__(self, initial: float = 0.0) -> None:
        self._initial = initial
        self._values = np.empty(0)

    def __getitem__(self, ids: Indices) -> Column:
        try:
            return self._values.take(ids)
        except IndexError:
            return self._grown(ids).take(ids)

    def __setitem__(self, ids: Indices, values: Any) -> None:
        try:
            self._values[ids] = values
        except IndexError:
            self._grown(ids)[ids] = values

    def _grown(self, ids: Indices) -> Column:
        added = np.full(2 * int(ids.max()) + 1 - len(self._values), self._initial)
        self._values = np.concatenate([self._values, added])
        return self._values


def lined_up(history: Sequence[tuple[Indices, Column]], ids: Indices) -> Column:
    """For each entry of ids and their values, a row of the values of `ids`. NaN where it has none."""
    values = np.full((len(history), len(ids)), np.nan)
    for index, (known, column) in enumerate(history):
        memory = Memory(np.nan)
        memory[known] = column
        values[index] = memory[ids]
    return values


class Streaks:
    """For each id: in how many of its checks in a row something has held, and since which step."""

    def __init__(self) -> None:
        self._lengths, self._starts = Memory(), Memory()
        self._is_idle = True

    def update(self, ids: Indices, holds: Mask, step: int, length: int) -> Indices:
        """The positions in `ids` of the streaks that have reached `length`."""
        if not holds.any():
            if not self._is_idle:
                self._lengths[ids] = 0
            return ids[:0]
        self._is_idle = False
        self._lengths[ids] = lengths = (self._lengths[ids] + 1) * holds
        self._starts[ids[lengths == 1]] = step
        return np.flatnonzero(lengths >= length)

    def since(self, ids: Indices) -> int:
        return int(self._starts[ids].min())
