"""Appends to the Arrow streams of one table."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monitor.stats.moments import Indices
from monitor.store.files import append_whole
from monitor.store.layout import SCHEMAS, SEGMENT_STEPS, Segment
from monitor.store.repeats import RepeatWriter, repeated_in
from monitor.wording import encodable

#: A backlog goes out in pieces, so that each try at a disk that is still full costs little.
MAX_APPENDED_BYTES = 4 << 20


def as_arrow(numbers: NDArray[Any]) -> pa.Array:
    """`pa.array` would import pandas where that is installed, which adds 45 MB to each rank."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), numbers.size, [None, buffer])


def string_array(encoded: list[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def new_encoder(file: IO[bytes], schema: pa.Schema) -> pa.ipc.RecordBatchStreamWriter:
    return pa.ipc.new_stream(file, schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))


class Texts:
    """A dictionary that only grows, so that a stream holds each text once."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._encoded: list[bytes] = []
        self._array: pa.Array = None

    def __len__(self) -> int:
        return len(self._encoded)

    def extend(self, texts: list[str]) -> None:
        if texts:
            self._encoded += [encodable(text).encode() for text in texts]
            self._array = string_array(self._encoded)

    def column(self, ids: Indices) -> pa.Array:
        return pa.DictionaryArray.from_arrays(as_arrow(ids.astype(np.int32)), self._array, safe=False)

    def ids_of(self, texts: list[str]) -> Indices:
        added = [text for text in dict.fromkeys(texts) if text not in self._ids]
        self._ids.update({text: len(self) + offset for offset, text in enumerate(added)})
        self.extend(added)
        return np.fromiter(map(self._ids.__getitem__, texts), np.int32)

    def encode(self, texts: list[str]) -> pa.Array:
        return self.column(self.ids_of(texts))


class Pending(NamedTuple):
    #: The first. All of a batch's steps must be in one segment.
    step: int
    batch: pa.RecordBatch


class StreamWriter:
    """Holds batches until a `flush` has written them."""

    def __init__(self, table: str) -> None:
        self.pending: list[Pending] = []
        #: A file of this size gets no more.
        self.max_file_bytes = sys.maxsize
        self._table = table
        self._parts = 0
        self._segment: Segment | None = None
        self._path = Path()
        self._file_bytes = 0
        self._buffer = io.BytesIO()
        self._encoder: pa.ipc.RecordBatchStreamWriter = None
        self._repeats: RepeatWriter | None = None

    def flush(self, folder: Path) -> None:
        while self.pending:
            self._append_some(folder)

    def finish(self) -> None:
        """The current file gets no more."""
        self._segment = None
        if self._repeats is not None:
            self._repeats.flush()
        self._repeats = None

    def abandon(self) -> None:
        """The current file has gone."""
        self._segment = self._repeats = None

    def _append_some(self, folder: Path) -> None:
        step = self.pending[0].step
        # Unset until the write has worked: later batches build on the dictionary in a lost one.
        segment, self._segment = self._segment, None
        is_new = segment is None or not segment.first_step <= step <= segment.last_step
        if segment is None or is_new:
            segment = Segment.around(self._table, step, self._parts)
            self._begin(folder / segment.file_name)
        ends, limit = list[int](), min(self._file_bytes + MAX_APPENDED_BYTES, self.max_file_bytes)
        for each in self.pending:
            if ends and (ends[-1] >= limit or each.step // SEGMENT_STEPS != step // SEGMENT_STEPS):
                break
            self._encoder.write_batch(each.batch)
            ends.append(self._file_bytes + self._buffer.tell())
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        append_whole(self._path, data, is_new, self._file_bytes)
        self._segment, self._file_bytes = segment, ends[-1]
        written, self.pending = self.pending[: len(ends)], self.pending[len(ends) :]
        if self._repeats is not None:
            for each, end in zip(written, ends, strict=True):
                self._repeats.add(repeated_in(each.batch), end, each.step)
        if self._file_bytes >= self.max_file_bytes:
            self.finish()

    def _begin(self, path: Path) -> None:
        self.finish()
        self._parts += 1
        self._path, self._file_bytes, self._buffer = path, 0, io.BytesIO()
        self._encoder = new_encoder(self._buffer, SCHEMAS[self._table])
        self._repeats = RepeatWriter(path) if self._table == "stats" else None
