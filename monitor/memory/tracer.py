"""The dispatch mode under which every new tensor is fake, and is entered in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.loop.locator import Locator
from monitor.memory.layouts import Layouts, Traits, traits_of
from monitor.memory.ledger import Ledger
from monitor.memory.timeline import Moment
from monitor.memory.values import Values
from monitor.memory.workspaces import kept_by_lstm, workspace_bytes
from monitor.notes import Notes
from monitor.patching import wrapped
from monitor.sizes import COMMUNICATION, GRADIENTS, TEMPORARIES
from monitor.torch_private import fakes
from monitor.torch_private.fakes import FakeTensor
from monitor.torch_private.modes import TorchDispatchMode, without_function_modes

#: Takes the shape of the indices, and the number of choices.
Router = Callable[[torch.Size, int], Tensor]

_PLAIN = FakeTensor, Tensor, nn.Parameter
_DEVICE = torch.ops.prim.device.default
_NEW_EMPTY = torch.ops.aten.new_empty.default
_COLLECTIVES = "c10d", "_c10d_functional"
#: Each one's position of `dim`. Its last result holds the indices that it chose.
_CHOOSERS = {"topk": 2, "argmax": 1, "max": 1, "sort": 1}


class Untraceable(RuntimeError):
    def __init__(self, moment: Moment, reason: str) -> None:
        super().__init__(reason)
        self.moment = moment


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.layouts, self.values = Layouts(), Values()
        self.ledger = Ledger(partial(_forget, self.values.known))
        self.locator = Locator(Notes(strict=True))
        #: The module and name of the parameter that backward is adding a gradient to.
        self.owner_of: Callable[[Tensor], tuple[str, str] | None] = lambda parameter: None
        #: By module name.
        self.routers: dict[str, Router] = {}
        self.has_cpu_kernels = True
        self.has_guessed = False
        self.optimizer_depth = 0
        self._is_paused = False

    def attach(self, stack: ExitStack) -> None:
        def following(resize: Callable[..., Any]) -> Callable[..., Any]:
            def resize_followed(storage: torch.UntypedStorage, size: int) -> Any:
                result = resize(storage, size)
                if self.ledger.resize(storage) and size:
                    self.ledger.moments.append(self.moment("resize_"))
                return result

            return resize_followed

        self.locator.attach(stack)
        self.locator.listen(True)
        stack.enter_context(fakes.as_plain_tensors())
        stack.enter_context(wrapped(torch.UntypedStorage, "resize_", following))
        stack.enter_context(fakes.wrap_shape_propagation(self.paused()))
        stack.enter_context(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Tensors are still fake, and count for nothing."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def moment(self, op: str) -> Moment:
        path, phase = self.locator.locate()
        return Moment(phase or ("optimizer" if self.optimizer_depth else "outside"), path, op)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _DEVICE:
            return args[0].fake_device
        for kind in types:
            if kind not in _PLAIN:
                return self._pass_on(operator, kind, args, kwargs)
        traits, inputs = traits_of(operator), list[Tensor]()
        with without_function_modes():
            try:
                result = self._run(operator, traits, args, kwargs or {}, inputs)
            except Exception as error:
                raise Untraceable(self.moment(traits.name), _reason(traits, error)) from error
            if not self._is_paused:
                self._record(operator, traits, (args, kwargs or {}), inputs, result)
        return result

    def _pass_on(self, operator: Any, kind: type, args: Any, kwargs: Any) -> Any:
        """A DTensor comes back with the operations on its own piece.

        For an optimizer's lists it would first weigh every way of sharding each tensor, which takes most of the time.
        """
        traits = traits_of(operator)
        is_elementwise = traits.name == "_foreach_sqrt" or (traits.name.startswith("_foreach_") and traits.written)
        if kind.__name__ != "DTensor" or not is_elementwise or not self.optimizer_depth:
            return NotImplemented
        return fakes.on_pieces(lambda pieces: self.__torch_dispatch__(operator, (), pieces, kwargs), args)

    def _run(self, operator: Any, traits: Traits, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if traits.namespace == "profiler":
            return operator(*args, **kwargs)
        if traits.namespace == "c10d" or traits.name == "wait_tensor":
            inputs += _tensors_in(args)
            return args[0] if traits.name == "wait_tensor" else fakes.finished_collective(operator, args)
        if traits.name == "lift_fresh":
            return args[0] if type(args[0]) is FakeTensor else self._as_fake(args[0])
        if traits.name == "_local_scalar_dense":
            return self._run_on_values(operator, traits, args, kwargs, list(args))
        try:
            result = self.layouts.run(operator, traits, args, kwargs, inputs)
        except fakes.NEEDS_VALUES:
            return self._run_on_values(operator, traits, args, kwargs, inputs)
        if traits.name == "mkldnn_rnn_layer" and torch.is_grad_enabled():
            size = kept_by_lstm(args[0], result[0], self.has_cpu_kernels)
            return *result[:3], self.layouts.run(_NEW_EMPTY, traits_of(_NEW_EMPTY), (result[3], [size]), {}, [])
        return result

    def _run_on_values(self, operator: Any, traits: Traits, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """Only outside the model is a guess harmless. Inside, it could choose another path than the data would."""
        values, may_guess = self.values, not self.locator.locate()[0]
        if all(values.has(each, may_guess) for each in inputs):
            self.has_guessed |= any(map(values.is_guess, inputs))
            args, kwargs = fakes.tree_map_only(Tensor, values.of, (args, kwargs))
            inputs.clear()
            return fakes.tree_map_only(Tensor, self._as_fake, operator(*args, **kwargs))
        if traits.name == "index" and all(values.has(each, may_guess) for each in inputs[1:]):
            indices = [index for each in args[1] for index in self._as_positions(each)]
            return self.layouts.run(operator, traits, (args[0], indices), kwargs, [])
        raise NeedsData

    def _as_positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        return self.values.of(index).nonzero(as_tuple=True) if index is not None and is_mask else (index,)

    def _as_fake(self, real: Tensor) -> Tensor:
        self.values.give(fake := self.layouts.fake_like(real), lambda: real)
        return fake

    def _record(self, operator: Any, traits: Traits, call: Any, inputs: list[Tensor], result: Any) -> None:
        ledger, results = self.ledger, _tensors_in(result)
        if not traits.is_view:
            made: list[Tensor] = [
                each for each in results if type(each) is FakeTensor and ledger.block_of(each) is None
            ]
            has_grown = bool(traits.written and [each for each in results if ledger.resize(each.untyped_storage())])
            if made or has_grown or (traits.written and not traits.is_reshaping) or traits.namespace == "c10d":
                self._enter(operator, traits, call, inputs, made)
        if traits.namespace in _COLLECTIVES:
            for block in filter(None, map(ledger.block_of, inputs + results)):
                block.category = block.category or COMMUNICATION
        elif traits.name in ("detach", "copy_", "clone"):
            leaf = getattr(torch_private.current_node(), "variable", None)
            if leaf is not None and results and (owner := self.owner_of(leaf)):
                ledger.label(results[0], GRADIENTS, *owner)

    def _enter(self, operator: Any, traits: Traits, call: Any, inputs: list[Tensor], made: list[Tensor]) -> None:
        ledger, moment = self.ledger, self.moment(traits.name)
        # Outside the model, what is made from a parameter's tensors is that parameter's.
        sources = [] if moment.phase not in ("optimizer", "outside") else list(map(ledger.block_of, inputs))
        for position, tensor in enumerate(made):
            own = sources[position : position + 1] if traits.name.startswith("_foreach_") else sources
            source = next((each for each in own if each is not None and each.parameter), None)
            if source is None:
                ledger.take(tensor.untyped_storage(), moment.module)
            else:
                ledger.take(tensor.untyped_storage(), source.module, parameter=source.parameter)
        if traits.name == "add" and moment.phase == "backward" and made:
            ledger.may_overwrite(made[0], inputs[0])
        if self.has_cpu_kernels and (size := workspace_bytes(traits, call[0], inputs, made)):
            ledger.borrow(size, moment.module, COMMUNICATION if traits.namespace == "c10d" else TEMPORARIES)
        ledger.moments.append(moment)
        if inputs or not any(self.values.has(each, True) for each in made):
            self.values.follow(operator, traits, call, inputs, made)
        if self.routers and traits.name in _CHOOSERS:
            self._route(traits.name, moment, call, made[-1])

    def _route(self, name: str, moment: Moment, call: Any, indices: Tensor) -> None:
        router = next((self.routers[each] for each in reversed(moment.path) if each in self.routers), None)
        (args, kwargs), position = call, _CHOOSERS[name]
        is_from_scores = args[0].is_floating_point() and not self.values.has(args[0], may_guess=False)
        if router is not None and is_from_scores and not indices.is_floating_point():
            dim = args[position] if position < len(args) else kwargs.get("dim", -1)
            self.values.give(indices, partial(router, indices.shape, args[0].shape[dim]))


class NeedsData(Exception):
    pass


def _forget(known: dict[int, Any], storage: int) -> None:
    known.pop(storage, None)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for part in value for each in _tensors_in(part)] if isinstance(value, list | tuple) else []


def _reason(traits: Traits, error: Exception) -> str:
    if not isinstance(error, NeedsData):
        return f"{traits.namespace}.{traits.name} fails on fake tensors ({type(error).__name__}: {error})"
    if traits.name == "_local_scalar_dense":
        return "it reads a value that depends on the data, through item() or a condition"
    return f"what {traits.name} returns depends on the data"
