"""Writes each step to TensorBoard as one event."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from monitor import torch_private
from monitor.records import Attempt, Frame
from monitor.resources import read_resource
from monitor.store.layout import rank_folder
from monitor.store.quota import Quota
from monitor.summaries import FAST_CHECKSUM, EventFile, SummaryEncoder, alert_text

_GPU_TAGS = "system/device_"


def custom_scalars_layout(statistics: Collection[str], has_gpu: bool = False) -> dict[str, dict[str, list[object]]]:
    """The layout of `dashboards/custom_scalars.yaml`, in the form of `add_custom_scalars`."""

    def is_written(regex: str) -> bool:
        match = re.match(r"\^\w+\\\.(\w+)/", regex)
        return (match is None or match[1] in statistics) and (has_gpu or not regex.startswith(f"^{_GPU_TAGS}"))

    layout = {}
    for category, charts in read_resource("dashboards", "custom_scalars.yaml").items():
        if kept := {title: ["Multiline", tags] for title, tags in charts.items() if all(map(is_written, tags))}:
            layout[category] = kept
    return layout


class _DirectFileWriter(FileWriter):
    def __init__(self, file: EventFile) -> None:
        self.event_writer = file


class DirectSummaryWriter(SummaryWriter):
    def __init__(self, folder: Path, first_step: int) -> None:
        self.file = EventFile(folder, first_step)
        self._direct = _DirectFileWriter(self.file)
        super().__init__(str(folder))

    def _get_file_writer(self) -> FileWriter:
        writers: Any = {self.log_dir: self._direct}
        self.all_writers = writers
        return self._direct


class TensorBoardSink:
    def __init__(self, attempt: Attempt) -> None:
        self._writer = attempt.summary_writer or DirectSummaryWriter(
            rank_folder(attempt.folder, attempt.rank), attempt.first_step
        )
        self._statistics = attempt.config.stats
        self._encoder = SummaryEncoder(self._statistics)
        self._has_layout = False
        self._has_news = False
        self._last_step_with_rows = -1
        self._stack = ExitStack()
        self._stack.enter_context(FAST_CHECKSUM.joined(self))
        self.reconfigure(attempt)

    def reconfigure(self, attempt: Attempt) -> None:
        if isinstance(self._writer, DirectSummaryWriter):
            self._writer.file.max_file_bytes = Quota.of(attempt).file_bytes
        if attempt.config.stats != self._statistics:
            self._statistics = attempt.config.stats
            self._encoder = SummaryEncoder(self._statistics)

    def write(self, frame: Frame) -> None:
        if len(frame.key_ids):
            # Rows that were held back are late. TensorBoard would drop the steps after them, or draw a loop.
            if frame.step <= self._last_step_with_rows:
                return
            self._last_step_with_rows = frame.step
        self._has_news = True
        if not self._has_layout:
            self._has_layout = True
            has_gpu = any(tag.startswith(_GPU_TAGS) for tag in frame.scalars)
            self._writer.add_custom_scalars(custom_scalars_layout(self._statistics, has_gpu))
        if frame.scalars or len(frame.key_ids):
            self._add_summary(self._encoder.encode(frame), frame)
        if frame.alerts:
            torch_private.file_writer_of(self._writer).add_summary(
                alert_text(frame.alerts), frame.step, frame.wall_time
            )
        if frame.notes:
            # Indented, Markdown shows it as it is.
            text = "\n".join(f"    {note}" for note in frame.notes)
            self._writer.add_text("trainermon/notes", text, frame.step, frame.wall_time)

    def flush(self) -> None:
        if self._has_news:
            self._writer.flush()
            self._has_news = False

    def close(self) -> None:
        """The user's own writer stays open, and ours holds no file."""
        self._stack.close()

    def _add_summary(self, summary: bytes, frame: Frame) -> None:
        if isinstance(self._writer, DirectSummaryWriter):
            self._writer.file.add_encoded_summary(summary, frame.step, frame.wall_time)
        else:
            file_writer = torch_private.file_writer_of(self._writer)
            file_writer.add_summary(Summary.FromString(summary), frame.step, frame.wall_time)
