"""What the frameworks' callbacks have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from monitor.config import ConfigSource, load_config
from monitor.notes import Notes
from monitor.probes.snapshot_settings import settings_among
from monitor.trainer import TrainerMon
from monitor.wording import quoted

FOLDER = "trainermon"


class MonitorOwner:
    """Makes a monitor for each training. Ranks that a framework spawns get a copy from before there is one."""

    def __init__(self, config: ConfigSource = None, **overrides: Any) -> None:
        self._config, self._overrides = config, overrides
        # Also so that a bad config fails now, and not once the model has loaded.
        self._has_folder = load_config(config, **overrides).output_dir is not None
        #: The latest training's monitor, for `log`, `watch` and `output_dir`. None before the first.
        self.mon: TrainerMon | None = None
        #: What is undone when a training ends.
        self._patches = ExitStack()

    def _start(
        self, model: Any, optimizer: Any, step: int, log_folder: Callable[[], Path | str], settings: Mapping[str, Any]
    ) -> None:
        self._stop()
        folder: dict[str, Path] = {}
        if not self._has_folder and "://" in str(parent := log_folder()):
            Notes().say(f"{quoted(parent)} is no local folder, so the run goes to monitor_output. Set output_dir.")
        elif not self._has_folder:
            folder["output_dir"] = Path(parent, FOLDER)
        mon = TrainerMon(self._config, **(self._overrides | folder))
        mon._trainer_settings = settings_among(settings)
        self.mon = mon.monitor(model, optimizer, step=step)

    def _stop(self) -> None:
        self._patches.close()
        if self.mon is not None:
            self.mon.close()
