"""The private names of DeepSpeed's ZeRO optimizers. tests/test_deepspeed.py holds what rests on them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

#: What stage 3 calls for each sub-group once it knows the norm, before it touches that sub-group's gradients.
PREPARE_SUB_GROUP = "_prepare_sub_group"


def await_offloaded_gradients(optimizer: Any) -> None:
    """In stages 1 and 2 they may still be on their way to the host. `step` begins with the same wait."""
    if getattr(optimizer, "cpu_offload", False) and hasattr(optimizer, "_wait_for_offload_copies"):
        optimizer._wait_for_offload_copies()


def fragment_of(parameter: Any) -> tuple[slice, int] | None:
    """In stages 1 and 2: its place in this rank's partition, and how many of its elements come before that."""
    if (mapping := parameter._hp_mapping) is None:
        return None
    place = mapping.hp_fragment_address
    return slice(place.start, place.start + place.numel), mapping.lp_fragment_address.start


def gradient_fragment(parameter: Any) -> Tensor | None:
    try:
        fragment: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    except ValueError:  # there has been no backward pass
        return None
    return fragment


def dealt_fragments(optimizer: Any, number: int, start: int, size: int) -> dict[int, tuple[slice, int]] | None:
    """As `fragment_of`, by id and in the order of their gradients, if `round_robin_gradients` has made that wrong."""
    padding = getattr(optimizer, "round_robin_bit16_padding", None)
    if not getattr(optimizer, "round_robin_gradients", False) or (padding and any(padding[number])):
        return None
    fragments, offset = {}, -start
    for parameter in optimizer.round_robin_bit16_groups[number]:
        if (first := max(offset, 0)) < (stop := min(offset + parameter.numel(), size)):
            fragments[id(parameter)] = slice(first, stop), first - offset
        offset += parameter.numel()
    return fragments


def dealt_gradient(optimizer: Any, number: int, position: int) -> Tensor | None:
    pieces = (optimizer.offload_gradient_dict if optimizer.cpu_offload else optimizer.averaged_gradients).get(number)
    return pieces[position] if pieces else None


def gradient_norm(optimizer: Any) -> Tensor:
    """Unscaled."""
    norm: Tensor = optimizer._global_grad_norm
    return norm


def is_partitioned(parameter: Any) -> bool:
    """Whether a ZeRO optimizer has taken it over."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "ds_tensor")
