"""This package holds every private name of torch that the monitor relies on. tests/test_torch_private.py pins each.

A name that is missing has a stand-in here, and `needs` tells which feature must then stay off.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals
from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from monitor.patching import wrapped
from monitor.torch_private import stacks
from monitor.torch_private.needs import find, wrapped_if_there

Wrap = Callable[[Any], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

#: The attributes under which torch's, Fabric's and TorchRec's wrappers keep the module that they wrap.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (
    COMPILED_CHILD,
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_dmp_wrapped_module",
)
#: The name under which FSDP1 puts its flat parameter on the wrapped module.
FLAT_PARAMETER = "_flat_param"

_FAKE_TENSOR = find("torch._subclasses.fake_tensor:FakeTensor")
_without_dispatch = find("torch._C:_DisableTorchDispatch", nullcontext)
_without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
#: Under it, a tensor's attributes cost what they do without a function mode.
without_function_modes: Callable[[], AbstractContextManager[None]] = find("torch._C:DisableTorchFunction", nullcontext)

#: The running backward pass. -1 outside one; nested passes have larger numbers.
graph_task_id: Callable[[], int] = find("torch._C:_current_graph_task_id", lambda: -1)
#: The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = find("torch._C:_autograd._get_sequence_nr", int)
#: The autograd node that this thread is running, or whose hooks it is running.
current_node: Callable[[], Any] = find("torch._C:_current_autograd_node", lambda: None)
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
#: True in a test if the module has any of its own.
forward_hooks: Callable[[nn.Module], object] = operator.attrgetter("_forward_hooks")
frame_above: Callable[[int], FrameType] = sys._getframe
is_in_function_transform: Callable[[], bool] = find("torch._C:_are_functorch_transforms_active", bool)
#: These two are missing from a build without CUDA. The public ones take ten times as long.
current_raw_stream: Callable[[int], int] = find("torch._C:_cuda_getCurrentRawStream", int)
current_cuda_device: Callable[[], int] = find("torch._C:_cuda_getDevice", int)
is_transformed: Callable[[Tensor], bool] = find("torch._C:_functorch.is_functorch_wrapped_tensor", lambda _: False)
#: As `is_grads_batched` makes gradients, by an older vmap than that of torch.func.
is_batched: Callable[[Tensor], bool] = find("torch._C:_functorch.is_legacy_batchedtensor", lambda _: False)
#: Autograd gives such a tensor, which has no memory, for the slope of `sgn` and for a constant's tangent.
is_only_zeros: Callable[[Tensor], bool] = find("torch:Tensor._is_zerotensor", lambda _: False)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` for hooks that run hundreds of times a step: it marks the code, and wraps nothing."""
    frames = find("torch._C:_dynamo.eval_frame")
    if not hasattr(frames, "set_code_exec_strategy"):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def reusable_hook(hook: Callable[[Tensor | None], None]) -> tuple[Callable[[Any], None], Callable[[], None]]:
    """One function puts the hook on a node's first output, at a tenth of the cost of `register_prehook`.

    The other takes it off all nodes.
    """
    with unobserved(), torch.inference_mode(False):
        carrier = torch.empty(0, device="cpu")
    hooks: dict[int, Any] = {0: hook}
    carrier._backward_hooks = hooks
    return operator.methodcaller("_register_hook_dict", carrier), hooks.clear


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def version(tensor: Tensor) -> int:
    """Rises with each in-place operation, except those made through `.data`."""
    return tensor._version


def write_mark(tensor: Tensor | None) -> tuple[int, int] | None:
    """Changes when the tensor is replaced or written to."""
    return None if tensor is None else (id(tensor), tensor._version)


def is_replaced(then: Any, now: Any) -> bool:
    """Whether two results of `write_mark` are of different tensors."""
    return isinstance(then, tuple) and isinstance(now, tuple) and then[0] != now[0]


def gradient_write_marks(parameters: list[nn.Parameter]) -> list[Hashable]:
    """`write_mark` of each one's gradient, without a call for each."""
    return [None if (gradient := each.grad) is None else (id(gradient), gradient._version) for each in parameters]


def after_backward_nodes(callback: Callable[[], None]) -> None:
    """Runs once the running backward pass has no node left, after the callbacks that were queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_custom_function() -> bool:
    """Tells the first pass of a reentrant checkpoint from `no_grad`: only it turns off forward AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def hidden_from_modes() -> Iterator[None]:
    """As `unobserved`, but tensor subclasses still do their own dispatch, and autograd stays as it is."""
    with _without_dispatch_modes():
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides torch operations from autograd and from modes.

    Selective checkpointing counts the operations that it sees, and gives wrong gradients if the
    first pass has more of them than the second.
    """
    with _without_dispatch(), without_function_modes(), torch.no_grad():
        yield


class _ScriptedSlots(Mapping[str, Any]):
    """What TorchScript has in place of a module's dicts lacks `get` and iteration."""

    def __init__(self, slots: Any) -> None:
        self._slots = slots

    def __getitem__(self, key: str) -> Any:
        return self._slots[key]

    def __iter__(self) -> Iterator[str]:
        yield from self._slots.keys()

    def __len__(self) -> int:
        return len(self._slots)


