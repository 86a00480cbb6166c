"""Reads columns of some batches of one stream: whole, or only the rows of some keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.store.pages import Data, OpenFile
from monitor.store.repeats import MIN_SKIPPED_BYTES, REPEATED_COLUMNS
from monitor.store.shapes import Column, Shape, Table

Integers = NDArray[np.int64]


class Buffer:
    """The bytes of a column, as they are read. Room is made at once, since growing costs as much as reading."""

    def __init__(self, column: Column, rows: int) -> None:
        self._column, self._used = column, 0
        self._room = np.empty(rows * column.row_bytes, np.uint8).data

    def add(self, data: memoryview) -> None:
        start, self._used = self._used, self._used + len(data)
        if self._used > len(self._room):  # damage has given a batch one key twice
            self._room = np.resize(self._room, 2 * self._used).data
        self._room[start : self._used] = data

    def values(self) -> NDArray[Any]:
        values = np.frombuffer(self._room[: self._used], self._column.dtype)
        return values.reshape(-1, self._column.width) if self._column.width > 1 else values


class Batches:
    """Nothing that it gives keeps a file open or mapped."""

    def __init__(
        self, path: str, table: Table, bodies: Sequence[int], shapes: Sequence[Shape], originals: Sequence[int]
    ) -> None:
        """For each batch: where its body starts, its shape, and the body of a batch with the same keys."""
        self._path, self._columns = path, table.columns
        self._bodies, self._shapes, self._originals = bodies, shapes, originals

    def column(self, name: str) -> NDArray[Any]:
        buffer = Buffer(self._columns[name], sum(shape.rows for shape in self._shapes))
        self.add_all_rows({name: buffer})
        return buffer.values()

    def add_all_rows(self, buffers: Mapping[str, Buffer]) -> None:
        with OpenFile(self._path) as file:
            data, base = file.span(self._bodies[0], self._stop())
        view, batches = memoryview(data), list(zip(self._bodies, self._shapes, strict=True))
        for name, buffer in buffers.items():
            position, _, _, row_bytes = self._columns[name]
            for body, shape in batches:
                start = body - base + shape.offsets[position]
                buffer.add(view[start : start + shape.rows * row_bytes])

    def add_rows_of(self, is_wanted: NDArray[np.bool_], buffers: Mapping[str, Buffer]) -> Integers:
        """Returns how many rows each batch has given. `is_wanted` is by key, and its last entry is False."""
        bodies, shapes, originals = self._bodies, self._shapes, self._originals
        stored_bytes = sum(map(attrgetter("body_bytes"), shapes))
        is_sparse = np.count_nonzero(is_wanted) * MIN_SKIPPED_BYTES * len(shapes) <= stored_bytes
        with OpenFile(self._path) as file:
            source = _Scattered(file) if is_sparse else _Mapped(*file.span(min(originals), self._stop()))
            # The keys are searched once for all the batches that have them.
            distinct, firsts, of_batch = np.unique(originals, return_index=True, return_inverse=True)
            own_shapes = [shapes[first] for first in firsts.tolist()]
            offsets = np.array([shape.offsets for shape in own_shapes], np.int64)
            owners, rows = self._find(source, distinct, own_shapes, is_wanted)
            found = np.bincount(owners, minlength=len(distinct))
            counts: Integers = found[of_batch]
            # For each row to be given: its batch, and which of the found rows it is, or repeats.
            batches = np.repeat(np.arange(len(shapes)), counts)
            chosen = np.arange(len(batches)) + (found.cumsum()[of_batch] - counts.cumsum())[batches]
            for name, buffer in buffers.items():
                position, _, _, row_bytes = self._columns[name]
                within = offsets[owners, position] + rows * row_bytes
                if name in REPEATED_COLUMNS:
                    values = source.items(distinct[owners] + within, row_bytes)[chosen]
                else:
                    values = source.items(np.array(bodies)[batches] + within[chosen], row_bytes)
                buffer.add(values.view(np.uint8).data)
        return counts

    def _stop(self) -> int:
        return self._bodies[-1] + self._shapes[-1].body_bytes

    def _find(
        self, source: _Scattered | _Mapped, bodies: Integers, shapes: list[Shape], is_wanted: NDArray[np.bool_]
    ) -> tuple[Integers, Integers]:
        """For each wanted row of these batches: which of them has it, and where."""
        position, _, _, key_bytes = self._columns["key"]
        starts = [body + shape.offsets[position] for body, shape in zip(bodies.tolist(), shapes, strict=True)]
        keys = source.joined(starts, [shape.rows * key_bytes for shape in shapes])
        # A damaged index falls on the last entry, which is never wanted.
        found = np.flatnonzero(is_wanted.take(np.frombuffer(keys, np.uint32), mode="clip"))
        firsts = np.cumsum([0, *(shape.rows for shape in shapes)])
        owners = firsts.searchsorted(found, "right") - 1
        return owners, found - firsts[owners]


class _Scattered:
    """Fetches each piece by itself."""

    def __init__(self, file: OpenFile) -> None:
        self.joined = file.pieces

    def items(self, starts: Integers, length: int) -> NDArray[np.void]:
        return np.frombuffer(self.joined(starts.tolist(), [length] * len(starts)), f"V{length}")


class _Mapped:
    """For pieces so close that most pages have one."""

    def __init__(self, data: Data, base: int) -> None:
        self._view, self._base = memoryview(data), base

    def joined(self, starts: Sequence[int], lengths: Sequence[int]) -> bytes:
        pairs = zip(starts, lengths, strict=True)
        return b"".join([self._view[start - self._base :][:length] for start, length in pairs])

    def items(self, starts: Integers, length: int) -> NDArray[np.void]:
        # An item starts at each byte, so that one index takes a whole row.
        items: NDArray[np.void] = np.ndarray(len(self._view) - length + 1, f"V{length}", self._view, strides=(1,))
        return items[starts - self._base]
