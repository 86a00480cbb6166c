"""The run folder: its format, its writer and its reader. Needs no torch."""

from monitor.store.layout import RunError
from monitor.store.reader import Run, open_run

__all__ = ["Run", "RunError", "open_run"]
