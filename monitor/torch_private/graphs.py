"""What an autograd graph holds."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor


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
