"""The folder that one attempt writes to."""

from __future__ import annotations

import json
import socket
from contextlib import suppress
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from monitor import __version__
from monitor.notes import quoted
from monitor.records import Attempt
from monitor.store import layout
from monitor.store.files import write_json


class Home:
    """Made with the first data, so that an attempt that records nothing supersedes nothing."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        #: None until it is claimed.
        self.path: Path | None = None
        self._started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._is_first_claim = True

    def claim(self) -> Path:
        if self.path is not None:
            return self.path
        run, rank = self.attempt.folder, self.attempt.rank
        for number in count(max(layout.numbered_folders(layout.rank_folder(run, rank), "attempt"), default=-1) + 1):
            with suppress(FileExistsError):
                (path := layout.attempt_folder(run, rank, number)).mkdir()
                break
        try:
            self.describe(path)
        except OSError:
            with suppress(OSError):
                path.rmdir()
            raise
        if number and self.attempt.first_step == 0 and self._is_first_claim:
            self.attempt.notes.say(
                f"{quoted(run)} already holds a run. This one starts at step 0 and hides it, though nothing is "
                "deleted. To resume, pass monitor(..., step=N); to compare, choose another output_dir."
            )
        self.path, self._is_first_claim = path, False
        return path

    def is_lost(self) -> bool:
        """Whether the folder has been deleted. Another job may have made one of the same name since."""
        if self.path is None:
            return False
        try:
            described = json.loads((self.path / layout.ATTEMPT_FILE).read_bytes())
            return (described["job"], described["started"]) != (self.attempt.job, self._started)
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return True

    def describe(self, path: Path) -> None:
        attempt = self.attempt
        description = {
            "first_step": attempt.first_step,
            "world_size": attempt.world_size,
            "job": attempt.job,
            "started": self._started,
            "host": socket.gethostname(),
            "trainermon": __version__,
            "kernel": attempt.kernel,
            "job_rules": attempt.config.alerts.job_rules(),
            "config": attempt.config.model_dump(mode="json"),
        }
        write_json(path / layout.ATTEMPT_FILE, description)
