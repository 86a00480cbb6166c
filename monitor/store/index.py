"""Reads the Arrow streams of a run in place, a column of many batches at a time.

pyarrow's own reader makes objects for every batch, and starts from the top each time. A job of a thousand ranks has
millions of batches, so this finds each one once, and lets pyarrow decode only the first of each shape.
"""

from __future__ import annotations

import functools
import mmap
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monitor.notes import quoted
from monitor.store.layout import KEYED_TABLES, SCHEMAS, RunError

#: Each message starts with this marker and the length of its header.
_PREFIX, _MARKER = struct.Struct("<ii"), -1
_STEP = struct.Struct("<q")
MAX_SHAPES = 10_000
#: Up to this size, reading costs less than mapping.
MAX_COPIED_BYTES = 1 << 18

Data = bytes | mmap.mmap


@dataclass(frozen=True, eq=False)
class _Shape:
    """What a message's header says. Batches with as many rows have the same header."""

    kind: str
    body_bytes: int
    rows: int = 0
    #: Where each column's values start in the body.
    offsets: Sequence[int] = ()


def _dtype_of(arrow_type: pa.DataType) -> np.dtype[Any]:
    """Arrow's `float` has 32 bits, and NumPy's 64."""
    return np.dtype(np.float32 if arrow_type == pa.float32() else str(arrow_type))


