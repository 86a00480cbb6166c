"""Reads a table's wanted rows from all ranks, a window of steps at a time, so that memory stays bounded.

A NumPy call for each rank would cost more than reading its step, so what can be is done for all ranks at once.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.store.batches import Buffer, Integers
from monitor.store.filters import NumberFilter
from monitor.store.gaps import stored_gaps
from monitor.store.index import Stream
from monitor.store.labels import Labels
from monitor.store.layout import KEYED_TABLES
from monitor.store.shapes import TABLES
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


class Catalogue:
    """The batches of some streams that may have wanted steps. Each array has an entry for each, stream by stream."""

    def __init__(self, sources: Sequence[tuple[StoredAttempt, Stream]], steps: NumberFilter, is_keyed: bool) -> None:
        self.attempts, self.streams = [each for each, _ in sources], [each for _, each in sources]
        skipped = [stream.first_batch_for(steps.lowest) for stream in self.streams]
        first_steps, last_steps, sizes = array("q"), array("q"), array("q")
        for stream, start in zip(self.streams, skipped, strict=True):
            first_steps += stream.first_steps[start:]
            last_steps += stream.last_steps[start:]
            sizes += stream.sizes[start:]
        ends = np.array([len(stream.sizes) for stream in self.streams], np.int64)
        counts = ends - np.array(skipped, np.int64)
        owners = np.repeat(np.arange(len(sources)), counts)
        first, last = np.frombuffer(first_steps, np.int64), np.frombuffer(last_steps, np.int64)
        #: By stream.
        self.superseded_from = np.array([each.superseded_from for each in self.attempts], np.int64)
        is_wanted = steps.mask(first) if is_keyed else steps.mask_of_spans(first, last)
        kept = np.flatnonzero(is_wanted & (first < self.superseded_from[owners]))
        #: Which stream has the batch, and its number there.
        self.owners: Integers = owners[kept]
        self.numbers: Integers = kept + (ends - counts.cumsum())[self.owners]
        self.first_steps: Integers = first[kept]
        self.last_steps: Integers = last[kept]
        self.sizes: Integers = np.frombuffer(sizes, np.int64)[kept]


def catalogues(attempts: Sequence[StoredAttempt], table: str, steps: NumberFilter) -> Iterator[Catalogue]:
    """One for each segment that has a wanted batch, in order."""
    by_segment: dict[int, list[tuple[StoredAttempt, Stream]]] = defaultdict(list)
    for attempt in attempts:
        for segment, stream in attempt.streams_of(table, steps):
            if stream.texts and stream.last_step >= steps.lowest:
                by_segment[segment.first_step].append((attempt, stream))
    for _, sources in sorted(by_segment.items()):
        if len((catalogue := Catalogue(sources, steps, table in KEYED_TABLES)).owners):
            yield catalogue


def read_windows(
    attempts: Sequence[StoredAttempt],
    table: str,
    steps: NumberFilter,
    labels: Mapping[str, Labels],
    columns: Collection[str] | None = None,
) -> Iterator[Window]:
    """At least one window. `labels` has an entry for each text column, and the first one chooses the rows.

    Args:
        columns: Those wanted besides the step, the rank and the texts. For a single name, each costs a page a batch.
    """
    reader, is_empty = _Reader(table, steps, labels, columns), True
    # All at first, since another query may refresh the streams between two windows.
    for catalogue in list(catalogues(attempts, table, steps)):
        most_rows = reader.most_rows(catalogue)
        for start, stop in _split(catalogue, most_rows):
            window, is_empty = reader.read(catalogue, most_rows, start, stop), False
            if table == "stats" and window.ranks:
                _excuse_ranks_that_ended(window, attempts)
                window = _without_half_thinned(window, attempts) if "shards" in (columns or ()) else window
            yield window
    if is_empty:
        yield reader.read(Catalogue([], steps, True), np.empty(0, np.int64), 0, 0)


def _excuse_ranks_that_ended(window: Window, attempts: Sequence[StoredAttempt]) -> None:
    """What follows the last step, such as a final `reduce`, may leave rows on only some ranks."""
    step = max(window.ranks)
    standing = [attempt for attempt in attempts if attempt.first_step <= step < attempt.superseded_from]
    if window.missing_ranks(step) and all(attempt.last_step() < step for attempt in standing):
        window.ranks[step].update(attempt.rank for attempt in standing if attempt.ended_at is not None)


def _without_half_thinned(window: Window, attempts: Sequence[StoredAttempt]) -> Window:
    """For a join. Ranks reach their share of `retention` at different times, so a step may be gone from only some."""
    if not (lacking := [step for step in window.ranks if window.missing_ranks(step)]):
        return window
    reached = {each.rank: each.last_step() for each in attempts if each.config.retention}
    gone = {step for step in lacking if all(step < reached.get(rank, -1) for rank in window.missing_ranks(step))}
    for attempt in (each for each in attempts if each.has_gaps):
        for gap in stored_gaps(attempt.folder):
            lost = range(gap.first_step, min(gap.last_step + 1, attempt.superseded_from))
            gone -= {step for step in gone if step in lost and attempt.rank in window.missing_ranks(step)}
    rows = np.flatnonzero(~np.isin(window.columns["step"], list(gone)))
    ranks = {step: each for step, each in window.ranks.items() if step not in gone}
    return Window(_rows_of(window.columns, rows), ranks, window.world_sizes) if gone else window


def _split(catalogue: Catalogue, most_rows: Integers) -> Iterator[tuple[int, int]]:
    steps, position = np.unique(catalogue.first_steps, return_inverse=True)
    start, total = int(steps[0]), 0.0
    for step, added in zip(steps.tolist(), np.bincount(position, most_rows).tolist(), strict=True):
        if total and total + added > WINDOW_ROWS:
            yield start, step
            start, total = step, 0
        total += added
    yield start, int(catalogue.last_steps.max()) + 1


class _Reader:
    def __init__(
        self, table: str, steps: NumberFilter, labels: Mapping[str, Labels], columns: Collection[str] | None
    ) -> None:
        self._is_keyed, self._steps, self._labels = table in KEYED_TABLES, steps, labels
        self._chooser = next(iter(labels))
        self._columns = {
            name: column
            for name, column in TABLES[table].columns.items()
            if (not self._is_keyed if name == "step" else columns is None or name in columns or name in labels)
        }

    def most_rows(self, catalogue: Catalogue) -> Integers:
        if not self._is_keyed:
            return catalogue.sizes
        wanted = [self._wanted(stream) for stream in catalogue.streams]
        most: Integers = np.minimum(catalogue.sizes, np.array(wanted)[catalogue.owners])
        return most

    def read(self, catalogue: Catalogue, most_rows: Integers, start: int, stop: int) -> Window:
        inside = np.flatnonzero((catalogue.first_steps < stop) & (catalogue.last_steps >= start))
        owners = catalogue.owners[inside]
        columns, counts = self._read_batches(catalogue, inside, int(most_rows[inside].sum()))
        if self._is_keyed:
            written = catalogue.first_steps[inside], owners
            columns = {"step": np.repeat(written[0], counts), **columns}
            is_wanted = columns[self._chooser] >= 0
        else:
            steps, of_row = columns["step"], np.repeat(owners, counts)
            is_due = (steps >= start) & (steps < np.minimum(catalogue.superseded_from, stop)[of_row])
            is_due &= self._steps.mask(steps)
            is_first = np.ones(len(steps), bool)
            is_first[1:] = (steps[1:] != steps[:-1]) | (of_row[1:] != of_row[:-1])
            written = steps[is_first & is_due], of_row[is_first & is_due]
            is_wanted = is_due & (columns[self._chooser] >= 0)
        columns["rank"] = np.repeat(np.array([each.rank for each in catalogue.attempts], np.int64)[owners], counts)
        if not is_wanted.all():
            columns = _rows_of(columns, np.flatnonzero(is_wanted))
        if (columns["step"][1:] < columns["step"][:-1]).any():
            columns = _rows_of(columns, np.argsort(columns["step"], kind="stable"))
        ranks: dict[int, set[int]] = defaultdict(set)
        world_sizes: dict[int, int] = {}
        for step, owner in zip(written[0].tolist(), written[1].tolist(), strict=True):
            attempt = catalogue.attempts[owner]
            ranks[step].add(attempt.rank)
            world_sizes[step] = attempt.world_size
        return Window(columns, ranks, world_sizes)

    def _wanted(self, stream: Stream) -> int:
        return self._labels[self._chooser].wanted_in(stream.texts[self._chooser])

    def _ids(self, stream: Stream, name: str) -> NDArray[np.int32]:
        return self._labels[name].ids_of(stream.texts[name])

    def _read_batches(self, catalogue: Catalogue, inside: Integers, most_rows: int) -> tuple[Columns, Integers]:
        """Also returns how many rows each batch has given. Some may not be wanted."""
        buffers = {name: Buffer(column, most_rows) for name, column in self._columns.items()}
        counts, numbers = catalogue.sizes[inside], catalogue.numbers[inside].tolist()
        owners, firsts = np.unique(catalogue.owners[inside], return_index=True)
        streams, bounds = [catalogue.streams[owner] for owner in owners.tolist()], [*firsts.tolist(), len(inside)]
        for stream, first, end in zip(streams, bounds, bounds[1:], strict=False):
            batches = stream.batches(numbers[first:end])
            if self._is_keyed and self._wanted(stream) < len(stream.texts[self._chooser]):
                counts[first:end] = batches.add_rows_of(self._ids(stream, self._chooser) >= 0, buffers)
            else:
                batches.add_all_rows(buffers)
        columns = {name: buffer.values() for name, buffer in buffers.items()}
        rows = np.concatenate([[0], counts.cumsum()])[bounds].tolist()
        for name in self._labels:
            indices = columns[name]
            for stream, first, end in zip(streams, rows, rows[1:], strict=False):
                # A damaged index falls on the last entry, which is never wanted.
                indices[first:end] = self._ids(stream, name).take(indices[first:end].view(np.uint32), mode="clip")
        return columns, counts


def _rows_of(columns: Columns, rows: Integers) -> Columns:
    """Empties `columns` as it goes, so that the old and the new are not both in memory at once."""
    return {name: columns.pop(name).take(rows, axis=0) for name in list(columns)}
