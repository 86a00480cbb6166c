"""The values of those fake tensors that do not depend on the weights: token ids, masks, counters and routes.

Each remembers the call that made it, and is only computed if the step asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitor.memory.layouts import Layout, Traits
from monitor.torch_private import fakes, storages
from monitor.torch_private.fakes import FakeTensor

MAX_BYTES = 1 << 28
#: Larger random tensors of fractions are weights or stand-ins for data, and nothing should be decided by them.
MAX_RANDOM_FRACTIONS = 16
MAX_CHAIN = 100
_UNSET = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_SHAPED_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"}
_SHAPED_LIKE |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


class _Source:
    """Fills the memory of one or more tensors, once."""

    __slots__ = ("_compute", "_storages", "depth", "is_guess")

    def __init__(self, compute: Callable[[], list[torch.UntypedStorage]], depth: int = 0, is_guess: bool = False):
        self._compute = compute
        self._storages: list[torch.UntypedStorage] | None = None
        self.depth, self.is_guess = depth, is_guess

    def storage(self, position: int) -> torch.UntypedStorage:
        if self._storages is None:
            self._storages, self._compute, self.depth = self._compute(), list, 0
        return self._storages[position]


class _Operand(NamedTuple):
    layout: Layout
    #: None if only its shape matters.
    source: _Source | None
    position: int


class Values:
    def __init__(self) -> None:
        #: By storage. The tracer removes those that are freed.
        self.known: dict[int, tuple[_Source, int]] = {}

    def has(self, tensor: Tensor, may_guess: bool) -> bool:
        if type(tensor) is not FakeTensor:
            return True
        found = self.known.get(storages.storage_id(tensor))
        return found is not None and (may_guess or not found[0].is_guess)

    def is_guess(self, tensor: Tensor) -> bool:
        return self.has(tensor, True) and not self.has(tensor, False)

    def of(self, tensor: Tensor) -> Tensor:
        return _real(self._operand(tensor))

    def give(self, tensor: Tensor, make: Callable[[], Tensor], is_guess: bool = False) -> None:
        layout = Layout.of(tensor)
        self.known[storages.storage_id(tensor)] = _Source(lambda: [_stored(make(), layout)], 0, is_guess), 0

    def follow(self, operator: Any, traits: Traits, call: Any, inputs: list[Tensor], made: list[Tensor]) -> None:
        """`call` is the operation's arguments and keywords, and `made` its new tensors."""
        changed: list[Tensor] = (
            [each for each in _written(traits, *call) if type(each) is FakeTensor] if traits.written else []
        )
        is_read = traits.name not in _SHAPED_LIKE
        has_inputs = not is_read or all(self.has(each, True) for each in inputs)
        if has_inputs and _is_computable(traits, made + changed):
            operands = _each_tensor(call, partial(self._operand, is_read=is_read))
            sources = [found[0] for each in inputs if is_read and (found := self.known.get(storages.storage_id(each)))]
            if (depth := 1 + max((each.depth for each in sources), default=0)) <= MAX_CHAIN:
                compute = partial(_compute, operator, traits, operands, [Layout.of(each) for each in made])
                source = _Source(compute, depth, any(each.is_guess for each in sources))
                self.known.update((storages.storage_id(each), (source, i)) for i, each in enumerate(made + changed))
                return
        for each in changed:
            storage = storages.storage_id(each)
            # A flag or a running sum, such as GradScaler's count of infinities, is taken to stay as it was.
            if (found := self.known.pop(storage, None)) is not None and each.numel() == 1:
                self.known[storage] = _Source(partial(_same, *found), found[0].depth + 1, True), 0
        for each in made:
            if each.numel() == 1:
                healthy = each.dtype != torch.bool or traits.name == "all"
                self.give(each, partial(torch.tensor, healthy), is_guess=True)

    def _operand(self, tensor: Tensor, is_read: bool = True) -> _Operand:
        if not is_read:
            return _Operand(Layout.of(tensor), None, 0)
        if type(tensor) is FakeTensor:
            return _Operand(Layout.of(tensor), *self.known[storages.storage_id(tensor)])
        return _Operand(Layout.of(tensor), _Source(partial(list, [tensor.untyped_storage()])), 0)


def _is_computable(traits: Traits, results: Sequence[Tensor]) -> bool:
    if traits.namespace != "aten" or not results:
        return False
    is_arbitrary = traits.is_random or traits.name in _UNSET
    if is_arbitrary and any(each.is_floating_point() and each.numel() > MAX_RANDOM_FRACTIONS for each in results):
        return False
    return all(each.untyped_storage().nbytes() <= MAX_BYTES for each in results)


def _written(traits: Traits, args: Any, kwargs: Any) -> list[Any]:
    given = (args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written)
    return [each for value in given for each in (value if type(value) is list else [value]) if each is not None]


def _each_tensor(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor | _Operand):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_tensor(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_each_tensor(each, change) for each in value]
    return None if isinstance(value, torch.Generator) else value  # the script's own must not move on


def _compute(operator: Any, traits: Traits, operands: Any, layouts: list[Layout]) -> list[torch.UntypedStorage]:
    if traits.name in _UNSET:
        return [_stored(torch.zeros(()), each) for each in layouts]
    written = {id(each) for each in _written(traits, *operands)}
    args, kwargs = _each_tensor(operands, lambda each: _real(each, is_copied=id(each) in written))
    changed = _written(traits, args, kwargs)
    results = [each for each in fakes.tree_leaves(operator(*args, **kwargs)) if isinstance(each, Tensor)]
    made = [each for each in results if not any(each is other for other in changed)]
    return [*map(_stored, made, layouts), *(each.untyped_storage() for each in changed)]


def _real(operand: _Operand, is_copied: bool = False) -> Tensor:
    if operand.source is None:
        return torch.zeros((), dtype=operand.layout.dtype).expand(operand.layout.shape)
    storage = operand.source.storage(operand.position)
    return operand.layout.over(storage.clone() if is_copied else storage)


def _stored(values: Tensor, layout: Layout) -> torch.UntypedStorage:
    if Layout.of(values) == layout:
        return values.untyped_storage()
    return layout.over(torch.UntypedStorage(layout.size)).copy_(values).untyped_storage()


def _same(source: _Source, position: int) -> list[torch.UntypedStorage]:
    return [source.storage(position)]