class _Table:
    """A schema, with the indices in place of each dictionary."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.plain = pa.schema(field.with_type(getattr(field.type, "index_type", field.type)) for field in schema)
        #: The position, NumPy type and width of each column.
        self.columns = {
            field.name: (
                position,
                _dtype_of(getattr(field.type, "value_type", field.type)),
                getattr(field.type, "list_size", 1),
            )
            for position, field in enumerate(self.plain)
        }
        self.shapes: dict[bytes, _Shape] = {}

    def shape_of(self, header: bytes, data: Data, start: int) -> _Shape | None:
        """None for a message that is cut short or damaged."""
        try:
            with pa.BufferReader(pa.py_buffer(data).slice(start)) as source:
                shape = self._decode(pa.ipc.read_message(source))
        except (EOFError, OSError, pa.ArrowException):
            return None
        if len(self.shapes) >= MAX_SHAPES:
            self.shapes.clear()
        if shape is not None:
            self.shapes[header] = shape
        return shape

    def _decode(self, message: pa.ipc.Message) -> _Shape | None:
        if message.type == "schema":
            return _Shape("schema", 0) if pa.ipc.read_schema(message).equals(self.schema) else None
        if message.type != "record batch":
            return _Shape(message.type, message.body.size)
        batch = pa.ipc.read_record_batch(message, self.plain)
        batch.validate()
        offsets = [column.buffers()[-1].address - message.body.address for column in batch.columns]
        is_in_place = len(batch) and all(0 <= offset < message.body.size for offset in offsets)
        return _Shape("batch", message.body.size, len(batch), offsets) if is_in_place else None


_TABLES = {name: _Table(schema) for name, schema in SCHEMAS.items()}


class Stream:
    """Where each whole batch of one file lies. The file may end anywhere: its writer is at work, or was killed."""

    def __init__(self, path: str, table: str) -> None:
        self.path = path
        self._table = _TABLES[table]
        self._has_one_step_a_batch = table in KEYED_TABLES
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.first_steps, self.last_steps, self.sizes = array("q"), array("q"), array("q")
        #: The texts of each dictionary column. Ranks that have the same texts share one object.
        self.texts: dict[str, pa.Array] = {}
        self._bodies = array("q")
        self._shapes: list[_Shape] = []
        self._end = self._file_bytes = 0
        #: The schema and the dictionaries: with any batch after them, they make a stream.
        self._opening = b""

    @staticmethod
    def no_rows(table: str) -> dict[str, NDArray[Any]]:
        columns = _TABLES[table].columns.items()
        return {name: np.empty((0, width) if width > 1 else 0, dtype) for name, (_, dtype, width) in columns}

    def refresh(self, file_bytes: int) -> None:
        """Reads only what was added."""
        if file_bytes < self._end:
            self._start_afresh()
        if file_bytes not in (self._file_bytes, self._end):
            self._scan(*self._contents(self._end, file_bytes))
        self._file_bytes = file_bytes

    def read(self, batches: Sequence[int]) -> Batches:
        """`batches` are in order."""
        stop = self._bodies[batches[-1]] + self._shapes[batches[-1]].body_bytes
        data, base = self._contents(self._bodies[batches[0]], stop)
        if base + len(data) < stop:
            raise RunError(f"{quoted(self.path)} was cut short while it was being read. Try again.")
        return Batches(data, self._table, [(self._bodies[each] - base, self._shapes[each]) for each in batches])

    def _contents(self, start: int, stop: int) -> tuple[Data, int]:
        """A part of the file that has these bytes, and where it starts. A map closes with its last view."""
        try:
            with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123
                if stop - start > MAX_COPIED_BYTES:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
                file.seek(start)
                return file.read(stop - start), start
        except (OSError, ValueError) as error:
            raise RunError(f"{quoted(self.path)} cannot be read: {error}") from None

    def _scan(self, data: Data, base: int) -> None:
        start, size, shapes, opening = self._end - base, len(data), self._table.shapes, []
        while start + _PREFIX.size <= size:
            marker, header_bytes = _PREFIX.unpack_from(data, start)
            body = start + _PREFIX.size + header_bytes
            if marker != _MARKER or header_bytes <= 0 or body > size:
                break
            header = data[start:body]
            shape = shapes.get(header) or self._table.shape_of(header, data, start)
            if shape is None or body + shape.body_bytes > size or (shape.kind == "schema") != (base + start == 0):
                break
            if shape.kind == "batch":
                self._add(data, base, body, shape)
            else:
                opening.append(data[start : body + shape.body_bytes])
            start = body + shape.body_bytes
        self._end = base + start
        if opening:
            # A dictionary only grows, so the last one serves every batch.
            self._opening, texts = _texts_in(b"".join([self._opening, *opening]), self._table)
            self.texts = texts or self.texts

    def _add(self, data: Data, base: int, body: int, shape: _Shape) -> None:
        if self._has_one_step_a_batch:
            first = last = _STEP.unpack_from(data, body + shape.offsets[0])[0]
        else:
            steps = memoryview(data)[body + shape.offsets[0] :][: _STEP.size * shape.rows].cast("q")
            first, last = min(steps), max(steps)
        self.first_steps.append(first)
        self.last_steps.append(last)
        self.sizes.append(shape.rows)
        self._bodies.append(base + body)
        self._shapes.append(shape)


@functools.lru_cache(maxsize=64)
def _texts_in(opening: bytes, table: _Table) -> tuple[bytes, dict[str, pa.Array]]:
    """Gives `opening` back too, so that streams with the same one share it."""
    # pyarrow hands out dictionaries only with a batch.
    empty = (
        pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in table.plain], schema=table.plain)
        .serialize()
        .to_pybytes()
    )
    try:
        batch = pa.ipc.open_stream(opening + empty).read_next_batch()
        batch.validate(full=True)
    except (OSError, pa.ArrowException):
        return opening, {}
    names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    return opening, {name: batch[name].dictionary for name in names}


class Batches:
    """Some batches of one stream, as if they were one. Nothing that it returns keeps a file mapped."""

    def __init__(self, data: Data, table: _Table, batches: list[tuple[int, _Shape]]) -> None:
        self._data, self._table, self._batches = data, table, batches

    def column(self, name: str) -> NDArray[Any]:
        position, dtype, width = self._table.columns[name]
        parts = [
            np.frombuffer(self._data, dtype, shape.rows * width, body + shape.offsets[position])
            for body, shape in self._batches
        ]
        values = np.concatenate(parts) if len(parts) > 1 or type(self._data) is not bytes else parts[0]
        return values.reshape(-1, width) if width > 1 else values

    def take(self, names: Sequence[str], is_wanted: NDArray[np.bool_]) -> dict[str, NDArray[Any]]:
        """Touches only the pages of the wanted rows."""
        rows = np.flatnonzero(is_wanted)
        if len(rows) == len(is_wanted):
            return {name: self.column(name) for name in names}
        if 8 * len(rows) > len(is_wanted):
            return {name: self.column(name).take(rows, axis=0) for name in names}
        firsts = np.cumsum([0, *(shape.rows for _, shape in self._batches)])
        batch = firsts.searchsorted(rows, "right") - 1
        taken = {}
        for name in names:
            position, dtype, width = self._table.columns[name]
            starts = np.array([body + shape.offsets[position] for body, shape in self._batches]) // dtype.itemsize
            at = starts[batch] + (rows - firsts[batch]) * width
            values = np.frombuffer(self._data, dtype, len(self._data) // dtype.itemsize)
            taken[name] = values.take(at[:, None] + np.arange(width) if width > 1 else at)
        return taken
