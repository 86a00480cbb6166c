"""Reruns an operation, to see how far its output moves when its inputs move by one rounding, or are made float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import is_plain, reference, streams
from monitor.torch_private import modes
from monitor.tracing.arguments import results_of, tensors_among
from monitor.tracing.catalogue import listing

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
#: Masks use -1e9, or the lowest number of their dtype.
_MASKED = -0.9e9


class _Refused(Exception):
    pass


class _Guard(modes.TorchDispatchMode):
    """Ends a rerun before it draws a random number, communicates, or writes to memory that is not its own."""

    def __init__(self, own: list[Tensor]) -> None:
        super().__init__()
        self._own = {each.untyped_storage() for each in own}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = modes.named_arguments(function, args, kwargs or {})
        # Attention is marked as random whether or not it has dropout.
        is_random = torch.Tag.nondeterministic_seeded in function.tags and named.get("dropout_p") != 0
        # Batch norm writes to its running statistics without declaring it.
        written = [*(name for _, name in modes.written_positions(function)), "running_mean", "running_var"]
        if (
            is_random
            or modes.qualified_name(function)[0] in listing()["communicating_namespaces"]
            or any(t.untyped_storage() not in self._own for _, t in tensors_among((k, named.get(k)) for k in written))
        ):
            raise _Refused
        result = function(*args, **kwargs or {})
        given = {each.untyped_storage() for _, each in tensors_among(named.items())}
        self._own |= {each.untyped_storage() for _, each in results_of(result)} - given
        return result


class StabilityCheck:
    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def scores(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> dict[str, Tensor]:
        """Each is a relative distance, in roundings of the coarsest dtype in the call. Nothing waits for a device."""
        inputs = [each for _, each in tensors_among([*enumerate(args), *kwargs.items()])]
        outputs = [each for _, each in results_of(result) if each.dtype in _FLOATS]
        floats = [each for each in inputs if each.dtype in _FLOATS]
        if not (floats and outputs) or not all(map(is_plain, inputs + outputs)) or streams.is_capturing():
            return {}
        rounding, scores = max(torch.finfo(each.dtype).eps for each in floats + outputs), {}
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            "sensitivity": self._perturbed,
            "error": lambda tensor: tensor.to(reference.wide_dtype(tensor.device), copy=True),
        }
        with torch_private.hidden_from_modes(), modes.without_function_modes(), torch.no_grad():
            for column, change in changes.items():
                try:
                    again = [each for _, each in results_of(_rerun(function, args, kwargs, change))]
                    pairs = zip(outputs, (each for each in again if each.dtype in _FLOATS), strict=True)
                    distances = [_distance(*pair) for pair in pairs]
                    # A norm's operator also returns the mean that it took out, which is rightly next to 0.
                    is_a_norm = "_norm" in getattr(function, "__name__", "")
                    scores[column] = torch.stack(distances[:1] if is_a_norm else distances).max() / rounding
                except (_Refused, AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError):
                    continue  # such as a kernel that has no float64 form, or no memory for it
        if outputs[0].is_cuda:
            streams.note_current(outputs[0].get_device())
        return scores

    def _perturbed(self, tensor: Tensor) -> Tensor:
        """Each value goes to its neighbour, up or down. Zeros stay, as they are exact, and so do masked scores."""
        if (generator := self._generators.get(tensor.device)) is None:
            generator = self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
        goes_up = torch.rand(tensor.shape, generator=generator, device=tensor.device) < 0.5
        moved = torch.nextafter(tensor, torch.where(goes_up, math.inf, -math.inf).to(tensor.dtype))
        is_masked = tensor <= max(_MASKED, torch.finfo(tensor.dtype).min / 2)
        return torch.where((tensor != 0) & ~is_masked & tensor.isfinite() & moved.isfinite(), moved, tensor)


def _rerun(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]
) -> Any:
    copies: dict[object, Tensor] = {}

    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        if not isinstance(value, Tensor):
            return value
        # The two sides of `x - x.detach()` must move alike.
        if (key := (value.data_ptr(), value.shape, value.stride(), value.dtype)) not in copies:
            copies[key] = change(value) if value.dtype in _FLOATS else value.clone()
        return copies[key]

    new_args, new_kwargs = copied(tuple(args)), {key: copied(value) for key, value in kwargs.items()}
    with _Guard(list(copies.values())):
        return function(*new_args, **new_kwargs)


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    """At most 2. Values that are not finite in either count as equal, and in only one as far apart."""
    if ours.shape != theirs.shape:
        raise ValueError("the shape depends on the values")
    ours, theirs = (each.to(reference.wide_dtype(each.device)) for each in (ours, theirs))
    is_broken = (ours.isfinite() != theirs.isfinite()).any()
    ours, theirs = (each.nan_to_num(0, 0, 0) for each in (ours, theirs))
    return torch.where(is_broken, 1, ((ours - theirs).norm() / torch.maximum(ours.norm(), theirs.norm())).nan_to_num(0))
