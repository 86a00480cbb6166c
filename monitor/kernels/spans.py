"""Describes tensors to the Triton programs. Runs no torch operation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monitor.kernels import native
from monitor.kernels.unpacking import PLAIN_TYPES

#: Address, dtype code, distinct elements, all elements, and `size0, stride0, size1, stride1, stride2`.
Span = tuple[int, ...]
#: Of tensors without gaps: a row for each, with the first four of its span.
Table = NDArray[np.int64]


def span_of(tensor: Tensor) -> Span | None:
    """None unless the tensor is plain numbers, in at most three dimensions once adjacent ones are joined."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    dtype = tensor.dtype
    try:
        address, code, count = tensor.data_ptr(), native.DTYPE_CODES[dtype], tensor.numel()
    except (KeyError, RuntimeError):
        return None
    # A view of freed storage, which FSDP leaves behind, has its bare offset as its address.
    if not address >> 44 and count and address <= tensor.storage_offset() * dtype.itemsize:
        return None
    if tensor.is_contiguous():
        return address, code, count, count, count, 1, 1, 1, 1

    # Order does not matter to a moment, and an expanded dimension only multiplies the counts.
    dimensions: list[int] = []
    distinct = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size > 1:
            distinct *= size
            if dimensions and dimensions[-2] * dimensions[-1] == stride:
                dimensions[-2] *= size
            else:
                dimensions += [size, stride]
    if len(dimensions) > 6:
        return None
    size0, stride0, size1, stride1, _, stride2 = [*dimensions, 1, 1, 1, 1, 1, 1][:6]
    return address, code, distinct, count, size0, stride0, size1, stride1, stride2


def tables_of(tensors: Sequence[Tensor]) -> dict[torch.device, tuple[list[int], Table]]:
    """For each device: the positions of its tensors that have no gaps, and their table."""
    located = native.kernel.locate(list(tensors)) if native.IS_BUILT else bytes(40 * len(tensors))
    rows = np.frombuffer(bytearray(located), np.int64).reshape(-1, 5)
    firsts = np.unique(rows[:, 0], return_index=True)[1].tolist()
    numbers = {tensors[at].device: int(rows[at, 0]) for at in firsts if rows[at, 0]}
    for at in np.flatnonzero(rows[:, 0] == 0).tolist():
        if (span := span_of(tensors[at])) is not None and span[2] == span[4] and span[5] == 1:
            rows[at] = [numbers.setdefault(tensors[at].device, -1 - at), *span[:4]]
    positions = {device: np.flatnonzero(rows[:, 0] == number) for device, number in numbers.items()}
    return {device: (own.tolist(), rows[own, 1:]) for device, own in positions.items()}


def index_of(device: torch.device) -> int:
    """As `Tensor.get_device` gives it."""
    return -1 if device.index is None else device.index
