"""Reads a table's wanted rows from all ranks, a window of steps at a time, so that memory stays bounded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.store.filters import NumberFilter
from monitor.store.index import Stream
from monitor.store.labels import Labels
from monitor.store.layout import KEYED_TABLES, SCHEMAS
from monitor.store.survey import StoredAttempt

#: About how many rows a window has. It never splits a step.
WINDOW_ROWS = 1_000_000

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Window:
    #: `rank` and the stored columns, by step and then by rank. A text is its number in that column's `Labels`.
    columns: Columns
    #: For each step, the ranks that wrote it, whether or not they have a wanted row.
    ranks: Mapping[int, set[int]]
    world_sizes: Mapping[int, int]

    def __len__(self) -> int:
        return len(self.columns["step"])

    def missing_ranks(self, step: int) -> set[int]:
        ranks = self.ranks[step]
        return set() if len(ranks) >= self.world_sizes[step] else set(range(self.world_sizes[step])) - ranks


@dataclass(frozen=True)
class _Source:
    attempt: StoredAttempt
    stream: Stream
    batches: NDArray[np.int64]
    first_steps: NDArray[np.int64]
    last_steps: NDArray[np.int64]


def read_windows(
    attempts: Sequence[StoredAttempt], table: str, steps: NumberFilter, labels: Mapping[str, Labels]
) -> Iterator[Window]:
    """At least one window. `labels` has an entry for each text column, and the first one chooses the rows."""
    by_segment: dict[int, list[_Source]] = defaultdict(list)
    for attempt in attempts:
        for segment, stream in attempt.streams_of(table, steps):
            first, last = np.array(stream.first_steps, np.int64), np.array(stream.last_steps, np.int64)
            is_wanted = steps.mask(first) if table in KEYED_TABLES else steps.mask_of_spans(first, last)
            batches = np.flatnonzero(is_wanted & (first < attempt.superseded_from))
            if len(batches) and stream.texts:
                by_segment[segment.first_step].append(_Source(attempt, stream, batches, first[batches], last[batches]))
    reader = _Reader(table, steps, labels)
    if not by_segment:
        yield reader.read([], 0, 0)
    for _, sources in sorted(by_segment.items()):
        for start, stop in _split(sources, reader.most_rows):
            window = reader.read(sources, start, stop)
            if table == "stats" and window.ranks:
                _excuse_ranks_that_ended(window, attempts)
            yield window


def _excuse_ranks_that_ended(window: Window, attempts: Sequence[StoredAttempt]) -> None:
    """What follows the last step, such as a final `reduce`, may leave rows on only some ranks."""
    step = max(window.ranks)
    standing = [attempt for attempt in attempts if attempt.first_step <= step < attempt.superseded_from]
    if window.missing_ranks(step) and all(attempt.last_step() < step for attempt in standing):
        window.ranks[step].update(attempt.rank for attempt in standing if attempt.ended_at is not None)


def _split(sources: list[_Source], most_rows: Callable[[_Source], NDArray[np.int64]]) -> Iterator[tuple[int, int]]:
    steps, position = np.unique(np.concatenate([source.first_steps for source in sources]), return_inverse=True)
    rows = np.bincount(position, np.concatenate([most_rows(source) for source in sources]))
    start, total = int(steps[0]), 0
    for step, added in zip(steps.tolist(), rows.tolist(), strict=True):
        if total and total + added > WINDOW_ROWS:
            yield start, step
            start, total = step, 0
        total += added
    yield start, max(int(source.last_steps.max()) for source in sources) + 1


class _Reader:
    def __init__(self, table: str, steps: NumberFilter, labels: Mapping[str, Labels]) -> None:
        self._is_keyed, self._steps, self._labels = table in KEYED_TABLES, steps, labels
        self._chooser = next(iter(labels))
        self._names = SCHEMAS[table].names
        self._table = table

    def most_rows(self, source: _Source) -> NDArray[np.int64]:
        sizes = np.array(source.stream.sizes, np.int64)[source.batches]
        if not self._is_keyed:
            return sizes
        wanted = self._labels[self._chooser].ids_of(source.stream.texts[self._chooser]) >= 0
        return np.minimum(sizes, np.count_nonzero(wanted))

    def read(self, sources: list[_Source], start: int, stop: int) -> Window:
        ranks: dict[int, set[int]] = defaultdict(set)
        world_sizes: dict[int, int] = {}
        parts = [Stream.no_rows(self._table) | {"rank": np.empty(0, np.int64)}]
        for source in sources:
            is_inside = (source.first_steps < stop) & (source.last_steps >= start)
            if is_inside.any():
                part, steps = self._read_source(source, is_inside, start, min(stop, source.attempt.superseded_from))
                parts.append(part)
                for step in steps:
                    ranks[step].add(source.attempt.rank)
                world_sizes.update(dict.fromkeys(steps, source.attempt.world_size))
        # Column by column, so that the parts and the whole are not both in memory at once.
        columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
        if (np.diff(columns["step"]) < 0).any():
            order = np.argsort(columns["step"], kind="stable")
            columns = {name: columns.pop(name).take(order, axis=0) for name in list(columns)}
        return Window(columns, ranks, world_sizes)

    def _read_source(
        self, source: _Source, is_inside: NDArray[np.bool_], start: int, stop: int
    ) -> tuple[Columns, list[int]]:
        stream = source.stream
        batches = stream.read(source.batches[is_inside].tolist())
        # A damaged index falls on the last entry, which is never wanted.
        ids = {name: each.ids_of(stream.texts[name]) for name, each in self._labels.items()}
        is_wanted = (ids[self._chooser] >= 0).take(batches.column(self._chooser).view(np.uint32), mode="clip")
        if self._is_keyed:
            written = source.first_steps[is_inside].tolist()
        else:
            steps = batches.column("step")
            is_due = (steps >= start) & (steps < stop) & self._steps.mask(steps)
            is_wanted &= is_due
            written = list(set(steps[is_due].tolist()))
        part = batches.take(self._names, is_wanted)
        if self._is_keyed and not (is_due := self._steps.mask(part["step"])).all():
            part = {name: column[is_due] for name, column in part.items()}  # their steps are damaged
        for name, numbers in ids.items():
            part[name] = numbers.take(part[name].view(np.uint32), mode="clip")
        part["rank"] = np.full(len(part["step"]), source.attempt.rank)
        return part, written
