"""Pairs the start of each module call with its end, whatever hooks or exceptions come between."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Container
from functools import partial
from typing import Any, Generic, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from monitor import torch_private
from monitor.torch_private import stacks


class OpenCall:
    __slots__ = ("late_hook", "module")

    module: nn.Module
    late_hook: RemovableHandle | None


CallType = TypeVar("CallType", bound=OpenCall)


class _Running(threading.local, Generic[CallType]):
    def __init__(self) -> None:
        self.calls: list[CallType] = []


class _LateHook(partial[None]):
    def __reduce__(self) -> Any:
        """Ctrl-C leaves it on its module, which may then be saved. It loads as a call that does nothing."""
        return partial, (sys.audit, "trainermon")


class CallStack(ABC, Generic[CallType]):
    """A listener of the global hooks. A subclass pushes a call in `enter`, and pops it in `_end_call`."""

    #: The ids of the modules to follow.
    _watched: Container[int]

    def __init__(self) -> None:
        self.is_listening = False
        self._running: _Running[CallType] = _Running()

    @abstractmethod
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def exit(self, module: nn.Module, output: Any) -> None:
        calls = self._running.calls
        if not calls or id(module) not in self._watched:
            return
        if calls[-1].module is not module:
            depth = max((i for i, call in enumerate(calls) if call.module is module), default=None)
            if depth is None:
                return
            self._unwind(calls, depth + 1)
        # After an exception the output is None, and the module's own hooks do not run.
        if calls[-1].late_hook is None or output is None:
            self._end_call(calls, output)

    @abstractmethod
    def _end_call(self, calls: list[CallType], output: Any) -> None: ...

    def _end_after_own_hooks(self, call: CallType) -> None:
        """A global hook runs before a module's own, which may replace the output. This one runs last."""
        call.late_hook = call.module.register_forward_hook(_LateHook(self._after_own_hooks, call))

    @torch_private.never_compiled
    def _after_own_hooks(self, call: CallType, module: nn.Module, args: Any, output: Any) -> None:
        calls = self._running.calls
        if calls and calls[-1] is call:
            self._end_call(calls, output)

    def _unwind_if_interrupted(self, calls: list[CallType]) -> None:
        """For when the outermost module is entered again. A KeyboardInterrupt runs no hook on its way out."""
        if not stacks.is_called_recursively(calls[0].module):
            self._unwind(calls, 0)

    def _unwind(self, calls: list[CallType], depth: int) -> None:
        while len(calls) > depth:
            if (late_hook := calls.pop().late_hook) is not None:
                late_hook.remove()
