"""The setup in a YAML, JSON or TOML file."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import tomli

from monitor.config import ConfigError
from monitor.config.files import MAX_BYTES, MAX_DEPTH, TOO_DEEP, read_config_file
from monitor.setups import foreign_yaml
from monitor.setups.redaction import Redactor
from monitor.setups.values import VERSION, Reading, Setup, typed
from monitor.wording import quoted

#: An alias repeats a long text, and a long key is repeated in each key below it.
MAX_CHARACTERS = 8 * MAX_BYTES
#: tomli's time grows with the square of a dotted key's parts.
_ENDLESS_KEY = re.compile(rb"""(?<![\w-])(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){%d}""" % (2 * MAX_DEPTH))


def read_config(path: Path) -> Reading:
    load = _load_toml if path.suffix.lower() == ".toml" else foreign_yaml.load
    return Reading(Redactor().setup(flattened(read_config_file(path, load), str(path))))


def _load_toml(content: bytes) -> dict[str, Any]:
    if _ENDLESS_KEY.search(content):
        raise ValueError(TOO_DEEP)
    try:
        return tomli.loads(content.decode("utf-8-sig"))
    except tomli.TOMLDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid TOML: {error.msg}.") from None


def flattened(content: dict[str, Any], source: str) -> Setup:
    """A list stays one value, unless it holds mappings: then its positions are keys. Raises `ConfigError`."""
    setup: Setup = {}
    characters = 0

    def count(text: str, depth: int) -> None:
        nonlocal characters
        characters += len(text)
        if depth > MAX_DEPTH:
            raise ConfigError(source, [TOO_DEEP])
        if characters > MAX_CHARACTERS:
            raise ConfigError(source, [f"stands for more than {MAX_CHARACTERS >> 20} MiB of settings."])

    def plain(key: str, value: Any, depth: int) -> Any:
        count(value if isinstance(value, str) else "", depth)
        if isinstance(value, list):
            return [plain(key, each, depth + 1) for each in value]
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if not isinstance(value, str):
            count(value := str(sorted(map(str, value)) if isinstance(value, set) else value), depth)
        return value if type(value) is str and VERSION.fullmatch(value) else typed(str(value), key)

    def add(key: str, value: Any, depth: int) -> None:
        count(key, depth)
        if value and (isinstance(value, dict) or _holds_mappings(value, depth)):
            for name, each in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{key}.{name}", each, depth + 1)
        elif key in setup:
            raise ConfigError(source, [f"{quoted(key)} is given twice. Keep one."])
        else:
            setup[key] = {} if isinstance(value, dict) else plain(key, value, depth)

    for name, value in content.items():
        add(str(name), value, 1)
    return setup


def _holds_mappings(value: Any, depth: int) -> bool:
    """A tuple is an entry of YAML's `!!pairs`."""
    if depth > MAX_DEPTH or not isinstance(value, list | tuple):
        return False
    return isinstance(value, tuple) or any(isinstance(each, dict) or _holds_mappings(each, depth + 1) for each in value)
