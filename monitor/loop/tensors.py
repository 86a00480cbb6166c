"""Finds and names the tensors in what a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from monitor.notes import Notes
from monitor.records import ROOT
from monitor.wording import quoted

MAX_TENSORS = 256
MAX_DEPTH = 8

_Opener = Callable[[Any], Iterable[tuple[Any, Any]]]


def named_tensors(name: str, value: Any, notes: Notes, is_output: bool = True) -> list[tuple[str, Tensor]]:
    """One tensor takes `name`. Several take `name:index` or `name:key`, with dots between levels."""
    # Only in want of any other, so that a tensor beside a distribution has the same name as beside any object.
    # One that is an input may be a prior, which is no batch.
    if not (found := tensors_by_path(name, value, notes)) and is_output:
        found = tensors_by_path(name, value, notes, _members_or_parameters)
    if len(found) == 1:
        return [(name, found[0][1])]
    return [(f"{name}:{path}", tensor) for path, tensor in found]


def tensors_by_path(name: str, value: Any, notes: Notes, opener: _Opener | None = None) -> list[tuple[str, Tensor]]:
    too_deep: list[str] = []
    found = list(islice(_walk(value, "", (), opener or members, too_deep), MAX_TENSORS + 1))
    if too_deep:
        notes.say(
            f"{quoted(name or ROOT)} has a value that is nested more than {MAX_DEPTH} levels deep, and tensors "
            "below that are not measured. Pass the ones that matter to watch().",
            topic="deep tensors",
        )
    if len(found) > MAX_TENSORS:
        notes.say(
            f"{quoted(name)} has more than {MAX_TENSORS} tensors in one value, and only the first are measured. "
            "Leave it out with exclude, or pass the ones that matter to watch().",
            topic="many tensors",
        )
    return found[:MAX_TENSORS]


def tensors_to_train_on(output: Any, notes: Notes) -> list[Tensor]:
    """Also those that are not measured, as the logits of a distribution."""
    return [tensor for _, tensor in tensors_by_path("", output, notes, _members_or_attributes)]


def _walk(
    value: Any, path: str, above: tuple[int, ...], opener: _Opener, too_deep: list[str]
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(above) == MAX_DEPTH:
        too_deep += [path for _ in islice(opener(value), 1)]
    elif id(value) not in above:
        for key, item in opener(value):
            if not isinstance(item, str | int | float | None):
                yield from _walk(item, f"{path}.{key}" if above else str(key), (*above, id(value)), opener, too_deep)


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Nothing for other objects, such as a key-value cache: their attributes are their own business."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def _members_or_parameters(value: Any) -> Iterable[tuple[Any, Any]]:
    """Not logits, which may be masked, nor what is computed on demand or spread over the batch, as covariances are."""
    if isinstance(value, Distribution):
        return [(key, item) for key, item in vars(value).items() if key in ("loc", "scale", "base_dist")]
    return members(value)


def _members_or_attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    return vars(value).items() if isinstance(value, Distribution) else members(value)
