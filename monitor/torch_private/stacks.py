"""What Python's stack tells of where torch is: in which module's call, in backward, or in an optimizer's step."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals

from monitor.torch_private.needs import find

_STEP_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__
_MODULE_CALL_CODE = find("torch.nn:Module._call_impl.__code__")
_ENGINE_CODE = find("torch.autograd.graph:_engine_run_backward.__code__")


def arguments_of_current_call() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For code that runs inside a module's global pre-hook, and is not handed them."""
    frame = sys._getframe(1)
    while frame.f_globals is not vars(module_internals):
        if frame.f_back is None:
            return (), {}
        frame = frame.f_back
    return frame.f_locals["args"], frame.f_locals["kwargs"]


def keywords_of_current_call() -> dict[str, Any]:
    """The keyword arguments of the module call whose global pre-hook is running.

    torch gives them only to hooks on the module itself, and those would be saved and copied with it.
    """
    return arguments_of_current_call()[1]


def is_called_recursively(module: nn.Module) -> bool:
    calls = (frame for frame in _frames() if frame.f_code is _MODULE_CALL_CODE)
    return sum(frame.f_locals["self"] is module for frame in calls) > 1


def is_in_module_call() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL_CODE:
        frame = frame.f_back
    return frame is not None


def modules_in(trace: TracebackType | None) -> list[nn.Module]:
    """Those whose calls an exception has passed through, outermost first."""
    return [frame.f_locals["self"] for frame, _ in walk_tb(trace) if frame.f_code is _MODULE_CALL_CODE]


def is_backward_engine(frame: FrameType) -> bool:
    return frame.f_code is _ENGINE_CODE


def is_in_optimizer_step() -> bool:
    """Whether the wrapper that runs an optimizer's hooks is on this thread's stack."""
    return any(frame.f_code is _STEP_WRAPPER_CODE for frame in _frames())


def is_in_outermost_step() -> bool:
    """Whether just one such wrapper is. A subclass that calls `super().step()` may have two."""
    return sum(frame.f_code is _STEP_WRAPPER_CODE for frame in _frames()) == 1


def is_making_optimizer_state() -> bool:
    """torch.distributed.checkpoint steps an optimizer without state at a rate of 0, before it saves or loads any."""
    return any(frame.f_code.co_name.endswith("init_optim_state") for frame in _frames())


def is_in_functional_call() -> bool:
    """`torch.func.functional_call` puts other tensors in the place of a module's parameters while it runs."""
    return any(frame.f_code.co_name == "functional_call" for frame in _frames())


def is_warming_up_a_graph() -> bool:
    """`reduce-overhead` first runs a graph uncaptured, and raises if anything but its outputs stays allocated."""
    node = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "CUDAWarmupNode", None)
    return node is not None and any(frame.f_code is node.run.__code__ for frame in _frames())


def top_frame_of(thread_id: int) -> FrameType | None:
    with _without_collection():
        return sys._current_frames().get(thread_id)


def stack_of(thread_id: int) -> list[tuple[FrameType, int]]:
    """Frames and lines, outermost first. Where it waits for a GPU's backward thread, that one's follow."""
    with _without_collection():
        tops = sys._current_frames()
    del tops[threading.get_ident()]  # or this frame would hold itself, and with that training's tensors
    stack = list(walk_stack(tops.pop(thread_id)))[::-1] if thread_id in tops else []
    if stack and is_backward_engine(stack[-1][0]):
        tops.pop(threading.main_thread().ident or 0, None)
        # torch starts those threads in C++.
        others = (list(walk_stack(top))[::-1] for top in tops.values())
        stack += next((each for each in others if each[0][0].f_globals is not vars(threading)), [])
    return stack


class Failure(NamedTuple):
    #: `forward`, `backward`, `recompute`, `optimizer` or `outside`.
    phase: str
    #: Those that were running, outermost first.
    modules: list[nn.Module]
    #: Those that the interrupted code has names for.
    tensors: list[Tensor]


def failure_of(error: BaseException, caller: FrameType | None = None) -> Failure:
    """On a device's autograd thread, `caller` is the top of the thread that has started the backward pass."""
    below = [frame for frame, _ in walk_tb(error.__traceback__)]
    frames: list[FrameType] = [frame for frame, _ in walk_stack(below[0])][:0:-1] + below if below else []
    frames[:0] = [frame for frame, _ in walk_stack(caller)][::-1] if caller else []
    codes = [frame.f_code for frame in frames]
    modules = [frame.f_locals["self"] for frame in frames if frame.f_code is _MODULE_CALL_CODE]
    if _ENGINE_CODE in codes:
        phase = "recompute" if modules else "backward"
    else:
        phase = "forward" if modules else "optimizer" if _STEP_WRAPPER_CODE in codes else "outside"
    # Before Python 3.13, reading a frame's locals keeps them alive as long as the frame. The script may yet go on.
    start = next((i for i, code in enumerate(codes) if code in (_ENGINE_CODE, _MODULE_CALL_CODE)), -len(below))
    values = [value for frame in frames[start:] for value in list(frame.f_locals.values())]
    values += [each for value in values if type(value) in (list, tuple) for each in value[:1000]]
    return Failure(phase, modules, [value for value in values if issubclass(type(value), Tensor)])


@contextmanager
def _without_collection() -> Iterator[None]:
    """Before Python 3.12 one can start in `_current_frames`, under a lock, and deadlock (CPython 106883)."""
    is_paused = sys.version_info < (3, 12) and gc.isenabled()
    if is_paused:
        gc.disable()
    try:
        yield
    finally:
        if is_paused:
            gc.enable()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
