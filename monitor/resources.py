"""Where the files of `yaml/` and `dashboards/` are."""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any, Literal

import yaml

_PACKAGE = Path(__file__).parent


def resource_folder(name: Literal["yaml", "dashboards"]) -> Path:
    """Inside the package in a wheel, and beside it in a checkout, where importlib.resources fails."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def read_resource(folder: Literal["yaml", "dashboards"], name: str) -> Any:
    return copy.deepcopy(_parsed(folder, name))


@functools.cache
def _parsed(folder: Literal["yaml", "dashboards"], name: str) -> Any:
    """Parsing again would slow down each later attaching and reload."""
    return yaml.safe_load((resource_folder(folder) / name).read_bytes())
