"""`open_run`: a run's statistics and scalars as Arrow tables."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from monitor.notes import quoted
from monitor.stats import COLUMNS, STATISTICS, Moments, compute
from monitor.store import layout
from monitor.store.filters import NumberFilter, Numbers, Words, word_pattern
from monitor.store.labels import KeyLabels
from monitor.store.layout import RunError, Segment
from monitor.store.streams import read_batches


@dataclass(frozen=True)
class _File:
    path: Path
    rank: int
    #: Its steps from here on were run again by a later attempt.
    superseded_from: int


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens the folder that was a monitor's `output_dir`. Raises `RunError` if it is not one."""
    return Run(Path(path).expanduser().absolute())


class Run:
    """Each call reads the files as they are now, so one object can follow a live job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not (path / layout.MANIFEST).is_file():
                raise RunError(_why_not_a_run(path))
            layout.check_manifest(path)
        except OSError as error:
            raise RunError(f"{quoted(path)} cannot be read: {error.strerror}.") from None

    def __repr__(self) -> str:
        return f"open_run({str(self.path)!r})"

    def ranks(self) -> list[int]:
        return list(layout.numbered_folders(self.path, "rank"))

    def stats(
        self,
        kind: Words = None,
        name: Words = None,
        ranks: Numbers = None,
        steps: Numbers = None,
        merged: bool = False,
    ) -> pa.Table:
        """One row for each step, rank, kind and name, with every statistic, in order of execution.

        Args:
            kind: A kind, a glob, or a list of them.
            name: A name, a glob, or a list of them.
            ranks: A number, a range, or a list of them.
            steps: A number, a range, or a list of them.
            merged: One row for the whole job, with no rank. So far only for runs of one process.
        """
        return pa.concat_tables(self.stats_in_parts(kind, name, ranks, steps, merged))

    def stats_in_parts(
        self,
        kind: Words = None,
        name: Words = None,
        ranks: Numbers = None,
        steps: Numbers = None,
        merged: bool = False,
    ) -> Iterator[pa.Table]:
        """The rows of `stats`, in at least one table, and one for each segment of steps."""
        if merged and self._world_size() > 1:
            raise RunError("This version cannot join the ranks of a job. Leave out `merged` to read each rank.")
        wanted_steps, labels = NumberFilter(steps, "steps"), KeyLabels(word_pattern(kind), word_pattern(name))
        for files in self._files("stats", NumberFilter(ranks, "ranks"), wanted_steps) or [[]]:
            found = [each for file in files for each in _read_stats(file, wanted_steps, labels)]
            found.sort(key=lambda each: each[:2])
            sizes = [len(each[2]) for each in found]
            label_ids = np.concatenate([np.empty(0, np.int64), *(each[2] for each in found)])
            moments = Moments(np.concatenate([np.empty((0, len(COLUMNS))), *(each[3] for each in found)]))
            row_ranks = np.repeat(np.array([each[1] for each in found], np.int64), sizes)
            columns = {
                "step": np.repeat(np.array([each[0] for each in found], np.int64), sizes),
                "rank": pa.nulls(len(moments), pa.int64()) if merged else row_ranks,
                **labels.columns(label_ids),
            }
            yield pa.table(columns | {each: np.ascontiguousarray(compute(each, moments)) for each in STATISTICS})

    def scalars(self, name: Words = None, ranks: Numbers = None, steps: Numbers = None) -> pa.Table:
        """`step, rank, name, value`, where `name` is the tag, such as `overview/loss`."""
        return pa.concat_tables(self.scalars_in_parts(name, ranks, steps))

    def scalars_in_parts(self, name: Words = None, ranks: Numbers = None, steps: Numbers = None) -> Iterator[pa.Table]:
        for table in self._small_table("scalars", name, ranks, steps):
            # A value logged long after its step is stored a second time, and the later one stands.
            numbered = table.append_column("row", pa.array(np.arange(len(table))))
            last = numbered.group_by(["step", "rank", "name"], use_threads=False).aggregate([("row", "max")])
            yield table.take(np.sort(last["row_max"].to_numpy()))

    def notes(self) -> pa.Table:
        """`step, rank, message`: what the monitor said during the run."""
        return pa.concat_tables(self._small_table("notes", None, None, None))

    def _small_table(self, table: str, text: Words, ranks: Numbers, steps: Numbers) -> Iterator[pa.Table]:
        wanted_steps, pattern = NumberFilter(steps, "steps"), word_pattern(text)
        stored = layout.SCHEMAS[table]
        schema = stored.set(1, stored.field(1).with_type(pa.string())).insert(1, pa.field("rank", pa.int64()))
        for files in self._files(table, NumberFilter(ranks, "ranks"), wanted_steps) or [[]]:
            parts = [schema.empty_table()]
            for file in files:
                if batches := list(read_batches(file.path, table)):
                    # A stream's dictionary only grows, so the last one serves every batch.
                    texts = batches[-1].column(1).dictionary
                    ids = np.concatenate([batch.column(1).indices.to_numpy() for batch in batches])
                    whole = pa.Table.from_batches(batches)
                    row_steps = whole["step"].to_numpy()
                    is_wanted = np.array([bool(pattern.match(each)) for each in texts.to_pylist()], bool)[ids]
                    rows = np.flatnonzero(is_wanted & wanted_steps.mask(row_steps) & (row_steps < file.superseded_from))
                    values = [column.take(rows) for column in whole.columns[2:]]
                    columns = [row_steps[rows], np.full(len(rows), file.rank), texts.take(ids[rows]), *values]
                    parts.append(pa.table(columns, schema=schema))
            yield pa.concat_tables(parts).sort_by([("step", "ascending"), ("rank", "ascending")])

    def _files(self, table: str, ranks: NumberFilter, steps: NumberFilter) -> list[list[_File]]:
        """The files that may hold wanted rows, grouped by segment, in the order they were written."""
        by_segment: dict[int, list[_File]] = {}
        for rank, folder in layout.numbered_folders(self.path, "rank").items():
            if rank not in ranks:
                continue
            attempts = _attempts(folder)
            for index, (attempt, _) in enumerate(attempts):
                end = min((later["first_step"] for _, later in attempts[index + 1 :]), default=sys.maxsize)
                for segment in sorted(filter(None, (Segment.parse(path.name) for path in attempt.iterdir()))):
                    if segment.table == table and steps.overlaps(segment.first_step, min(segment.last_step, end - 1)):
                        by_segment.setdefault(segment.first_step, []).append(
                            _File(attempt / segment.file_name, rank, end)
                        )
        return [files for _, files in sorted(by_segment.items())]

    def _world_size(self) -> int:
        folders = layout.numbered_folders(self.path, "rank").values()
        return max((each["world_size"] for folder in folders for _, each in _attempts(folder)), default=1)


def _read_stats(
    file: _File, steps: NumberFilter, labels: KeyLabels
) -> Iterator[tuple[int, int, np.typing.NDArray[np.int64], np.typing.NDArray[np.float64]]]:
    """The step, rank, label ids and moments of the wanted rows of each batch."""
    label_ids = np.empty(0, np.int64)
    for batch in read_batches(file.path, "stats"):
        step = batch.column(0)[0].as_py()
        if step >= file.superseded_from or step not in steps:
            continue
        keys = batch.column(1)
        if len(dictionary := keys.dictionary) > len(label_ids):
            label_ids = np.append(label_ids, labels.ids_of(dictionary[len(label_ids) :]))
        ids = label_ids[keys.indices.to_numpy()]
        rows = np.flatnonzero(ids >= 0)
        yield step, file.rank, ids[rows], batch.column(2).values.to_numpy().reshape(-1, len(COLUMNS))[rows]


def _attempts(rank_folder: Path) -> list[tuple[Path, dict[str, int]]]:
    attempts = []
    for folder in layout.numbered_folders(rank_folder, "attempt").values():
        path = folder / layout.ATTEMPT_FILE
        try:
            description = json.loads(path.read_bytes())
            attempts.append((folder, {key: int(description[key]) for key in ("first_step", "world_size")}))
        except (FileNotFoundError, NotADirectoryError):
            continue  # it is being made, or was killed just then, and holds no data
        except (OSError, ValueError, KeyError, TypeError):
            raise RunError(f"{quoted(path)} is damaged. Move its folder away to read the other attempts.") from None
    return attempts


def _why_not_a_run(path: Path) -> str:
    if not path.exists():
        return f"{quoted(path)} does not exist."
    problem = f"{quoted(path)} is not a TrainerMon run: it has no {layout.MANIFEST}."
    above = [parent / layout.MANIFEST for parent in path.parents[:3] if (parent / layout.MANIFEST).is_file()]
    nearby = above or sorted(path.glob(f"*/{layout.MANIFEST}"), key=lambda each: -each.stat().st_mtime)
    return f"{problem} Did you mean {quoted(nearby[0].parent)}?" if nearby else problem
