"""Reduces any kind of tensor to plain strided ones that hold the same numbers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.kernels import streams

#: No operation on these runs a subclass's code.
PLAIN_TYPES = (Tensor, nn.Parameter)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class Unmeasurable(Exception):
    """A tensor has no values that can be read. The message is a plural noun, such as "meta tensors"."""


def is_plain(tensor: object) -> bool:
    """Whether it is a dense tensor with values, and of no subclass whose code an operation would run."""
    if not isinstance(tensor, Tensor) or type(tensor) not in PLAIN_TYPES:
        return False
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_meta or torch_private.is_only_zeros(tensor)
    )


def plain_pieces(tensor: Tensor) -> list[Tensor]:
    """Call under `torch_private.unobserved()`. Only sparse tensors are copied."""
    if distributed := torch_private.as_distributed(tensor):
        # Rows unwrap a DTensor themselves and keep its share. This is a number, which has nowhere to keep one.
        if any(each.is_partial() and each.reduce_op != "avg" for each in distributed[2]):
            raise Unmeasurable("DTensors that are not yet reduced")
        return plain_pieces(distributed[0])
    if awaited := torch_private.as_awaited(tensor):
        if not awaited[1]:
            raise Unmeasurable("results of collectives that have not been waited for")
        return plain_pieces(awaited[0])
    if tensor.is_nested:
        if tensor.layout == torch.strided:
            return [piece for row in tensor.unbind() for piece in plain_pieces(row)]
        if tensor.lengths() is not None:  # type: ignore[attr-defined]
            raise Unmeasurable("jagged tensors with holes")
        return plain_pieces(torch_private.jagged_values(tensor))
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if (master := torch_private.as_master_weight(tensor)) is not None:
            return plain_pieces(master)
        raise Unmeasurable(f"tensors of the class {type(tensor).__name__}")
    if tensor.is_meta:
        raise Unmeasurable("meta tensors")
    if torch_private.is_transformed(tensor):
        raise Unmeasurable("tensors inside torch.func transforms")
    if tensor.is_cuda:
        if streams.is_capturing():
            raise Unmeasurable("tensors inside CUDA graphs")
        streams.note_current(tensor.get_device())
    if tensor.is_quantized or tensor.is_mkldnn:
        raise Unmeasurable("quantized and MKL-DNN tensors")
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        # On a GPU this waits for the number of distinct indices.
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        implicit_zeros = values.new_zeros(()).expand(tensor.numel() - values.numel())
        return plain_pieces(values) + plain_pieces(implicit_zeros)
    if torch_private.is_only_zeros(tensor):
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Unmeasurable("tensors whose memory has been freed")
    if tensor.is_complex():
        # Both parts count as elements, which gives the same norm as torch does.
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_packed = "_x2" in str(tensor.dtype)
    if is_packed or not (tensor.is_floating_point() or tensor.dtype in _INTEGERS + _WIDE_UNSIGNED):
        raise Unmeasurable(f"tensors of {tensor.dtype}")
    return [tensor]


def computable(tensor: Tensor, whole_dim: int | None = None) -> Tensor | None:
    """This rank's values as a plain tensor of their shape, or None. Unobserved, an operation on a wrapper can crash.

    Args:
        whole_dim: One that must not be cut across ranks.
    """
    if distributed := torch_private.as_distributed(tensor):
        is_cut = whole_dim is not None and any(each.is_shard(whole_dim % tensor.dim()) for each in distributed[2])
        return None if is_cut or any(each.is_partial() for each in distributed[2]) else computable(distributed[0])
    if awaited := torch_private.as_awaited(tensor):
        return computable(awaited[0]) if awaited[1] else None
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return tensor if is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ else None
