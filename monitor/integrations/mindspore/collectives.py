"""Records the collectives of `mint.distributed` and `ops.communication`, as `yaml/mindspore_ops.yaml` lists them.

Their primitives are wrapped. A script may have imported the functions, and `P2POp` knows them by identity.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any, cast

from mindspore.communication import get_rank
from torch import Tensor

from monitor.collectives import Flight
from monitor.collectives.in_flight import IN_FLIGHT
from monitor.collectives.interception import wrap_wait
from monitor.collectives.operations import Description, Group, Operation
from monitor.config import Config
from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.disguise import DISGUISE
from monitor.integrations.mindspore.pipeline import await_address, raise_deferred_error
from monitor.integrations.mindspore.target import CellTarget
from monitor.loop.locator import Locator, Path, Phase
from monitor.patching import SharedPatch, wrapped
from monitor.probes.collectives import StepLedger
from monitor.ranges import format_ranges
from monitor.recording import Recorder
from monitor.resources import read_resource

#: In place of an argument's name, for a primitive that returns a new tensor.
RESULT = "result"


class CellOperation(Operation):
    def __init__(self, description: Description) -> None:
        self.description, self.name, self.root_only = description, description.op, description.root_only
        self.same_output, self.is_p2p = description.same_output, description.p2p


class NamedGroup(Group):
    def __init__(self, name: str) -> None:
        self.label, self.ranks, self.own_index = name, private.ranks_of(name), get_rank(name)
        self.members, self.counters = format_ranges(self.ranks), (count(), count())


class CellFlight(Flight):
    """Its tensors are MindSpore's until they are measured, since making a view waits for them."""

    def __init__(self, operation: CellOperation, arguments: dict[str, Any]) -> None:
        described, name = operation.description, arguments["group"]
        self.operation, self.followers, self.weak_outputs, self.strong_handle = operation, (), (), None
        self.is_scripts, self.is_withheld, self.is_reducer, self.peer = True, False, False, -1
        self.is_blocking, self.after_wait = True, None  # unless it returns a handle
        self.inputs, self.outputs = (
            _tensors(arguments.get(each or "")) for each in (described.inputs, described.outputs)
        )
        self.bytes = max(_bytes(self.inputs), _bytes(self.outputs))
        self.group = _GROUPS.get(name) or _GROUPS.setdefault(name, NamedGroup(name))
        self.seq = next(self.group.counters[operation.is_p2p])
        if described.peer is not None:
            index = arguments[described.peer]
            if operation.name == "reduce":  # its primitive alone takes a rank in the job
                index = list(self.group.ranks).index(index)
            self.peer = self.group.ranks[index]
            if operation.root_only and index != self.group.own_index:
                setattr(self, operation.root_only, ())
        if "op_types" in arguments:  # a batch, of sends (0) and receives (1)
            sides = list(zip(self.inputs, arguments["op_types"], strict=True))
            self.inputs, self.outputs = ([each for each, kind in sides if kind == side] for side in (0, 1))


def _tensors(value: Any) -> list[Any]:
    return [
        each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, private.AnyTensor)
    ]


def _bytes(tensors: Sequence[Any]) -> int:
    return sum(each.nbytes for each in tensors)


def _wrap_primitive(operation: CellOperation, call: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)

    def call_followed(*args: Any, **kwargs: Any) -> Any:
        """Whatever fails in here, the collective still runs, or the other ranks would wait for ever."""
        flight, failure, is_async = None, None, False
        try:
            arguments = signature.bind(*args, **kwargs).arguments
            flight, is_async = CellFlight(operation, arguments), arguments.get("async_op", True)
            for ledger in _COLLECTIVES.members:
                ledger.follow(flight, inspect.currentframe())
        except Exception as error:
            failure = error
        started = perf_counter()
        result = call(*args, **kwargs)
        try:
            if flight is not None and flight.followers:
                _depart(flight, operation, result, is_async, started)
        except Exception as error:
            failure = error
        raise_deferred_error()
        for ledger in _COLLECTIVES.members[:1] if failure else ():
            ledger.notes.failure("recording a collective", cast(Exception, failure))
        return result

    return call_followed


def _depart(flight: Flight, operation: CellOperation, result: Any, is_async: bool, started: float) -> None:
    output, handle = result if isinstance(result, tuple) else (result, None)
    if operation.description.outputs == RESULT:
        flight.outputs = _tensors(output)
    handle = handle if is_async and isinstance(handle, private.InnerHandle) else None
    if handle is None and flight.outputs and any(key_ids for _, _, key_ids in flight.followers):
        await_address(flight.outputs[0])  # the call was only queued, and this wait is its time and not ours
    for _, record, _ in flight.followers:
        record.seconds, record.bytes = perf_counter() - started, max(flight.bytes, _bytes(flight.outputs))
    IN_FLIGHT.depart(flight, handle)


def _wrap_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    wait_and_land = wrap_wait(original)

    def wait(handle: Any) -> Any:
        result = wait_and_land(handle)
        raise_deferred_error()
        return result

    return wait


def _install(stack: ExitStack) -> None:
    _GROUPS.clear()
    stack.callback(IN_FLIGHT.abandon_all)
    stack.enter_context(wrapped(private.InnerHandle, "wait", _wrap_wait))
    for name, described in read_resource("yaml", "mindspore_ops.yaml").items():
        if (primitive := private.primitive_class(name)) is not None:
            wrap = partial(_wrap_primitive, CellOperation(Description(**described)))
            stack.enter_context(DISGUISE.wrapped(primitive, "__call__", wrap))


class CellLocator(Locator):
    def __init__(self, target: CellTarget) -> None:
        self._calls = target.calls

    def locate(self) -> tuple[Path, Phase]:
        path = tuple(self._calls.path)
        if self._calls.is_in_backward:
            return path, "recompute" if path else "backward"
        return path, "forward" if path else ""


class CellLedger(StepLedger):
    def __init__(self, target: CellTarget, recorder: Recorder) -> None:
        super().__init__(target, recorder)
        self.locator, self._viewer, self._calls = CellLocator(target), target.viewer, target.calls

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(_COLLECTIVES.joined(self))

    def _count(self, flight: Flight) -> None:
        """Only those in backward. Operators run behind the host, so any other phase may wait for a collective."""
        self._recorder.traffic.backward_calls += self._calls.is_in_backward

    def _measure(self, key_ids: Sequence[int], tensors: Sequence[Tensor | None]) -> None:
        try:
            views = list(map(self._viewer.view, tensors))
        except Exception as error:
            self.notes.failure("measuring a collective", error)
        else:
            super()._measure(key_ids, views)

    def _after_model_changed(self) -> None:
        """The locator needs no telling."""

    _switch_locator = _after_model_changed


class CellCollectiveProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.collectives

    def attach(self, target: Any, recorder: Recorder, stack: ExitStack) -> None:
        if self._options.enabled:
            CellLedger(target, recorder).attach(stack)


#: By name.
_GROUPS: dict[str, NamedGroup] = {}
_COLLECTIVES: SharedPatch[CellLedger] = SharedPatch(_install)
