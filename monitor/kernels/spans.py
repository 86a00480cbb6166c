"""Describes tensors to the Triton programs. Runs no torch operation."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from monitor.kernels.native import DTYPE_CODES

#: Address, dtype code, distinct elements, all elements, and `size0, stride0, size1, stride1, stride2`.
Span = tuple[int, ...]
_PLAIN_TYPES = (Tensor, nn.Parameter)


def span_of(tensor: Tensor) -> Span | None:
    """None unless the tensor is plain numbers, in at most three dimensions once adjacent ones are joined."""
    if type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    dtype = tensor.dtype
    try:
        address, code, count = tensor.data_ptr(), DTYPE_CODES[dtype], tensor.numel()
    except (KeyError, RuntimeError):
        return None
    # A view of freed storage, which FSDP leaves behind, has its bare offset as its address.
    if not address >> 44 and count and address <= tensor.storage_offset() * dtype.itemsize:
        return None
    if tensor.is_contiguous():
        return address, code, count, count, count, 1, 1, 0, 0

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


def has_no_gaps(span: Span) -> bool:
    return span[2] == span[4] and span[5] == 1
