"""Names by steps, thinned to what a screen can show without losing an extreme."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.stats.moments import Indices
from monitor.store.extremes import as_float32

#: Above this, a grid gets fewer columns than were asked for.
MAX_CELLS = 1_000_000
MIN_COLUMNS = 16

Values = NDArray[np.floating]


class Grid:
    """Each column is `width` steps. A cell keeps its lowest and highest value, and whether one was not finite."""

    def __init__(self, steps: range, columns: int, names: int, multiple_of: int = 1) -> None:
        columns = min(columns, max(MIN_COLUMNS, MAX_CELLS // max(names, 1)))
        self._width = max(1, -(-len(steps) // (columns * multiple_of))) * multiple_of
        self._start = steps.start // self._width
        self._columns = max(steps.stop - 1, steps.start) // self._width - self._start + 1
        self._first = np.full(self._columns, np.iinfo(np.int64).max)
        self._last = np.full(self._columns, -1, np.int64)
        self._low: Values = np.empty(0, np.float32)
        self._high: Values = self._low
        self._is_bad: NDArray[np.bool_] = np.empty(0, bool)

    def add(self, rows: Indices, steps: Indices, values: Values, is_bad: NDArray[np.bool_] | None = None) -> None:
        is_bad = ~np.isfinite(values) if is_bad is None else is_bad
        values = as_float32(np.where(np.isfinite(values), values, np.nan))
        self.add_spans(rows, steps, steps, values, values, is_bad)

    def add_spans(
        self, rows: Indices, firsts: Indices, lasts: Indices, low: Values, high: Values, is_bad: NDArray[np.bool_]
    ) -> None:
        """Each span is counted in the column of its first step."""
        self._grow(int(rows.max(initial=-1)) + 1)
        columns = firsts // self._width - self._start
        cells = rows.astype(np.int64) * self._columns + columns
        np.minimum.at(self._first, columns, firsts)
        np.maximum.at(self._last, columns, lasts)
        with np.errstate(invalid="ignore"):
            np.fmin.at(self._low, cells, low)
            np.fmax.at(self._high, cells, high)
        self._is_bad[cells[is_bad]] = True

    def as_json(self, names: Sequence[str], order: Indices | None = None) -> dict[str, Any]:
        """Leaves out the names and columns that have nothing. Cells are row by row, as little-endian float32."""
        self._grow(len(names))
        low, high, is_bad = (each.reshape(-1, self._columns) for each in (self._low, self._high, self._is_bad))
        rows = np.arange(len(names)) if order is None else order
        rows = rows[(~np.isnan(high) | is_bad).any(axis=1)[rows]]
        columns = np.flatnonzero(self._last >= 0)
        low, high, is_bad = (each[rows][:, columns] for each in (low, high, is_bad))
        return {
            "names": [names[row] for row in rows.tolist()],
            "width": self._width,
            "first": self._first[columns].tolist(),
            "last": self._last[columns].tolist(),
            "high": _encoded(high.astype("<f4")),
            "low": None if np.array_equal(low, high, equal_nan=True) else _encoded(low.astype("<f4")),
            "bad": _encoded(np.packbits(is_bad.astype(bool), bitorder="little")),
        }

    def _grow(self, rows: int) -> None:
        if (missing := rows * self._columns - len(self._low)) > 0:
            blank = np.full(missing, np.nan, np.float32)
            self._low, self._high = np.concatenate([self._low, blank]), np.concatenate([self._high, blank])
            self._is_bad = np.concatenate([self._is_bad, np.zeros(missing, bool)])


def _encoded(cells: NDArray[Any]) -> str:
    return base64.b64encode(cells.tobytes()).decode()
