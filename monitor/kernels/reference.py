"""The torch-ops kernel: the reference for the others, and the one that runs on any device.

No result is read on the host, so nothing here waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from monitor.stats.histograms import BINS, DROPPED_BITS
from monitor.stats.moments import COUNTS

#: Elements widened at a time, which bounds the temporaries. Each chunk gives a row; rows merge later.
CHUNK = 1 << 22


def wide_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def measure(tensor: Tensor, eps: float, scale: float | Tensor = 1.0) -> Tensor:
    """The rows of moments of `tensor / scale`, on the tensor's device."""
    distinct, repeats = _without_expansion(tensor)
    rows = torch.stack([_measure_chunk(chunk, eps, scale) for chunk in chunks(distinct)])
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


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= CHUNK:
        yield tensor
        return
    longest = max(range(tensor.dim()), key=tensor.size)
    for part in tensor.chunk(math.ceil(tensor.numel() / CHUNK), longest):
        yield from chunks(part)


def _widened(chunk: Tensor, scale: float | Tensor) -> Tensor:
    values = chunk.to(wide_dtype(chunk.device))
    if isinstance(scale, Tensor):
        return values / scale.to(values.device, values.dtype)
    return values if scale == 1 else values / scale


def _measure_chunk(chunk: Tensor, eps: float, scale: float | Tensor) -> Tensor:
    # An empty tensor has no extremes, so it is measured as one NaN that is then not counted.
    is_empty = chunk.numel() == 0
    values = _widened(chunk.new_zeros(1) if is_empty else chunk, scale)
    if is_empty:
        values = values * math.nan
    is_finite = values.isfinite()
    finite = is_finite.sum().to(values.dtype)
    count = torch.full_like(finite, values.numel())
    nans = values.isnan().sum().to(values.dtype)
    zeros = ((values.abs() < eps) | (values == 0)).sum().to(values.dtype)
    low = torch.where(is_finite, values, math.inf).amin()
    high = torch.where(is_finite, values, -math.inf).amax()

    # From the middle of the range, in units of half of it, nothing overflows or cancels.
    middle = torch.where(low == high, low, low / 2 + high / 2).nan_to_num(nan=0.0)
    unit = torch.maximum(high - middle, middle - low)
    unit = torch.where(unit > 0, unit, 1.0)
    offsets = torch.where(is_finite, (values - middle) / unit, 0.0)
    offset = offsets.sum() / finite.clamp(min=1)
    deviation = torch.linalg.vector_norm(torch.where(is_finite, offsets - offset, 0.0))
    std = deviation / finite.clamp(min=1).sqrt() * unit

    row = torch.stack([count, nans, count - finite - nans, zeros, low, high, middle + offset * unit, std])
    if is_empty:
        row[COUNTS] = 0
    return row
