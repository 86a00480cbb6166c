"""The private names through which FSDP1 and FSDP2 say how they have cut each parameter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class FlatPart:
    """One parameter within a flat parameter of FSDP1."""

    flat: nn.Parameter
    #: None without `use_orig_params`.
    original: nn.Parameter | None
    places: list[tuple[nn.Module, str]]
    in_whole: slice
    #: None if none of it is in this rank's shard.
    in_shard: slice | None
    shard_size: int
    shard_index: int
    is_sharded: bool
    device: torch.device


def flat_parameter(module: nn.Module) -> Any:
    """None unless the module is an FSDP1 wrapper with parameters of its own."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def is_flat_unit(module: nn.Module) -> bool:
    return flat_parameter(module) is not None


def ranks_of_unit(unit: nn.Module) -> int:
    return int(vars(unit)["world_size"])


def flat_parts(module: nn.Module) -> Iterator[FlatPart]:
    if (flat := flat_parameter(module)) is None:
        return
    handle = vars(module)["_handle"]
    sizes, size = flat._numels_with_padding, flat._sharded_size.numel()
    windows = [slice(end - count, end) for count, end in zip(sizes, accumulate(sizes), strict=True)]
    windows = [window for window, is_padding in zip(windows, flat._is_padding_mask, strict=True) if not is_padding]
    places = {(info.module, info.param_name): [(info.module, info.param_name)] for info in flat._param_infos}
    for tied in flat._shared_param_infos:
        places[tied.prim_module, tied.prim_param_name].append((tied.module, tied.param_name))
    originals = flat._params or [None] * len(windows)
    for original, owners, window, held in zip(
        originals, places.values(), windows, flat._shard_param_infos, strict=True
    ):
        in_shard = slice(held.offset_in_shard, held.offset_in_shard + held.numel_in_shard) if held.in_shard else None
        index = (window.start + (held.intra_param_start_idx or 0)) // size
        yield FlatPart(
            flat, original, owners, window, in_shard, size, index, handle.uses_sharded_strategy, handle.device
        )


class FullyShardedPart:
    """One parameter under FSDP2."""

    def __init__(self, inner: Any, group: Any) -> None:
        self._inner, self._group, info = inner, group, inner._module_info
        self.sharded: nn.Parameter = inner.sharded_param
        self.places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        self.device: torch.device = inner.device
        self.data_parallel_dimensions: int = inner.mesh_info.mesh.ndim

    @property
    def gathered(self) -> nn.Parameter | None:
        """None before the first forward pass, and then always the same object."""
        return getattr(self._inner, "_unsharded_param", None)

    def unreduced_gradients(self) -> tuple[Tensor | None, Tensor | None]:
        """The gathered parameter's, and the sum of earlier ones where FSDP keeps that apart."""
        latest, earlier = getattr(self.gathered, "grad", None), getattr(self._inner, "unsharded_accumulated_grad", None)
        return latest, None if earlier is latest else earlier  # in torch 2.16 the second is the first's alias

    def partly_reduced_gradients(self) -> Tensor | None:
        """Those of its whole group, while HSDP puts off their all-reduce."""
        return getattr(self._group, "_partial_reduce_output", None)


def fully_sharded_parts(module: Any) -> list[FullyShardedPart]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [FullyShardedPart(inner, group) for group in groups if group for inner in group.fsdp_params]
