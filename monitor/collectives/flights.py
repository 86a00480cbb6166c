"""Follows each collective until its outputs are valid. It never waits, and holds nothing that training has let go.

A call lands in one of four ways: at once, if the backend returns no handle; in the handle's `wait()`; in
`wait_tensor`, for a functional collective; or at the end of backward, for DDP's reducer, which waits in C++.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from monitor import torch_private
from monitor.collectives.operations import Group, Operation, bytes_of, group_of, tensors_at

_PYTHON_API = "torch.distributed.distributed_c10d"
#: Calls on one storage that C++ has long since waited for must not pile up where no step ends.
MAX_CALLS_ON_A_STORAGE = 256


class Issue:
    """A collective that is about to start."""

    __slots__ = ("bytes", "caller", "group", "inputs", "is_reducer", "operation", "outputs", "peer", "seq")

    def __init__(self, operation: Operation, args: Sequence[Any], caller: FrameType | None) -> None:
        self.operation, self.caller = operation, caller
        self.group: Group = group_of(args[operation.group_at])
        self.seq = next(self.group.counters[operation.is_p2p])
        self.inputs = self.outputs = tensors_at(args, operation.inputs_at)
        self.bytes = bytes_of(self.inputs)
        if operation.outputs_at != operation.inputs_at:
            self.outputs = tensors_at(args, operation.outputs_at)
            self.bytes = max(self.bytes, bytes_of(self.outputs))
        self.peer = -1
        if operation.peer_at is not None:
            self.peer = self.group.ranks[index := args[operation.peer_at]]
            if operation.root_only and index != self.group.own_index:
                setattr(self, operation.root_only, [])
        # On a GPU, backward runs on a thread that has no Python frame at all.
        is_from_engine = caller is None or torch_private.is_backward_engine(caller)
        self.is_reducer = is_from_engine and operation.name == "all_reduce" and torch_private.graph_task_id() >= 0


class Follower(Protocol):
    """What one listener wants to hear of one call. None of these may raise, unless the monitor is strict."""

    def add_blocked(self, seconds: float) -> None: ...

    def land(self, outputs: Sequence[Tensor | None]) -> None: ...

    def abandon(self) -> None:
        """The script has dropped the handle without waiting on it."""


class Flight:
    __slots__ = (
        "followers",
        "has_outputs",
        "is_reducer",
        "is_scripts",
        "strong_handle",
        "tensors",
        "weak_handle",
        "weak_tensors",
    )

    def __init__(self, issue: Issue, followers: list[Follower]) -> None:
        self.followers = followers
        self.has_outputs = bool(issue.outputs)
        #: The outputs, or for a send the inputs. Held only while the handle lives, which holds them anyway.
        self.tensors: Sequence[Tensor] = issue.outputs or issue.inputs
        self.weak_tensors: Sequence[weakref.ref[Tensor]] = ()
        self.is_reducer = issue.is_reducer
        #: Only for an all_reduce in backward, and only until backward ends.
        self.strong_handle: Any = None
        self.weak_handle: weakref.ref[Any] | None = None
        #: The script got the handle from torch.distributed.
        self.is_scripts = issue.caller is not None and issue.caller.f_globals.get("__name__") == _PYTHON_API

    def add_blocked(self, seconds: float) -> None:
        for follower in self.followers:
            follower.add_blocked(seconds)

    def land(self) -> None:
        outputs: Sequence[Tensor | None] = ()
        if self.has_outputs:
            outputs = self.tensors if self.tensors else [ref() for ref in self.weak_tensors]
        followers, self.followers, self.tensors, self.strong_handle = self.followers, [], (), None
        for follower in followers:
            follower.land(outputs)


def storage_address(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _is_reduced(flight: Flight) -> bool:
    """gloo completes the future that a communication hook returns a moment before the handle itself."""
    handle = flight.strong_handle
    return bool(flight.is_reducer or handle.is_completed() or (flight.is_scripts and handle.get_future().done()))


class Flights:
    """All calls that have not landed. Each change is one operation on a container, as any thread may call in."""

    def __init__(self) -> None:
        #: The thread that started the running backward pass.
        self.backward_thread: int | None = None
        self._by_handle: dict[int, list[Flight]] = {}
        self._by_storage: dict[int, deque[Flight]] = defaultdict(partial(deque, maxlen=MAX_CALLS_ON_A_STORAGE))
        #: Each thread's last handle. Only while we hold it does its caller get the same Python object.
        self._newest: dict[int, Any] = {}
        self._reducing: list[Flight] = []
        self._coalescing: dict[int, list[Flight]] = {}

    def depart(self, issue: Issue, flight: Flight, handle: Any, asks_for_handle: bool) -> None:
        if self._coalescing and (queued := self._coalescing.get(threading.get_ident())) is not None:
            queued.append(flight)
        elif handle is None and not asks_for_handle:
            flight.land()
        elif handle is not None:
            if not flight.is_scripts and flight.tensors:
                address = storage_address(flight.tensors[0])
                forget = partial(self._forget_storage, address)
                flight.weak_tensors = [weakref.ref(tensor, forget) for tensor in flight.tensors]
                for each in {address, *map(storage_address, flight.tensors[1:])}:
                    self._by_storage[each].append(flight)
            if self.backward_thread is not None and issue.operation.name == "all_reduce":
                self._follow_reduction(handle, flight)
            self._await(handle, [flight])

    def of_handle(self, handle: Any) -> list[Flight] | None:
        return self._by_handle.get(id(handle))

    def forget_handle(self, handle: Any) -> None:
        self._by_handle.pop(id(handle), None)
        if self._newest.get(thread := threading.get_ident()) is handle:
            self._newest.pop(thread, None)

    def take_on_storage(self, address: int) -> list[Flight]:
        flights = [flight for flight in self._by_storage.pop(address, ()) if flight.followers]
        if flights:
            self.loosen(threading.get_ident())
        return flights

    def start_coalescing(self) -> None:
        self._coalescing[threading.get_ident()] = []

    def end_coalescing(self, handle: Any) -> None:
        if (flights := self._coalescing.pop(threading.get_ident(), None)) and handle is not None:
            self._await(handle, flights)

    def loosen(self, thread: int | None = None) -> None:
        """From here on the thread's last handle, or every thread's, lives only as long as the script keeps it."""
        for each in list(self._newest) if thread is None else [thread]:
            if flights := self._by_handle.get(id(handle := self._newest.pop(each, None))):
                flights[0].weak_handle = weakref.ref(handle, partial(self._after_handle_died, id(handle)))

    def start_backward(self) -> None:
        self.backward_thread = threading.get_ident()
        self.loosen()

    def end_backward(self, has_failed: bool) -> None:
        """By now DDP has waited for its buckets, and for the futures of a communication hook."""
        self.backward_thread = None
        self.loosen()
        reducing, self._reducing = self._reducing, []
        for flight in reducing:
            if flight.strong_handle is None:
                continue
            is_done = not has_failed and _is_reduced(flight)
            handle, tensors, was_scripts = weakref.ref(flight.strong_handle), flight.tensors, flight.is_scripts
            flight.is_scripts, flight.strong_handle = False, None
            if handle() is not None:
                flight.is_scripts = was_scripts  # the script has kept it, so it lands when the script waits
            elif is_done:
                flight.tensors = tensors
                flight.land()

    def abandon_all(self) -> None:
        for handle_id in list(self._by_handle):
            self._after_handle_died(handle_id)
        self._newest.clear()
        self._by_storage.clear()
        self._reducing.clear()
        self._coalescing.clear()
        self.backward_thread = None

    def _await(self, handle: Any, flights: list[Flight]) -> None:
        if (thread := threading.get_ident()) in self._newest:
            self.loosen(thread)
        self._by_handle[id(handle)] = flights
        self._newest[thread] = handle

    def _follow_reduction(self, handle: Any, flight: Flight) -> None:
        flight.strong_handle = handle
        self._reducing.append(flight)
        if flight.is_reducer:
            # The reducer queues its wait after its last call, so these two callbacks lie on either side of it.
            torch_private.after_backward_nodes(partial(self._before_reducer_waits, flight))

    def _before_reducer_waits(self, flight: Flight) -> None:
        if flight is next((each for each in reversed(self._reducing) if each.is_reducer), None):
            started = perf_counter()
            torch_private.after_backward_nodes(lambda: flight.add_blocked(perf_counter() - started))

    def _after_handle_died(self, handle_id: int, _: object = None) -> None:
        for flight in self._by_handle.pop(handle_id, ()):
            flight.tensors = ()
            for follower in flight.followers if flight.is_scripts and flight.has_outputs else ():
                follower.abandon()

    def _forget_storage(self, address: int, _: object) -> None:
        """The memory may now become another tensor's."""
        flights = self._by_storage.get(address, ())
        if not any(ref() is not None for flight in list(flights) for ref in flight.weak_tensors):
            self._by_storage.pop(address, None)
