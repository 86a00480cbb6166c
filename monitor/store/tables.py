"""Turns frames into Arrow batches, which wait in their streams. Touches no disk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from monitor.records import Attempt, Collective, Frame, Place
from monitor.stats import COLUMNS
from monitor.stats.moments import Indices
from monitor.store import layout
from monitor.store.extremes import Block, Blocks, block_steps
from monitor.store.streams import Pending, StreamWriter, Texts, as_arrow


class Tables:
    def __init__(self, attempt: Attempt) -> None:
        self._has_other_ranks = attempt.world_size > 1
        self.streams = {table: StreamWriter(table) for table in layout.SCHEMAS}
        self._texts: dict[tuple[str, str], Texts] = defaultdict(Texts)
        #: The small tables' rows wait here, to go into one batch at each flush.
        self._values: dict[str, list[tuple[int, Mapping[str, float]]]] = {
            table: [] for table in ("scalars", "portions", "signals")
        }
        self._blocks = Blocks(block_steps(attempt.config.write_every, attempt.config.every), attempt.first_step)
        self._collectives: list[Collective] = []

    def add(self, frame: Frame) -> None:
        if len(frame.key_ids):
            self._add_rows(frame)
        for block in self._blocks.add(frame):
            self._add_block(block)
        if frame.notes:
            messages = self._texts["notes", "message"].encode(list(frame.notes))
            self._add("notes", np.full(len(frame.notes), frame.step), messages)
        if frame.scalars:
            self._values["scalars"].append((frame.step, frame.scalars))
        if self._has_other_ranks and frame.scalars:
            self._values["portions"].append((frame.step, {layout.WALL_TIME: frame.wall_time, **frame.portions}))
        if frame.signals:
            self._values["signals"].append((frame.step, {layout.WALL_TIME: frame.wall_time, **frame.signals}))
        self._collectives += frame.collectives

    def batch(self) -> None:
        """Makes batches of the small tables' rows."""
        self._batch_values()
        self._batch_collectives()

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
        self.streams[table].pending.append(Pending(int(steps[0]), batch))


def _column(calls: list[Collective], name: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.fromiter(map(attrgetter(name), calls), dtype, len(calls))
