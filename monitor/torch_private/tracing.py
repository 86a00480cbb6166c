"""The private names that put an operator into compiled graphs. Import it only if `needs.TAP` lacks none."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker
from torch._higher_order_ops import effects
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from monitor.patching import wrapped
from monitor.torch_private import Wrap

_CHECKPOINTS = "tag_activation_checkpoint", "wrap_activation_checkpoint"


def wrap_module_calls(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps what runs a module together with its hooks."""
    return wrapped(nn.Module, "_call_impl", wrap)


def drop_graphs() -> None:
    """Unlike `torch.compiler.reset`, this keeps the script's callbacks and its CUDA graphs' memory."""
    torch._dynamo.reset_code_caches()


def define_observer(library: torch.library.Library, schema: str, kernel: Callable[..., None]) -> Any:
    """An operator with no result, which the compiler still neither removes nor reorders."""
    # Any layout will do, which saves a copy.
    name = library.define(schema, tags=[torch.Tag.flexible_layout])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"{library.ns}::{name}", lambda *args: None, lib=library)
    operator = getattr(getattr(torch.ops, library.ns), name).default
    effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    return operator


@contextmanager
def allow_effects_in_selective_checkpoints() -> Iterator[None]:
    """Around a graph that `aot_eager` runs, such a checkpoint would raise at the first operator with an effect."""
    rules: dict[Any, Any] = effects.with_effects.python_key_table
    with ExitStack() as stack:
        for mode in {_CachingTorchDispatchMode, _CachedTorchDispatchMode} - rules.keys():
            rules[mode] = lambda _, *args, **kwargs: effects.with_effects(*args, **kwargs)
            stack.callback(rules.pop, mode)
        yield


@contextmanager
def whole_graphs_under_ddp() -> Iterator[None]:
    """Where the compiler cuts a graph at DDP's buckets, it takes an effect's token for a piece's first output."""
    config = torch._dynamo.config
    before = config.optimize_ddp
    if before in (True, "ddp_optimizer"):
        config.optimize_ddp = False
    try:
        yield
    finally:
        config.optimize_ddp = before


def is_plain(tensor: Tensor) -> bool:
    """Also of a tensor that is being traced. A subclass would need a rule of its own for a new operator."""
    return tensor.layout == torch.strided and not (tensor.is_nested or is_traceable_wrapper_subclass(tensor))


def is_whole_view(view: Tensor, base: Tensor) -> bool:
    """Adds no guard on sizes that are dynamic."""
    is_expanded = any(statically_known_true(stride == 0) for stride in view.stride())
    return statically_known_true(view.numel() == base.numel()) and not is_expanded


def enclosing_operator() -> str:
    """While tracing: the operator, such as `cond`, whose body this is. Of those, only checkpoints allow effects."""
    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if (name := str(getattr(tracer.source_target, "__name__", tracer.source_target))) not in _CHECKPOINTS:
            return name
        tracer = tracer.parent
    return ""


def is_tensorless(*, value: Any) -> bool:
    """Asks the compiler itself. Traced code would tie the graph to a file's name, or break it at an odd type.

    The value must come by keyword all the way here, as torch 2.11 guards on the first positional argument of any call.
    """
    answer = False
    comptime(_answer_tensorless)
    return answer


def _answer_tensorless(context: Any) -> None:
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    variables["answer"] = ConstantVariable.create(not _may_be_or_hold_tensor(variables["value"]))


def _may_be_or_hold_tensor(variable: Any) -> bool:
    # Asking `isinstance` would read it, and add a guard.
    if issubclass(type(variable), LazyVariableTracker) and not variable.is_realized():
        value = variable.peek_value()
        return _is_searched(type(value)) and any(_is_searched(type(leaf)) for leaf in tree_leaves(value))
    try:
        return _is_searched(variable.python_type())
    except NotImplementedError:
        return False


def _is_searched(kind: type) -> bool:
    return issubclass(kind, Tensor | list | tuple | Mapping) or dataclasses.is_dataclass(kind)
