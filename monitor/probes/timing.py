"""Where a step's time goes, by the host's clock, and how much of it is the monitor's."""

from __future__ import annotations

from contextlib import ExitStack
from time import perf_counter

from torch.optim import Optimizer

from monitor.config import Config
from monitor.kernels import Value
from monitor.loop import Backward, Target
from monitor.recording import Recorder


class TimingProbe:
    """Each stretch of time is named by the event that ends it. Evaluation counts only in the whole step."""

    def __init__(self, config: Config) -> None:
        self._mark = self._step_mark = self._stepped_at = perf_counter()
        self._has_forward = False
        self._has_backward = False
        self._cost_mark = (0.0, 0.0)

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder, self._calls = recorder, target.calls
        target.events.evaluated.subscribe(self._after_evaluation)
        target.events.forward_started.subscribe(self._before_forward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.optimizer_ended.subscribe(self._after_optimizer)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _lap(self, phase: str | None, now: float) -> None:
        if phase is not None:
            self._recorder.rows.add(f"overview/{phase}_seconds", now - self._mark)
        self._mark = now

    def _after_evaluation(self) -> None:
        # Once a step is under way, a no_grad pass is part of it: a teacher's, or a line search's.
        if not (self._has_forward or self._has_backward):
            self._lap(None, perf_counter())

    def _before_forward(self) -> None:
        self._lap("data_wait", max(self._mark, self._calls.pass_started_at))
        self._has_forward = True

    def _after_backward(self, backward: Backward) -> None:
        self._lap("forward" if self._has_forward else None, backward.started_at)
        self._lap("backward", perf_counter())
        self._has_forward, self._has_backward = False, True

    def _after_optimizer(self, optimizer: Optimizer, skipped: Value) -> None:
        self._lap("optimizer", now := perf_counter())
        self._has_forward = self._has_backward = False
        self._stepped_at = now

    def _before_step_ends(self, is_finished: bool) -> None:
        if not is_finished:
            return
        recorder, now = self._recorder, perf_counter()
        if self._has_forward or self._has_backward:
            # One optimizer has run twice, and only now is it clear that the step ended with its last run.
            now = max(self._stepped_at, self._step_mark)
        else:
            self._lap("optimizer", now)
        seconds, self._step_mark = now - self._step_mark, now
        costs = recorder.hook_seconds, recorder.writer_seconds
        in_hooks, in_writer = (total - before for total, before in zip(costs, self._cost_mark, strict=True))
        self._cost_mark = costs
        recorder.rows.set("overview/step_seconds", seconds)
        if seconds > in_hooks:
            recorder.rows.set("overview/monitor_overhead", (in_hooks + in_writer) / (seconds - in_hooks))
