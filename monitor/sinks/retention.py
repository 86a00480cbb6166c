"""Holds a rank's files to `retention`, after the other sinks have written them."""

from __future__ import annotations

from monitor.records import Attempt, Frame
from monitor.retention import Retention
from monitor.store import layout
from monitor.store.quota import Quota

#: Of the writer thread's time: in each flush, and when the monitor closes.
FLUSH_SECONDS, CLOSING_SECONDS = 0.25, 10.0


class RetentionSink:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._folders: list[Retention] = []
        self._all_folders = 0

    def reconfigure(self, attempt: Attempt) -> None:
        self._attempt, self._folders = attempt, []

    def write(self, frame: Frame) -> None:
        pass

    def flush(self) -> None:
        self._enforce(FLUSH_SECONDS, is_last=False)

    def close(self) -> None:
        self._enforce(CLOSING_SECONDS, is_last=True)

    def _enforce(self, seconds: float, is_last: bool) -> None:
        attempt, config = self._attempt, self._attempt.config
        if config.retention is None or not (attempt.folder / layout.MANIFEST).exists():
            return
        if not self._folders:
            layout.check_manifest(attempt.folder)
            # An earlier job may have had more ranks. Their folders are dealt out.
            recorded = attempt.recorded_ranks
            ranks = [*recorded, *sorted(layout.numbered_folders(attempt.folder, "rank").keys() - set(recorded))]
            own = ranks[recorded.index(attempt.rank) :: len(recorded)]
            self._folders = [
                Retention(layout.rank_folder(attempt.folder, rank), attempt.notes, rank == attempt.rank) for rank in own
            ]
            self._all_folders = len(ranks)
        share = Quota(config.retention, self._all_folders, attempt.world_size > 1).folder_bytes
        for each in self._folders:
            each.enforce(share, config.write_every, seconds / len(self._folders), is_last)
