"""The run folder: its format, its writer, and queries over it. Needs no torch."""

from monitor.store.join_gaps import IncompleteWarning
from monitor.store.layout import RunError

__all__ = ["IncompleteWarning", "RunError"]
