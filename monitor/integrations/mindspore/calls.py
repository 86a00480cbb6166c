"""Follows calls of the monitored cells, and the gradients that flow back into their tensors."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, cast

from torch import Tensor, nn

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.tensors import LazyArguments, Viewer
from monitor.loop import Call, Events
from monitor.loop.calls import ModuleCalls
from monitor.loop.gradient_hooks import GradientHooks, Receiver
from monitor.loop.scaling import LossScaling
from monitor.recording import Recorder


class CellGradients(GradientHooks):
    def __init__(self, recorder: Recorder, scaling: LossScaling) -> None:
        super().__init__(recorder, scaling)
        self._viewer = Viewer(recorder.notes)
        self._leaves: dict[tuple[Receiver, int], tuple[Any, Any]] = {}

    def follow(self, tensor: Tensor, receiver: Receiver, *_: Any, **__: Any) -> None:
        """Takes a view. A hook on the tensor itself would be compiled into a jit function that it is passed to."""
        source = vars(tensor)["source"]
        if (maker := private.maker_of(source)) is not None:
            node, index = maker
            node.register_prehook(lambda gradients: self._receive_own(receiver, gradients[index]))
        elif (receiver, id(source)) not in self._leaves:
            self._leaves[receiver, id(source)] = source, source.register_hook(partial(self._receive_own, receiver))

    def release_leaves(self) -> None:
        while self._leaves:
            self._leaves.popitem()[1][1].remove()

    def _receive_own(self, receiver: Receiver, gradient: Any) -> None:
        if self.is_listening and gradient is not None:
            try:
                view = self._viewer.view(gradient)
            except Exception as error:
                self.recorder.notes.failure("measuring a gradient", error)
            else:
                self.receive(receiver, view)


class CellCalls(ModuleCalls):
    """A pass is for training if it builds a graph. Many scripts train without ever calling `set_train`."""

    def __init__(self, recorder: Recorder, events: Events, gradients: GradientHooks) -> None:
        super().__init__(recorder, events, gradients)
        self.is_in_backward = False
        #: The names of the running cells, outermost first, on every step.
        self.path: list[str] = []
        self._viewer = Viewer(recorder.notes)
        self._is_differentiated = False
        self._entering: tuple[tuple[Any, ...], dict[str, Any]] = (), {}

    def attach(self, stack: ExitStack) -> None:
        stack.callback(self.listen, False)

    def current_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, keywords = self._entering
        return self._lazily(args), self._viewer.within(keywords)

    def enter_cell(
        self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], is_differentiated: bool
    ) -> None:
        self.path.append(self[module].name)
        if self.is_listening:
            self._entering, self._is_differentiated = (args, keywords), is_differentiated
            try:
                self.enter(module, self._lazily(args))
            finally:
                self._entering = (), {}

    def exit_cell(self, module: nn.Module, output: Any) -> None:
        self.path.pop()
        if not (calls := self.running):
            return
        # The wait for the cell's own operators is charged too. Without it the figure is a quarter of the real cost,
        # and `max_overhead` would allow too much.
        watched, started, views = calls[-1].watched, perf_counter(), None
        try:
            if watched is not None and watched.on_exit and self._is_following:
                views = self._viewer.within(output)
        finally:
            self._account.seconds += perf_counter() - started
            self.exit(module, views)

    def _lazily(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return cast(tuple[Any, ...], LazyArguments(self._viewer, args))

    def _start_pass(self, module: nn.Module) -> Call:
        if self.is_in_backward:
            return self._call_of(module)
        # A cell that is differentiated itself starts the graph inside its call.
        if not (private.builds_graph() or self._is_differentiated) or self.is_paused():
            return Call(module, None, None)
        self.pass_started_at = perf_counter()
        self._start_training_pass()
        return self._call_of(module)

    def _start_inner_call(self, module: nn.Module, outer: Call) -> Call:
        # The outer cell may be one that takes the whole step, and so builds no graph itself.
        return self._start_pass(module) if outer.rows is None else self._call_of(module)

    def _call_of(self, module: nn.Module) -> Call:
        call = Call(module, self._watched.get(id(module)), self._recorder.rows)
        call.is_recomputed = self.is_in_backward
        return call

    def _unwind_if_interrupted(self, calls: list[Call]) -> None:
        """Every call is ended, whatever it raises."""
