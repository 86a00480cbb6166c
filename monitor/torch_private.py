"""Every private name of torch that the monitor relies on. tests/test_torch_private.py pins each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals
from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from monitor.patching import wrapped

Wrap = Callable[[Any], Any]

#: The attributes under which torch's wrappers keep the module that they wrap.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_STEP_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__

#: The running backward pass. -1 outside one; nested passes have larger numbers.
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
#: The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
is_in_function_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Rises with each in-place operation, except those made through `.data`."""
    return tensor._version


def gradient_marks(parameters: list[nn.Parameter]) -> list[tuple[int, int] | None]:
    """For each parameter, a value that changes when its gradient is replaced or written to."""
    return [None if (grad := p.grad) is None else (id(grad), grad._version) for p in parameters]


def is_in_custom_function() -> bool:
    """Tells the first pass of a reentrant checkpoint from `no_grad`: only it turns off forward AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides torch operations from autograd and from modes.

    Selective checkpointing counts the operations that it sees, and gives wrong gradients if the
    first pass has more of them than the second.
    """
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The live mapping, with the duplicates that `named_children` drops."""
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def keywords_of_current_call() -> dict[str, Any]:
    """The keyword arguments of the module call whose global pre-hook is running.

    torch gives them only to hooks on the module itself, and those would be saved and copied with it.
    """
    frame = next(frame for frame in _frames() if frame.f_globals is vars(module_internals))
    keywords: dict[str, Any] = frame.f_locals["kwargs"]
    return keywords


def is_called_recursively(module: nn.Module) -> bool:
    calls = (frame for frame in _frames() if frame.f_code is nn.Module._call_impl.__code__)
    return sum(frame.f_locals["self"] is module for frame in calls) > 1


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def wrap_backward_engine(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps what `backward` and `grad` both call, however early those two were imported."""
    return wrapped(torch.autograd, "_engine_run_backward", wrap)


def wrap_gradient_clipping(wrap: Wrap) -> AbstractContextManager[None]:
    """Wraps the second half of `clip_grad_norm_`, which scales the gradients."""
    return wrapped(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", wrap)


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

    return wrapped(module_internals, "_has_any_global_hook", lambda _: has_other_hooks)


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


def is_in_optimizer_step() -> bool:
    """Whether the wrapper that runs an optimizer's hooks is on this thread's stack."""
    return any(frame.f_code is _STEP_WRAPPER_CODE for frame in _frames())
