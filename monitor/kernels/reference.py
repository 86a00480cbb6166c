"""The torch-ops kernel: the reference for the others, and the one that runs on any device.

No result is read on the host, so nothing here waits for the device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from monitor.stats.histograms import BINS, DROPPED_BITS
from monitor.stats.moments import COLUMNS, COUNTS

#: Elements widened at a time, which bounds the temporaries. Each chunk gives a row; rows merge later.
CHUNK = 1 << 22
#: On a CPU, the temporaries of this many stay in the cache from one operation to the next.
CPU_CHUNK = 1 << 18
#: Ascend, Apple's GPUs and some of Intel's have none.
DEVICES_WITH_FLOAT64 = ("cpu", "cuda")


def wide_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in DEVICES_WITH_FLOAT64 else torch.float32


def measure(tensor: Tensor, eps: float, scale: float | Tensor = 1.0) -> Tensor:
    """The rows of moments of `tensor / scale`, on the tensor's device."""
    distinct, repeats = _without_expansion(tensor)
    if isinstance(scale, Tensor):
        scale = scale.to(tensor.device, wide_dtype(tensor.device))
    parts = chunks(distinct, CPU_CHUNK if tensor.is_cpu else CHUNK)
    rows = torch.stack([_measure_chunk(chunk, eps, scale) for chunk in parts])
    if isinstance(scale, Tensor) or scale != 1:
        rows[:, COUNTS.stop :].div_(scale)
    if repeats != 1:
        rows[:, COUNTS] *= repeats
    return rows


def histogram(tensor: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """The counts of `tensor / scale` in the bins of `monitor.stats.histograms`."""
    distinct, repeats = _without_expansion(tensor)
    counts = torch.zeros(BINS, dtype=torch.int64, device=tensor.device)
    largest = torch.finfo(torch.float32).max
    for chunk in chunks(distinct):
        values = _widened(chunk, scale)
        values = torch.where(values.isinf(), values, values.clamp(-largest, largest)).float().flatten()
        bins = ((values.view(torch.int32) >> DROPPED_BITS) & (BINS - 1)).long()
        # bincount would wait for the device, to learn the size of its result.
        counts.scatter_add_(0, bins, counts.new_ones(()).expand(len(bins)))
    return (counts * repeats).to(wide_dtype(tensor.device))


def share(hits: Tensor, count: int) -> Tensor:
    """The row of `count` values of which `hits` are 1 and the rest 0."""
    hits = hits.to(wide_dtype(hits.device))
    mean, nothing = hits / count, torch.zeros_like(hits)
    low, high = (hits == count).to(hits.dtype), (hits > 0).to(hits.dtype)
    return torch.stack([nothing + count, nothing, nothing, count - hits, low, high, mean, (mean - mean**2).sqrt()])[
        None
    ]


def checksum(tensor: Tensor) -> Tensor:
    """The sum of the bits as integers, wrapping around. Any one changed bit changes it, and nothing is copied."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    if integers != torch.int64 and tensor.is_contiguous() and not (tensor.nbytes | tensor.data_ptr()) % 4:
        integers, tensor = torch.int32, tensor.view(-1)
    return tensor.view(integers).sum(dtype=integers).long()


def _without_expansion(tensor: Tensor) -> tuple[Tensor, int]:
    if tensor.numel() == 0 or 0 not in tensor.stride():
        return tensor, 1
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    return distinct, tensor.numel() // distinct.numel()


def chunks(tensor: Tensor, limit: int = CHUNK) -> Iterator[Tensor]:
    """In the order of their indices, which checksums rely on."""
    if tensor.numel() <= limit:
        yield tensor
        return
    first = next(dimension for dimension, size in enumerate(tensor.shape) if size > 1)
    for part in tensor.split(max(limit * tensor.size(first) // tensor.numel(), 1), first):
        yield from chunks(part, limit)


def _widened(chunk: Tensor, scale: float | Tensor) -> Tensor:
    values = chunk.to(wide_dtype(chunk.device))
    if isinstance(scale, Tensor):
        return values / scale.to(values.device, values.dtype)
    return values if scale == 1 else values / scale


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """float32 wherever it holds each value exactly: it halves the traffic, and most GPUs are slow at float64."""
    return torch.float32 if tensor.dtype == torch.float32 or tensor.itemsize < 4 else wide_dtype(tensor.device)


@functools.lru_cache(maxsize=64)
def _largest_below(limit: float, dtype: torch.dtype) -> float:
    """`x <= this` in `dtype` is `x < limit` in float64, and always holds for 0."""
    number = np.float32 if dtype == torch.float32 else np.float64
    nearest = number(min(limit, torch.finfo(dtype).max))
    return float(nearest if float(nearest) < limit else np.nextafter(nearest, number(0)))


def _measure_chunk(chunk: Tensor, eps: float, scale: float | Tensor) -> Tensor:
    """The row of `chunk` itself, but with the zeros of `chunk / scale`."""
    wide = wide_dtype(chunk.device)
    if chunk.numel() == 0:
        row = chunk.new_zeros(len(COLUMNS), dtype=wide)
        row[COLUMNS.index("min")].fill_(math.inf)
        row[COLUMNS.index("max")].fill_(-math.inf)
        return row
    values = chunk.reshape(-1).to(_working_dtype(chunk))
    # Flags are kept as numbers, in the planes of one buffer. Summing or multiplying by booleans would copy them first.
    planes = values.new_empty(4, len(values))
    is_finite, is_nan, is_zero, offsets = planes.unbind()
    low = torch.nan_to_num(values, math.inf, math.inf, math.inf, out=is_nan).amin()
    high = torch.nan_to_num(values, -math.inf, -math.inf, -math.inf, out=is_finite).amax()
    is_finite.eq_(is_nan)
    torch.ne(values, values, out=is_nan)
    torch.abs(values, out=is_zero)
    if isinstance(scale, Tensor):
        is_zero.le_(scale * _largest_below(eps, values.dtype))
    else:
        is_zero.le_(_largest_below(eps * scale, values.dtype))

    # From the point of the range that is nearest to 0, and in units of its reach, nothing overflows or cancels.
    pivot = low.clamp(min=0).clamp_(max=high).nan_to_num_(neginf=0.0)
    unit = torch.maximum(high - pivot, pivot - low).clamp_(min=torch.finfo(values.dtype).tiny)
    torch.sub(values, pivot, out=offsets).div_(unit).nan_to_num_(0.0, 0.0, 0.0)
    finite, nans, zeros, total = planes.sum(1).unbind()
    divisor = finite.clamp(min=1)
    offset = total / divisor
    # `sum` adds in a tree. `vector_norm` and `dot` do not on a CPU, and lose digits.
    deviation = offsets.addcmul_(is_finite, offset, value=-1).square_().sum().div_(divisor).sqrt_()

    count = torch.full_like(finite, len(values))
    row = torch.stack([count, nans, count - finite - nans, zeros, low, high, offset, deviation]).to(wide)
    row[-2:].mul_(unit)[0].add_(pivot)
    return row
