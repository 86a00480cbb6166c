"""The page code, which the tab and the report share."""

from __future__ import annotations

from pathlib import Path

from monitor.resources import resource_folder


def page_files() -> dict[str, Path]:
    """Scripts and styles, by their address relative to the folder."""
    folder = resource_folder("dashboards") / "board"
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".js", ".css"))
    return {path.relative_to(folder).as_posix(): path for path in files}
