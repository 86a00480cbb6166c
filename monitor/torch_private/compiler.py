"""The private names that keep `torch.compile` from noticing the monitor. A torch that lacks one still imports this."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.nn.modules import module as module_internals

from monitor.patching import wrapped
from monitor.torch_private import Function
from monitor.torch_private.needs import find

_HOOK_TABLES = "_global_forward_pre_hooks", "_global_forward_hooks"
_mode_under = find("torch._C:_get_dispatch_mode")
_keys = find("torch._C:_TorchDispatchModeKey")
_TRACING_KEYS = [getattr(_keys, name) for name in ("FAKE", "PROXY") if hasattr(_keys, name)]


def is_autograd_compiled() -> bool:
    """Whether a backward pass that began now would be traced, with every hook on its nodes."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def is_only_traced() -> bool:
    """Under `make_fx` or fake tensors, a pass trains nothing, and the model may hold stand-ins for its parameters."""
    return _mode_under is not None and any(_mode_under(key) is not None for key in _TRACING_KEYS)


def only_inlined(function: Function) -> Function:
    """The compiler follows calls of the function, but starts no graph at it. What it calls is still compiled."""
    frames = find("torch._C:_dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


def unguard_global_hooks(*ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Keeps graphs valid when these hooks, which add nothing to them, are removed or registered again."""

    def is_on_hooks(guard: Any) -> bool:
        return any(f".{table}" in guard.name for table in _HOOK_TABLES)

    def wrap(build: Callable[..., Any]) -> Callable[..., Any]:
        def build_without_ours(manager: Any, guards: list[Any], *args: Any, **kwargs: Any) -> Any:
            if all(hook in ours for table in _HOOK_TABLES for hook in getattr(module_internals, table).values()):
                guards = [guard for guard in guards if not is_on_hooks(guard)]
            return build(manager, guards, *args, **kwargs)

        return build_without_ours

    builder = find("torch._dynamo.guards:CheckFunctionManager")
    return wrapped(builder, "build_guards", wrap) if hasattr(builder, "build_guards") else nullcontext()


@contextmanager
def allow_strict_export() -> Iterator[None]:
    """Under any global hook, `torch.export` starts at the call of its own wrapper, and then refuses to follow it."""
    with ExitStack() as stack:
        wrapper = find("torch._dynamo.functional_export:ModuleToTrace")
        if wrapper is not None and "__call__" not in vars(wrapper):
            wrapper.__call__ = wrapper.forward
            stack.callback(delattr, wrapper, "__call__")
        yield
