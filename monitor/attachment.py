"""One monitor on its models: builds the parts, joins them up, and takes them apart."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from monitor.alerts import Alert, TrainingStopped
from monitor.config import Config
from monitor.launch import RunFolder, can_agree, is_recorded, job_number
from monitor.loop import StepTracker, Target
from monitor.loop.interception import guarded
from monitor.loop.ranks import find_rank
from monitor.notes import Notes
from monitor.probes import PROBES
from monitor.probes.manual import ManualProbe
from monitor.pulse import Pulse
from monitor.recording import Recorder, Writer
from monitor.recording.accounts import FIXED
from monitor.recording.frames import PendingStep
from monitor.records import Attempt
from monitor.sinks import SINKS

#: Keeps each monitor alive after its caller has dropped it.
_OPEN: list[Attachment] = []


class Attachment:
    def __init__(
        self,
        config: Config,
        notes: Notes,
        folder: RunFolder,
        first_step: int,
        summary_writer: Any,
        models: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        callbacks: Sequence[Callable[[Alert], object]],
    ) -> None:
        _close_abandoned()
        self.is_open = True
        self.is_abandoned = False
        self._config, self._notes, self._folder, self._callbacks = config, notes, folder, callbacks
        self._first_step, self._summary_writer = first_step, summary_writer
        # Now if possible: by the time the monitor closes, the process group and its store may be gone.
        self._attempt = self._find_place() if can_agree() else None
        self._sinks = {name: SINKS[name] for name in SINKS}
        self._writer: Writer | None = None
        self._pulse: Pulse | None = None
        self._is_rank_settled = False
        self.recorder = Recorder(config, notes, first_step, self._submit)
        self._target = Target(models, optimizers, self.recorder)
        self._steps = StepTracker(self._target, self.recorder)
        self.manual = ManualProbe(self._target, self.recorder, self._steps)
        with ExitStack() as stack:
            self._attach(stack)
            self._installed = stack.pop_all()

    def flush(self) -> None:
        if writer := self._started_writer():
            writer.flush()

    def close(self, is_exiting: bool = False) -> None:
        if not self.is_open:
            return
        self.is_open = False
        if self._pulse is not None:
            self._pulse.close(is_exiting)
        with ExitStack() as last:
            last.callback(self._close_writer)
            last.callback(self._target.release)
            last.callback(self._uninstall)
            guarded(self._steps, self._steps.finish)

    def forget(self) -> None:
        """In a forked child, such as a loader worker: the parent does the recording."""
        self.is_open, self._notes.is_muted = False, True
        self._uninstall()

    def _close_at_exit(self) -> None:
        self.close(is_exiting=True)

    def _attach(self, stack: ExitStack) -> None:
        _OPEN.append(self)
        stack.callback(_OPEN.remove, self)
        # A multiprocessing child leaves through os._exit, which runs these but not atexit's.
        stack.callback(multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=100).cancel)
        atexit.register(self._close_at_exit)
        stack.callback(atexit.unregister, self._close_at_exit)
        for optimizer in self._target.optimizers.values():
            finalizer = weakref.finalize(optimizer, self._after_optimizer_is_freed)
            finalizer.atexit = False
            stack.callback(finalizer.detach)
        for name in PROBES:
            try:
                PROBES[name](self._config).attach(self._target, self.recorder, stack)
            except Exception as error:
                self._notes.failure(name, error)
            self.recorder.account = self.recorder.accounts[FIXED]
        self._steps.attach(stack)
        if self._config.alerts.stop_on:
            self.recorder.between_steps = self._stop_if_asked
        # A job can hang before its first step has ended.
        self._target.events.forward_started.subscribe(self._start_pulse)
        self._start_pulse()

    def _start_pulse(self) -> None:
        if self._pulse is None and self._attempt is None and can_agree():
            self._attempt = self._find_place()
        attempt = self._attempt
        if self._pulse is not None:
            self._pulse.thread_id = threading.get_ident()
        elif self.is_open and attempt and is_recorded(self._config, attempt.rank, attempt.world_size, self._notes):
            self._pulse = Pulse(attempt, self.recorder)

    def _stop_if_asked(self) -> None:
        if self._writer is not None and (alert := self._writer.take_stopping_alert()) is not None:
            self._writer.flush()
            raise TrainingStopped(alert)

    def _uninstall(self) -> None:
        try:
            self._installed.close()
        except Exception as error:
            self._notes.failure("removing a probe", error)

    def _after_optimizer_is_freed(self) -> None:
        """The garbage collector may run this at any point, so it only lets go. Closing comes later."""
        if not self._target.optimizers:
            self.is_abandoned = True
            self._target.release()

    def _submit(self, pending: PendingStep) -> None:
        if writer := self._started_writer():
            writer.submit(pending)
        else:
            self.is_abandoned = True
            self.recorder.stop()

    def _started_writer(self) -> Writer | None:
        """Started late, since the process group that tells the rank may be made after the monitor."""
        if not self._is_rank_settled:
            self._is_rank_settled = True
            attempt = self._attempt = self._attempt or self._find_place()
            self._start_pulse()
            if is_recorded(self._config, attempt.rank, attempt.world_size, self._notes):
                self._writer = Writer(attempt, self._sinks, self._report_writer_cost)
        return self._writer

    def _find_place(self) -> Attempt:
        folder, (rank, world_size), step = self._folder.settle(), find_rank() or (0, 1), self._first_step
        job = job_number(folder, step)
        return Attempt(
            self._config, folder, rank, world_size, step, self._notes, self._summary_writer, job, self._callbacks
        )

    def _report_writer_cost(self, seconds: float) -> None:
        self.recorder.writer_seconds = seconds

    def _close_writer(self) -> None:
        if (writer := self._started_writer()) is None:
            return
        if not self._steps.has_stepped:
            self._notes.say(
                "the optimizer never stepped while it was monitored, so there is no finished step to record. "
                "Pass monitor() the optimizer that training uses."
            )
        elif self.recorder.step <= self._config.start_step:
            self._notes.say(
                f"nothing was recorded, as training ended at step {self.recorder.step}, before start_step "
                f"({self._config.start_step})."
            )
        writer.close()


def _close_abandoned() -> None:
    for attachment in list(_OPEN):
        if attachment.is_abandoned:
            attachment.close()


def _forget_all() -> None:
    for attachment in list(_OPEN):
        attachment.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
