"""Wraps the calls of a MindSpore training step. Each wrapper passes arguments, result and exceptions through.

A cell's own hooks would be copied and pickled with it, compiled into its graphs, and ignored on a cell with a `bprop`.
So `Cell.__call__` is wrapped, and nothing is left on a model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from mindspore import amp, nn

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.disguise import DISGUISE
from monitor.integrations.mindspore.pipeline import raise_deferred_error, was_handed_on
from monitor.loop.interception import Reporting, guarded
from monitor.patching import SharedPatch, wrapped

Function = Callable[..., Any]
#: In place of the result of a call that raised.
FAILED = object()
#: The functions and cells whose forward pass is running for their gradients.
DIFFERENTIATED: list[Any] = []
#: Takes the call's result.
Ending = Callable[[Any], None]


class StepListener(Reporting, Protocol):
    """A subclass hears nothing of what it does not override."""

    def before_cell(self, cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        return None

    def before_gradients(self, weights: Sequence[Any], roots: Sequence[Any], sens: Any) -> Ending | None:
        return None

    def before_scaling(self, scale: Any) -> None:
        return

    def before_unscaling(self, values: Any) -> None:
        return

    def before_finite_check(self, gradients: Any) -> Ending | None:
        return None

    def before_adjusting(self, is_finite: Any) -> None:
        return

    def before_plain_clipping(self, gradients: Any) -> None:
        """By `clip_by_norm` or `clip_by_value`."""
        return

    def before_compiled(self, function: Any, owner: Any) -> None:
        return


def _followed(run: Callable[[], Any], method: str, *args: Any) -> Any:
    endings, result = [], FAILED
    try:
        for listener in INTERCEPTION.members:
            if (ending := guarded(listener, getattr(listener, method), *args)) is not None:
                endings.append((listener, ending))
        raise_deferred_error()
        result = run()
        return result
    finally:
        for listener, ending in reversed(endings):
            guarded(listener, ending, result)
        raise_deferred_error()


def _telling(method: str, choose: Callable[..., tuple[Any, ...]]) -> Callable[[Function], Function]:
    """`choose` takes the call's positional and keyword arguments, and gives the listener's."""

    def wrap(function: Function) -> Function:
        def monitored(*args: Any, **kwargs: Any) -> Any:
            return _followed(partial(function, *args, **kwargs), method, *choose(args, kwargs))

        return monitored

    return wrap


class _Differentiation:
    """`value_and_grad`, `grad` and `GradOperation` all run a forward pass, and then at once a backward one."""

    def __init__(self) -> None:
        self._output: Any = None

    def wrap_forward(self, run: Function) -> Function:
        def run_monitored(*args: Any, **kwargs: Any) -> Any:
            DIFFERENTIATED.append(args[0])
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                # Unmonitored, it might have come out of backward, which drops the graph. Forward leaves it open, and
                # the next pass would be taken for one of second order.
                if was_handed_on(error):
                    private.drop_graph()
                raise
            finally:
                DIFFERENTIATED.pop()
            self._output = result[1]
            return result

        return run_monitored

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        _, operation, weights, _, has_aux, *inputs = args
        output, self._output = self._output, None
        roots = output if isinstance(output, list | tuple) else [output]
        weights = weights if isinstance(weights, list | tuple) else [] if weights is None else [weights]
        roots = roots[:1] if has_aux else list(filter(private.was_in_graph, roots)) or roots
        return weights, roots, inputs[-1] if operation.sens_param and inputs else None


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return args[:1]


def _enter_compiled(function: Any, owner: Any) -> None:
    for listener in INTERCEPTION.members:
        guarded(listener, listener.before_compiled, function, owner)
    DISGUISE.put_on()


def _wrap_compiled(choose: Callable[[Any], tuple[Any, Any]]) -> Callable[[Function], Function]:
    def wrap(run: Function) -> Function:
        def run_unmonitored(runner: Any, /, *args: Any, **kwargs: Any) -> Any:
            _enter_compiled(*choose(runner))
            try:
                return run(runner, *args, **kwargs)
            finally:
                DISGUISE.take_off()

        return run_unmonitored

    return wrap


def _wrap_start_of_capture(start: Function) -> Function:
    def start_unmonitored(*args: Any, **kwargs: Any) -> Any:
        _enter_compiled(None, None)
        return start(*args, **kwargs)

    return start_unmonitored


def _wrap_end_of_capture(end: Function) -> Function:
    def end_unmonitored(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            DISGUISE.take_off()

    return end_unmonitored


def _install(stack: ExitStack) -> None:
    differentiation = _Differentiation()
    adjusting = _telling("before_adjusting", lambda args, kwargs: ([*args[1:], *kwargs.values(), None][0],))
    for (owner, name), wrap in (
        ((nn.Cell, "__call__"), _telling("before_cell", lambda args, kwargs: (args[0], args[1:], kwargs))),
        (private.FORWARD_PASS, differentiation.wrap_forward),
        (private.BACKWARD_PASS, _telling("before_gradients", differentiation.choose)),
        (private.SCALE, _telling("before_scaling", _first)),
        (private.UNSCALE, _telling("before_unscaling", lambda args, kwargs: args[1:2])),
        (private.ALL_FINITE, _telling("before_finite_check", _first)),
        ((amp.DynamicLossScaler, "adjust"), adjusting),
        ((amp.StaticLossScaler, "adjust"), adjusting),
        (private.NORM_TO_CLIP_BY, _telling("before_plain_clipping", _first)),
        (private.MAP_TO_CLIP_BY, _telling("before_plain_clipping", lambda args, kwargs: args[-1:])),
    ):
        stack.enter_context(DISGUISE.wrapped(owner, name, wrap))
    for (owner, name), wrap in (
        (private.COMPILED_FUNCTION, _wrap_compiled(private.compiled_by)),
        ((nn.Cell, "compile_and_run"), _wrap_compiled(lambda cell: (cell.construct, cell))),
        (private.START_OF_BYTECODE, _wrap_start_of_capture),
        (private.END_OF_BYTECODE, _wrap_end_of_capture),
        (private.START_OF_TRACE, _wrap_start_of_capture),
        (private.END_OF_TRACE, _wrap_end_of_capture),
    ):
        stack.enter_context(wrapped(owner, name, wrap))


INTERCEPTION: SharedPatch[StepListener] = SharedPatch(_install)
