"""Writes one attempt of one rank."""

from __future__ import annotations

import json
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from itertools import count, groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from monitor import __version__
from monitor.alerts import Alert
from monitor.notes import quoted
from monitor.records import Attempt, Collective, Frame, Place
from monitor.stats import COLUMNS
from monitor.stats.moments import Indices
from monitor.store import layout
from monitor.store.extremes import Block, Blocks, block_steps
from monitor.store.files import append_whole, write_json
from monitor.store.repeats import MIN_SKIPPED_BYTES
from monitor.store.streams import Pending, StreamWriter, Texts, as_arrow


class StoreWriter:
    """Touches the disk only in `flush`, and starts afresh there after any failure."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._folder: Path | None = None
        self._has_manifest = False
        self._streams = {table: StreamWriter(table) for table in layout.SCHEMAS}
        self._texts: dict[tuple[str, str], Texts] = defaultdict(Texts)
        #: The small tables' rows wait here, to go into one batch at each flush.
        self._values: dict[str, list[tuple[int, Mapping[str, float]]]] = {
            table: [] for table in ("scalars", "portions", "signals")
        }
        self._blocks = Blocks(block_steps(attempt.config.write_every, attempt.config.every), attempt.first_step)
        self._alerts: dict[object, Alert] = {}
        self._collectives: list[Collective] = []
        self._files: list[Callable[[Path], None]] = []

    def reconfigure(self, attempt: Attempt) -> None:
        """`diagnose` and `watch` take the rules' options and the ranks from the stored config."""
        self._attempt = attempt
        if self._folder is not None:
            self._describe(self._folder)

    def write(self, frame: Frame) -> None:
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
        self._alerts.update({alert.identity: alert for alert in (*frame.alerts, *frame.updated_alerts)})

    def flush(self) -> None:
        self._batch_values()
        self._batch_collectives()
        notes, files, self._files = list(self._streams["notes"].pending), self._files, []
        try:
            if not self._has_manifest:
                self._write_manifest()
            self._write_alerts()
            for stream in self._streams.values():
                if stream.pending:
                    stream.flush(self._claimed_folder())
            for write in files:
                write(self._claimed_folder())
        except Exception:
            self._has_manifest = False
            # Notes are few, and tell a reader why steps are missing.
            for stream in self._streams.values():
                stream.pending.clear()
            self._streams["notes"].pending = notes
            raise

    def close(self) -> None:
        self._streams["stats"].finish()
        if self._folder is not None:
            (self._folder / layout.ENDED_FILE).touch()

    def _write_alerts(self) -> None:
        """They wait for as long as writing fails."""
        if self._alerts:
            path = self._claimed_folder() / layout.ALERTS_FILE
            lines = "".join(json.dumps(alert.as_json()) + "\n" for alert in self._alerts.values())
            append_whole(path, lines.encode(), is_new=not path.exists())
            self._alerts.clear()

    def _add_rows(self, frame: Frame) -> None:
        keys, table, rows = self._texts["stats", "key"], frame.key_table, len(frame.key_ids)
        keys.extend([f"{kind}/{name}" for kind, name in table.keys[len(keys) :]])
        shares = table.shares.columns(frame.key_ids)
        onsets = (np.arange(rows) if frame.onsets is None else frame.onsets).astype(np.int32)
        moments = pa.FixedSizeListArray.from_arrays(as_arrow(frame.moments.matrix), len(COLUMNS))
        columns = keys.column(frame.key_ids), *map(as_arrow, shares), as_arrow(onsets), moments
        repeated = None
        if frame.moments.matrix.nbytes >= MIN_SKIPPED_BYTES // 2:
            repeated = b"".join(each.astype(np.int32, copy=False).tobytes() for each in (frame.key_ids, *shares))
        self._add("stats", np.full(rows, frame.step), *columns, repeated=repeated)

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

    def _add(self, table: str, steps: Indices, *columns: pa.Array, repeated: bytes | None = None) -> None:
        batch = pa.RecordBatch.from_arrays([as_arrow(steps.astype(np.int64)), *columns], schema=layout.SCHEMAS[table])
        self._streams[table].pending.append(Pending(int(steps[0]), batch, repeated))

    def _write_manifest(self) -> None:
        layout.write_manifest(self._attempt.folder, self._attempt.rank)
        self._has_manifest = True
        if self._folder is not None and not (self._folder / layout.ATTEMPT_FILE).exists():
            self._folder.mkdir(exist_ok=True)
            self._describe(self._folder)

    def _claimed_folder(self) -> Path:
        """Made with the first data, so that an attempt that records nothing supersedes nothing."""
        if self._folder is None:
            run, rank = self._attempt.folder, self._attempt.rank
            for number in count(max(layout.numbered_folders(layout.rank_folder(run, rank), "attempt"), default=-1) + 1):
                try:
                    layout.attempt_folder(run, rank, number).mkdir()
                except FileExistsError:
                    continue
                break
            if number and self._attempt.first_step == 0:
                self._attempt.notes.say(
                    f"{quoted(run)} already holds a run. This one starts at step 0 and hides it, though nothing is "
                    "deleted. To resume, pass monitor(..., step=N); to compare, choose another output_dir."
                )
            self._folder = layout.attempt_folder(run, rank, number)
            self._describe(self._folder)
        return self._folder

    def _describe(self, folder: Path) -> None:
        attempt = self._attempt
        description = {
            "first_step": attempt.first_step,
            "world_size": attempt.world_size,
            "job": attempt.job,
            "started": self._started,
            "host": socket.gethostname(),
            "trainermon": __version__,
            "config": attempt.config.model_dump(mode="json"),
        }
        write_json(folder / layout.ATTEMPT_FILE, description)


def _column(calls: list[Collective], name: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.fromiter(map(attrgetter(name), calls), dtype, len(calls))
