"""Wraps the calls of a training step that torch has no hook for: backward, clipping and GradScaler.

Each wrapper passes its arguments, result and exceptions through untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from monitor import torch_private
from monitor.notes import Notes
from monitor.patching import SharedPatch, wrapped


class LoopListener(Protocol):
    notes: Notes

    def before_backward(self, accumulates: bool) -> Any:
        """What this returns is passed to `after_backward`."""

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None: ...

    def before_clipping(self) -> None: ...

    def after_scale(self, scale: Tensor) -> None: ...

    def after_unscale(self, optimizer: Any) -> None: ...

    def before_scaler_step(self, optimizer: Any) -> None: ...

    def after_scaler_step(self, optimizer: Any) -> None: ...


def guarded(listener: LoopListener, method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except Exception as error:
        listener.notes.failure("following the training step", error)


@torch.compiler.disable
def _tell_all(method: str, *args: Any) -> list[tuple[LoopListener, Any]]:
    return [(each, guarded(each, getattr(each, method), *args)) for each in INTERCEPTION.members]


@torch.compiler.disable
def _start_backward(accumulates: bool) -> list[tuple[LoopListener, Any]]:
    # A reentrant checkpoint runs a backward pass inside the real one.
    return _tell_all("before_backward", accumulates) if torch_private.graph_task_id() < 0 else []


@torch.compiler.disable
def _end_backward(started: list[tuple[LoopListener, Any]], roots: Sequence[Any], has_failed: bool) -> None:
    for listener, state in started:
        guarded(listener, listener.after_backward, state, roots, has_failed)


def _wrap_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    # Not recursive: whatever would be compiled inside backward without the monitor still is.
    @torch.compiler.disable(recursive=False)
    def run_monitored_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        started, has_failed = _start_backward(kwargs.get("accumulate_grad", False)), True
        try:
            result = run_backward(roots, *args, **kwargs)
            has_failed = False
            return result
        finally:
            _end_backward(started, roots, has_failed)

    return run_monitored_backward  # type: ignore[no-any-return]


def _wrap_clipping(clip: Callable[..., Any]) -> Callable[..., Any]:
    def clip_monitored(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _tell_all("before_clipping")
        return clip(*args, **kwargs)

    return clip_monitored


def _wrap_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def scale_monitored(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        if (factor := torch_private.current_loss_scale(scaler)) is not None:
            _tell_all("after_scale", factor)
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
    stack.enter_context(torch_private.wrap_backward_engine(_wrap_backward))
    stack.enter_context(torch_private.wrap_gradient_clipping(_wrap_clipping))
    for scaler in set(_with_subclasses(GradScaler)):
        for name, wrap in (("scale", _wrap_scale), ("unscale_", _wrap_unscale), ("step", _wrap_scaler_step)):
            if name in vars(scaler):
                stack.enter_context(wrapped(scaler, name, wrap))


INTERCEPTION: SharedPatch[LoopListener] = SharedPatch(_install)
