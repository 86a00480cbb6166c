"""The writer thread, and the bounded queue before it. Handing over a step never waits."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from monitor.alerts import Alert
from monitor.config import Config
from monitor.notes import device_fault_in, owner_name
from monitor.recording.frames import PendingStep, build_frame
from monitor.recording.outlets import Outlets
from monitor.recording.signals import outcome_signals
from monitor.records import Attempt, Frame, Gap, Sink
from monitor.tags import LOSS, STEP_SECONDS

#: The queue's bound, in rows of about 100 bytes. A step counts as at least STEP_ROWS.
MAX_QUEUED_ROWS = 1_000_000
STEP_ROWS = 100
FLUSH_SECONDS = 1.0
#: Quick steps are taken several at a time, as waking the thread to cold caches costs more than a step's work does.
#: The step's number decides, so that ranks pause together.
BATCH_STEPS = 10, 5, 2, 1
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.001, 0.02
#: A job this quiet may be hung and about to be killed, so its last steps are written in full.
QUIET_SECONDS, QUIET_STEPS = 30.0, 10
#: How long `flush` and `close` wait for a writer that gets nowhere.
PATIENCE_SECONDS = 20.0
#: How long `alerts.stop_on` waits for the rules. It does not wait again until they have caught up.
RULE_PATIENCE_SECONDS = 2.0
#: Likewise for `trace.on_alert`.
TRACE_PATIENCE_SECONDS = 0.25


class _Judged(threading.Event):
    """In the queue, it is set once the rules have seen all before it. Nothing is flushed for it."""


class _Final(threading.Event):
    """As for `flush`, but the process is about to die, so the rows that are held back go out too."""


class _Posted(threading.Event):
    """In the queue, it is set once the webhook has had the alerts before it."""


class Writer:
    def __init__(
        self,
        attempt: Attempt,
        sinks: Mapping[str, Callable[[Attempt], Sink]],
        report_cost: Callable[[float], None],
    ) -> None:
        self._notes = attempt.notes
        self._report_cost = report_cost
        self._has_other_ranks = attempt.world_size > 1
        self._outlets = Outlets(attempt, sinks)
        self._queue: deque[tuple[PendingStep, int] | threading.Event | Config | None] = deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._submitted_at = 0.0
        # Each counter is written by one thread only, so there is no lock for training to wait on.
        self._rows_submitted = self._rows_taken = 0
        self._dropped_steps = 0
        #: The steps that are being dropped, and all that have been since the writer last looked, by first step.
        self._dropping: Gap | None = None
        self._gaps: dict[int, Gap] = {}
        #: A fact is stated only once, and so goes with the next step that is taken.
        self._facts_of_dropped: dict[str, float] = {}
        self._newest: Frame | None = None
        #: The last steps just after which the script has logged another loss than that of backward.
        self._overruled_losses: deque[int] = deque(maxlen=2)
        self._flush_at = self._quiet_at = 0.0
        self._judged = threading.Condition()
        self._judged_before = self._submitted_step = self._taken_step = -1
        #: The step for which `stop_on` last waited in vain.
        self._overdue_step = -1
        self._is_on_host = True
        self._last_judged: _Judged | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._start()

    def submit(self, pending: PendingStep) -> None:
        self._raise_if_strict()
        self._start()
        if pending.is_open:
            self._queue.append((pending, 0))
            self._wake_ups.put(None)
            return
        # Dropping goes on until there is real room, so that a slow disk makes few gaps.
        if self._rows_submitted - self._rows_taken >= MAX_QUEUED_ROWS // (2 if self._dropping else 1):
            self._drop(pending.step)
            self._facts_of_dropped.update(pending.facts)
            return
        if self._dropping and pending.step <= self._dropping.last_step:
            return  # what was logged after a dropped step
        if self._facts_of_dropped:
            pending = replace(pending, facts=self._facts_of_dropped | dict(pending.facts))
        self._dropping, self._facts_of_dropped = None, {}
        size = max(pending.size, STEP_ROWS)
        self._rows_submitted += size
        self._queue.append((pending, size))
        self._is_on_host = all(part.is_on_host for part in pending.parts)
        if pending.step != self._submitted_step:
            seconds, self._submitted_at = pending.wall_time - self._submitted_at, pending.wall_time
            self._submitted_step = pending.step
            batch = next((steps for steps in BATCH_STEPS if steps * seconds < FLUSH_SECONDS), 1)
            if (pending.step + 1) % batch == 0 or self._rows_submitted - self._rows_taken > MAX_QUEUED_ROWS // 10:
                self._wake_ups.put(None)

    def reconfigure(self, config: Config) -> None:
        """For the steps that are submitted from now on."""
        self._queue.append(config)

    def take_stopping_alert(self) -> Alert | None:
        """For `alerts.stop_on` only. Waits a moment for the rules to have seen all but the newest step."""
        self._wake_ups.put(None)
        with self._judged:
            if self._judged_before >= self._overdue_step and not self._judged.wait_for(
                lambda: self._judged_before >= self._submitted_step, RULE_PATIENCE_SECONDS
            ):
                self._overdue_step = self._submitted_step
        alert, self._outlets.stopping_alert = self._outlets.stopping_alert, None
        return alert

    def count_alerts(self) -> int:
        """For `trace.on_alert` only. Waits a moment for the rules to see the newest step, but never for a device."""
        if self._last_judged is None or self._last_judged.is_set():
            self._last_judged = _Judged()
            self._queue.append(self._last_judged)
            self._wake_ups.put(None)
            self._last_judged.wait(TRACE_PATIENCE_SECONDS if self._is_on_host else 0)
        return self._outlets.alerted_steps

    def flush(self) -> None:
        flushed = threading.Event()
        self._queue.append(flushed)
        self._wait_for(flushed)

    def save_before_dying(self) -> None:
        """From another thread than training's. The process does not outlive its deadline, so this needs none."""
        self._wait_while_dying(_Final())

    def await_posts(self) -> None:
        self._wait_while_dying(_Posted())

    def close(self) -> None:
        self._queue.append(None)
        has_stopped = self._wait_for(self._stopped)
        if self._thread is None:
            self._run()
        elif has_stopped:
            self._thread.join()

    def _start(self) -> None:
        """At a limit on threads, steps wait in the queue until one can start."""
        if self._thread is None:
            try:
                (thread := threading.Thread(target=self._run, name="trainermon-writer", daemon=True)).start()
                self._thread = thread
            except RuntimeError as error:
                self._notes.say(f"the writer thread cannot start ({error}). Steps wait in memory until it can.")

    def _wait_while_dying(self, request: threading.Event) -> None:
        self._queue.append(request)
        self._wake_ups.put(None)
        # A writer that is closing never gets to it.
        while self._thread is not None and not (request.wait(LONGEST_POLL_SECONDS) or self._stopped.is_set()):
            pass

    def _drop(self, step: int) -> None:
        if step <= (self._dropping.last_step if self._dropping else self._submitted_step):
            return
        first = self._dropping.first_step if self._dropping else step
        self._dropping = self._gaps[first] = Gap(first, step, "writing could not keep up")
        self._dropped_steps += 1
        self._notes.say(
            f"writing cannot keep up, so steps are dropped, from step {step} on; system/dropped_steps counts them. "
            "Use a faster disk, raise write_every or narrow targets.",
            topic="dropped",
        )

    def _wait_for(self, event: threading.Event) -> bool:
        self._start()
        if self._thread is None:
            return False
        self._wake_ups.put(None)
        taken = None
        while taken != self._rows_taken and not event.is_set():
            taken = self._rows_taken
            event.wait(PATIENCE_SECONDS)
        if not event.is_set():
            self._notes.say(
                f"nothing could be written for {PATIENCE_SECONDS:.0f} seconds, so the last steps may be missing. "
                "Check the file system of output_dir."
            )
        self._raise_if_strict()
        return event.is_set()

    def _raise_if_strict(self) -> None:
        if (error := self._outlets.error) is not None:
            self._outlets.error = None
            raise error

    def _run(self) -> None:
        self._outlets.open()
        while True:
            if not self._queue:
                self._sleep()
                continue
            if isinstance(item := self._queue.popleft(), tuple):
                with self._outlets.guarded("the writer thread"):
                    (self._take_open if item[0].is_open else self._take_or_note_gap)(item[0])
                self._rows_taken += item[1]
                if time.monotonic() > self._flush_at + (FLUSH_SECONDS if self._queue else 0):
                    self._flush_sinks()
                self._report_cost(time.thread_time())
                continue
            self._release_newest()
            self._report_gaps()
            if item is None:
                break
            if isinstance(item, Config):
                self._outlets.reconfigure(item)
                continue
            if isinstance(item, _Final):
                self._outlets.write_held_rows()
            if isinstance(item, _Posted):
                self._outlets.await_posts()
            elif not isinstance(item, _Judged):
                self._outlets.flush(is_asked_for=True)
                self._flush_at = time.monotonic() + FLUSH_SECONDS
                self._outlets.settle()
            item.set()
        self._outlets.close()
        self._stopped.set()

    def _sleep(self) -> None:
        try:
            self._wake_ups.get(timeout=FLUSH_SECONDS)
        except queue.Empty:
            if not self._queue:
                self._while_idle()

    def _while_idle(self) -> None:
        if (newest := self._newest) and list(self._overruled_losses) == [newest.step - 2, newest.step - 1]:
            self._newest = _without_loss(newest)
        self._release_newest()
        if time.monotonic() > self._quiet_at:
            self._outlets.write_held_rows()
        self._flush_sinks()

    def _await_devices(self, pending: PendingStep) -> None:
        """Asks, and does not block: if a GPU hangs, the steps before this one must still be written."""
        started = idle_at = time.monotonic()
        while not all(part.has_arrived() for part in pending.parts):
            if (now := time.monotonic()) > idle_at + FLUSH_SECONDS:
                idle_at = now
                self._while_idle()
            time.sleep(min(SHORTEST_POLL_SECONDS + (now - started) / 4, LONGEST_POLL_SECONDS))

    def _report_gaps(self) -> None:
        for first in list(self._gaps):
            self._outlets.note_gap(self._gaps.pop(first))

    def _flush_sinks(self) -> None:
        self._report_gaps()
        self._outlets.flush(has_backlog=self._newest is not None)
        self._flush_at = time.monotonic() + FLUSH_SECONDS

    def _take_open(self, pending: PendingStep) -> None:
        self._release_newest()
        self._outlets.judge_open_step(self._frame_of(pending, {}))

    def _frame_of(self, pending: PendingStep, sampled: Mapping[str, float]) -> Frame:
        self._await_devices(pending)
        frame = build_frame(pending, sampled, self._has_other_ranks, self._notes.has_failed)
        for reader in pending.readers:
            with self._outlets.guarded("completing a step"):
                frame = reader(frame)
        return frame

    def _take_or_note_gap(self, pending: PendingStep) -> None:
        is_new, self._taken_step = pending.step > self._taken_step, pending.step
        try:
            self._take(pending)
        except Exception as error:
            if is_new:
                cause = (
                    "the GPU had failed" if device_fault_in(error) else f"the monitor failed ({type(error).__name__})"
                )
                self._outlets.note_gap(Gap(pending.step, pending.step, cause))
            raise

    def _take(self, pending: PendingStep) -> None:
        """Holds the newest step back for a moment, so that what is logged just after it joins its event."""
        sampled = {"system/dropped_steps": float(self._dropped_steps)} if self._dropped_steps else {}
        for sampler in pending.samplers:
            with self._outlets.guarded(owner_name(sampler)):
                sampled.update(sampler())
        if self._newest is not None and self._newest.step != pending.step:
            self._release_newest()
        with self._judged:
            self._judged_before = pending.step
            self._judged.notify()
        frame = self._frame_of(pending, sampled)
        if self._newest is not None:
            found = self._newest.scalars.get(LOSS, 0.0)
            if not math.isclose(found, frame.scalars.get(LOSS, found), rel_tol=0.01):
                self._overruled_losses.append(pending.step)
            signals = {**outcome_signals(self._newest.scalars, frame.scalars), **self._newest.signals}
            frame = replace(self._newest, scalars={**self._newest.scalars, **frame.scalars}, signals=signals)
        self._newest = frame
        step_seconds = frame.scalars.get(STEP_SECONDS, 0.0)
        self._quiet_at = time.monotonic() + max(QUIET_SECONDS, QUIET_STEPS * step_seconds)

    def _release_newest(self) -> None:
        frame, self._newest = self._newest, None
        if frame is not None:
            with self._outlets.guarded("the writer thread"):
                self._outlets.write(frame)


def _without_loss(frame: Frame) -> Frame:
    """The script's own is still to come, on another scale. A NaN is one on any."""
    scalars = {tag: value for tag, value in frame.scalars.items() if tag != LOSS or not math.isfinite(value)}
    return replace(frame, scalars=scalars)
