"""Fixed histogram bins, so that counts add up exactly across micro-batches with no pass to find a range.

A value's bin is the top 12 bits of its float32 form: sign, exponent and three bits of mantissa. That
makes eight bins for each doubling, about as fine as TensorBoard's own default.
"""

from __future__ import annotations

import numpy as np

from monitor.stats.moments import Column

DROPPED_BITS = 20
BINS = 1 << (32 - DROPPED_BITS)
_FINITE_BINS = 0x7F800000 >> DROPPED_BITS  # of one sign; NaN and Inf come after them

_MAGNITUDES = (np.arange(_FINITE_BINS + 1, dtype=np.uint32) << DROPPED_BITS).view(np.float32)
_EDGES = np.concatenate([-_MAGNITUDES[:0:-1], _MAGNITUDES]).astype(np.float64)


def buckets(counts: Column, low: float, high: float) -> tuple[Column, Column]:
    """The right edges and counts of the finite values, rising, cut to the range from `low` to `high`.

    Each run of empty bins becomes one bucket.
    """
    half = BINS // 2
    rising = np.concatenate([counts[half : half + _FINITE_BINS][::-1], counts[:_FINITE_BINS]])
    is_kept = rising > 0
    is_kept[:-1] |= rising[1:] > 0
    return np.clip(_EDGES[1:][is_kept], low, high), rising[is_kept]
