"""Puts an operator into `torch.compile`'s graphs that reports the tensors of labelled modules.

The code here runs at three times. The compiler traces `_call_tapped` and what it calls, so those may read nothing
that changes between steps or between like modules. `_tap` runs as part of the graph, or once when AOTAutograd lowers
it. Only `_observe` runs at every step, and decides there whether to measure.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from monitor import torch_private
from monitor.loop.gradient_hooks import overwrite_detector
from monitor.loop.tensors import MAX_DEPTH, MAX_TENSORS
from monitor.patching import SharedPatch, wrapped
from monitor.recording.signals import SUSPECT_INPUT
from monitor.torch_private import compiler, tracing

#: What the operator reports beside the kinds of rows: the two ends of a root's call, and tensors it cannot take.
ENTER, EXIT, UNMEASURABLE, TOO_MANY = "enter", "exit", "unmeasurable", "too many"
#: Comes before a gradient's kind, to ask the observer to hook the tensor itself.
LEAF = "leaf/"


class Observer(Protocol):
    #: What it needs from the graph: kinds of rows, and `ENTER`.
    wants: frozenset[str]

    def observe(self, what: str, path: str, tensor: Tensor | None, has_grad: bool) -> None:
        """`path` follows the module's name, and `has_grad` is the grad mode that the model's code ran in."""

    def miss(self, operator: str) -> None:
        """The module was traced inside an operator that cannot be tapped."""

    def miss_gradients(self) -> None:
        """The module was traced under compiled autograd."""


class _Label:
    """The compiler shares a graph between modules only if what tells them apart is a tensor that they hold.

    A table on the side would tie each graph to the identity of one module.
    """

    def __init__(self) -> None:
        number = next(_numbers)
        with torch_private.unobserved(), torch.inference_mode(False):
            # On the CPU, so reading it waits for no device. Inductor may move a tensor without dimensions there.
            self.number = torch.tensor([number], device="cpu")
        self.observers: tuple[Observer, ...] = ()
        self.wants = ""
        _LABELS[number] = self

    def set_observers(self, observers: tuple[Observer, ...]) -> None:
        self.observers = observers
        # One string makes one guard.
        self.wants = "".join(f"<{what}>" for what in sorted({what for each in observers for what in each.wants}))

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes None in the copy of a module that, like an RNN, goes around `Module.__getstate__`."""
        return type(None), ()


_ATTRIBUTE = "_trainermon_label"
_numbers = itertools.count()
_LABELS: weakref.WeakValueDictionary[int, _Label] = weakref.WeakValueDictionary()


@contextmanager
def observed(module: nn.Module, observer: Observer) -> Iterator[None]:
    """Graphs are guarded on the label, so they are compiled again when it comes or goes."""
    if (label := vars(module).get(_ATTRIBUTE)) is None:
        label = vars(module)[_ATTRIBUTE] = _Label()
    label.set_observers((*label.observers, observer))
    try:
        yield
    finally:
        label.set_observers(tuple(each for each in label.observers if each is not observer))
        if not label.observers:
            vars(module).pop(_ATTRIBUTE, None)


def _install(stack: ExitStack) -> None:
    _operator()
    # With a default on the class, a wrapper does not pass the question on to the module inside it.
    setattr(nn.Module, _ATTRIBUTE, None)
    stack.callback(delattr, nn.Module, _ATTRIBUTE)
    stack.enter_context(wrapped(nn.Module, "__getstate__", _wrap_state))
    stack.enter_context(tracing.allow_effects_in_selective_checkpoints())
    stack.enter_context(tracing.whole_graphs_under_ddp())
    stack.enter_context(tracing.wrap_module_calls(_wrap_call))


_TAPPED_CALLS: SharedPatch[object] = SharedPatch(_install)


@contextmanager
def tapped_graphs() -> Iterator[None]:
    with _TAPPED_CALLS.joined(object()):
        # Those compiled so far have no guard that would notice the tap.
        tracing.drop_graphs()
        yield


def _wrap_state(get_state: Callable[[nn.Module], dict[str, Any]]) -> Callable[[nn.Module], dict[str, Any]]:
    return lambda module: {key: value for key, value in get_state(module).items() if key != _ATTRIBUTE}


def _wrap_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """A global hook would not do: it gets no keywords, and runs before the module's own hooks replace the output."""

    @compiler.only_inlined
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and not _is_exporting():
            label = getattr(module, _ATTRIBUTE, None)
            if label is not None:
                return _call_tapped(call, module, label, args, kwargs)
        return call(module, *args, **kwargs)

    return call_module


def _call_tapped(call: Callable[..., Any], module: nn.Module, label: _Label, args: Any, kwargs: Any) -> Any:
    if not _can_tap(label.wants):
        return call(module, *args, **kwargs)
    number, wants = label.number, label.wants
    can_follow = _can_follow(wants)
    if "<enter>" in wants:
        _tap(number, None, ENTER, "", False)
    if "<input>" in wants:
        inputs = _find(value=args) + _find(value=kwargs)
        _tap_all(number, inputs, "input", can_follow and "<input_grad>" in wants)
    elif f"<{SUSPECT_INPUT}>" in wants and len(args) > 0 and _is_tensor(value=args[0]):
        _tap(number, args[0], SUSPECT_INPUT, "", False)
    output = call(module, *args, **kwargs)
    if "<activation>" in wants:
        _tap_all(number, _find(value=output), "activation", can_follow and "<activation_grad>" in wants)
    if "<enter>" in wants:
        _tap(number, None, EXIT, "", False)
    return output


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """An exported program outlives the monitor."""
    return bool(getattr(torch.compiler, "is_exporting", bool)())


