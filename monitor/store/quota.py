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

    @staticmethod
    def of(attempt: Attempt) -> Quota:
        return Quota(attempt.config.retention, len(attempt.recorded_ranks))

    @property
    def folder_bytes(self) -> int:
        """For each rank, and for `merged`."""
        return sys.maxsize if self.retention is None else self.retention // (self.ranks + (self.ranks > 1))

    @property
    def file_bytes(self) -> int:
        """The size at which a file of per-layer rows ends, and the next begins."""
        return sys.maxsize if self.retention is None else min(self.folder_bytes // FILES_IN_A_SHARE, MAX_FILE_BYTES)
