"""Takes the per-layer values of some steps out of an event file."""

from __future__ import annotations

import re
import struct
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from monitor.store.files import replacing
from monitor.summaries.event_file import FAST_CHECKSUM

#: A record is its length, a checksum of that, the event, and a checksum of that.
_HEAD, _TAIL_BYTES = struct.Struct("<QI"), 4
_ROW_TAG = re.compile(r"[^/]*\.\w+/")


def steps_in_events(path: Path) -> list[int]:
    """Those with per-layer values."""
    return [event.step for _, event in _events(path) if _has_rows(event)]


def thin_events(path: Path, kept: Container[int]) -> Path:
    """The name stays, or a running TensorBoard would read the steps a second time."""
    with FAST_CHECKSUM.joined(object()), replacing(path) as temporary, temporary.open("wb") as file:
        for record, event in _events(path):
            if event.step in kept or not _has_rows(event):
                file.write(record)
            # An event has its rows first, then its scalars, then its histograms.
            elif scalars := list(takewhile(lambda each: not _is_row(each), _without_histograms(event)))[::-1]:
                thinned = Event(wall_time=event.wall_time, step=event.step, summary=Summary(value=scalars))
                RecordWriter(file).write(thinned.SerializeToString())
    return path


def _without_histograms(event: Event) -> Iterator[Summary.Value]:
    return (each for each in reversed(event.summary.value) if not each.HasField("histo"))


def _is_row(value: Summary.Value) -> bool:
    return bool(_ROW_TAG.match(value.tag))


def _has_rows(event: Event) -> bool:
    values = event.summary.value
    return len(values) > 0 and (_is_row(values[0]) or _is_row(values[-1]))


def _events(path: Path) -> Iterator[tuple[bytes, Event]]:
    """Up to the first that is cut short or damaged, where TensorBoard stops too."""
    left = path.stat().st_size
    with path.open("rb") as file, suppress(DecodeError, struct.error):
        while head := file.read(_HEAD.size):
            if (left := left - _HEAD.size - (size := _HEAD.unpack(head)[0] + _TAIL_BYTES)) < 0:
                return
            rest = file.read(size)
            yield head + rest, Event.FromString(rest[:-_TAIL_BYTES])
