"""The setup that a run stores."""

from __future__ import annotations

import json
import os
from pathlib import Path

from monitor.notes import quoted
from monitor.setups.values import Setup
from monitor.store import RunError, layout
from monitor.store.files import write_json

#: True in the setup of a run that has stored none, and is known only from its attempt file.
IS_PARTIAL = "(no stored setup)"


def write_setup(setup: Setup, attempt_folder: Path) -> None:
    """The first stands. A reloaded config brings another, from a later step."""
    if not (path := attempt_folder / layout.SETUP_FILE).exists():
        write_json(path, setup)


def of_run(path: str | os.PathLike[str]) -> Setup:
    """That of the lowest rank's first attempt. Raises `RunError`."""
    run = Path(path).expanduser()
    try:
        if not (run / layout.MANIFEST).is_file():
            raise RunError(f"{quoted(run)} is not a TrainerMon run: it has no {layout.MANIFEST}.")
        layout.check_manifest(run)
        for rank in layout.numbered_folders(run, "rank").values():
            for attempt in layout.numbered_folders(rank, "attempt").values():
                if (file := Path(attempt, layout.SETUP_FILE)).exists():
                    return _mapping_in(file)
                if (file := Path(attempt, layout.ATTEMPT_FILE)).exists():
                    described = _mapping_in(file)
                    return {
                        IS_PARTIAL: True,
                        "versions.trainermon": described.get("trainermon"),
                        "parallel.world_size": described.get("world_size"),
                    }
    except OSError as error:
        raise RunError(f"{quoted(error.filename or run)} cannot be read: {error.strerror}.") from None
    return {IS_PARTIAL: True}


def _mapping_in(file: Path) -> Setup:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise RunError(f"{quoted(file)} is damaged. Move it away to compare without it.")
    return content
