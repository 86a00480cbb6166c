"""Stands between every collective and its backend, once for the whole process.

A kernel in the dispatcher sees what wrapping Python functions cannot: DDP's reducer, functional collectives and
compiled graphs. Whatever fails in here, the collective still runs, or the other ranks would wait for ever.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from monitor import torch_private
from monitor.collectives.flight import CollectiveListener, Flight
from monitor.collectives.in_flight import IN_FLIGHT, storage_address
from monitor.collectives.operations import Description, Operation, Symbolic, descriptions, restart_counting
from monitor.loop.interception import BACKWARD_PASSES, Reporting
from monitor.notes import Notes
from monitor.patching import SharedPatch, wrapped
from monitor.torch_private import dispatch, distributed, needs
from monitor.torch_private.modes import caller_beyond_trace

Kernel = Callable[..., Any]


class WaitListener(Reporting, Protocol):
    def after_wait(self, address: int, seconds: float) -> None:
        """`wait_tensor` has returned, so all functional collectives on the storage are done."""


class _Landings:
    """Lands the calls whose handles Python never sees."""

    @property
    def notes(self) -> Notes:
        return next((listener.notes for listener in COLLECTIVES.members), None) or Notes()

    def before_backward(self, accumulates: bool, roots: Sequence[Any]) -> None:
        IN_FLIGHT.start_backward()

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None:
        IN_FLIGHT.end_backward(has_failed)

    def after_wait(self, address: int, seconds: float) -> None:
        IN_FLIGHT.land_storage(address, seconds)


_LANDINGS = _Landings()


def _collective_kernel(description: Description, schema: Any, run: Kernel, below: Kernel) -> Kernel:
    operation, unbox = Operation(description, schema), dist.Work.unbox

    @torch_private.never_compiled
    def intercept(keys: Any, *args: Any) -> Any:
        flight = failure = None
        try:
            caller = caller_beyond_trace(torch_private.frame_above(1))
        except ValueError:
            caller = None  # a thread that C++ has started
        try:
            flight = Flight(operation, args, caller)
            for listener in COLLECTIVES.members:
                listener.follow(flight, caller)
        except Symbolic:
            pass
        except Exception as error:
            failure = error
        started = perf_counter()
        result = run(below(keys), *args)
        try:
            if flight is not None and (flight.followers or flight.after_wait):
                seconds = perf_counter() - started
                for _, record, _ in flight.followers:
                    record.seconds = seconds
                boxed = result[-1] if type(result) is tuple else result
                IN_FLIGHT.depart(flight, None if boxed is None else unbox(boxed))
        except Exception as error:
            failure = error
        if failure is not None:
            _LANDINGS.notes.failure("recording a collective", failure)
        return result

    return intercept


def wrap_wait(original: Kernel) -> Kernel:
    # pybind11 knows a call from an override to its base by the function's name, so this one must keep it.
    @torch_private.never_compiled
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (flights := IN_FLIGHT.by_handle.get(id(self))) is None:
            return original(self, *args, **kwargs)
        started = perf_counter()
        try:
            is_done = original(self, *args, **kwargs)
        except BaseException:
            flights[0].add_blocked(perf_counter() - started)
            for flight in flights:
                flight.is_scripts = False  # it has been waited for, so it must not be said to have been dropped
            raise
        if is_done is not False:
            IN_FLIGHT.land_handle(self, perf_counter() - started)
        return is_done

    return wait


def _wrap_start_of_coalescing(start: Kernel) -> Kernel:
    def start_followed(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        IN_FLIGHT.start_coalescing()
        return result

    return start_followed


def _wrap_end_of_coalescing(end: Kernel) -> Kernel:
    def end_followed(*args: Any, **kwargs: Any) -> Any:
        handle, has_failed = None, True
        try:
            handle, has_failed = end(*args, **kwargs), False
        finally:
            IN_FLIGHT.end_coalescing(handle, has_failed)
        return handle

    return end_followed


def _wrap_buffer_broadcast(broadcast: Kernel) -> Kernel:
    @torch_private.never_compiled
    def broadcast_timed(*args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        result = broadcast(*args, **kwargs)
        IN_FLIGHT.block_newest(perf_counter() - started)
        return result

    return broadcast_timed


def _wait_tensor_kernel(schema: Any, run: Kernel, below: Kernel) -> Kernel:
    @torch_private.never_compiled
    def intercept(keys: Any, tensor: Tensor) -> Any:
        started = perf_counter()
        result = run(below(keys), tensor)
        seconds = perf_counter() - started
        for listener in () if torch_private.is_symbolic(tensor) else TENSOR_WAITS.members:
            try:
                listener.after_wait(storage_address(tensor), seconds)
            except Exception as error:
                listener.notes.failure("recording a collective", error)
        return result

    return intercept


def _install(stack: ExitStack) -> None:
    if needs.COLLECTIVES.lack:
        _LANDINGS.notes.say(needs.COLLECTIVES.lack)
        return
    restart_counting()
    stack.callback(IN_FLIGHT.abandon_all)
    stack.enter_context(BACKWARD_PASSES.joined(_LANDINGS))
    stack.enter_context(TENSOR_WAITS.joined(_LANDINGS))
    for work in (dist.Work, *dist.Work.__subclasses__()):
        if "wait" in vars(work):
            stack.enter_context(wrapped(work, "wait", wrap_wait))
    stack.enter_context(distributed.wrap_coalescing(_wrap_start_of_coalescing, _wrap_end_of_coalescing))
    stack.enter_context(distributed.wrap_buffer_broadcast(_wrap_buffer_broadcast))
    for operator, description in descriptions().items():
        stack.enter_context(dispatch.intercepted(operator, partial(_collective_kernel, description)))


def _install_waits(stack: ExitStack) -> None:
    if not needs.COLLECTIVES.lack:
        stack.enter_context(distributed.intercept_wait_tensor(_wait_tensor_kernel))


# A second kernel on an operator would hide the first.
COLLECTIVES: SharedPatch[CollectiveListener] = SharedPatch(_install)
TENSOR_WAITS: SharedPatch[WaitListener] = SharedPatch(_install_waits)
