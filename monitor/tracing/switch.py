"""The mode through which a trace hears of operations, and the places where it must be off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from monitor.torch_private import modes, never_compiled
from monitor.tracing.catalogue import Catalogue, Operation

Handler = Callable[[Operation, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

#: In evaluation these have a fused path, with other bits, which they leave if any function mode is on.
_HAVE_FAST_PATHS = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer


class _Relay:
    def __init__(self, catalogue: Catalogue, handler: Handler) -> None:
        super().__init__()
        self._catalogue, self._handler = catalogue, handler

    @never_compiled
    def _relay(self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if (operation := self._catalogue[function]) is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        return self._handler(operation, function, args, kwargs or {})


class _FunctionMode(_Relay, TorchFunctionMode):
    __torch_function__ = _Relay._relay


class _DispatchMode(_Relay, modes.TorchDispatchMode):
    supports_higher_order_operators = True
    __torch_dispatch__ = _Relay._relay


class Switch:
    """At `level: modules` there is no mode, and this does nothing."""

    def __init__(self, level: str, catalogue: Catalogue, handler: Handler) -> None:
        kind = {"ops": _FunctionMode, "aten": _DispatchMode}.get(level)
        self._mode: Any = kind and kind(catalogue, handler)
        self._is_on = self._is_owed = False
        self._pauses = 0
        self._fast_paths: list[tuple[nn.Module, bool]] = []

    def turn(self, is_on: bool) -> None:
        self._is_on, self._is_owed = is_on, is_on and bool(self._pauses)
        self._place(is_on and not self._pauses)

    def pause(self) -> bool:
        """Returns what `resume` takes."""
        self._pauses += 1
        return self._place(False)

    def resume(self, was_placed: bool) -> None:
        self._pauses -= 1
        if not self._pauses and self._is_on and (was_placed or self._is_owed):
            self.turn(True)

    def lend(self) -> bool:
        """For a backward pass: torch takes a function mode off while it handles a call, and `backward` is one."""
        return not self._pauses and not self._place(True)

    def take_back(self, was_lent: bool) -> None:
        if was_lent:
            self._place(False)

    def enter_module(self, module: nn.Module) -> None:
        if isinstance(module, _HAVE_FAST_PATHS) and not module.training and isinstance(self._mode, _FunctionMode):
            self._fast_paths.append((module, self.pause()))

    def leave_module(self, module: nn.Module) -> None:
        if self._fast_paths and self._fast_paths[-1][0] is module:
            self.resume(self._fast_paths.pop()[1])

    def _place(self, is_on: bool) -> bool:
        return self._mode is not None and modes.place(self._mode, is_on)
