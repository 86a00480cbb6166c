"""An event file that is written on the caller's thread, and a faster checksum for any writer of events."""

from __future__ import annotations

import io
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import google_crc32c
from google.protobuf.wrappers_pb2 import BytesValue
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow
from tensorboard.summary.writer.record_writer import RecordWriter

from monitor.patching import SharedPatch, wrapped
from monitor.store.files import append_whole

EVENTS_PREFIX = "events.out.tfevents."
#: While writing fails, so much waits for it to work again.
MAX_WAITING_BYTES = 32 << 20
#: So much of the layout and the first texts is kept, to be written again if the file is deleted.
MAX_KEPT_BYTES = 1 << 20
_SUMMARY_FIELD = Event(summary={}).SerializeToString()[:1]


def _use_compiled_checksum(stack: ExitStack) -> None:
    stack.enter_context(wrapped(pywrap_tensorflow, "crc32c", lambda _: lambda data: google_crc32c.value(bytes(data))))


#: TensorBoard checksums each record byte by byte in Python, which would cost more than all the probes.
FAST_CHECKSUM: SharedPatch[object] = SharedPatch(_use_compiled_checksum)


class EventFile:
    """In place of TensorBoard's EventFileWriter, whose thread dies with a traceback when the disk fills."""

    def __init__(self, folder: Path, first_step: int) -> None:
        #: A file of this size gets no more.
        self.max_file_bytes = sys.maxsize
        self._folder, self._file_bytes = folder, 0
        self._first_step: int | None = first_step
        self._path: Path | None = None
        self._pending = io.BytesIO()
        #: The layout and texts, and how many of those bytes have been in a file.
        self._kept, self._written_of_kept = io.BytesIO(), 0

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Event) -> None:
        self._add(serialized := event.SerializeToString())
        plugins = {each.metadata.plugin_data.plugin_name for each in event.summary.value}
        if plugins & {"text", "custom_scalars"} and self._kept.tell() < MAX_KEPT_BYTES:
            RecordWriter(self._kept).write(serialized)

    def add_encoded_summary(self, summary: bytes, step: int, wall_time: float) -> None:
        """Parsing thousands of values, only to serialise them again, would double the cost of writing them."""
        # A message is framed as bytes are. Only the first byte differs, which names the field.
        field = _SUMMARY_FIELD + BytesValue(value=summary).SerializeToString()[1:] if summary else b""
        self._add(Event(wall_time=wall_time, step=step).SerializeToString() + field)

    def flush(self) -> None:
        if not (records := self._pending.getvalue()):
            return
        try:
            self._append(records)
        except OSError:
            if len(records) > MAX_WAITING_BYTES:
                self._pending = io.BytesIO()
            raise
        self._pending, self._first_step, self._written_of_kept = io.BytesIO(), None, self._kept.tell()

    close = flush

    def _add(self, event: bytes) -> None:
        RecordWriter(self._pending).write(event)

    def _append(self, records: bytes) -> None:
        # TensorBoard reads nothing after a torn record, which a failure may have left.
        is_there = self._path is not None and self._path.exists()
        is_intact = self._path is not None and is_there and self._path.stat().st_size == self._file_bytes
        if not is_there:
            records = self._kept.getvalue()[: self._written_of_kept] + records
        is_new = not is_intact or self._file_bytes >= self.max_file_bytes
        if self._path is None or is_new:
            self._folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in the order of their names.
            self._path = self._folder / f"{EVENTS_PREFIX}{time.time():.6f}.{socket.gethostname()}"
            self._file_bytes, opening = 0, io.BytesIO()
            for event in self._opening_events():
                RecordWriter(opening).write(event.SerializeToString())
            records = opening.getvalue() + records
        append_whole(self._path, records, is_new)
        self._file_bytes += len(records)

    def _opening_events(self) -> list[Event]:
        events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        if self._first_step is not None:
            # What `purge_step` writes. TensorBoard ignores a run's first one, so every attempt needs it.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=time.time(), step=self._first_step, session_log=start))
        return events
