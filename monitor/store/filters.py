"""Which steps, ranks and keys a query asks for."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from monitor.stats.moments import Indices

Numbers = int | range | slice | Iterable[int | range] | None


class NumberFilter:
    """Ranges are never expanded, so a huge one costs nothing."""

    def __init__(self, wanted: Numbers, argument: str) -> None:
        if wanted is None:
            wanted = slice(None)
        if isinstance(wanted, slice):
            wanted = range(wanted.start or 0, sys.maxsize if wanted.stop is None else wanted.stop, wanted.step or 1)
        try:
            items = [wanted] if isinstance(wanted, range) or not isinstance(wanted, Iterable) else list(wanted)
            self._ranges = [item if item.step > 0 else item[::-1] for item in items if isinstance(item, range)]
            singles: list[SupportsIndex] = [item for item in items if not isinstance(item, range)]
            self._singles = np.unique(np.array(list(map(operator.index, singles)), np.int64))
        except TypeError:
            raise TypeError(f"{argument} should be a whole number, a range or a list, not {wanted!r}.") from None
        #: No wanted number is below this.
        self.lowest: int = min([*(span.start for span in self._ranges), *self._singles[:1].tolist()], default=0)

    def from_on(self, lowest: int) -> NumberFilter:
        spans = [span[max(0, -((span.start - lowest) // span.step)) :] for span in self._ranges]
        return NumberFilter([*spans, *self._singles[self._singles >= lowest].tolist()], "numbers")

    def overlaps(self, first: int, last: int) -> bool:
        """Whether any wanted number is from `first` to `last`."""
        for span in self._ranges:
            skipped = max(0, -((span.start - first) // span.step))
            if span.start + skipped * span.step <= min(last, span.stop - 1):
                return True
        return bool(len(self._singles) and np.diff(self._singles.searchsorted([first, last + 1]))[0])

    def __contains__(self, number: int) -> bool:
        return self.overlaps(number, number)

    def mask(self, numbers: Indices) -> NDArray[np.bool_]:
        mask = self._holds_a_single(numbers, numbers)
        for span in self._ranges:
            is_inside = (numbers >= span.start) & (numbers < span.stop)
            mask |= is_inside if span.step == 1 else is_inside & ((numbers - span.start) % span.step == 0)
        return mask

    def mask_of_spans(self, firsts: Indices, lasts: Indices) -> NDArray[np.bool_]:
        """True for each span, with both ends included, that may have a wanted number."""
        mask = self._holds_a_single(firsts, lasts)
        for span in self._ranges:
            mask |= (lasts >= span.start) & (firsts < span.stop)
        return mask

    def _holds_a_single(self, firsts: Indices, lasts: Indices) -> NDArray[np.bool_]:
        if not len(self._singles):
            return np.zeros(len(firsts), bool)
        return self._singles.searchsorted(firsts) < self._singles.searchsorted(lasts, "right")
