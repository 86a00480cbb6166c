"""The steps at which a job has an alert, as an empty file each, so that all its ranks can store those around them.

Making an empty file needs no lock, cannot be left half done, and comes to the same however many do it.
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from monitor.store import layout

#: A file system may keep times to the second or two, so a folder can change again without a new time.
COARSE_SECONDS = 2.0
#: Beside the steps, once the job's ranks have been compared to its end.
COMPLETE_FILE = "complete"
_STEP = re.compile(r"[0-9]{1,18}")


def all_alerted_steps(run: Path) -> list[int]:
    return [int(path.name) for path in run.glob(f"{layout.ALERTED_FOLDER}/*/*") if _STEP.fullmatch(path.name)]


class AlertedSteps:
    """Posts and reads the steps at which one job has alerts."""

    def __init__(self, run: Path, job: int) -> None:
        self._folder = run / layout.ALERTED_FOLDER / str(job)
        self._known: set[str] = set()
        self._changed_at: int | None = None
        self._settled_at, self._is_settled = 0.0, False

    def post(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._make(str(step))

    def mark_complete(self) -> None:
        self._make(COMPLETE_FILE)

    def is_complete(self) -> bool:
        self.take_new()
        return COMPLETE_FILE in self._known

    def take_new(self) -> list[int]:
        """Those that others have posted since the last call. The folder is listed only when it has changed."""
        try:
            # NFS asks the server when a folder is opened, but may answer a `stat` from a cache that is a minute old.
            descriptor = os.open(self._folder, os.O_RDONLY)
        except FileNotFoundError:
            # It would also remember for as long that the folder is missing.
            self._folder.mkdir(parents=True, exist_ok=True)
            return []
        try:
            changed_at, now = os.fstat(descriptor).st_mtime_ns, time.monotonic()
            if changed_at != self._changed_at:
                self._changed_at, self._settled_at = changed_at, now + COARSE_SECONDS
            elif self._is_settled:
                return []
            self._is_settled = False
            names = set(os.listdir(descriptor)) - self._known  # noqa: PTH208
            self._is_settled = now >= self._settled_at
        finally:
            os.close(descriptor)
        self._known |= names
        return sorted(int(name) for name in names if _STEP.fullmatch(name))

    def seconds_since_last(self) -> float:
        """Since a step was last posted. Infinite if none was."""
        try:
            return time.time() - self._folder.stat().st_mtime if any(self._folder.iterdir()) else math.inf
        except OSError:
            return math.inf

    def _make(self, name: str) -> None:
        if name not in self._known:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Not `touch`, which only the owner of a file that is already there may do.
            os.close(os.open(self._folder / name, os.O_RDONLY | os.O_CREAT, 0o666))
            self._known.add(name)