@torch.compiler.assume_constant_result
def _can_tap(wants: str) -> bool:
    if (operator := tracing.enclosing_operator()) and wants:
        for observer in _all_observers():
            observer.miss(operator)
    return not operator


@torch.compiler.assume_constant_result
def _can_follow(wants: str) -> bool:
    """Compiled autograd traces the backward graph again, and then loses the operator or fails on it."""
    if (is_compiled := compiler.is_autograd_compiled()) and "_grad>" in wants:
        for observer in _all_observers():
            observer.miss_gradients()
    return not is_compiled


def _all_observers() -> list[Observer]:
    return [observer for label in list(_LABELS.values()) for observer in label.observers]


def _is_tensor(*, value: Any) -> bool:
    return not tracing.is_tensorless(value=value) and isinstance(value, Tensor)


def _find(*, value: Any, path: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    """`tensors_by_path` in Python that can be traced, and that adds no guard on what is not a tensor."""
    if tracing.is_tensorless(value=value) or depth > MAX_DEPTH:
        return []
    if isinstance(value, Tensor):
        return [(path, value)]
    found = []
    for key, member in _members(value):
        found += _find(value=member, path=f"{path}.{key}" if depth else f":{key}", depth=depth + 1)
    return found


def _members(value: Any) -> list[tuple[Any, Any]]:
    """Apart from `_find`, because the compiler guards on each variable that a comprehension captures."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple)):
        keys = getattr(type(value), "_fields", range(len(value)))
        return [(key, value[index]) for index, key in enumerate(keys)]
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _tap_all(number: Tensor, found: list[tuple[str, Tensor]], kind: str, has_gradients: bool) -> None:
    if len(found) > MAX_TENSORS:
        _tap(number, None, TOO_MANY, "", False)
    for path, tensor in found[:MAX_TENSORS]:
        _tap(number, tensor, kind, path if len(found) > 1 else "", has_gradients)


_last_output: Callable[[], Tensor | None] = type(None)


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def _tap(number: Tensor, tensor: Tensor | None, what: str, path: str, has_gradients: bool) -> None:
    global _last_output
    if torch_private.is_in_function_transform() or (tensor is not None and not tracing.is_plain(tensor)):
        if what != SUSPECT_INPUT:
            _report(number, None, UNMEASURABLE, path)
    elif what == SUSPECT_INPUT:
        # An input that the module before has just returned has a row already.
        if tensor is not None and tensor.is_floating_point() and tensor is not _last_output():
            _report(number, tensor, what, path)
        elif _is_real(number):
            # A checkpoint counts operators, and must find as many when it recomputes.
            _report(number, None, what, path)
    else:
        _report(number, tensor, what, path)
        if tensor is not None and what == "activation":
            _last_output = weakref.ref(tensor)
        if tensor is not None and has_gradients and tensor.requires_grad and torch.is_grad_enabled():
            _follow(number, tensor, f"{what}_grad", path)


def _is_real(number: Tensor) -> bool:
    """Under the eager backend, `_tap` itself runs at every call."""
    return type(number) is Tensor


def _report(number: Tensor, tensor: Tensor | None, what: str, path: str) -> None:
    _operator()(number, tensor, what, path, torch.is_grad_enabled())


def _follow(number: Tensor, tensor: Tensor, kind: str, path: str) -> None:
    """By hooks, which AOTAutograd traces into the backward graph. An identity node would reorder sums."""
    if tensor.is_leaf and _is_real(number):
        # A real leaf outlives the graph, and would collect one more hook at every call.
        _report(number, tensor, LEAF + kind, path)
        return
    made_in = torch_private.graph_task_id() if _is_real(number) else -1

    def report(gradient: Tensor | None) -> None:
        # Of recomputed checkpoints, only the reentrant kind, with a backward pass of its own, needs its hooks.
        is_repeat = made_in >= 0 and torch_private.graph_task_id() <= made_in
        if gradient is not None and not is_repeat and tracing.is_plain(gradient):
            _report(number, gradient, kind, path)

    tensor.register_hook(torch.utils.hooks.unserializable_hook(report))
    base = torch_private.view_base(tensor)
    if base is not None and base.grad_fn is not None and tracing.is_whole_view(tensor, base):
        # Writing to a view, as an in-place ReLU does, cuts its node out of the graph and leaves the base's.
        is_overwritten = overwrite_detector(tensor) if _is_real(number) else _fake_overwrite_detector(tensor)
        base.register_hook(lambda gradient: report(gradient) if is_overwritten() else None)


def _fake_overwrite_detector(tensor: Tensor) -> Callable[[], bool]:
    """While a graph is traced, its tensors have no memory that a hook could keep alive."""
    witness, version = tensor.detach(), torch_private.version(tensor)
    return lambda: torch_private.version(witness) != version


@torch_private.never_compiled
def _observe(number: Tensor, tensor: Tensor | None, what: str, path: str, has_grad: bool) -> None:
    if (label := _LABELS.get(int(number))) is not None:
        for observer in label.observers:
            observer.observe(what, path, tensor, has_grad)


@cache
def _library() -> torch.library.Library:
    """Kept for good, as a graph's backward may run after the monitor has closed."""
    return torch.library.Library("trainermon", "FRAGMENT")


@cache
def _operator() -> Any:
    # Inductor takes the first tensor's device for the operator's, and so keeps it out of CUDA graphs, which would
    # replay it without its Python. It does not see the tag `cudagraph_unsafe` on an operator with an effect.
    schema = "observe(Tensor number, Tensor? tensor, str what, str path, bool has_grad) -> ()"
    return tracing.define_observer(_library(), schema, _observe)
