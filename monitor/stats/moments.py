"""The row of moments that a kernel makes of a tensor, and how rows merge."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]

#: The first four are counts. The last four cover the finite values, and are inf, -inf, 0 and 0 without any.
#: A mean and a deviation, unlike sums, neither overflow nor cancel.
COLUMNS = ("count", "nans", "infs", "zeros", "min", "max", "mean", "std")
COUNTS = slice(0, 4)
ROW_BYTES = 8 * len(COLUMNS)
#: In the bytes of a row: where `nans` and `infs` are, and what is there if both are 0.
_NONFINITE_AT, _NONE_NONFINITE = 8, bytes(16)


def has_nonfinite(row: object) -> bool | None:
    """Whether a kernel's row counts a NaN or Inf. None unless the row is bytes, and so on the host."""
    return not row.startswith(_NONE_NONFINITE, _NONFINITE_AT) if type(row) is bytes else None


class _ColumnOf:
    def __set_name__(self, owner: type, name: str) -> None:
        self._index = COLUMNS.index(name)

    def __get__(self, moments: Moments, owner: type) -> Column:
        return moments.matrix[:, self._index]


@dataclass(frozen=True, eq=False)
class Moments:
    """Many rows at once. Each attribute is a column."""

    matrix: NDArray[np.float64]

    count = _ColumnOf()
    nans = _ColumnOf()
    infs = _ColumnOf()
    zeros = _ColumnOf()
    min = _ColumnOf()
    max = _ColumnOf()
    mean = _ColumnOf()
    std = _ColumnOf()

    @classmethod
    def from_bytes(cls, rows: bytes) -> Moments:
        return cls(np.frombuffer(rows, np.float64).reshape(-1, len(COLUMNS)))

    @property
    def finite(self) -> Column:
        return self.count - self.nans - self.infs

    @property
    def sum_of_squares(self) -> Column:
        return self.finite * (self.mean**2 + self.std**2)

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, rows: Indices | NDArray[np.bool_] | slice) -> Moments:
        if isinstance(rows, slice):
            return Moments(self.matrix[rows])
        # Several times as fast as indexing.
        return Moments(self.matrix.take(rows.nonzero()[0] if rows.dtype == bool else rows, axis=0))

    def merged_by(self, keys: Indices) -> tuple[Indices, Moments]:
        """One row for each key, as if its tensors had been one, in order of first appearance."""
        if not len(keys) or np.bincount(keys).max() == 1:
            return keys, self
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        firsts = order[starts]
        by_appearance = np.argsort(firsts)
        return keys[firsts[by_appearance]], self[order].merged_runs(starts)[by_appearance]

    @np.errstate(all="ignore")
    def first_to_stand_out(self, keys: Indices) -> Indices:
        """For each row of `merged_by`: its first part that is not finite, or else its first large one."""
        peak = np.maximum(self.max, -self.min)  # NaN for zeros over a loss scale that has fallen to 0
        size = np.where((self.nans + self.infs > 0) | np.isnan(peak), np.inf, peak)
        largest, rows = np.full(keys.max() + 1, -np.inf), np.arange(len(keys))
        np.maximum.at(largest, keys, size)
        first, first_large = np.full((2, len(largest)), len(keys))
        np.minimum.at(first, keys, rows)
        np.minimum.at(first_large, keys, np.where(size >= largest[keys] / 8, rows, len(keys)))
        found: Indices = first_large[keys[first[keys] == rows]]
        return found

    @np.errstate(all="ignore")
    def merged_runs(self, starts: Indices) -> Moments:
        """Merges each run of adjacent rows, by the law of total variance."""
        run = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(self)))
        low, high = np.minimum.reduceat(self.min, starts), np.maximum.reduceat(self.max, starts)
        finite = self.finite
        share = finite / np.maximum(np.add.reduceat(finite, starts), 1)[run]
        # In units of a power of two near the largest value, squares cannot leave float64's range.
        exponent = np.frexp(np.maximum(np.abs(low), np.abs(high)))[1]
        means, stds = np.ldexp(self.mean, -exponent[run]), np.ldexp(self.std, -exponent[run])
        mean = np.add.reduceat(share * means, starts)
        # Rounding must not give a constant tensor a spread.
        mean = np.where(low == high, np.ldexp(low, -exponent), mean)
        variance = np.add.reduceat(share * (stds**2 + (means - mean[run]) ** 2), starts)
        counts = np.add.reduceat(self.matrix[:, COUNTS], starts)
        mean, std = np.ldexp(mean, exponent), np.ldexp(np.sqrt(variance), exponent)
        return Moments(np.column_stack([counts, low, high, mean, std]))
