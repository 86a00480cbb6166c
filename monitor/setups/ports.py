"""Lines up a PyTorch run and its MindSpore port, as `yaml/mindspore_names.yaml` translates their names."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from typing import Any

from monitor.resources import read_resource
from monitor.setups.values import Setup

#: Only the setup of a MindSpore run has this key.
MINDSPORE = "versions.mindspore"
NOTE = "One run is MindSpore's and the other PyTorch's, so only the settings that both frameworks have were compared."


def side_of_port(a: Mapping[str, Any], b: Mapping[str, Any]) -> int | None:
    """0 or 1 for the MindSpore run, if the other is not one."""
    return None if (MINDSPORE in a) == (MINDSPORE in b) else int(MINDSPORE in b)


def in_torch_words(name: str, known: Container[str]) -> str:
    """Of a row: a parameter, or `parameter:key` for its state. `known` has the PyTorch run's names."""
    parameter, colon, key = name.partition(":")
    keys = [key, *_words()["optimizer_state"].get(key, ())]
    spellings = (f"{each}{colon}{key}" for each in _spellings(parameter, "parameters") for key in keys)
    return next((each for each in spellings if each in known), name)


def comparable(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[Setup, Setup]:
    """The two setups of a run and its port, in PyTorch's words, and without what only one framework has."""
    if side_of_port(a, b) == 0:
        return comparable(b, a)[::-1]
    port = {}
    for key, value in b.items():
        known = _key_among(key, a)
        known = key if known != key and known in b else known
        port[known] = _value_like(known, value, a.get(known))
    return _shared(a, port), _shared(port, a)


def _key_among(key: str, setup: Mapping[str, Any]) -> str:
    if not key.startswith("model."):
        return key
    owner, _, attribute = key.rpartition(".")
    spellings = [*_spellings(key, "settings"), *(f"{each}.{attribute}" for each in _spellings(owner, "parameters"))]
    return next((each for each in spellings if each in setup), key)


def _value_like(key: str, value: Any, other: Any) -> Any:
    if key.endswith(".class") and isinstance(value, str) and value != other:
        return other if _words()["classes"].get(value) == other else value
    # MindSpore derives some, such as a batch norm's momentum from its complement.
    if isinstance(value, float) and isinstance(other, float) and math.isclose(value, other, rel_tol=1e-7):
        return other
    # A size may be one number, or that number for each dimension.
    sizes = [each if isinstance(each, list) else [each] for each in (value, other)]
    is_size = isinstance(value, list) != isinstance(other, list) and all(sizes)
    return other if is_size and all(each == sizes[0][0] for side in sizes for each in side) else value


def _shared(setup: Mapping[str, Any], other: Mapping[str, Any]) -> Setup:
    """Modules, parameters and the command line are the script's own, so they count even where the other has none."""
    return {
        key: value
        for key, value in setup.items()
        if (key in other or key.startswith(("arguments.", "env.")) or key.endswith((".class", ".shape", ".tied_to")))
        and not any(fnmatchcase(key, glob) for glob in _words()["incomparable"])
    }


def _spellings(name: str, section: str) -> list[str]:
    owner, dot, last = name.rpartition(".")
    return [name, *(f"{owner}{dot}{each}" for each in _words()[section].get(last, ()))]


@functools.cache
def _words() -> dict[str, Any]:
    return dict(read_resource("yaml", "mindspore_names.yaml"))
