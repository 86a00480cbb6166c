"""Gives each operation its results, without their values.

torch takes up to a millisecond to work out a fake result. A model repeats few shapes, so each is worked out once.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitor.torch_private import fakes, storages
from monitor.torch_private.fakes import FakeTensor
from monitor.torch_private.modes import OpOverload, qualified_name, written_positions

_META = torch.device("meta")
#: These share their input's memory, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}


class Traits(NamedTuple):
    namespace: str
    name: str
    is_view: bool
    #: It changes its argument's shape or memory.
    is_reshaping: bool
    is_pointwise: bool
    #: Fractional arguments, such as a learning rate, have no part in its result's shape.
    ignores_floats: bool
    is_random: bool
    #: The position and name of each argument that it writes to.
    written: list[tuple[int, str]]


@cache
def traits_of(operator: OpOverload) -> Traits:
    (namespace, name), tags = qualified_name(operator), operator.tags
    return Traits(
        namespace,
        name,
        namespace == "aten" and name != "lift_fresh" and (operator.is_view or name in _UNDECLARED_VIEWS),
        torch.Tag.inplace_view in tags or name in ("set_", "resize_"),
        torch.Tag.pointwise in tags,
        torch.Tag.pointwise in tags or name.startswith(("_foreach_", "_fused_")),
        torch.Tag.nondeterministic_seeded in tags,
        written_positions(operator),
    )


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    #: Of all the memory that it lies in.
    size: int
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        offset, size = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        device = tensor.fake_device if type(tensor) is FakeTensor else tensor.device
        return Layout(tensor.shape, tensor.stride(), offset, tensor.dtype, size, device)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.stride
        )


class _Argument(NamedTuple):
    """A result that is one of the operation's own tensors."""

    position: int


class Layouts:
    def __init__(self) -> None:
        self._fakes = fakes.Fakes()
        self._results: dict[Hashable, Any] = {}

    def fake_like(self, real: Tensor) -> Tensor:
        return self._build(Layout.of(real), [])  # type: ignore[no-any-return]

    def run(self, operator: OpOverload, traits: Traits, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Adds the tensors among the arguments to `tensors`."""
        keywords = [*kwargs, *kwargs.values()]
        key = operator, torch.get_default_dtype(), _describe([*args, *keywords], tensors, traits.ignores_floats)
        if traits.is_view or traits.is_reshaping:
            return self._view(operator, args, kwargs)
        if key in self._results:
            return self._build(self._results[key], tensors)
        shapes = [each.shape for each in tensors]
        result = self._fakes.run(_grouped_product if traits.name == "_grouped_mm" else operator, args, kwargs)
        positions = {id(each): position for position, each in enumerate(tensors)}
        made = [each for each in fakes.tree_leaves(result) if isinstance(each, Tensor) and id(each) not in positions]
        if any(each.layout != torch.strided for each in made):
            raise NotImplementedError("the size of a sparse tensor depends on its values")
        held = [*{*map(storages.storage_id, tensors)}, *map(storages.storage_id, made)]
        if len(set(held)) < len(held) or shapes != [each.shape for each in tensors]:
            return result
        self._results[key] = recipe = _recipe(result, positions)
        # Not torch's own result: that has weak references to it, and `Module.to` refuses such a parameter.
        return self._build(recipe, tensors)

    def _view(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        if type(viewed := args[0]) is not FakeTensor:
            return operator(*args, **kwargs)
        result = self._fakes.run_on_meta(operator, args, kwargs)
        if isinstance(result, list | tuple):
            return [self._fakes.wrap(each, viewed.fake_device) for each in result]
        return result if type(result) is FakeTensor else self._fakes.wrap(result, viewed.fake_device)

    def _build(self, recipe: Any, tensors: list[Tensor]) -> Any:
        kind = type(recipe)
        if kind is Layout:
            meta = torch.empty_strided(recipe.shape, recipe.stride, dtype=recipe.dtype, device=_META)
            if recipe.offset or meta.untyped_storage().nbytes() != recipe.size:
                meta = recipe.over(torch.UntypedStorage(recipe.size, device=_META))
            return self._fakes.wrap(meta, recipe.device)
        if kind is _Argument:
            return tensors[recipe.position]
        return kind(self._build(each, tensors) for each in recipe) if kind in (list, tuple) else recipe


def _grouped_product(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """torch's rule for the shape refuses every dtype but bfloat16, though the real kernels take them."""
    groups = () if left.dim() != right.dim() else (len(left if left.dim() == 3 else offs),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)


def _describe(values: Any, tensors: list[Tensor], ignores_floats: bool) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is FakeTensor or isinstance(value, Tensor):
            tensors.append(value)
            parts += value.shape, value.stride(), value.dtype, kind is FakeTensor and value.fake_device
        elif isinstance(value, list | tuple):
            parts.append(_describe(value, tensors, ignores_floats))
        else:
            is_irrelevant = (kind is float and ignores_floats) or kind in (torch.Generator, torch.ScriptObject)
            parts += kind, None if is_irrelevant else value
    return tuple(parts)


def _recipe(result: Any, positions: dict[int, int]) -> Any:
    if isinstance(result, Tensor):
        return _Argument(positions[id(result)]) if id(result) in positions else Layout.of(result)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(_recipe(each, positions) for each in result)
    return result
