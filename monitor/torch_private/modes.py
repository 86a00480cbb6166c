"""torch's stacks of function modes and dispatch modes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from monitor.torch_private import frame_above, without_function_modes
from monitor.torch_private.needs import find, wrapped_if_there

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", object)

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "without_function_modes"]

Mode = TorchFunctionMode | TorchDispatchMode
_OPERATORS = vars(torch._ops)
_DYNAMO_WRAPPERS = "torch._compile", "torch._dynamo.eval_frame"
#: The modules whose frames lie between a call and the mode that hears of it.
RELAYS = *_DYNAMO_WRAPPERS, "torch._ops", "torch._tensor", "torch.overrides"


class _Stack(NamedTuple):
    size: Callable[[], int]
    pop: Callable[[], Any]
    push: Callable[[Any], None]


def _stack_of(kind: str, *arguments_of_pop: Any) -> _Stack:
    size, pop, push = (find(f"torch._C:_{verb}_torch_{kind}_stack") for verb in ("len", "pop", "push_on"))
    return _Stack(size, lambda: pop(*arguments_of_pop), push)


_FUNCTION_MODES, _DISPATCH_MODES = _stack_of("function"), _stack_of("dispatch", None)


def place(mode: Mode, is_on: bool) -> bool:
    """Puts a mode under all others of this thread, or takes it out. Returns whether it was there.

    From there it sees what really runs, and the script can enter and leave its own modes above it. Only that of
    `set_default_device` insists on being lower.
    """
    stack = _FUNCTION_MODES if isinstance(mode, TorchFunctionMode) else _DISPATCH_MODES
    before = [stack.pop() for _ in range(stack.size())][::-1]
    after = [each for each in before if each is not mode]
    if is_on:
        has_default_device = (
            _device.CURRENT_DEVICE is not None and after and isinstance(after[0], _device.DeviceContext)
        )
        after.insert(1 if has_default_device else 0, mode)
    for each in after:
        stack.push(each)
    return any(each is mode for each in before)


def caller_beyond_trace(frame: FrameType) -> FrameType | None:
    """A trace's dispatch mode calls each operator again from Python. Any other caller is returned as it is."""
    if frame.f_globals is not _OPERATORS or not _module_of(frame.f_back).startswith("monitor.tracing."):
        return frame
    caller = frame.f_back
    while caller is not None and _module_of(caller).startswith(("monitor.tracing.", "torch._ops", *_DYNAMO_WRAPPERS)):
        caller = caller.f_back
    return caller


def _module_of(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def around_compiled_calls(enter: Callable[[], object], leave: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Calls `leave(enter())` around each call of what `torch.compile` has returned, outside its guards."""
    entered: dict[object, object] = {}

    def wrap(set_stance: Callable[[bool], bool]) -> Callable[[bool], bool]:
        # The wrapper of a compiled function calls this once on its way in, and once on its way out.
        def set_stance_monitored(value: bool) -> bool:
            if (frame := frame_above(1)) in entered:
                leave(entered.pop(frame))
            elif "callback" in frame.f_code.co_freevars:
                entered[frame] = enter()
            return set_stance(value)

        return set_stance_monitored

    return wrapped_if_there("torch._dynamo.eval_frame:set_skip_guard_eval_unsafe", wrap)


def qualified_name(operator: OpOverload | OpOverloadPacket) -> tuple[str, str]:
    """Its namespace, and its name without an overload."""
    packet = operator.overloadpacket if isinstance(operator, OpOverload) else operator
    namespace, _, name = packet._qualified_op_name.partition("::")
    return namespace, name


def named_arguments(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were left out have their defaults."""
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


def written_positions(operator: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]
