"""Which feature rests on which private names, so that a torch without one loses that feature alone."""

from __future__ import annotations

import pkgutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from monitor.patching import wrapped

TESTED_VERSIONS = "2.11, 2.13 and 2.16"


def find(name: str, default: Any = None) -> Any:
    """`name` is like `torch.nn:Module._call_impl`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default


def wrapped_if_there(name: str, wrap: Any) -> AbstractContextManager[None]:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return nullcontext() if find(name) is None else wrapped(find(f"{module}:{owner}"), attribute, wrap)


@dataclass(frozen=True)
class Need:
    #: What follows if one is missing.
    loss: str
    names: tuple[str, ...]

    @cached_property
    def lack(self) -> str:
        """What to tell the user. Empty if this torch has all the names."""
        missing = next((name.replace(":", ".") for name in self.names if find(name) is None), None)
        remedy = f"It works with torch {TESTED_VERSIONS}."
        return f"{self.loss}, as torch {torch.__version__} has no {missing}. {remedy}" if missing else ""


PASSES = Need(
    "forward and backward passes are not followed, so only weights, their gradients and optimizer state are recorded",
    (
        "torch.autograd:_engine_run_backward",
        "torch.autograd.graph:_engine_run_backward",
        "torch.nn:Module._call_impl",
        "torch._C:_current_graph_task_id",
        "torch._C:_autograd._get_sequence_nr",
        "torch._C:_current_autograd_node",
        "torch._C:_is_fwd_grad_enabled",
        "torch._C:_are_functorch_transforms_active",
        "torch._C:_functorch.is_functorch_wrapped_tensor",
        "torch._C:_DisableTorchDispatch",
        "torch._C:DisableTorchFunction",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch._subclasses.fake_tensor:FakeTensor",
    ),
)
CLIPPING = Need(
    "clip_grad_norm_ is not noticed, so the rule clip_before_unscale misses it",
    ("torch.nn.utils.clip_grad:_clip_grads_with_norm_",),
)
COLLECTIVES = Need(
    "collectives are not recorded",
    (
        *PASSES.names,
        "torch._C:_DispatchOperatorHandle.redispatch_boxed",
        "torch._C:DispatchKeySet.raw_repr",
        "torch.library:Library._destroy",
        "torch.distributed:ProcessGroup._start_coalescing",
        "torch.distributed:ProcessGroup._end_coalescing",
        "torch.distributed:_broadcast_coalesced",
    ),
)
TRACES = Need(
    "no step is traced",
    (
        *PASSES.names,
        "torch._C:_len_torch_function_stack",
        "torch._C:_pop_torch_function_stack",
        "torch._C:_push_on_torch_function_stack",
        "torch._C:_len_torch_dispatch_stack",
        "torch._C:_pop_torch_dispatch_stack",
        "torch._C:_push_on_torch_dispatch_stack",
        "torch._dynamo.eval_frame:set_skip_guard_eval_unsafe",
        "torch.utils._device:DeviceContext",
        "torch.utils._python_dispatch:TorchDispatchMode",
    ),
)
MEMORY_COUNTS = Need(
    "memory is not counted by category",
    ("torch._C:_storage_id", "torch._C:_has_storage", "torch.utils._pytree:tree_leaves"),
)
SAVED_TENSORS = Need(
    "the memory of activations is not counted",
    ("torch._C:_autograd.SavedTensor.data", "torch._C:_autograd.SavedTensor.unpack_hook"),
)
ESTIMATES = Need(
    "memory cannot be estimated",
    (
        *TRACES.names,
        *MEMORY_COUNTS.names,
        "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
        "torch.optim.optimizer:_foreach_supported_types",
        "torch.utils._foreach_utils:_foreach_supported_types",
        "torch._C:_select_conv_backend",
        "torch.distributed.tensor._sharding_prop:ShardingPropagator._propagate_tensor_meta_non_cached",
    ),
)
TRACED_PLANS = Need(
    "FSDP2 and tensor parallelism cannot be estimated",
    (
        "torch._C:_distributed_c10d.FakeWork",
        "torch.testing._internal.distributed.fake_pg:FakeStore",
        "torch.distributed.fsdp._fully_shard._fsdp_param:_chunk_with_empty",
        "torch.nn.utils.clip_grad:_get_total_norm",
    ),
)
#: Much of this is first reached inside the script's own compilation, too late to give up.
TAP = Need(
    "activations.compiled is off",
    (
        *PASSES.names,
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
    ),
)
