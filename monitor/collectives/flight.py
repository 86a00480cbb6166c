"""One call of a collective, from its start until its outputs are valid."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from monitor import torch_private
from monitor.collectives.operations import GROUPS, Group, Operation, tensors_and_bytes
from monitor.notes import Notes
from monitor.records import Collective
from monitor.torch_private import distributed, stacks

_PYTHON_API = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "__dict__", None)


class CollectiveListener(Protocol):
    """Only `follow` may raise, unless the monitor is strict."""

    notes: Notes

    def follow(self, flight: Flight, caller: FrameType | None) -> None:
        """Called before the collective starts. To hear more of it, add to `flight.followers`."""

    def land(self, record: Collective, key_ids: Sequence[int], outputs: Sequence[Tensor | None]) -> None:
        """Called if there are keys to measure under, or the call's step has ended. Among the outputs, None
        stands for one that training has already let go.
        """

    def abandon(self, record: Collective) -> None:
        """The script has dropped the handle without waiting on it."""


class Flight:
    __slots__ = (
        "after_wait", "bytes", "followers", "group", "inputs", "is_blocking", "is_comm_hooks", "is_reducer",
        "is_scripts", "is_withheld", "operation", "outputs", "peer", "seq", "strong_handle", "weak_handle",
        "weak_outputs", "weak_tensors",
    )  # fmt: skip

    #: Known once there is a `strong_handle`. DDP then waits for the call's future.
    is_comm_hooks: bool
    weak_handle: weakref.ref[Any]
    #: Those through which `wait_tensor` can find the call.
    weak_tensors: Sequence[weakref.ref[Tensor]]

    def __init__(self, operation: Operation, args: Sequence[Any], caller: FrameType | None) -> None:
        """Raises `Symbolic`."""
        self.operation = operation
        self.followers: tuple[tuple[CollectiveListener, Collective, Sequence[int]], ...] = ()
        self.is_blocking = not operation.asks_for_handle(args)
        #: Must not raise, unless the monitor is strict.
        self.after_wait: Callable[[], None] | None = None
        # Tensors are held only while the handle lives, which holds them anyway.
        self.inputs, self.bytes = tensors_and_bytes(args, operation.inputs_at)
        self.outputs = self.inputs
        if operation.outputs_at != operation.inputs_at:
            self.outputs, output_bytes = tensors_and_bytes(args, operation.outputs_at)
            self.bytes = max(self.bytes, output_bytes)
        #: In place of `outputs`, once the handle is gone from Python.
        self.weak_outputs: Sequence[weakref.ref[Tensor]] = ()
        #: Only for an all_reduce in backward, and only until backward ends.
        self.strong_handle: Any = None
        unboxed = operation.unbox_group(args[operation.group_at])
        self.group = group = GROUPS.get(id(unboxed)) or GROUPS.setdefault(id(unboxed), Group(unboxed))
        self.seq = next(group.counters[operation.is_p2p])
        self.peer = -1
        if operation.peer_at is not None:
            self.peer = group.ranks[index := args[operation.peer_at]]
            if operation.root_only and index != group.own_index:
                setattr(self, operation.root_only, ())
        #: The script got the handle from torch.distributed.
        self.is_scripts = caller is not None and caller.f_globals is _PYTHON_API
        #: The script has no handle to wait on.
        self.is_withheld = not self.is_blocking and self.is_scripts and distributed.withholds_handle(caller)
        #: DDP's reducer made the call, and waits for it in C++. On a GPU it does so from a thread without frames.
        self.is_reducer = (
            not self.is_scripts
            and (caller is None or stacks.is_backward_engine(caller))
            and operation.name == "all_reduce"
            and torch_private.graph_task_id() >= 0
        )

    def add_blocked(self, seconds: float) -> None:
        for _, record, _ in self.followers:
            record.seconds += seconds

    def land(self, seconds_blocked: float = 0.0) -> None:
        if self.after_wait is not None:
            self.after_wait()
        outputs: Sequence[Tensor | None] = self.outputs if self.outputs else [ref() for ref in self.weak_outputs]
        followers, self.followers = self.followers, ()
        self.inputs = self.outputs = ()
        self.strong_handle = None
        for listener, record, key_ids in followers:
            record.seconds += seconds_blocked
            record.observed = True
            if key_ids or record.step is not None:
                listener.land(record, key_ids, outputs)