def _as_mapping(slots: Any) -> Mapping[str, Any]:
    return slots if isinstance(slots, dict) else _ScriptedSlots(slots)


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The live mapping, with the duplicates that `named_children` drops."""
    return _as_mapping(module._modules)


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return _as_mapping(module._parameters)


def peek_at(module: nn.Module, name: str) -> Any:
    """What it holds under that name. `getattr` would run a parametrization, or make ZeRO-3 gather from all ranks."""
    held = next((each for each in (module._parameters, module._buffers, vars(module)) if name in each), {})
    return _as_mapping(held).get(name)


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return _as_mapping(module._buffers)


def is_constructed(module: nn.Module) -> bool:
    """False for one whose constructor has raised, or is still to call `super().__init__`."""
    return "_modules" in vars(module)


def module_compiled_by(wrapper: nn.Module) -> nn.Module | None:
    """None unless it is `torch.compile`'s wrapper. A scripted module has no dict of children."""
    children = vars(wrapper).get("_modules")
    return children.get(COMPILED_CHILD) if isinstance(children, dict) else None


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def wrap_backward_engine(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps what `backward` and `grad` both call, however early those two were imported."""
    return wrapped(torch.autograd, "_engine_run_backward", wrap)


def wrap_gradient_clipping(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps the second half of `clip_grad_norm_`, which scales the gradients."""
    return wrapped_if_there("torch.nn.utils.clip_grad:_clip_grads_with_norm_", wrap)


def hide_global_hooks(*ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Keeps `torch.compile(module)` from warning about hooks that already allow for its wrapper."""
    tables = [
        module_internals._global_forward_pre_hooks,
        module_internals._global_forward_hooks,
        module_internals._global_backward_pre_hooks,
        module_internals._global_backward_hooks,
    ]

    def has_other_hooks() -> bool:
        return any(hook not in ours for table in tables for hook in table.values())

    return wrapped_if_there("torch.nn.modules.module:_has_any_global_hook", lambda _: has_other_hooks)


def file_writer_of(writer: SummaryWriter) -> FileWriter:
    """The one way to put many values in one event."""
    file_writer: FileWriter = writer._get_file_writer()
    return file_writer


def jagged_values(tensor: Tensor) -> Tensor:
    """`values()` without going through the subclass's dispatch."""
    values: Tensor = tensor._values  # type: ignore[assignment]
    return values


def current_loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Still on its device. `get_scale()` would wait for it."""
    return getattr(scaler, "_scale", None) if scaler.is_enabled() else None


def takes_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def runs_step_hooks(optimizer: Any) -> bool:
    """`Optimizer.__init__` sees to that, and many wrappers leave it out."""
    return takes_step_hooks(optimizer) and getattr(type(optimizer).step, "hooked", False)


def is_hook_of(handle: Any, tensor: Tensor) -> bool:
    return (table := handle.hooks_dict_ref()) is not None and table is tensor._backward_hooks


def run_hook_last(handle: Any) -> None:
    """For an optimizer's hook. Does nothing within a step, where torch may be going through the table."""
    table: Any = handle.hooks_dict_ref() or {}
    if handle.id in table and next(reversed(table)) != handle.id and not stacks.is_in_optimizer_step():
        table.move_to_end(handle.id)


def is_symbolic(tensor: Tensor) -> bool:
    """It has no values, as while torch.compile traces."""
    return tensor.is_meta or type(tensor) is _FAKE_TENSOR


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor too, which `values()` refuses until it is coalesced."""
    return tensor._values() if tensor.is_sparse else tensor


def sparse_bytes(tensor: Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes


def as_distributed(tensor: Tensor) -> tuple[Tensor, Any, tuple[Any, ...]] | None:
    """A DTensor's local tensor, mesh and placements. `to_local()` would add to the graph."""
    spec: Any = getattr(tensor, "_spec", None)
    local = None if spec is None else getattr(tensor, "_local_tensor", None)
    return None if local is None else (local, spec.mesh, spec.placements)


def local_values(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def as_master_weight(tensor: Any) -> Tensor | None:
    """torchao trains in float8 or int8 by wrapping each weight, which keeps its own values, shape and type inside."""
    if not (type(tensor).__module__.startswith("torchao.") and hasattr(tensor, "__tensor_flatten__")):
        return None
    inner: Tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else None


def as_awaited(tensor: Any) -> tuple[Tensor, bool] | None:
    """The memory of a functional collective's result, and whether it has been waited for."""
    return (tensor.elem, tensor.completed) if hasattr(type(tensor), "_get_acs_underlying_tensor") else None
