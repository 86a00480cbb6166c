"""This rank's writer and heartbeat. Both start once its place in the job is known, and only if it records."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from monitor.config import Config
from monitor.launch import can_agree, is_recorded
from monitor.pulse import Pulse
from monitor.recording import Recorder, Writer
from monitor.records import Attempt, Frame
from monitor.resuming import with_earlier_figures
from monitor.sinks import SINKS


class Outflow:
    def __init__(self, recorder: Recorder, find_place: Callable[[], Attempt]) -> None:
        #: None until it is started, and on a rank that does not record.
        self.writer: Writer | None = None
        self._recorder, self._find_place = recorder, find_place
        # Now if possible: by the time the monitor closes, the process group and its store may be gone.
        self._attempt = find_place() if can_agree() else None
        self._sinks = {name: SINKS[name] for name in SINKS}
        self._pulse: Pulse | None = None
        self._retiring: threading.Thread | None = None
        self._is_rank_settled = self._is_closing = False

    def start_pulse(self) -> None:
        if self._pulse is None and self._attempt is None and can_agree():
            self._attempt = self._find_place()
        if self._pulse is not None:
            self._pulse.thread_id = threading.get_ident()
        elif not self._is_closing and self._attempt and self._is_recorded(self._attempt):
            with suppress(RuntimeError):  # no thread can start now. The next forward pass tries again.
                self._pulse = Pulse(self._attempt, self._recorder)

    def started_writer(self) -> Writer | None:
        """Started late, since the process group that tells the rank may be made after the monitor."""
        if not self._is_rank_settled:
            self._is_rank_settled = True
            attempt = self._attempt = self._attempt or self._find_place()
            self.start_pulse()
            if self._is_recorded(attempt):
                self.writer = Writer(attempt, self._sinks, self._report_writer_cost)
        return self.writer

    def reconfigure(self, config: Config) -> None:
        """A reload may add this rank to those that record, or take it out."""
        attempt = self._attempt = replace(self._attempt or self._find_place(), config=config)
        if not self._is_recorded(attempt):
            self._recorder.stop()
            self._retire()
        elif self.writer is not None:
            self.writer.reconfigure(config)
        else:
            self.await_retirement()
            self._attempt, self._is_rank_settled = replace(attempt, first_step=self._recorder.step), False
            self.start_pulse()

    def with_earlier_attempt(self, first: Frame) -> Frame:
        return first if self._attempt is None else with_earlier_figures(self._attempt, first)

    def close_pulse(self, is_exiting: bool) -> None:
        self._is_closing = True
        if self._pulse is not None:
            self._pulse.close(is_exiting)

    def await_retirement(self) -> None:
        if self._retiring is not None:
            self._retiring.join()

    def save_before_dying(self) -> None:
        pulse, writer = self._pulse, self.writer
        with nullcontext() if pulse is None else pulse.terminating():
            if writer is not None:
                attempt = self._attempt
                whose = f"rank {attempt.rank}" if attempt and attempt.world_size > 1 else "the process"
                self._recorder.notes.keep(f"SIGTERM ended {whose} in step {self._recorder.step}.")
                writer.save_before_dying()

    def await_posts(self) -> None:
        if (writer := self.writer) is not None:
            writer.await_posts()

    def _retire(self) -> None:
        """This rank no longer records. Training does not wait for its last steps to be written."""
        pulse, writer, self._pulse, self.writer = self._pulse, self.writer, None, None
        if pulse is not None:
            pulse.has_retired = True

        def close() -> None:
            if pulse is not None:
                pulse.close(is_exiting=False)
            if writer is not None:
                writer.close()

        if pulse or writer:
            self._retiring = threading.Thread(target=close, name="trainermon-closer")
            self._retiring.start()

    def _is_recorded(self, attempt: Attempt) -> bool:
        return is_recorded(attempt.config, attempt.rank, attempt.world_size, attempt.notes)

    def _report_writer_cost(self, seconds: float) -> None:
        self._recorder.writer_seconds = seconds
