"""Lists the batches of `stats` that have the keys and shares of an earlier one, in a file beside their stream.

With it, a name's row costs a reader one page a step: no header, and no keys. The stream is whole without it.
"""

from __future__ import annotations

import struct
from collections import deque
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from monitor.store.files import append_whole

#: The columns that a repeat shares with its original.
REPEATED_COLUMNS = ("key", "shard", "shards")
#: A smaller batch is read whole, as skipping through it would touch nearly every page.
MIN_SKIPPED_BYTES = 1 << 13
MIN_ROWS = 64
#: Records are appended so many at a time, to spare the file system.
RECORDS_A_WRITE = 8
#: Probes with different `every` make a few kinds of step, which take turns.
MAX_ORIGINALS = 8

#: The offset in the stream at which a batch ends, its step, and the number of its original among the stream's batches.
Repeat = tuple[int, int, int]
#: A repeat, and a check of it.
_RECORD = struct.Struct("<qqqq")


def repeats_path(stream: str | Path) -> Path:
    path = Path(stream)
    return path.with_name(f"repeats.{path.stem.partition('.')[2]}.bin")


def repeated_in(batch: pa.RecordBatch) -> bytes | None:
    """The content of its `REPEATED_COLUMNS`. None if it is too small to gain."""
    if batch.num_rows < MIN_ROWS:
        return None
    return b"".join(batch[name].buffers()[1][: 4 * batch.num_rows] for name in REPEATED_COLUMNS)


def read_repeats(stream: str, stream_bytes: int) -> list[Repeat]:
    """Those whose records are whole and sound, and whose batches are within the stream, in order."""
    try:
        data = repeats_path(stream).read_bytes()
    except OSError:
        return []
    records = _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size])
    return [
        (end, step, original)
        for end, step, original, check in records
        if check == ~(end ^ step ^ original) and end <= stream_bytes
    ]


class RepeatWriter:
    """For one stream. It is told of each batch once that is on disk, so a record never runs ahead of its batch."""

    def __init__(self, stream: Path) -> None:
        self._path = repeats_path(stream)
        self._is_new = True
        self._batches = 0
        self._originals: deque[tuple[bytes, int]] = deque(maxlen=MAX_ORIGINALS)
        self._records: list[bytes] = []

    def add(self, repeated: bytes | None, end: int, step: int) -> None:
        """`repeated` is from `repeated_in`."""
        original = next((number for content, number in self._originals if content == repeated), None)
        if original is not None:
            self._records.append(_RECORD.pack(end, step, original, ~(end ^ step ^ original)))
        elif repeated is not None:
            self._originals.appendleft((repeated, self._batches))
        self._batches += 1
        if len(self._records) >= RECORDS_A_WRITE:
            self.flush()

    def flush(self) -> None:
        records, self._records = self._records, []
        if records:
            with suppress(OSError):  # a reader finds these batches the slow way
                append_whole(self._path, b"".join(records), self._is_new)
                self._is_new = False
