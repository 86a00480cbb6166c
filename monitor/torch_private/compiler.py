"""The private names that keep `torch.compile` from noticing the monitor. A torch that lacks one still imports this."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules import module as module_internals

from monitor.patching import wrapped
from monitor.torch_private import Function

_HOOK_TABLES = "_global_forward_pre_hooks", "_global_forward_hooks"
#: What `tracing` uses. Much of it is first reached inside the script's own compilation, too late to give up.
_TRACING_NAMES = (
    "torch:Tag.flexible_layout",
    "torch._dynamo:reset_code_caches",
    "torch._dynamo.config:optimize_ddp",
    "torch._dynamo.comptime:comptime",
    "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.output_graph:OutputGraph.current_tracer",
    "torch._dynamo.variables:ConstantVariable.create",
    "torch._dynamo.variables:LazyVariableTracker.is_realized",
    "torch._dynamo.variables:LazyVariableTracker.peek_value",
    "torch._dynamo.variables:VariableTracker.python_type",
    "torch._higher_order_ops.effects:_EffectType.ORDERED",
    "torch._higher_order_ops.effects:_register_effectful_op",
    "torch._higher_order_ops.effects:with_effects.python_key_table",
    "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "torch.utils._pytree:tree_leaves",
    "torch.utils.checkpoint:_CachedTorchDispatchMode",
    "torch.utils.checkpoint:_CachingTorchDispatchMode",
)


def missing_names() -> list[str]:
    """Those that `tracing` needs and this torch lacks."""
    return [name.replace(":", ".") for name in _TRACING_NAMES if _find(name) is None]


def only_inlined(function: Function) -> Function:
    """The compiler follows calls of the function, but starts no graph at it. What it calls is still compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    else:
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

    builder = _find("torch._dynamo.guards:CheckFunctionManager")
    return wrapped(builder, "build_guards", wrap) if hasattr(builder, "build_guards") else nullcontext()


@contextmanager
def allow_strict_export() -> Iterator[None]:
    """Under any global hook, `torch.export` starts at the call of its own wrapper, and then refuses to follow it."""
    with ExitStack() as stack:
        wrapper = _find("torch._dynamo.functional_export:ModuleToTrace")
        if wrapper is not None and "__call__" not in vars(wrapper):
            wrapper.__call__ = wrapper.forward
            stack.callback(delattr, wrapper, "__call__")
        yield


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
