"""Writes one attempt of one rank."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from monitor.alerts import Alert
from monitor.records import Attempt, Frame, Gap
from monitor.store import layout
from monitor.store.files import append_whole, write_json
from monitor.store.gaps import stored_gaps
from monitor.store.home import Home
from monitor.store.quota import Quota
from monitor.store.survey import last_step_in
from monitor.store.tables import Tables
from monitor.wording import quoted

#: While writing fails, so many rows of about 100 bytes wait for it to work again.
MAX_WAITING_ROWS = 1_000_000


class StoreWriter:
    """Touches the disk only in `flush`, and tries again there after a failure."""

    def __init__(self, attempt: Attempt) -> None:
        self._home = Home(attempt)
        #: The last flush worked.
        self._is_sound = False
        self._first_step = max(attempt.first_step, attempt.config.start_step)
        self._first_waiting_step = self._next_step = self._first_step
        #: The last that has scalars, and the last whose scalars have reached the disk.
        self._last_step_with_scalars = self._last_stored_step = -1
        self._gaps: list[Gap] = []
        self._has_new_gaps = False
        self._tables = Tables(attempt)
        self._streams = self._tables.streams
        self._alerts: dict[object, Alert] = {}
        self._unwritten_alerts: set[object] = set()
        self._files: list[Callable[[Path], None]] = []
        self._setup: Mapping[str, object] | None = None
        self._is_setup_written = False
        self._attempt, self._last_step = attempt, attempt.first_step - 1
        self._has_new_range = False
        self.reconfigure(attempt)

    def reconfigure(self, attempt: Attempt) -> None:
        """`diagnose` and `watch` take the rules' options and the ranks from the stored config."""
        old, new = self._attempt.config, attempt.config
        self._has_new_range |= (old.start_step, old.stop_step) != (new.start_step, new.stop_step)
        self._attempt = self._home.attempt = attempt
        for table in layout.KEYED_TABLES:
            self._streams[table].max_file_bytes = Quota.of(attempt).file_bytes
        self._has_new_config = self._home.path is not None

    def write(self, frame: Frame) -> None:
        if frame.step > self._last_step:
            self._note_steps_left_out(frame.step)
            self._last_step, self._has_new_range = frame.step, False
        self._next_step = max(self._next_step, frame.step + 1)
        if frame.scalars:
            self._last_step_with_scalars = frame.step
        self._tables.add(frame)
        self._files += frame.files
        # The first stands. A reloaded config brings another, from a later step.
        self._setup = self._setup or frame.setup
        for alert in (*frame.alerts, *frame.updated_alerts):
            self._alerts[alert.identity] = alert
            self._unwritten_alerts.add(alert.identity)

    def note_gap(self, gap: Gap) -> None:
        last = self._gaps[-1] if self._gaps else None
        if last and last.cause == gap.cause and last.first_step <= gap.first_step <= last.last_step + 1:
            gap = self._gaps.pop()._replace(last_step=max(last.last_step, gap.last_step))
        self._gaps.append(gap)
        self._has_new_gaps = True

    def flush(self) -> None:
        self._tables.batch()
        try:
            self._write_waiting()
        except OSError as error:
            rows = sum(each.batch.num_rows for stream in self._streams.values() for each in stream.pending)
            if rows > MAX_WAITING_ROWS:
                self._give_up(f"writing failed ({error.strerror})")
            raise
        except Exception as error:
            self._give_up(f"writing failed ({type(error).__name__})")
            raise

    def close(self) -> None:
        self._streams["stats"].finish()
        if self._home.path is not None:
            if not self._is_sound:
                (self._home.path / layout.UNWRITTEN_FILE).touch()
            (self._home.path / layout.ENDED_FILE).touch()

    def _note_steps_left_out(self, step: int) -> None:
        """The stored config is the last one, and no longer explains them."""
        first = max(self._last_step + 1, self._attempt.config.start_step)
        if self._has_new_range and first < step:
            self.note_gap(Gap(first, step - 1, "start_step or stop_step left them out, until a reload"))

    def _write_waiting(self) -> None:
        was_sound, self._is_sound = self._is_sound, False
        if not was_sound:
            self._check_folders()
        try:
            self._write_tables()
        except OSError as error:
            if not was_sound or error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            self._write_waiting()
        self._is_sound = True

    def _check_folders(self) -> None:
        layout.write_manifest(self._attempt.folder, self._attempt.rank)
        was_there = self._home.path is not None
        self._home.look_again()
        folder = quoted(self._attempt.folder)
        if self._home.path is None and was_there:
            self._write_anew_after(self._first_step - 1, "the folder was deleted")
            self._attempt.notes.say(
                f"{folder} was deleted while training, with the steps before {self._first_waiting_step}. It is made "
                "again for the rest.",
                topic="deleted",
            )
        elif self._home.path is not None:
            kept = max(last_step_in(self._home.path), self._first_step - 1)
            if kept < self._last_stored_step:
                self._attempt.notes.say(
                    f"{folder} has gone back to an earlier state, as after a remount or a restore. It lacks steps "
                    f"{kept + 1} to {self._first_waiting_step - 1}.",
                    topic="gone back",
                )
            if kept < self._last_stored_step or not was_there:
                self._write_anew_after(kept, "the folder went back to an earlier state")

    def _write_anew_after(self, last_kept: int, cause: str) -> None:
        """The folder has lost what was written after this step."""
        self._unwritten_alerts, self._is_setup_written, self._last_stored_step = set(self._alerts), False, -1
        self._has_new_config = self._home.path is not None
        for stream in self._streams.values():
            stream.abandon()
        lost = Gap(last_kept + 1, self._first_waiting_step - 1, cause)
        later = [gap for gap in self._gaps if gap.last_step > lost.last_step]
        self._gaps = later if self._home.path is None else [*stored_gaps(self._home.path), *later]
        self.note_gap(lost)

    def _write_tables(self) -> None:
        if self._has_new_config:
            self._home.describe(self._home.claim())
            self._has_new_config = False
        if self._has_new_gaps:
            write_json(self._home.claim() / layout.GAPS_FILE, [gap._asdict() for gap in self._gaps])
            self._has_new_gaps = False
        if self._unwritten_alerts:
            path = self._home.claim() / layout.ALERTS_FILE
            alerts = (alert for key, alert in self._alerts.items() if key in self._unwritten_alerts)
            lines = "".join(json.dumps(each.as_json()) + "\n" for each in alerts)
            append_whole(path, lines.encode(), is_new=not path.exists())
            self._unwritten_alerts.clear()
        has_scalars = bool(self._streams["scalars"].pending)
        for stream in self._streams.values():
            if stream.pending:
                stream.flush(self._home.claim())
        self._first_waiting_step = self._next_step
        if has_scalars:
            self._last_stored_step = self._last_step_with_scalars
        if self._setup and not self._is_setup_written:
            write_json(self._home.claim() / layout.SETUP_FILE, self._setup)
            self._is_setup_written = True
        while self._files:
            # One try each, as a trace can be large.
            self._files.pop(0)(self._home.claim())

    def _give_up(self, cause: str) -> None:
        """Notes and alerts are few, and go on waiting."""
        if waiting := self._streams["scalars"].pending:
            self.note_gap(Gap(max(waiting[0].step, self._first_waiting_step), self._next_step - 1, cause))
        self._first_waiting_step = self._next_step
        for table, stream in self._streams.items():
            stream.pending = stream.pending if table == "notes" else []
