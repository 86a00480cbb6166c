"""How `retention` is shared out."""

from __future__ import annotations

import sys
from typing import NamedTuple

from monitor.records import Attempt

#: A file is thinned whole, in memory, and not while it is being written.
FILES_IN_A_SHARE, MAX_FILE_BYTES = 32, 32 << 20


class Quota(NamedTuple):
    retention: int | None
    ranks: int
    #: A job of several ranks has it, however few of them record.
    has_merged: bool = False

    @staticmethod
    def of(attempt: Attempt) -> Quota:
        return Quota(attempt.config.retention, len(attempt.recorded_ranks), attempt.world_size > 1)

    @property
    def folder_bytes(self) -> int:
        """For each rank, and for `merged`."""
        folders = self.ranks + (self.has_merged or self.ranks > 1)
        return sys.maxsize if self.retention is None else self.retention // folders

    @property
    def file_bytes(self) -> int:
        """The size at which a file of per-layer rows ends, and the next begins."""
        return sys.maxsize if self.retention is None else min(self.folder_bytes // FILES_IN_A_SHARE, MAX_FILE_BYTES)
