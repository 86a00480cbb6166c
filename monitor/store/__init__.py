"""The run folder: its format, its writer and its reader. Needs no torch."""

from monitor.store.joining import IncompleteWarning
from monitor.store.layout import RunError
from monitor.store.reader import Run, open_run

__all__ = ["IncompleteWarning", "Run", "RunError", "open_run"]
