"""One pair of process-wide module hooks, shared by all monitors.

Hooks on the modules themselves would be saved and copied with them, break `torch.jit.script`, and
turn off the transformer layers' evaluation fast path, which changes results. Global hooks leave
nothing on a model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from monitor import torch_private
from monitor.patching import SharedPatch
from monitor.torch_private import compiler, needs


class CallListener(Protocol):
    is_listening: bool

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def exit(self, module: nn.Module, output: Any) -> None: ...


class GlobalHooks:
    """Installed only while some listener is listening."""

    def __init__(self) -> None:
        #: Once torch.compile has traced the hooks, removing them would make it compile again.
        self.were_traced = False
        self.listeners: tuple[CallListener, ...] = ()
        self._patch: SharedPatch[CallListener] = SharedPatch(self._prepare)
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    @contextmanager
    def joined(self, listener: CallListener) -> Iterator[None]:
        try:
            with self._patch.joined(listener):
                yield
        finally:
            self.were_traced &= bool(self._patch.members)
            self.update()

    def update(self) -> None:
        """Call after changing a listener's `is_listening`."""
        self.listeners = tuple(member for member in self._patch.members if member.is_listening)
        if not (self.listeners or self.were_traced):
            while self._handles:
                self._handles.pop().remove()
        elif not (self._handles or needs.PASSES.lack):
            self._handles = [
                register_module_forward_pre_hook(_before_forward),
                register_module_forward_hook(_after_forward, always_call=True),
            ]

    def _prepare(self, stack: ExitStack) -> None:
        stack.enter_context(torch_private.hide_global_hooks(_before_forward, _after_forward))
        stack.enter_context(compiler.unguard_global_hooks(_before_forward, _after_forward))
        stack.enter_context(compiler.allow_strict_export())


GLOBAL_HOOKS = GlobalHooks()


# The outermost module of a compiled call runs its hooks outside the graph, so its output can be measured.
@compiler.only_inlined
def _before_forward(module: nn.Module, args: tuple[Any, ...]) -> None:
    if is_compiling():
        _mark_traced()
    else:
        _enter(module, args)


@compiler.only_inlined
def _after_forward(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not is_compiling():
        _exit(module, output)


@torch.compiler.assume_constant_result
def _mark_traced() -> None:
    """Runs while tracing, and leaves nothing in the graph."""
    GLOBAL_HOOKS.were_traced = True


# Between the graphs of a compiled model, torch.compile would otherwise compile the monitor's own code.
@torch_private.never_compiled
def _enter(module: nn.Module, args: tuple[Any, ...]) -> None:
    for listener in GLOBAL_HOOKS.listeners:
        listener.enter(module, args)


@torch_private.never_compiled
def _exit(module: nn.Module, output: Any) -> None:
    for listener in GLOBAL_HOOKS.listeners:
        listener.exit(module, output)
