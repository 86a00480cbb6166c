"""Where a step's time goes: by CUDA events for a model on a GPU, and otherwise by the host's clock."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple

import torch.distributed as dist
from torch.optim import Optimizer

from monitor.config import Config
from monitor.kernels import Stretch, Value, clock, streams
from monitor.loop import Backward, Target
from monitor.loop.ranks import has_process_group
from monitor.recording import Recorder
from monitor.recording.signals import SIGNAL
from monitor.tags import STEP_SECONDS

#: Of the blocking collectives between two passes, so many are timed. Scripts count tokens or average a metric there.
MAX_HOLD_UPS = 16


class _Moment(NamedTuple):
    on_host: float
    collectives: int
    partial_collectives: int
    device: int | None = None
    event: clock.Mark | None = None

    def until(self, later: _Moment) -> float | Stretch:
        if self.device is None or self.device != later.device or self.event is None or later.event is None:
            return later.on_host - self.on_host
        return Stretch(self.device, self.event, later.event)


class TimingProbe:
    """Each stretch of time is named by the event that ends it. Evaluation counts only in the whole step."""

    def __init__(self, config: Config) -> None:
        self._has_forward = False
        self._has_backward = False
        self._has_stepped_in_backward = False
        self._has_optimizer_collectives = False
        #: Whether the last step was one that this rank had no data for, under DDP's join().
        self._has_sat_out = False
        #: Since the last lap: the start and end of each such collective.
        self._hold_ups: list[tuple[_Moment, _Moment]] = []

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder, self._target = recorder, target
        self._mark = self._step_mark = self._stepped_at = self._entered_at = self._backward_at = self._now()
        stack.callback(setattr, clock.BACKLOG, "last", None)
        target.calls.before_wrapper = self._before_wrapper
        target.before_blocking_call = self._before_blocking_call
        target.events.evaluated.subscribe(self._after_evaluation)
        target.events.waited.subscribe(self._after_evaluation)
        target.events.forward_started.subscribe(self._before_forward)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.late_backward.subscribe(self._around_late_backward)
        target.events.gradients_final.subscribe(self._before_update)
        target.events.optimizer_ended.subscribe(self._after_optimizer)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _now(self, on_host: float | None = None) -> _Moment:
        on_host = on_host or perf_counter()
        counts = self._recorder.traffic.calls, self._recorder.traffic.partial_calls
        if (device := self._target.cuda_device) is None or streams.is_capturing():
            return _Moment(on_host, *counts)
        clock.BACKLOG.last = Stretch(device, mark := clock.mark(device), mark)
        return _Moment(on_host, *counts, device, mark)

    def _lap(self, phase: str | None, now: _Moment) -> None:
        if phase is not None:
            self._recorder.rows.add_seconds(f"overview/{phase}_seconds", self._mark.until(now))
            if phase == "optimizer" and now.collectives != self._mark.collectives:
                self._has_optimizer_collectives = True
            if now.collectives:
                self._share_out(phase, now)
        self._mark, self._hold_ups = now, []

    def _share_out(self, phase: str, now: _Moment) -> None:
        """Between this rank's own work and its waits for others."""
        rows, since = self._recorder.rows, self._mark
        hold_ups = [each for each in self._hold_ups if phase == "data_wait" and each[1].on_host <= now.on_host]
        for start, end in hold_ups:
            rows.add_seconds(f"{SIGNAL}held_up", start.until(end))
        if self._is_own_time(phase, now, len(hold_ups)):
            for start, end in [*hold_ups, (now, now)]:
                rows.add_seconds(f"{SIGNAL}alone_in_{phase}", since.until(start))
                since = end

    def _is_own_time(self, phase: str, now: _Moment, timed_collectives: int) -> bool:
        """Whether a rank that took longer than others over the rest of this stretch has itself to blame."""
        if now.collectives == self._mark.collectives + timed_collectives:
            return True
        # Many loops average a metric between steps. All who wait there are level, so none stands out. But one of two
        # would, if the other has lost that time in an optimizer whose time is left out.
        is_among_all = phase == "data_wait" and now.partial_collectives == self._mark.partial_collectives
        return is_among_all and not (
            self._has_optimizer_collectives and has_process_group() and dist.get_world_size() == 2
        )

    def _before_blocking_call(self) -> Callable[[], None] | None:
        """NCCL holds up the device and not the host, so only events on either side of the call show the wait."""
        target, hold_ups = self._target, self._hold_ups
        if self._has_forward or target.is_in_backward or target.is_on_another_thread or len(hold_ups) >= MAX_HOLD_UPS:
            return None
        start = self._now()
        return lambda: hold_ups.append((start, self._now()))

    def _before_wrapper(self) -> None:
        self._entered_at = self._now()

    def _after_evaluation(self) -> None:
        # Once a step is under way, a no_grad pass is part of it: a teacher's, or a line search's.
        if not (self._has_forward or self._has_backward):
            self._lap(None, self._now())

    def _before_forward(self) -> None:
        if self._has_sat_out:
            self._mark = self._step_mark = self._now()
        started_at = max(self._mark.on_host, self._target.calls.pass_started_at)
        self._lap("data_wait", self._entered_at if self._entered_at.on_host >= started_at else self._now(started_at))
        self._has_forward, self._has_sat_out = True, False

    def _before_backward(self) -> None:
        self._backward_at = self._now()

    def _after_backward(self, backward: Backward) -> None:
        self._lap("forward" if self._has_forward else None, self._backward_at)
        self._lap("backward", self._now())
        self._has_forward, self._has_backward = False, True
        if self._has_stepped_in_backward:
            self._end_update()

    def _around_late_backward(self, is_over: bool) -> None:
        self._lap("forward" if self._has_forward and not is_over else "backward", self._now())

    def _before_update(self, optimizer: Optimizer) -> None:
        target = self._target
        if target.has_cuda_graphs and not (self._has_forward or self._has_backward or target.is_in_backward):
            self._lap(None, self._now())  # the passes were replayed

    def _after_optimizer(self, optimizer: Optimizer, skipped: Value) -> None:
        if self._target.is_in_backward:
            self._has_stepped_in_backward = True
        else:
            self._end_update()

    def _end_update(self) -> None:
        self._lap("optimizer", now := self._now())
        self._has_forward = self._has_backward = self._has_stepped_in_backward = False
        self._stepped_at = now

    def _before_step_ends(self, is_finished: bool) -> None:
        if not is_finished:
            self._has_sat_out = True
            return
        if self._has_forward or self._has_backward:
            # One optimizer has run twice, and only now is it clear that the step ended with its last run.
            now = max(self._stepped_at, self._step_mark, key=lambda moment: moment.on_host)
        else:
            self._lap("optimizer", now := self._now())
        self._recorder.state("waits_on_device", "", now.device is not None and not _blocks_the_host())
        self._recorder.rows.add_seconds(STEP_SECONDS, self._step_mark.until(now))
        self._step_mark = now


def _blocks_the_host() -> bool:
    """gloo does so also for CUDA tensors."""
    return not has_process_group() or dist.get_backend() == "gloo"
