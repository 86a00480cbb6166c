"""A setup's values: what a word stands for, and when two values are the same."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

#: Flat dotted keys, and values that JSON can hold.
Setup = dict[str, Any]
#: How the text of a value that only running could tell begins.
UNRESOLVED = "<unresolved: "

_DIGITS = r"[0-9](?:_?[0-9]){0,39}"
#: A leading zero marks a name, such as that of checkpoint 007.
_WHOLE = re.compile(rf"[+-]?(?!0[0-9_]){_DIGITS}")
_REAL = re.compile(rf"[+-]?(?!0[0-9_])(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?")
#: As a version, 1.10 is not 1.1.
VERSION = re.compile(r"[1-9][0-9]*\.[1-9]0")
_OF_A_VERSION = re.compile(r"(?i)(?<![a-z])(?:version|ver|python|torch|cuda)$")
_TRUTHS = {"true": True, "false": False}
#: PyYAML and Hugging Face's parser take these for truths. They are shown as written, as `no` may name a strategy.
_ANSWERS = {"yes": True, "on": True, "no": False, "off": False}


class Reading(NamedTuple):
    setup: Setup
    #: What the user should know of how it was read.
    notes: tuple[str, ...] = ()


def typed(word: str, key: str = "") -> Any:
    """So that `1e-4` equals `0.0001`, and `--bf16 True` a bare `--bf16`."""
    if VERSION.fullmatch(word) and _OF_A_VERSION.search(key):
        return word
    if _WHOLE.fullmatch(word):
        return int(word)
    if _REAL.fullmatch(word) and math.isfinite(number := float(word)):
        return number
    return _TRUTHS.get(word.lower(), word)


def are_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(are_same, a, b))
    if isinstance(a, bool) != isinstance(b, bool):
        a, b = (_ANSWERS.get(each.lower(), each) if isinstance(each, str) else each for each in (a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def is_unresolved(value: Any) -> bool:
    return any(map(is_unresolved, value)) if isinstance(value, list) else UNRESOLVED in str(value)


def under(prefix: str, setup: Setup) -> Setup:
    return {f"{prefix}.{key}": value for key, value in setup.items()}
