"""Stands between every collective and its backend, once for the whole process.

A kernel in the dispatcher sees what wrapping Python functions cannot: DDP's reducer, functional collectives and
compiled graphs. Whatever fails in here, the collective still runs, or the other ranks would wait for ever.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from monitor import torch_private
from monitor.collectives.flights import Flight, Flights, Follower, Issue, storage_address
from monitor.collectives.operations import Description, Operation, descriptions, restart_counting, tensors_at
from monitor.loop.interception import BACKWARD_PASSES, Reporting
from monitor.notes import Notes
from monitor.patching import SharedPatch, wrapped

Kernel = Callable[..., Any]


class CollectiveListener(Reporting, Protocol):
    def follow(self, issue: Issue) -> Follower | None:
        """Called before the collective starts. None if it is of no interest."""


class WaitListener(Reporting, Protocol):
    def after_wait(self, address: int, seconds: float) -> None:
        """`wait_tensor` has returned, so all functional collectives on the storage are done."""


FLIGHTS = Flights()


class _Landings:
    """Lands the calls whose handles Python never sees."""

    @property
    def notes(self) -> Notes:
        return next((listener.notes for listener in COLLECTIVES.members), None) or Notes()

    def before_backward(self, accumulates: bool) -> None:
        FLIGHTS.start_backward()

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None:
        FLIGHTS.end_backward(has_failed)

    def after_wait(self, address: int, seconds: float) -> None:
        _land(FLIGHTS.take_on_storage(address), seconds)


_LANDINGS = _Landings()


def _land(flights: list[Flight], seconds: float) -> None:
    for flight in flights:
        flight.add_blocked(seconds / len(flights))
        flight.land()


def _collective_kernel(description: Description, schema: Any, run: Kernel) -> Any:
    operation = Operation(description, schema)
    any_tensors_at = operation.outputs_at if operation.inputs_at is None else operation.inputs_at

    @torch.compiler.disable
    def intercept(keys: Any, *args: Any) -> Any:
        flight = failure = None
        try:
            if not any(map(torch_private.is_symbolic, tensors_at(args, any_tensors_at)[:1])):
                # Two frames up, past the wrapper that keeps torch.compile out.
                issue = Issue(operation, args, inspect.currentframe().f_back.f_back)  # type: ignore[union-attr]
                if followers := [found for each in COLLECTIVES.members if (found := each.follow(issue))]:
                    flight = Flight(issue, followers)
        except Exception as error:
            failure = error
        started = perf_counter()
        result = run(keys, *args)
        try:
            if flight is not None:
                flight.add_blocked(perf_counter() - started)
                boxed = result[-1] if type(result) is tuple else result
                handle = None if boxed is None else dist.Work.unbox(boxed)
                FLIGHTS.depart(issue, flight, handle, operation.asks_for_handle(args))
        except Exception as error:
            failure = error
        if failure is not None:
            _LANDINGS.notes.failure("recording a collective", failure)
        return result

    return intercept


def _wrap_wait(original: Kernel) -> Any:
    # pybind11 knows a call from an override to its base by the function's name, so this one must keep it.
    @torch.compiler.disable
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (flights := FLIGHTS.of_handle(self)) is None:
            return original(self, *args, **kwargs)
        started = perf_counter()
        try:
            is_done = original(self, *args, **kwargs)
        except BaseException:
            flights[0].add_blocked(perf_counter() - started)
            raise
        if is_done is not False:
            FLIGHTS.forget_handle(self)
            _land(flights, perf_counter() - started)
        return is_done

    return wait


def _wrap_start_of_coalescing(start: Kernel) -> Kernel:
    def start_followed(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        FLIGHTS.start_coalescing()
        return result

    return start_followed


def _wrap_end_of_coalescing(end: Kernel) -> Kernel:
    def end_followed(*args: Any, **kwargs: Any) -> Any:
        handle = None
        try:
            handle = end(*args, **kwargs)
        finally:
            FLIGHTS.end_coalescing(handle)
        return handle

    return end_followed


def _wait_tensor_kernel(schema: Any, run: Kernel) -> Any:
    @torch.compiler.disable
    def intercept(keys: Any, tensor: Tensor) -> Any:
        started = perf_counter()
        result = run(keys, tensor)
        seconds = perf_counter() - started
        for listener in () if torch_private.is_symbolic(tensor) else TENSOR_WAITS.members:
            try:
                listener.after_wait(storage_address(tensor), seconds)
            except Exception as error:
                listener.notes.failure("recording a collective", error)
        return result

    return intercept


def _install(stack: ExitStack) -> None:
    restart_counting()
    stack.callback(FLIGHTS.abandon_all)
    stack.enter_context(BACKWARD_PASSES.joined(_LANDINGS))
    stack.enter_context(TENSOR_WAITS.joined(_LANDINGS))
    for work in (dist.Work, *dist.Work.__subclasses__()):
        if "wait" in vars(work):
            stack.enter_context(wrapped(work, "wait", _wrap_wait))
    stack.enter_context(torch_private.wrap_coalescing(_wrap_start_of_coalescing, _wrap_end_of_coalescing))
    for operator, description in descriptions().items():
        stack.enter_context(torch_private.intercepted(operator, partial(_collective_kernel, description)))


# A second kernel on an operator would hide the first.
COLLECTIVES: SharedPatch[CollectiveListener] = SharedPatch(_install)
TENSOR_WAITS: SharedPatch[WaitListener] = SharedPatch(
    lambda stack: stack.enter_context(torch_private.intercept_wait_tensor(_wait_tensor_kernel))
)
