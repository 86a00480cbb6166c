"""The memory under a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from monitor.torch_private.needs import find

storage_id: Callable[[Tensor], int] = find("torch._C:_storage_id")
tree_leaves: Callable[[Any], list[Any]] = find("torch.utils._pytree:tree_leaves")


def has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and torch._C._has_storage(tensor)


def is_sharded_tensor(tensor: Tensor) -> bool:
    """TorchRec's optimizers hold these forerunners of DTensor, which warn or raise at nearly any attribute."""
    return hasattr(type(tensor), "local_shards") and not hasattr(type(tensor), "__tensor_flatten__")


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """What holds the memory of a subclass that wraps other tensors, such as DTensor."""
    if type(tensor) in (Tensor, nn.Parameter):
        return [tensor]
    if is_sharded_tensor(tensor):
        return [shard.tensor for shard in tensor.local_shards()]  # type: ignore[attr-defined]
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]
