"""Decides which steps are traced, and adds the optimizer's part to their traces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace

from torch.optim import Optimizer

from monitor.config import TargetedOptions
from monitor.kernels import Value
from monitor.loop import StepTracker, Target
from monitor.recording import Recorder
from monitor.records import owner_of
from monitor.torch_private import modes, needs
from monitor.tracing import Budget, Catalogue, TraceBuffer, Tracer
from monitor.tracing.buffer import MAX_RECORDS, FinishedTrace, Record
from monitor.tracing.visits import TracedModules

#: A run that keeps raising alerts must not be slowed for good.
MAX_TRACES_ON_ALERT = 5


class TraceProbe:
    """Unlike the others it outlasts a reload, as requests and the budget do."""

    def __init__(self, target: Target, recorder: Recorder, steps: StepTracker, count_alerts: Callable[[], int]) -> None:
        self._target, self._recorder, self._steps, self._count_alerts = target, recorder, steps, count_alerts
        self._budget = Budget()
        self._listed = set(recorder.config.trace.steps)
        self._requested: set[int] = set()
        self._alerts_seen = self._traces_on_alert = 0
        self._tracer: Tracer | None = None
        self._last_tracer: Tracer | None = None
        self._traced_step = -1
        self._catalogue: Catalogue | None = None
        self._updates: list[tuple[int, Record | None]] = []
        self._unwritten: weakref.WeakSet[FinishedTrace] = weakref.WeakSet()

    def attach(self, stack: ExitStack) -> None:
        self._close()
        config, events = self._recorder.config, self._target.events
        added = set(config.trace.steps) - self._listed
        self._options, self._listed, self._catalogue = config.trace, set(config.trace.steps), None
        stack.callback(self._close_last_again)
        stack.callback(self._close)
        events.model_changed.subscribe(self._watch_modules)
        events.step_started.subscribe(self._prepare)
        events.forward_started.subscribe(self._close_last_again)
        events.optimizer_started.subscribe(self._before_optimizer)
        events.gradients_final.subscribe(self._before_update)
        events.optimizer_ended.subscribe(self._after_update)
        events.step_ending.subscribe(self._finish)
        self._say_if_outside("trace.steps", self._listed)
        if passed := [step for step in added if step < self._recorder.step]:
            self._recorder.notes.say(
                f"trace.steps: step {max(passed)} is not traced, as the edit came only at step {self._recorder.step}. "
                "Choose a later one."
            )

    def trace_next(self, steps: int) -> None:
        first = self._recorder.step + (not self._steps.is_at_edge)
        self._requested.update(range(first, first + steps))
        self._say_if_outside("trace_next()", range(first, first + steps))
        if self._steps.is_at_edge:
            self._prepare()

    def say_what_was_missed(self) -> None:
        if self._traced_step < 0 and (later := [each for each in self._listed if each >= self._recorder.step]):
            self._recorder.notes.say(f"trace.steps: nothing was traced, as training ended before step {min(later)}.")
        elif self._traced_step < 0 and self._options.stability and not (self._listed or self._options.on_alert):
            self._recorder.notes.say("trace.stability checked nothing, as no step was traced. Set trace.steps.")

    def _say_if_outside(self, source: str, steps: Iterable[int]) -> None:
        start, stop = self._recorder.config.start_step, self._recorder.config.stop_step
        if outside := [step for step in steps if step < start or (stop is not None and step >= stop)]:
            self._recorder.notes.say(
                f"{source}: step {min(outside)} is not traced, as it is outside start_step and stop_step.", source
            )

    def _prepare(self) -> None:
        recorder, step = self._recorder, self._recorder.step
        may_follow_alert = self._options.on_alert and self._traces_on_alert < MAX_TRACES_ON_ALERT
        if self._tracer is not None or not (may_follow_alert or step in self._listed or step in self._requested):
            return
        if needs.TRACES.lack:
            recorder.notes.say(needs.TRACES.lack)
        elif recorder.is_recording:
            if self._catalogue is None:
                self._catalogue = Catalogue(self._options, recorder.notes)
            selection = self._target.selection(TargetedOptions(targets=self._options.targets, exclude=()))
            buffer = TraceBuffer(self._options, recorder.kernels, self._budget, recorder.notes)
            parts = self._catalogue, buffer, TracedModules(selection.includes), recorder.notes
            self._tracer = Tracer(self._options.level, *parts, lambda: self._target.scaling.scale, self._is_wanted)
            self._tracer.install()
            self._watch_modules()

    def _is_wanted(self) -> bool:
        step, notes = self._recorder.step, self._recorder.notes
        if step not in self._listed and step not in self._requested:
            if (alerts := self._count_alerts()) == self._alerts_seen:
                return False
            self._alerts_seen, self._traces_on_alert = alerts, self._traces_on_alert + 1
            notes.say(f"step {step} is traced, after an alert. `trainermon diagnose` and `trainermon trace` use it.")
        self._requested.discard(step)
        if is_behind := sum(len(each.records) for each in list(self._unwritten)) >= MAX_RECORDS:
            notes.say(f"step {step} is not traced, as earlier traces are still being written.", topic="traces behind")
        return not is_behind

    def _watch_modules(self) -> None:
        if self._tracer is not None:
            self._tracer.modules.watch(self._target.named_modules())

    def _before_optimizer(self, optimizer: Optimizer) -> None:
        if self._tracer is not None:
            self._tracer.before_optimizer()

    def _before_update(self, optimizer: Optimizer) -> None:
        if (tracer := self._tracer) is None:
            return
        tracer.before_update()
        if not tracer.has_begun:
            return
        target, name = self._target, f"{type(optimizer).__name__}.step"
        named, scale = target.named_parameters(), target.scaling.on_gradients_of(optimizer)
        with modes.without_function_modes():
            for position in target.positions_of(optimizer):
                parameter = named[position]
                weight, gradient = parameter.item.weight(), parameter.item.gradient()
                if weight is not None and gradient is not None and tracer.modules.is_chosen(parameter.name):
                    if record := tracer.note("update", name, owner_of(parameter.name), [("weight", weight)]):
                        record.arguments = parameter.name
                        tracer.buffer.see(record, False, [("grad", gradient)], scale=scale)
                    self._updates.append((position, record))

    def _after_update(self, optimizer: Optimizer, skipped: Value) -> None:
        updates, self._updates = self._updates, []
        for position, record in updates:
            with modes.without_function_modes():
                if self._tracer and record and (weight := self._target.holdings[position].weight()) is not None:
                    self._tracer.buffer.see(record, True, [("weight", weight)])

    def _finish(self, is_finished: bool) -> None:
        if (tracer := self._tracer) is None:
            return
        self._close()
        if tracer.has_begun:
            self._traced_step, self._last_tracer = self._recorder.step, tracer
            tracer.say_unmatched()
            self._unwritten.add(finished := tracer.buffer.send(self._recorder.step))
            tracer.buffer.clear()
            self._recorder.read_on_writer(lambda frame: replace(frame, files=(*frame.files, finished)))

    def _close(self) -> None:
        tracer, self._tracer, self._updates = self._tracer, None, []
        if tracer is not None:
            tracer.close()

    def _close_last_again(self) -> None:
        """A step can end inside backward, after which torch puts back the modes that it had before."""
        if self._last_tracer is not None:
            self._last_tracer.close()
            self._last_tracer = None
