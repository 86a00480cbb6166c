"""What the header of an Arrow message says. Batches with as many rows have the same header, which is decoded once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from monitor.store.layout import SCHEMAS
from monitor.store.pages import Data

MAX_SHAPES = 10_000


@dataclass(frozen=True, eq=False)
class Shape:
    kind: str
    body_bytes: int
    rows: int = 0
    #: Where each column's values start in the body.
    offsets: Sequence[int] = ()
    header_bytes: int = 0


class Column(NamedTuple):
    position: int
    dtype: np.dtype[Any]
    #: How many values a row has, and how many bytes.
    width: int
    row_bytes: int


def _column(position: int, arrow_type: pa.DataType) -> Column:
    value_type, width = getattr(arrow_type, "value_type", arrow_type), getattr(arrow_type, "list_size", 1)
    # Arrow's `float` has 32 bits, and NumPy's 64.
    dtype = np.dtype(np.float32 if value_type == pa.float32() else str(value_type))
    return Column(position, dtype, width, dtype.itemsize * width)


class Table:
    """A schema, with the indices in place of each dictionary."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.plain = pa.schema(field.with_type(getattr(field.type, "index_type", field.type)) for field in schema)
        self.columns = {field.name: _column(position, field.type) for position, field in enumerate(self.plain)}
        self.shapes: dict[bytes, Shape] = {}

    def shape_of(self, header: bytes, data: Data, start: int) -> Shape | None:
        """None for a message that is cut short or damaged."""
        try:
            with pa.BufferReader(pa.py_buffer(data).slice(start)) as source:
                shape = self._decode(pa.ipc.read_message(source), len(header))
        except (EOFError, OSError, pa.ArrowException):
            return None
        if len(self.shapes) >= MAX_SHAPES:
            self.shapes.clear()
        if shape is not None:
            self.shapes[header] = shape
        return shape

    def _decode(self, message: pa.ipc.Message, header_bytes: int) -> Shape | None:
        if message.type == "schema":
            return Shape("schema", 0) if pa.ipc.read_schema(message).equals(self.schema) else None
        if message.type != "record batch":
            return Shape(message.type, message.body.size)
        batch = pa.ipc.read_record_batch(message, self.plain)
        batch.validate()
        offsets = [column.buffers()[-1].address - message.body.address for column in batch.columns]
        is_in_place = len(batch) and all(
            0 <= offset <= message.body.size - len(batch) * column.row_bytes
            for offset, column in zip(offsets, self.columns.values(), strict=True)
        )
        return Shape("batch", message.body.size, len(batch), offsets, header_bytes) if is_in_place else None


TABLES = {name: Table(schema) for name, schema in SCHEMAS.items()}


@functools.lru_cache(maxsize=64)
def texts_in(opening: bytes, table: Table) -> tuple[bytes, dict[str, pa.Array]]:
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
