"""Reads a call's tensors, group and peer out of its arguments, as `yaml/distributed_ops.yaml` describes them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from monitor import torch_private
from monitor.config.values import format_ranges
from monitor.resources import read_resource


@dataclass(frozen=True)
class Description:
    op: str
    inputs: str | None = None
    outputs: str | None = None
    peer: str | None = None
    root_only: Literal["inputs", "outputs"] | None = None
    same_output: bool = False
    p2p: bool = False


@functools.cache
def descriptions() -> dict[str, Description]:
    """By operator."""
    return {name: Description(**each) for name, each in read_resource("yaml", "distributed_ops.yaml").items()}


class Operation:
    """A description, bound to the installed torch's schema. Trailing defaults are left out of a call's arguments."""

    def __init__(self, description: Description, schema: Any) -> None:
        self.name, self.root_only = description.op, description.root_only
        self.same_output, self.is_p2p = description.same_output, description.p2p
        positions = {argument.name: position for position, argument in enumerate(schema.arguments)}
        self.group_at: int = positions["process_group"]
        self.inputs_at, self.outputs_at, self.peer_at = (
            None if name is None else positions[name]
            for name in (description.inputs, description.outputs, description.peer)
        )
        self._async_at = positions.get("async_op", len(positions))
        self._returns_handle = bool(schema.returns)

    def asks_for_handle(self, args: Sequence[Any]) -> bool:
        return self._returns_handle and (len(args) <= self._async_at or args[self._async_at])


def tensors_at(args: Sequence[Any], position: int | None) -> list[Tensor]:
    """An argument is a tensor, a list of them, or a list of lists."""
    if position is None:
        return []
    given = args[position]
    if not isinstance(given, list):
        return [given]
    return [tensor for inner in given for tensor in inner] if given and isinstance(given[0], list) else given


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum([torch_private.sparse_bytes(each) if each.is_sparse else each.nbytes for each in tensors])


class Group:
    def __init__(self, group: dist.ProcessGroup) -> None:
        try:
            self.label = f"{group.group_name}:{group.group_desc}"
            self.ranks: Sequence[int] = dist.get_process_group_ranks(group)
        except (KeyError, RuntimeError, ValueError):
            # Made from the class itself, so torch.distributed does not know it.
            self.label, self.ranks = "unregistered", range(group.size())
        self.members = format_ranges(self.ranks)
        self.own_index = group.rank()
        #: One for collectives, on which all members agree, and one for this rank's point-to-point calls.
        self.counters = count(), count()


_groups: WeakKeyDictionary[dist.ProcessGroup, Group] = WeakKeyDictionary()


def group_of(boxed: Any) -> Group:
    group = dist.ProcessGroup.unbox(boxed)
    return _groups.get(group) or _groups.setdefault(group, Group(group))


def restart_counting() -> None:
    _groups.clear()
