"""What an autograd graph holds, and where in a step an exception was raised."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import cache
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from monitor.torch_private import _ENGINE_CODE, _MODULE_CALL_CODE, _STEP_WRAPPER_CODE


def saved_tensors(roots: Iterable[Any]) -> dict[int, list[Tensor]]:
    """What each node still keeps for backward, by the node's number. Nothing is unpacked, so no checkpoint reruns."""
    saved = {}
    for node in _nodes_below(roots):
        if tensors := [each for name in _saved_names(node.__class__) for each in _saved_as(node, name)]:
            saved[node._sequence_nr()] = tensors
    return saved


def reaches(roots: Iterable[Any], leaf_ids: Container[int]) -> bool:
    return any(id(node.variable) in leaf_ids for node in _nodes_below(roots) if hasattr(node, "variable"))


def _nodes_below(roots: Iterable[Any]) -> Iterator[Any]:
    nodes = list({root.grad_fn: None for root in roots if isinstance(root, Tensor) and root.grad_fn is not None})
    known = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in known:
                known.add(earlier)
                nodes.append(earlier)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_as(node: Any, name: str) -> Iterator[Tensor]:
    try:
        slots = getattr(node, name)
    except RuntimeError:  # a list of them that has been released
        return
    for slot in slots if isinstance(slots, tuple) else [slots]:
        if isinstance(data := getattr(slot, "data", None), Tensor):
            yield data
        elif data is not None:
            # A checkpoint keeps its inputs where its hook can find them.
            for cell in getattr(slot.unpack_hook, "__closure__", None) or ():
                kept = (getattr(each, "data", None) for each in getattr(cell.cell_contents, "saved_args", ()))
                yield from (each for each in kept if isinstance(each, Tensor))
                # Or, in torch 2.11, in a node of its own.
                if saver := getattr(getattr(cell.cell_contents, "input_saver", None), "grad_fn", None):
                    yield from _saved_as(saver, "_raw_saved_tensors")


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
