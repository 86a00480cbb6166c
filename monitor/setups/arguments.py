"""Reads a command line whose parser is not known."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from monitor.setups.redaction import names_a_secret
from monitor.setups.values import typed

#: The key of the words that belong to no option.
POSITIONAL = "positional"

#: As for argparse, a negative number is a value, and so is a word with a space before any `=`.
_OPTION = re.compile(r"(?:--(?=[^\s=-])|-(?![\d.\s=-]|(?i:inf|infinity)$))([^\s=]+)(?:=(.*))?", re.DOTALL)
#: Hydra's and OmegaConf's `trainer.lr=1e-4`.
_OVERRIDE = re.compile(r"\+{0,2}([^\W\d][^\s=:?]*)=(.*)", re.DOTALL)
#: They take no value, and overrides follow.
_HYDRA_FLAGS = "multirun", "m", "resolve"
#: Lightning's and Gin's options that keep each of their values.
_ADDS_UP = re.compile(r"config|gin_\w+|.*\+")


def split_option(word: str) -> tuple[str, str | None] | None:
    """The key, and the value if the word holds that too. None if the word is no option."""
    match = _OPTION.fullmatch(word)
    return (match[1].replace("-", "_"), match[2]) if match else None


def is_override(word: str) -> bool:
    return _OVERRIDE.fullmatch(word) is not None


def is_program(word: str) -> bool:
    return word.endswith((".py", ".sh", ".slurm", ".sbatch")) and not word.startswith("-")


def value_of(words: Sequence[str], key: str = "") -> Any:
    values = [typed(word, key) for word in words] or [True]
    return values[0] if len(values) == 1 else values


def read_arguments(words: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each key and its value, in order, so that in a dict the last of a repeated option stands, or all that add up."""
    positional: list[str] = []
    options: list[tuple[str, list[str]]] = []
    values = positional
    for word in words:
        awaits_a_value = values is not positional and not values
        awaits_a_value = awaits_a_value and not (options[-1][0] in _HYDRA_FLAGS and is_override(word))
        # A password may begin with a dash.
        if awaits_a_value and not word.startswith("--") and names_a_secret(options[-1][0]):
            values.append(word)
        elif word == "--":
            values = positional
        elif option := split_option(word):
            options.append((option[0], [] if option[1] is None else [option[1]]))
            values = options[-1][1] if option[1] is None else positional
        elif (override := _OVERRIDE.fullmatch(word)) and not awaits_a_value and not _are_pairs(values):
            options.append((override[1], [override[2]]))
            values = positional
        else:
            values.append(word)
    if positional:
        yield POSITIONAL, [typed(word) for word in positional]
    yield from ((key, value_of(given, key)) for key, given in _added_up(options))


def _added_up(options: list[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """One whose values add up has them all, at its last place."""
    last = {key: at for at, (key, given) in enumerate(options) if _ADDS_UP.fullmatch(key) or _are_pairs(given)}
    so_far: dict[str, list[str]] = defaultdict(list)
    for at, (key, given) in enumerate(options):
        if at <= last.get(key, -1):
            so_far[key] += given
        if at >= last.get(key, -1):
            yield key, so_far.pop(key, given)


def _are_pairs(values: Sequence[str]) -> bool:
    """As in `--set a=1 b=2`."""
    return bool(values) and is_override(values[0])
