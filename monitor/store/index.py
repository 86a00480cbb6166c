"""Finds the batches of a run's Arrow streams, so that they can be read in place.

pyarrow's own reader makes objects for every batch, and starts from the top each time. A job of a thousand ranks has
millions of batches, so this finds each one once, and lets pyarrow decode only the first of each shape.
"""

from __future__ import annotations

import os
import struct
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from operator import itemgetter

import pyarrow as pa

from monitor.store.batches import Batches
from monitor.store.layout import KEYED_TABLES, Segment
from monitor.store.pages import MAX_COPIED_BYTES, OpenFile
from monitor.store.repeats import MIN_SKIPPED_BYTES, Repeat, read_repeats
from monitor.store.shapes import TABLES, Shape, texts_in

#: Each message starts with this marker and the length of its header.
_PREFIX, _MARKER = struct.Struct("<ii"), -1
_STEP = struct.Struct("<q")
#: Enough for a header and the step after it.
HEAD_BYTES = 512
#: Mostly enough for the schema, the dictionary and the first keys.
OPENING_BYTES = 1 << 16


class Stream:
    """Where each whole batch of one file lies. The file may end anywhere: its writer is at work, or was killed."""

    def __init__(self, path: str, table: str) -> None:
        self.path = path
        segment = Segment.parse(os.path.basename(path))  # noqa: PTH119
        self._steps = range(segment.first_step, segment.last_step + 1) if segment else range(2**63)
        self._table = TABLES[table]
        self._has_one_step_a_batch = table in KEYED_TABLES
        self._has_repeats = table == "stats"
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.first_steps, self.last_steps, self.sizes = array("q"), array("q"), array("q")
        #: The texts of each dictionary column. Ranks that have the same texts share one object.
        self.texts: dict[str, pa.Array] = {}
        self._bodies = array("q")
        #: Where each batch has one step: the body of a batch with the same keys, which may be itself.
        self._originals = array("q")
        self._shapes: list[Shape] = []
        self._end = self._file_bytes = 0
        #: The schema and the dictionaries: with any batch after them, they make a stream.
        self._opening = b""
        #: `last_steps` is in order from this batch on. Rows that come late move it.
        self._ordered_from = 0
        self._last_step_before = -1

    @property
    def last_step(self) -> int:
        """The highest step in the file, or -1."""
        return max(self._last_step_before, self.last_steps[-1]) if self.last_steps else -1

    def first_batch_for(self, step: int) -> int:
        """No batch before this one has the step or a later one."""
        return bisect_left(self.last_steps, step, self._ordered_from) if step > self._last_step_before else 0

    def refresh(self, file_bytes: int) -> None:
        """Reads only what was added."""
        if file_bytes < self._end:
            self._start_afresh()
        if file_bytes not in (self._file_bytes, self._end):
            with OpenFile(self.path) as file:
                self._scan(file, file_bytes)
        self._file_bytes = file_bytes

    def batches(self, numbers: Sequence[int]) -> Batches:
        """`numbers` are distinct, and in order."""
        bodies, shapes, originals = self._bodies, self._shapes, self._originals or self._bodies
        if numbers[-1] - numbers[0] + 1 == len(numbers):
            part = slice(numbers[0], numbers[-1] + 1)
            return Batches(self.path, self._table, bodies[part], shapes[part], originals[part])
        chosen = itemgetter(*numbers)
        return Batches(self.path, self._table, chosen(bodies), chosen(shapes), chosen(originals))

    def _scan(self, file: OpenFile, size: int) -> None:
        start, known, opening = self._end, self._table.shapes, []
        data, base = b"", start
        ahead = MAX_COPIED_BYTES if not self._has_one_step_a_batch else HEAD_BYTES if start else OPENING_BYTES
        # Following a live job adds a batch or two, whose headers cost less than another file.
        is_long = self._has_repeats and size - start > MAX_COPIED_BYTES
        repeats = deque(read_repeats(self.path, size)) if is_long else None

        def take(start: int, stop: int) -> bytes:
            nonlocal data, base
            if start < base or stop > base + len(data):
                data, base = file.read(start, min(max(stop, start + ahead), size) - start), start
            return data[start - base : stop - base]

        while start + _PREFIX.size <= size:
            if repeats and (end := self._add_repeats(file, repeats, start)) > start:
                start = end
                continue
            marker, header_bytes = _PREFIX.unpack(take(start, start + _PREFIX.size))
            body = start + _PREFIX.size + header_bytes
            if marker != _MARKER or header_bytes <= 0 or body > size:
                break
            header = take(start, body)
            shape = known.get(header) or self._decode(file, header, start, size)
            if shape is None or (end := body + shape.body_bytes) > size or (shape.kind == "schema") != (start == 0):
                break
            if shape.kind != "batch":
                opening.append(take(start, end))
            else:
                at, rows = body + shape.offsets[0], 1 if self._has_one_step_a_batch else shape.rows
                steps = memoryview(take(at, at + _STEP.size * rows)).cast("q").tolist()
                if min(steps) not in self._steps or max(steps) not in self._steps:
                    break  # damage, which would have a reader walk through billions of steps
                self._add(body, shape, min(steps), max(steps))
                if self._has_one_step_a_batch:
                    self._originals.append(body)
                    ahead = HEAD_BYTES if shape.body_bytes >= MIN_SKIPPED_BYTES else MAX_COPIED_BYTES
            start = end
        self._end = start
        if opening:
            # A dictionary only grows, so the last one serves every batch.
            self._opening, texts = texts_in(b"".join([self._opening, *opening]), self._table)
            self.texts = texts or self.texts

    def _decode(self, file: OpenFile, header: bytes, start: int, size: int) -> Shape | None:
        data, base = file.span(start, size)
        return self._table.shape_of(header, data, start - base)

    def _add_repeats(self, file: OpenFile, repeats: deque[Repeat], start: int) -> int:
        """Adds the listed batches that follow one another from `start` in order of steps, unread. Returns their end."""
        while repeats and repeats[0][0] <= start:
            repeats.popleft()
        shapes, known, reached = self._shapes, len(self._shapes), start
        bodies, steps, originals = [], list[int](), []
        for end, step, original in repeats:
            if not 0 <= original < known or (steps and step < steps[-1]):
                break
            shape = shapes[original]
            if (body := reached + shape.header_bytes) + shape.body_bytes != end:
                break
            bodies.append(body)
            steps.append(step)
            originals.append(original)
            reached = end
        if not steps:
            return start
        # After a power cut, the list may have reached the disk and the batches not.
        if file.read(bodies[-1] + shapes[originals[-1]].offsets[0], _STEP.size) != _STEP.pack(steps[-1]):
            repeats.clear()
            return start
        self._originals.fromlist([self._bodies[each] for each in originals])
        repeated = [shapes[each] for each in originals]
        self._add(bodies[0], repeated[0], steps[0], steps[0])
        # The rest are in order, and can go in at once.
        self.first_steps.fromlist(steps[1:])
        self.last_steps.fromlist(steps[1:])
        self.sizes.fromlist([shape.rows for shape in repeated[1:]])
        self._bodies.fromlist(bodies[1:])
        self._shapes += repeated[1:]
        return reached

    def _add(self, body: int, shape: Shape, first: int, last: int) -> None:
        if self.last_steps and last < self.last_steps[-1]:
            self._ordered_from, self._last_step_before = len(self.last_steps), self.last_step
        self.first_steps.append(first)
        self.last_steps.append(last)
        self.sizes.append(shape.rows)
        self._bodies.append(body)
        self._shapes.append(shape)
