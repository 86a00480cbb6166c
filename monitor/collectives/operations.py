"""Reads a call's tensors, group and peer out of its arguments, as `yaml/distributed_ops.yaml` describes them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

from monitor import torch_private
from monitor.ranges import format_ranges
from monitor.resources import read_resource


class Symbolic(Exception):
    """The call is only being traced, and communicates nothing."""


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
        self.unbox_group = dist.ProcessGroup.unbox
        self.group_at: int = positions["process_group"]
        self.inputs_at, self.outputs_at, self.peer_at = (
            None if name is None else positions[name]
            for name in (description.inputs, description.outputs, description.peer)
        )
        self._async_at = positions.get("async_op", len(positions))
        self._returns_handle = bool(schema.returns)

    def asks_for_handle(self, args: Sequence[Any]) -> bool:
        return self._returns_handle and (len(args) <= self._async_at or args[self._async_at])


def tensors_and_bytes(args: Sequence[Any], position: int | None) -> tuple[Sequence[Tensor], int]:
    """An argument is a tensor, a list of them, or a list of lists."""
    if position is None:
        return (), 0
    tensors, size = args[position], 0
    if type(tensors) is not list:
        tensors = [tensors]
    elif tensors and type(tensors[0]) is list:
        tensors = list(chain.from_iterable(tensors))
    # A fake tensor that has come this far passes for a meta tensor.
    if tensors and tensors[0].is_meta:
        raise Symbolic
    for tensor in tensors:
        try:
            size += tensor.nbytes
        except RuntimeError:
            size += torch_private.sparse_bytes(tensor)
    return tensors, size


class Group:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._ref = weakref.ref(group, functools.partial(GROUPS.pop, id(group)))
        try:
            self.label = f"{group.group_name}:{group.group_desc}"
            self.ranks: Sequence[int] = dist.get_process_group_ranks(group)
        except (KeyError, RuntimeError, ValueError):
            # Made from the class itself, so torch.distributed does not know it.
            self.label, self.ranks = "unregistered", range(group.size())
        self.members = format_ranges(self.ranks)
        self.is_whole_job = dist.is_initialized() and len(self.ranks) == dist.get_world_size()
        self.own_index = group.rank()
        #: One for collectives, on which all members agree, and one for this rank's point-to-point calls.
        self.counters = count(), count()


#: By the id of the process group.
GROUPS: dict[int, Group] = {}


def restart_counting() -> None:
    GROUPS.clear()
