"""The fixed sample of a parameter whose change stands for the whole parameter's."""

from __future__ import annotations

import functools
import math

from torch import Tensor


@functools.cache
def sample_grid(count: int, limit: int) -> tuple[int, int]:
    """How many of `count` elements to take, and how far apart.

    The spacing shares no factor with any dimension, so the sample never sticks to a few columns.
    """
    spacing = max(1, math.ceil(count / limit))
    while spacing > 1 and math.gcd(spacing, count) != 1:
        spacing += 1
    return math.ceil(count / spacing), spacing


def sample_of(tensor: Tensor, limit: int) -> Tensor:
    """A view in memory order. Only a tensor with gaps in its memory is copied."""
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return in_memory_order.reshape(-1)[:: sample_grid(tensor.numel(), limit)[1]]
