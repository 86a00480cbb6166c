"""Wraps the calls of a training step that torch has no hook for: backward, clipping, GradScaler, pipelines and Join.

Each wrapper passes its arguments, result and exceptions through untouched.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from monitor import torch_private
from monitor.alerts import TrainingStopped
from monitor.loop.events import Clipping
from monitor.notes import Notes
from monitor.patching import SharedPatch, wrapped
from monitor.torch_private import compiler, distributed, needs


class Reporting(Protocol):
    @property
    def notes(self) -> Notes: ...


class BackwardListener(Reporting, Protocol):
    """Hears of outermost backward passes, on the thread that starts them."""

    def before_backward(self, accumulates: bool, roots: Sequence[Any]) -> Any:
        """What this returns is passed to `after_backward`."""

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None: ...


class LoopListener(Reporting, Protocol):
    def before_clipping(self, clipping: Clipping) -> None: ...

    def after_traced_clipping(self) -> None: ...

    def after_reduction(self, is_ready: bool) -> None: ...

    def after_shadowed_pass(self, wrapper: Any) -> None: ...

    def after_scale(self, scale: Tensor, losses: int) -> None: ...

    def after_unscale(self, optimizer: Any) -> None: ...

    def before_scaler_step(self, optimizer: Any) -> None: ...

    def after_scaler_step(self, optimizer: Any) -> None: ...


def guarded(listener: Reporting, method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except TrainingStopped:
        raise
    except Exception as error:
        listener.notes.failure("following the training step", error)


@torch.compiler.disable
def _tell_all(method: str, *args: Any) -> None:
    for listener in INTERCEPTION.members:
        guarded(listener, getattr(listener, method), *args)


@torch.compiler.disable
def _start_backward(accumulates: bool, roots: Sequence[Any], slopes: Any) -> list[tuple[BackwardListener, Any]]:
    listeners = BACKWARD_PASSES.members
    # A reentrant checkpoint runs a backward pass inside the real one. So does an adjoint solver, for a Jacobian.
    if torch_private.graph_task_id() >= 0:
        if accumulates or not any(isinstance(each, Tensor) and torch_private.is_batched(each) for each in slopes):
            return []
        listeners = tuple(each for each in listeners if getattr(each, "hears_of_batched_passes", False))
    if _waiting_for_pipelines and (stage := distributed.pipeline_stage_class()) is not None:
        _wrap_stage(stage, _waiting_for_pipelines.pop())
    return [(each, guarded(each, each.before_backward, accumulates, roots)) for each in listeners]


@torch.compiler.disable
def _end_backward(started: list[tuple[BackwardListener, Any]], roots: Sequence[Any], has_failed: bool) -> None:
    for listener, state in started:
        guarded(listener, listener.after_backward, state, roots, has_failed)


def _wrap_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    # Not recursive: whatever would be compiled inside backward without the monitor still is.
    @torch.compiler.disable(recursive=False)
    def run_monitored_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        started = _start_backward(kwargs.get("accumulate_grad", False), roots, args[0] if args else ())
        has_failed = True
        try:
            result = run_backward(roots, *args, **kwargs)
            has_failed = False
            return result
        finally:
            _end_backward(started, roots, has_failed)

    return run_monitored_backward  # type: ignore[no-any-return]


def run_as_backward(roots: Sequence[Any], run: Callable[[], Any]) -> Any:
    """For a pass that goes around `torch.autograd.backward`."""
    return _wrap_backward(lambda *args, **kwargs: run())(roots, accumulate_grad=True)


def _wrap_clipping(clip: Callable[..., Any]) -> Callable[..., Any]:
    # Where the compiler skips a step's own frame, torch's clipping runs eagerly, and must not be drawn into a graph.
    @compiler.only_inlined
    def clip_monitored(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _note_traced_clipping()
        else:
            _tell_of_clipping(args, kwargs)
        return clip(*args, **kwargs)

    return clip_monitored


@torch.compiler.assume_constant_result
def _note_traced_clipping() -> None:
    """Runs while tracing, and leaves nothing in the graph."""
    _tell_all("after_traced_clipping")


@torch.compiler.disable
def _tell_of_clipping(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    parameters = args[0] if args else kwargs.get("parameters")
    limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
    listed = parameters if isinstance(parameters, list | tuple) else [parameters]
    first = listed[0] if listed and isinstance(listed[0], Tensor) else None
    _tell_all("before_clipping", Clipping(first, float(limit) if isinstance(limit, Real) else math.nan, listed))


def _wrap_reduction(finish: Callable[..., Any], is_ready: bool) -> Callable[..., Any]:
    @torch.compiler.disable(recursive=False)
    def finish_monitored(*args: Any, **kwargs: Any) -> Any:
        result = finish(*args, **kwargs)
        _tell_all("after_reduction", is_ready)
        return result

    return finish_monitored  # type: ignore[no-any-return]


def _wrap_stage(stage: type, stack: ExitStack) -> None:
    """A pipeline reduces its gradients, and divides them by the micro-batches, after its last backward pass."""
    if name := next((name for name in ("perform_reduce_grad", "scale_grads") if hasattr(stage, name)), None):
        stack.enter_context(wrapped(stage, name, partial(_wrap_reduction, is_ready=True)))


def _wrap_shadowing(shadow: Callable[..., Any]) -> Callable[..., Any]:
    def shadow_monitored(hook: Any) -> None:
        shadow(hook)
        _tell_all("after_shadowed_pass", getattr(hook, "ddp", None))

    return shadow_monitored


def _wrap_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def scale_monitored(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        if (factor := torch_private.current_loss_scale(scaler)) is not None:
            _tell_all("after_scale", factor, len(scaled) if isinstance(scaled, list | tuple) else 1)
        return scaled

    return scale_monitored  # type: ignore[no-any-return]


def _wrap_unscale(unscale: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable(recursive=False)
    def unscale_monitored(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = unscale(scaler, optimizer, *args, **kwargs)
        _tell_all("after_unscale", optimizer)
        return result

    return unscale_monitored  # type: ignore[no-any-return]


def _wrap_scaler_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable(recursive=False)
    def step_monitored(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _tell_all("before_scaler_step", optimizer)
        result = step(scaler, optimizer, *args, **kwargs)
        _tell_all("after_scaler_step", optimizer)
        return result

    return step_monitored  # type: ignore[no-any-return]


def _with_subclasses(cls: type[GradScaler]) -> Iterator[type[GradScaler]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _install(stack: ExitStack) -> None:
    # The script may import torch's pipelining after it has made the monitor.
    _waiting_for_pipelines.append(stack.enter_context(ExitStack()))
    stack.callback(_waiting_for_pipelines.clear)
    for name in ("clip_grads_with_norm_", "clip_grad_value_"):
        stack.enter_context(wrapped(torch.nn.utils, name, _wrap_clipping))
        getattr(torch.nn.utils, name).__module__ = torch.nn.utils.__name__  # where pickle has to find it
    stack.enter_context(torch_private.wrap_gradient_clipping(_wrap_clipping))
    # Without ZeRO, DeepSpeed has a plain optimizer, and clips with a function of its own.
    if hasattr(engine := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None), "clip_fp32_gradients"):
        stack.enter_context(wrapped(engine, "clip_fp32_gradients", _wrap_clipping))
    # A script may have FSDP2 reduce the gradients after backward has returned, and wait for that later still.
    if hasattr(sharded := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None), "finalize_backward"):
        stack.enter_context(wrapped(sharded, "finalize_backward", partial(_wrap_reduction, is_ready=False)))
    if hasattr(hook := distributed.join_hook_class(), "main_hook"):
        stack.enter_context(wrapped(hook, "main_hook", _wrap_shadowing))
    for scaler in set(_with_subclasses(GradScaler)):
        for name, wrap in (("scale", _wrap_scale), ("unscale_", _wrap_unscale), ("step", _wrap_scaler_step)):
            if name in vars(scaler):
                stack.enter_context(wrapped(scaler, name, wrap))


def _install_backward(stack: ExitStack) -> None:
    if not needs.PASSES.lack:
        stack.enter_context(torch_private.wrap_backward_engine(_wrap_backward))


_waiting_for_pipelines: list[ExitStack] = []
INTERCEPTION: SharedPatch[LoopListener] = SharedPatch(_install)
BACKWARD_PASSES: SharedPatch[BackwardListener] = SharedPatch(_install_backward)
