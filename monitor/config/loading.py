"""From whatever the user passed to a checked `Config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from monitor.config import msprobe
from monitor.config.errors import ConfigError, explain
from monitor.config.files import read_config_file
from monitor.config.schema import Config, Preset
from monitor.config.section import tidy_keys
from monitor.paths import expanded

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def file_of(source: ConfigSource) -> Path | None:
    is_preset = isinstance(source, str) and source in get_args(Preset) and not Path(source).is_file()
    return expanded(source) if isinstance(source, str | os.PathLike) and not is_preset else None


def _checked(keys: dict[str, Any], label: str) -> msprobe.MsprobeOptions:
    try:
        return msprobe.MsprobeOptions.model_validate(keys)
    except ValidationError as error:
        raise ConfigError(label, explain(error, within="msprobe")) from None


def load_config(source: ConfigSource = None, **overrides: Any) -> Config:
    """Each override replaces one top-level key. Raises `ConfigError`, which lists every mistake."""
    label = "config"
    given: Mapping[str, Any]
    if isinstance(source, Config):
        given = source.given()
    elif (path := file_of(source)) is not None:
        label, given = str(source), read_config_file(path)
    elif isinstance(source, str):
        given = {"preset": source}
    elif isinstance(source, Mapping | None):
        given = source or {}
    else:
        problem = f"should be a dict, a Config or the path of a YAML or JSON file, not a {type(source).__name__}."
        raise ConfigError(label, [problem])
    if "dump_path" in given and ("task" in given or "level" in given):
        problem = "is a config of msprobe's PrecisionDebugger. Give it to monitor.PrecisionDebugger, or use `trace`."
        raise ConfigError(label, [problem])
    try:
        ours, theirs = msprobe.split(tidy_keys(given) | tidy_keys(overrides), set(Config.model_fields))
        config = Config.model_validate(ours if theirs is None else msprobe.translate(_checked(theirs, label), ours))
    except ConfigError:
        raise
    except ValidationError as error:
        raise ConfigError(label, explain(error)) from None
    except ValueError as error:
        raise ConfigError(label, [str(error)]) from None
    if missing := config.alerts.missing_options():
        raise ConfigError(label, missing)
    return config
