"""Describes CPU tensors to the C kernel. Runs no torch operation, so no mode or profiler sees it."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monitor import torch_private
from monitor.kernels.unpacking import PLAIN_TYPES

try:
    from monitor.kernels import _moments as kernel
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

__all__ = ["IS_BUILT", "kernel"]

#: Address, dtype code, sizes and strides. Valid only while its tensor lives.
Span = tuple[int, int, Sequence[int], Sequence[int]]

DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float64: 3,
    torch.int64: 4,
    torch.int32: 5,
    torch.int16: 6,
    torch.int8: 7,
    torch.uint8: 8,
    torch.bool: 8,
}


@torch_private.never_compiled
def span_of(tensor: Tensor) -> Span | None:
    """None unless the tensor is plain numbers in this process's memory."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.is_neg():
        return None
    dtype = tensor.dtype
    try:
        address = tensor.data_ptr()
        # A view of freed storage, which FSDP leaves behind, has its bare offset as its address.
        if address <= tensor.storage_offset() * dtype.itemsize:
            return None
        return address, DTYPE_CODES[dtype], tensor.shape, tensor.stride()
    except (KeyError, RuntimeError):
        # Sparse, nested and batched tensors have no one address or shape. Asking first costs more.
        return None


@torch_private.never_compiled
def decline(*arguments: object) -> None:
    """Stands in for a function of the kernel that gives None for what it cannot take."""


def as_integers(span: Span, width: int) -> NDArray[Any]:
    """The same memory, for NumPy."""
    address, _, sizes, strides = span
    interface = {"data": (address, True), "typestr": f"<i{width}", "shape": tuple(sizes), "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__=interface | {"strides": tuple(width * each for each in strides)})
    )


def connect(use_dlpack: bool = True) -> bool:
    """Returns whether the kernel reads tensors through DLPack, which is ten times as fast as `span_of`."""
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None) if use_dlpack else None
    return kernel.describe_with(span_of, *PLAIN_TYPES, exchange)


if IS_BUILT:
    kernel.join_thread_pool()
    connect()
