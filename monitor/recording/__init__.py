"""From measurements on the training thread to frames on the writer thread."""

from monitor.recording.recorder import Recorder, Schedule
from monitor.recording.rows import Rows
from monitor.recording.writer import Writer

__all__ = ["Recorder", "Rows", "Schedule", "Writer"]
