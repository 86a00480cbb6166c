"""Follows calls of the monitored modules, and tells training passes from evaluation."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import nn

from monitor import torch_private
from monitor.alerts import TrainingStopped
from monitor.loop.call_stack import CallStack, OpenCall
from monitor.loop.events import Events
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.gradient_hooks import GradientHooks
from monitor.loop.names import Named
from monitor.loop.shortcuts import shortcut
from monitor.loop.tensors import tensors_to_train_on
from monitor.notes import owner_name
from monitor.recording import Recorder, Rows, Schedule
from monitor.torch_private import distributed, stacks

MAX_SPANS = 200_000


def hides_its_module(wrapper: nn.Module) -> bool:
    """No hook may hear of the call of the module inside these two. They have the same inputs and outputs."""
    return isinstance(wrapper, nn.DataParallel) or hasattr(wrapper, torch_private.COMPILED_CHILD)


class WatchedModule:
    """Probes add to `on_enter` and `on_exit` when the model changes. They hear of training calls only."""

    __slots__ = ("last_step", "name", "on_enter", "on_exit", "root")

    def __init__(self, name: str, root: nn.Module) -> None:
        self.name = name
        self.root = root
        self.on_enter: list[Callable[[Call, tuple[Any, ...]], None]] = []
        self.on_exit: list[Callable[[Call, Any], None]] = []
        #: The last step in which it was seen in a training pass.
        self.last_step = -1


class Call(OpenCall):
    """One running call of a module."""

    __slots__ = ("args", "first_node", "is_recomputed", "rows", "watched")

    #: Set on a call that probes hear of.
    args: tuple[Any, ...]

    def __init__(self, module: nn.Module, watched: WatchedModule | None, rows: Rows | None) -> None:
        self.module = module
        #: None for a call that probes do not hear of.
        self.watched = watched
        #: Where the pass's measurements go. None in evaluation.
        self.rows = rows
        #: Run again by activation checkpointing, so its values have been measured already.
        self.is_recomputed = torch_private.graph_task_id() >= 0
        self.first_node = torch_private.next_node_number()
        self.late_hook = None


class ModuleCalls(CallStack[Call]):
    """A pass is decided at its outermost call, so a frozen or checkpointed part inside it still counts."""

    #: The positional and keyword arguments of the call that is being entered.
    current_arguments = staticmethod(stacks.arguments_of_current_call)

    def __init__(self, recorder: Recorder, events: Events, gradients: GradientHooks) -> None:
        super().__init__()
        self.has_forward = False
        #: The one that has last been seen to train the model.
        self.thread = get_ident()
        #: Whether an input of the model has asked for its gradient since the last backward pass.
        self.has_input_gradient = False
        #: Whether a module has been called through `torch.compile`'s wrapper, where that is no part of the model.
        self.is_compiled_outside = False
        self._first_root: nn.Module | None = None
        #: For each measured call since the last backward pass: its module, and the numbers of the nodes that it made.
        self.spans: deque[tuple[str, int, int]] = deque(maxlen=MAX_SPANS)
        self._recorder = recorder
        self._account = recorder.accounts["activations"]
        self._events = events
        self._gradients = gradients
        self._watched: dict[int, WatchedModule] = {}
        self._wrappers: set[int] = set()
        self._wrapper_entered_at = 0.0
        #: When the latest pass began, by `perf_counter`. DDP and FSDP communicate before they call their module.
        self.pass_started_at = 0.0
        self._schedules: list[Schedule] = []
        self._is_following = False
        #: Called before each micro-batch's first call, and may change what is watched.
        self.before_forward: Callable[[], None] = lambda: None
        #: Called when a pass begins at a wrapper around the model.
        self.before_wrapper: Callable[[], None] = lambda: None
        #: Whether passes are now the optimizer's own business, as in a line search.
        self.is_paused: Callable[[], bool] = lambda: False

    def attach(self, stack: ExitStack) -> None:
        vars(self).update(enter=shortcut(self, "enter"), exit=shortcut(self, "exit"))
        stack.enter_context(GLOBAL_HOOKS.joined(self))
        stack.callback(self.listen, False)

    def watch(self, modules: Iterable[Named[nn.Module]]) -> None:
        watched, self._wrappers = {}, set()
        for each in modules:
            self._wrappers.update(map(id, each.wrappers))
            watched[id(each.item)] = entry = WatchedModule(each.name, each.root)
            if (known := self._watched.get(id(each.item))) is not None:
                entry.last_step = known.last_step
            watched.update((id(wrapper), entry) for wrapper in filter(hides_its_module, each.wrappers))
        self._watched = watched

    def __getitem__(self, module: nn.Module) -> WatchedModule:
        return self._watched[id(module)]

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._watched

    @property
    def running(self) -> list[Call]:
        """This thread's open calls, outermost first."""
        return self._running.calls

    @property
    def is_following(self) -> bool:
        """Whether probes hear of the calls in this step."""
        return self._is_following

    def follow_when(self, schedule: Schedule) -> None:
        """On other steps the hooks come off at the first call of each micro-batch."""
        self._schedules.append(schedule)

    def forget_schedules(self) -> None:
        self._schedules = []

    def listen(self, is_listening: bool) -> None:
        """Starts a micro-batch afresh, and forgets calls that a KeyboardInterrupt left open."""
        self._unwind(self._running.calls, 0)
        self.has_forward = self.has_input_gradient = False
        self.is_listening, self._first_root = is_listening, None
        self._is_following = any(schedule.due for schedule in self._schedules)
        GLOBAL_HOOKS.update()

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) not in self._watched:
            if id(module) in self._wrappers and not (self._wrapper_entered_at or self._running.calls):
                self._wrapper_entered_at = perf_counter()
                self.before_wrapper()
            self.is_compiled_outside |= id(torch_private.module_compiled_by(module)) in self._watched
            return
        started, listener = perf_counter(), None
        try:
            calls = self._running.calls
            if calls and calls[0].module is module:
                self._unwind_if_interrupted(calls)
            if calls:
                call = self._start_inner_call(module, calls[-1])
            else:
                call = self._start_pass(module)
                if not self.is_listening:
                    return
                started = perf_counter()  # what a pass begins with is charged elsewhere
            calls.append(call)
            if call.watched is not None:
                call.args, call.watched.last_step = args, self._recorder.step
                if torch_private.forward_hooks(module):
                    self._end_after_own_hooks(call)
                for listener in call.watched.on_enter:
                    listener(call, args)
        except TrainingStopped:
            raise
        except Exception as error:
            self._report(listener or self.enter, error)
        self._account.seconds += perf_counter() - started

    def _start_inner_call(self, module: nn.Module, outer: Call) -> Call:
        watched = self._watched[id(module)]
        is_wrapped = outer.module is not module and self._watched.get(id(outer.module)) is watched
        is_heard = outer.rows is not None and not is_wrapped
        return Call(module, watched if is_heard and not self._is_transformed() else None, outer.rows)

    def _start_pass(self, module: nn.Module) -> Call:
        watched = self._watched[id(module)]
        self.pass_started_at, self._wrapper_entered_at = self._wrapper_entered_at or perf_counter(), 0.0
        if torch_private.graph_task_id() >= 0:
            return Call(module, watched, self._recorder.rows)
        is_training = module.training or watched.root.training
        builds_graph = torch.is_grad_enabled() or (is_training and torch_private.is_in_custom_function())
        if not builds_graph or self.is_paused() or torch.jit.is_tracing() or self._is_transformed():
            return Call(module, None, None)
        self.thread, (args, keywords) = get_ident(), self.current_arguments()
        self._note_inputs(watched.root, (*args, *keywords.values()))
        if not is_training:
            # Evaluation without no_grad, or training in eval mode: only a backward pass can tell.
            return Call(module, watched if self._is_following else None, Rows(self._recorder))
        self._start_training_pass()
        return Call(module, self._watched.get(id(module)), self._recorder.rows)

    def _note_inputs(self, root: nn.Module, inputs: tuple[Any, ...]) -> None:
        asking = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
        first = root if self._first_root is None else self._first_root
        if asking and first is not root and not any(each.requires_grad for each in first.parameters()):
            first = root
        self._first_root = first
        # A second model's input may be the output of a first that is being trained.
        if any(first is root or each.is_leaf for each in asking) and not distributed.is_in_stage_forward():
            self.has_input_gradient = True

    def _start_training_pass(self) -> None:
        self._recorder.rows.compact()
        self._events.pass_started.emit()
        if not self.has_forward:
            self.has_forward, started = True, perf_counter()
            self.before_forward()
            self._recorder.hook_seconds += perf_counter() - started
            self._events.forward_started.emit()
        if not self._is_following:
            self.is_listening = False
            GLOBAL_HOOKS.update()

    def _end_call(self, calls: list[Call], output: Any) -> None:
        started, listener = perf_counter(), None
        if output is None:
            self._events.tell_of(sys.exc_info()[1])
        call = calls.pop()
        try:
            if call.late_hook is not None:
                call.late_hook.remove()
            if call.watched is not None:
                for listener in call.watched.on_exit:
                    listener(call, output)
            if not calls and call.rows is None:
                self._events.evaluated.emit()
            elif not calls and call.rows and call.rows is not self._recorder.rows:
                self._keep_if_trained_on(call.rows, output)
        except Exception as error:
            self._report(listener or self.exit, error)
        self._account.seconds += perf_counter() - started

    def _report(self, listener: Callable[..., None], error: Exception) -> None:
        self._recorder.notes.failure(owner_name(listener), error)

    def _keep_if_trained_on(self, rows: Rows, output: Any) -> None:
        """Only the graph holds these rows, so they go with it if no backward pass comes."""
        waiting = [rows]

        def keep() -> None:
            if waiting:
                self._recorder.rows.extend(waiting.pop())

        for tensor in tensors_to_train_on(output, self._recorder.notes):
            if tensor.grad_fn is not None:
                self._gradients.follow(tensor, keep, None)

    def _is_transformed(self) -> bool:
        if is_transformed := torch_private.is_in_function_transform():
            self._recorder.notes.say(
                "modules called inside torch.func transforms, such as vmap, are not measured. "
                "Pass the transform's result to watch() to see it."
            )
        return is_transformed
