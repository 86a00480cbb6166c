"""Lets one of the processes that follow a run be in charge of a task."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import filelock


class Charge:
    """A lock on a file, which makes one process the one in charge of a task."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = filelock.FileLock(path, thread_local=False)
        self._inode: int | None = None

    @property
    def is_held(self) -> bool:
        """No longer once the run has been deleted, as another process can then lock a new file of that name."""
        with suppress(FileNotFoundError):
            return self._inode is not None and self._path.stat().st_ino == self._inode
        return False

    def take(self) -> bool:
        self.close()
        self._path.parent.mkdir(exist_ok=True)
        with suppress(filelock.Timeout):
            self._lock.acquire(0)
            self._inode = self._path.stat().st_ino
        return self._inode is not None

    def close(self) -> None:
        self._inode = None
        self._lock.release()
