"""Writes one attempt of one rank."""

from __future__ import annotations

import json
import socket
from datetime import datetime, timezone
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from monitor import __version__
from monitor.notes import quoted
from monitor.records import Attempt, Frame
from monitor.stats import COLUMNS
from monitor.stats.moments import Indices
from monitor.store import layout
from monitor.store.files import replacing
from monitor.store.streams import StreamWriter, Texts, as_arrow


class StoreWriter:
    """Touches the disk only in `flush`, and starts afresh there after any failure."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._folder: Path | None = None
        self._has_manifest = False
        self._streams = {table: StreamWriter(table) for table in layout.SCHEMAS}
        self._keys, self._tags, self._messages = Texts(), Texts(), Texts()
        self._scalars: list[Frame] = []

    def write(self, frame: Frame) -> None:
        if rows := len(frame.key_ids):
            self._keys.extend([f"{kind}/{name}" for kind, name in frame.key_table.keys[len(self._keys) :]])
            moments = pa.FixedSizeListArray.from_arrays(as_arrow(frame.moments.matrix), len(COLUMNS))
            self._add("stats", np.full(rows, frame.step), self._keys.column(frame.key_ids), moments)
        if frame.notes:
            self._add("notes", np.full(len(frame.notes), frame.step), self._messages.encode(list(frame.notes)))
        if frame.scalars:
            self._scalars.append(frame)

    def flush(self) -> None:
        scalars, self._scalars = self._scalars, []
        for _, group in groupby(scalars, key=lambda frame: frame.step // layout.SEGMENT_STEPS):
            frames = list(group)
            steps = np.repeat([frame.step for frame in frames], [len(frame.scalars) for frame in frames])
            tags = self._tags.encode([tag for frame in frames for tag in frame.scalars])
            values = np.array([value for frame in frames for value in frame.scalars.values()], np.float64)
            self._add("scalars", steps, tags, as_arrow(values))
        notes = list(self._streams["notes"].pending)
        try:
            if not self._has_manifest:
                self._write_manifest()
            for stream in self._streams.values():
                if stream.pending:
                    stream.flush(self._claimed_folder())
        except Exception:
            self._has_manifest = False
            # Notes are few, and tell a reader why steps are missing.
            self._streams["stats"].pending.clear()
            self._streams["scalars"].pending.clear()
            self._streams["notes"].pending = notes
            raise

    def _add(self, table: str, steps: Indices, *columns: pa.Array) -> None:
        batch = pa.RecordBatch.from_arrays([as_arrow(steps.astype(np.int64)), *columns], schema=layout.SCHEMAS[table])
        self._streams[table].pending.append(batch)

    def _write_manifest(self) -> None:
        run = self._attempt.folder
        layout.rank_folder(run, self._attempt.rank).mkdir(parents=True, exist_ok=True)
        if (run / layout.MANIFEST).exists():
            layout.check_manifest(run)
        else:
            _write_json(run / layout.MANIFEST, {"format_version": layout.FORMAT_VERSION})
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
            "started": self._started,
            "host": socket.gethostname(),
            "trainermon": __version__,
            # A webhook's address under `alerts` would be a secret.
            "config": attempt.config.model_dump(mode="json", exclude={"alerts"}),
        }
        _write_json(folder / layout.ATTEMPT_FILE, description)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
