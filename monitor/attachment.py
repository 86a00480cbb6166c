"""One monitor on its models: builds the parts, joins them up, and takes them apart."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from torch import nn
from torch.optim import Optimizer

from monitor.alerts import Alert, TrainingStopped
from monitor.claims import Claim
from monitor.config import Config
from monitor.config.msprobe import settled
from monitor.launch import RunFolder, job_number
from monitor.loop import StepTracker, Target
from monitor.loop.interception import guarded
from monitor.loop.ranks import rank_and_size
from monitor.notes import Notes
from monitor.outflow import Outflow
from monitor.probes import PROBES
from monitor.probes.manual import ManualProbe
from monitor.probes.trace import TraceProbe
from monitor.recording import Recorder
from monitor.recording.accounts import FIXED
from monitor.recording.frames import PendingStep
from monitor.records import Attempt, Probe
from monitor.reloading import ConfigFile, ConfigWatcher
from monitor.setups.values import Setup
from monitor.termination import BEFORE_SIGTERM, halt_if_dying

#: Keeps each monitor alive after its caller has dropped it.
_OPEN: list[Attachment] = []


@dataclass(frozen=True)
class Owner:
    """What a `TrainerMon` brings along."""

    notes: Notes
    folder: RunFolder
    summary_writer: Any
    callbacks: Sequence[Callable[[Alert], object]]
    #: Besides the registered ones.
    probes: Sequence[Callable[[Config], Probe]]
    #: The file to reload, if any.
    file: ConfigFile | None
    on_config_change: Callable[[Config], None]
    #: Those of a framework that runs the loop, for the setup.
    trainer_settings: Setup


class Attachment:
    #: Another framework's adapter has its own.
    target_class, trace_class = Target, TraceProbe
    steps_class: type[StepTracker] = StepTracker
    manual_class: type[ManualProbe] = ManualProbe

    def __init__(
        self,
        config: Config,
        owner: Owner,
        first_step: int,
        models: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
    ) -> None:
        self.claim = Claim.of(config, models.values())
        _close_earlier(self.claim, owner.notes)
        self.is_open = True
        self.is_abandoned = False
        #: Another records the same training before or after it, so this one need not see a step.
        self.is_one_of_several = False
        #: Whether it should carry on where the run's earlier steps left off. The next fold of a dataset does not.
        self.is_resume = first_step > 0
        self._config, self._owner, self._notes, self._first_step = config, owner, owner.notes, first_step
        self._next_step_at_close: int | None = None
        self._edits: deque[Config] = deque(maxlen=1)
        self._probes = ExitStack()
        #: Outlasts the hooks: a launcher sends SIGTERM just as a rank that has failed writes its last steps.
        self._until_written = ExitStack()
        self.recorder = Recorder(config, self._notes, first_step, self._submit)
        self._outflow = Outflow(self.recorder, self._find_place)
        self._target = self.target_class(models, optimizers, self.recorder)
        self._target.trainer_settings = owner.trainer_settings
        self._steps = self.steps_class(self._target, self.recorder)
        self.tracing = self.trace_class(self._target, self.recorder, self._steps, self._count_alerts)
        with self._until_written, ExitStack() as stack:
            self._attach(stack)
            self._installed, self._until_written = stack.pop_all(), self._until_written.pop_all()

    def flush(self) -> None:
        if writer := self._outflow.started_writer():
            writer.flush()

    def call_manual(self, method: str, *args: Any) -> None:
        started = perf_counter()
        try:
            getattr(self.manual, method)(*args)
        except Exception as error:
            self._notes.failure(f"{method}()", error)
        self.recorder.hook_seconds += perf_counter() - started

    def change_config(self, config: Config) -> None:
        """Now if no step is under way, and else once it has ended."""
        self._edits.append(config)
        self._apply_edit()

    def close(self, is_exiting: bool = False) -> None:
        if not self.is_open:
            return
        self._next_step_at_close, self.is_open = self.next_step, False
        self._outflow.close_pulse(is_exiting)
        with self._until_written, ExitStack() as last:
            last.callback(self._outflow.await_retirement)
            last.callback(self._close_writer)
            last.callback(self._target.release)
            last.callback(self._uninstall)
            guarded(self._steps, self._steps.finish)

    @property
    def has_stepped(self) -> bool:
        return self._steps.has_stepped

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return self._target.optimizers

    @property
    def next_step(self) -> int:
        """Closing writes an unfinished step, and a resume has to make that one again."""
        known = self._next_step_at_close
        return self.recorder.step + self._steps.is_partly_stepped if known is None else known

    def forget(self) -> None:
        """In a forked child, such as a loader worker: the parent does the recording."""
        self.is_open, self._notes.is_muted = False, True
        with self._until_written:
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
        self._until_written.enter_context(BEFORE_SIGTERM.joined(self._outflow))
        for optimizer in self._target.optimizers.values():
            finalizer = weakref.finalize(optimizer, self._after_optimizer_is_freed)
            finalizer.atexit = False
            stack.callback(finalizer.detach)
        if (file := self._owner.file) is not None:
            stack.callback(ConfigWatcher(file, self._config, self._notes, self._edits).close)
            if self._config.ranks is not None and rank_and_size()[0] not in self._config.ranks:
                self.recorder.stop()
        stack.callback(lambda: self._probes.close())
        self._attach_probes()
        self._steps.attach(stack)
        self.recorder.between_steps, self.recorder.stop_if_asked = self._between_steps, self._stop_if_asked
        self._outflow.start_pulse()

    def _attach_probes(self) -> None:
        """The old ones go last, so that what both share stays installed: the count of collectives, for one."""
        with self._probes:
            self._probes = ExitStack()
            self._target.events.clear()
            self._target.calls.forget_schedules()
            self.manual = self.manual_class(self._target, self.recorder, self._steps)
            # First, so that its mode is off again by the time the others read the parameters.
            self.tracing.attach(self._probes)
            for name, build in self._probe_builders():
                try:
                    build(self._config).attach(self._target, self.recorder, self._probes)
                except Exception as error:
                    self._notes.failure(name, error)
                self.recorder.account = self.recorder.accounts[FIXED]
        # A job can hang before its first step has ended.
        self._target.events.forward_started.subscribe(self._outflow.start_pulse)

    def _probe_builders(self) -> list[tuple[str, Callable[[Config], Probe]]]:
        return [*((build.__name__, build) for build in self._owner.probes), *((name, PROBES[name]) for name in PROBES)]

    def _between_steps(self) -> None:
        if self._edits:
            self._apply_edit()
        self._stop_if_asked()
        if self._config.alerts.stop_on or self._config.trace.on_alert:
            self._target.events.waited.emit()

    def _apply_edit(self) -> None:
        if not (self.is_open and self._steps.is_at_edge):
            return
        step, edited = self.recorder.step, self._edits.pop()
        config = settled(edited, self._first_step, step, len(self._target.models))
        if not (changed := ", ".join(key for key, value in config if value != getattr(self._config, key))):
            return
        self._config = config
        self._owner.on_config_change(edited)
        self.recorder.reconfigure(config)
        self._attach_probes()
        self._outflow.reconfigure(config)
        self._steps.restart()
        self._notes.say(f"the config has changed from step {step} on: {changed}.")
        for warning in config.warnings():
            self._notes.say(warning)

    def _stop_if_asked(self) -> None:
        writer = self._outflow.writer
        if writer and self._config.alerts.stop_on and (alert := writer.take_stopping_alert()) is not None:
            writer.flush()
            raise TrainingStopped(alert)

    def _count_alerts(self) -> int:
        return 0 if (writer := self._outflow.writer) is None else writer.count_alerts()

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
        if writer := self._outflow.started_writer():
            is_first = pending.step == self._first_step and not pending.is_open
            if is_first and self.is_resume and self._config.alerts.enabled:
                pending = replace(pending, readers=[*pending.readers, self._outflow.with_earlier_attempt])
            writer.submit(pending)
            halt_if_dying()
        else:
            self.is_abandoned = self._owner.file is None
            self.recorder.stop()

    def _find_place(self) -> Attempt:
        owner, place, step = self._owner, rank_and_size(), self._first_step
        job = job_number(folder := owner.folder.settle(is_for_writing=True), step)
        attempt = Attempt(self._config, folder, *place, step, self._notes, owner.summary_writer, job, owner.callbacks)
        return replace(attempt, kernel=self.recorder.kernels.name)

    def _close_writer(self) -> None:
        if (writer := self._outflow.started_writer()) is None:
            return
        if not self._steps.has_stepped:
            if not self.is_one_of_several:
                self._steps.say_why_none_ended()
        elif self.recorder.step <= self._config.start_step:
            self._notes.say(
                f"nothing was recorded, as training ended at step {self.recorder.step}, before start_step "
                f"({self._config.start_step}). An earlier run in output_dir stays as it was."
            )
        else:
            self.tracing.say_what_was_missed()
            if not self.is_one_of_several and self.recorder.has_missed_every_turn():
                self._notes.say(
                    f"no layer was measured since step {self._first_step}, as `every` counts from start_step "
                    f"({self._config.start_step}), and not from a resume. Lower it, or train for longer."
                )
        writer.close()


def _close_earlier(claim: Claim, notes: Notes) -> None:
    for attachment in list(_OPEN):
        if attachment.is_abandoned:
            attachment.close()
        elif claim.replaces(attachment.claim):
            attachment.close()
            notes.say("this monitor replaces an earlier one, which is now closed.")


def _forget_all() -> None:
    for attachment in list(_OPEN):
        attachment.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
