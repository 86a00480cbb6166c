"""The folder that one attempt writes to."""

from __future__ import annotations

import json
import socket
import time
from contextlib import suppress
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from monitor import __version__
from monitor.records import Attempt
from monitor.store import layout
from monitor.store.files import write_json
from monitor.wording import quoted


class Home:
    """Made with the first data, so that an attempt that records nothing supersedes nothing."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        #: None until it is claimed.
        self.path: Path | None = None
        self._started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        #: Every folder that has been ours. One that was gone may come back, as when a file system is mounted again.
        self._claimed: list[Path] = []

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
        if number and not self._claimed:
            self._say_what_is_hidden(path, layout.attempt_folder(run, rank, number - 1))
        self.path = path
        self._claimed.append(path)
        return path

    def look_again(self) -> None:
        """Sets `path` to None if the folder has been deleted. Another job may have made one of the same name since."""
        own = self.attempt.job, self._started
        self.path = next((path for path in self._claimed if _start_of(path) == own), None)

    def _say_what_is_hidden(self, path: Path, earlier: Path) -> None:
        run, notes = self.attempt.folder, self.attempt.notes
        if self.attempt.job and (ahead := _start_of(earlier)[0] / 1e6 - time.time()) > 0:
            notes.say(
                f"the last job in {quoted(run)} began {ahead:,.0f} seconds in the future by this host's clock, so it "
                f"passes for the later one and hides this one. Set the clocks alike. To read this job, open "
                f"{quoted(path)} in place of the run."
            )
        elif self.attempt.first_step == 0:
            notes.say(
                f"{quoted(run)} already holds a run. This one starts at step 0 and hides it, though nothing is "
                "deleted. To resume, pass monitor(..., step=N) or `trainermon run --step N`, or under a callback the "
                "trainer's own checkpoint; to compare, choose another output_dir."
            )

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


def _start_of(folder: Path) -> tuple[int, str]:
    """An attempt's job and time, which together tell it from any other."""
    try:
        described = json.loads((folder / layout.ATTEMPT_FILE).read_bytes())
        return int(described["job"]), described["started"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return 0, ""
