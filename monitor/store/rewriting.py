"""Makes a smaller copy of a stream that has one step a batch."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa

from monitor.store.files import replacing
from monitor.store.index import Stream
from monitor.store.layout import SCHEMAS, Segment
from monitor.store.repeats import RepeatWriter, repeated_in, repeats_path
from monitor.store.streams import new_encoder


def steps_in_stream(path: Path) -> list[int]:
    (stream := Stream(str(path), path.name.partition(".")[0])).refresh(path.stat().st_size)
    return stream.first_steps.tolist()


def thin_stream(path: Path, kept: Container[int]) -> Path | None:
    """Returns the copy, unless nothing is kept. It has a new name, as a reader may know offsets in the old file."""
    segment, written = Segment.parse(path.name), []
    assert segment is not None
    copy = path.with_name(replace(segment, thinned=segment.thinned + 1).file_name)
    with replacing(copy) as temporary, temporary.open("wb") as file:
        encoder = new_encoder(file, SCHEMAS[segment.table])
        for batch in _whole_batches(path):
            if (step := batch["step"][0].as_py()) in kept:
                encoder.write_batch(batch)
                written.append((repeated_in(batch) if segment.table == "stats" else None, file.tell(), step))
    repeats = RepeatWriter(copy)
    for each in written:
        repeats.add(*each)
    repeats.flush()
    delete_stream(path)
    if not written:
        delete_stream(copy)
    return copy if written else None


def delete_stream(path: Path) -> None:
    if path.name.startswith("stats."):
        repeats_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _whole_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """A kill may have cut the last one short."""
    if count := len(steps_in_stream(path)):
        with path.open("rb") as file:
            for batch in islice(pa.ipc.open_stream(file), count):
                batch.validate(full=True)
                yield batch
