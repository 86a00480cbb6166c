"""Writes one attempt of one rank."""

from __future__ import annotations

import errno
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from monitor.alerts import Alert
from monitor.notes import quoted
from monitor.records import Attempt, Collective, Frame, Gap, Place
from monitor.stats import COLUMNS
from monitor.stats.moments import Indices
from monitor.store import layout
from monitor.store.extremes import Block, Blocks, block_steps
from monitor.store.files import append_whole, write_json
from monitor.store.home import Home
from monitor.store.quota import Quota
from monitor.store.streams import Pending, StreamWriter, Texts, as_arrow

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
        self._gaps: list[Gap] = []
        self._has_new_gaps = False
        self._streams = {table: StreamWriter(table) for table in layout.SCHEMAS}
        self._texts: dict[tuple[str, str], Texts] = defaultdict(Texts)
        #: The small tables' rows wait here, to go into one batch at each flush.
        self._values: dict[str, list[tuple[int, Mapping[str, float]]]] = {
            table: [] for table in ("scalars", "portions", "signals")
        }
        self._blocks = Blocks(block_steps(attempt.config.write_every, attempt.config.every), attempt.first_step)
        self._alerts: dict[object, Alert] = {}
        self._unwritten_alerts: set[object] = set()
        self._collectives: list[Collective] = []
        self._files: list[Callable[[Path], None]] = []
        self.reconfigure(attempt)

    def reconfigure(self, attempt: Attempt) -> None:
        """`diagnose` and `watch` take the rules' options and the ranks from the stored config."""
        self._attempt = self._home.attempt = attempt
        for table in layout.KEYED_TABLES:
            self._streams[table].max_file_bytes = Quota.of(attempt).file_bytes
        if self._home.path is not None:
            self._home.describe(self._home.path)

    def write(self, frame: Frame) -> None:
        self._next_step = max(self._next_step, frame.step + 1)
        if len(frame.key_ids):
            self._add_rows(frame)
        for block in self._blocks.add(frame):
            self._add_block(block)
        if frame.notes:
            messages = self._texts["notes", "message"].encode(list(frame.notes))
            self._add("notes", np.full(len(frame.notes), frame.step), messages)
        if frame.scalars:
            self._values["scalars"].append((frame.step, frame.scalars))
        if self._attempt.world_size > 1 and frame.scalars:
            self._values["portions"].append((frame.step, {layout.WALL_TIME: frame.wall_time, **frame.portions}))
        if frame.signals:
            self._values["signals"].append((frame.step, {layout.WALL_TIME: frame.wall_time, **frame.signals}))
        self._collectives += frame.collectives
        self._files += frame.files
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
        self._batch_values()
        self._batch_collectives()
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
            (self._home.path / layout.ENDED_FILE).touch()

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
        if not self._home.is_lost():
            return
        self._home.path, self._unwritten_alerts = None, set(self._alerts)
        for stream in self._streams.values():
            stream.abandon()
        self._gaps = [gap for gap in self._gaps if gap.last_step >= self._first_waiting_step]
        self.note_gap(Gap(self._first_step, self._first_waiting_step - 1, "the folder was deleted"))
        self._attempt.notes.say(
            f"{quoted(self._attempt.folder)} was deleted while training, with the steps before "
            f"{self._first_waiting_step}. It is made again for the rest.",
            topic="deleted",
        )

    def _write_tables(self) -> None:
        if self._has_new_gaps:
            write_json(self._home.claim() / layout.GAPS_FILE, [gap._asdict() for gap in self._gaps])
            self._has_new_gaps = False
        if self._unwritten_alerts:
            path = self._home.claim() / layout.ALERTS_FILE
            alerts = (alert for key, alert in self._alerts.items() if key in self._unwritten_alerts)
            append_whole(
                path, "".join(json.dumps(each.as_json()) + "\n" for each in alerts).encode(), not path.exists()
            )
            self._unwritten_alerts.clear()
        for stream in self._streams.values():
            if stream.pending:
                stream.flush(self._home.claim())
        self._first_waiting_step = self._next_step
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

    def _add_rows(self, frame: Frame) -> None:
        keys, table, rows = self._texts["stats", "key"], frame.key_table, len(frame.key_ids)
        keys.extend([f"{kind}/{name}" for kind, name in table.keys[len(keys) :]])
        shares = table.shares.columns(frame.key_ids)
        onsets = (np.arange(rows) if frame.onsets is None else frame.onsets).astype(np.int32)
        moments = pa.FixedSizeListArray.from_arrays(as_arrow(frame.moments.matrix), len(COLUMNS))
        columns = keys.column(frame.key_ids), *map(as_arrow, shares), as_arrow(onsets), moments
        self._add("stats", np.full(rows, frame.step), *columns)

    def _add_block(self, block: Block) -> None:
        key_ids = block.key_ids()
        first, last = (np.full(len(key_ids), step, np.int64) for step in (block.first_step, block.last_step))
        bounds = [
            pa.FixedSizeListArray.from_arrays(as_arrow(each[key_ids]), each.shape[1])
            for each in (block.low, block.high)
        ]
        self._add("extremes", first, self._texts["stats", "key"].column(key_ids), as_arrow(last), *bounds)

    def _batch_values(self) -> None:
        waiting, self._values = self._values, {table: [] for table in self._values}
        for table, entries in waiting.items():
            for _, group in groupby(entries, key=lambda entry: entry[0] // layout.SEGMENT_STEPS):
                steps, mappings = zip(*group, strict=True)
                names = self._texts[table, "name"].encode([name for each in mappings for name in each])
                values = np.array([value for each in mappings for value in each.values()], np.float64)
                self._add(table, np.repeat(steps, list(map(len, mappings))), names, as_arrow(values))

    def _batch_collectives(self) -> None:
        waiting, self._collectives = self._collectives, []
        segments = _column(waiting, "step", np.int64) // layout.SEGMENT_STEPS
        starts = np.flatnonzero(np.diff(segments, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(waiting)]):
            calls = waiting[start:stop]
            places = list(map(attrgetter("place"), calls))
            _, firsts, of_call = np.unique(
                np.fromiter(map(id, places), np.uint64), return_index=True, return_inverse=True
            )
            columns = []
            for field in list(layout.SCHEMAS["collectives"])[1:]:
                if field.name not in Place._fields:
                    columns.append(as_arrow(_column(calls, field.name, str(field.type))))
                    continue
                values = [getattr(places[first], field.name) for first in firsts.tolist()]
                if pa.types.is_dictionary(field.type):
                    texts = self._texts["collectives", field.name]
                    columns.append(texts.column(texts.ids_of(values)[of_call]))
                else:
                    columns.append(as_arrow(np.array(values, str(field.type))[of_call]))
            self._add("collectives", _column(calls, "step", np.int64), *columns)

    def _add(self, table: str, steps: Indices, *columns: pa.Array) -> None:
        batch = pa.RecordBatch.from_arrays([as_arrow(steps.astype(np.int64)), *columns], schema=layout.SCHEMAS[table])
        self._streams[table].pending.append(Pending(int(steps[0]), batch))


def _column(calls: list[Collective], name: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.fromiter(map(attrgetter(name), calls), dtype, len(calls))
