"""Watches a config file from a thread of its own, since a shared file system can stall."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monitor.config import Config, ConfigError, load_config
from monitor.config.files import read_config_file
from monitor.notes import Notes
from monitor.wording import quoted

POLL_SECONDS = 1.0
#: What the files, the kernels and this thread itself were set up with.
FIXED_KEYS = "output_dir", "kernel", "eps", "strict", "reload"

Stamp = tuple[int, int, int] | None


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    overrides: Mapping[str, Any]
    #: From before it was first read.
    first_stamp: Stamp


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


class ConfigWatcher:
    """Half of a file can be valid YAML, so a file is read only once it has stayed the same for a whole poll."""

    def __init__(self, file: ConfigFile, config: Config, notes: Notes, edited: deque[Config]) -> None:
        self._file, self._config, self._notes, self._edited = file, config, notes, edited
        self._stopping = threading.Event()
        threading.Thread(target=self._run, name="trainermon-config", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        seen = read = self._file.first_stamp
        while not self._stopping.wait(POLL_SECONDS):
            before, seen = seen, stamp_of(self._file.path)
            if before == seen != read:
                read = seen
                self._read(seen)

    def _read(self, stamp: Stamp) -> None:
        path = self._file.path
        try:
            if not read_config_file(path):
                raise ConfigError(str(path), ["is empty."])
            config = load_config(path, **self._file.overrides)
        except ConfigError as error:
            if stamp_of(path) == stamp:
                problems = " ".join(error.problems)
                self._notes.say(f"{quoted(path)} is not reloaded, so the old config stays: {problems}", ("edit", stamp))
            return
        if stamp_of(path) != stamp:
            return  # it is being written again
        kept = {key: getattr(self._config, key) for key in FIXED_KEYS}
        if changed := [key for key, value in kept.items() if getattr(config, key) != value]:
            self._notes.say(f"{', '.join(changed)}: cannot change while training, and will on the next start.")
        self._edited.append(config.model_copy(update=kept))
