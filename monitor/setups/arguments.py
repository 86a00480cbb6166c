"""Reads a command line whose parser is not known."""

from __future__ import annotations

import re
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


def split_option(word: str) -> tuple[str, str | None] | None:
    """The key, and the value if the word holds that too. None if the word is no option."""
    match = _OPTION.fullmatch(word)
    return (match[1].replace("-", "_"), match[2]) if match else None


def is_override(word: str) -> bool:
    return _OVERRIDE.fullmatch(word) is not None


def is_program(word: str) -> bool:
    return word.endswith((".py", ".sh", ".slurm", ".sbatch")) and not word.startswith("-")


def value_of(words: Sequence[str]) -> Any:
    values = [typed(word) for word in words] or [True]
    return values[0] if len(values) == 1 else values


def read_arguments(words: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each key and its value, in order, so that in a dict the last of a repeated option stands."""
    positional: list[str] = []
    options: list[tuple[str, list[str]]] = []
    values = positional
    for word in words:
        awaits_a_value = values is not positional and not values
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
    yield from ((key, value_of(given)) for key, given in options)


def _are_pairs(values: Sequence[str]) -> bool:
    """As in `--set a=1 b=2`."""
    return bool(values) and is_override(values[0])
