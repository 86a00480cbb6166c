"""Field types that accept a value in the ways people write it."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from monitor.ranges import parse_ranges
from monitor.sizes import parse_size
from monitor.stats import STATISTICS
from monitor.wording import quoted

MAX_RANK = 2**20
#: A smaller number of bytes was meant as some other unit.
MIN_SIZE = 100_000


def as_list(value: Any) -> Any:
    """One value stands for a list of one."""
    return [value] if isinstance(value, str | int) else value


def as_words(value: Any) -> Any:
    """`"norm, max"` stands for a list of two."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_ranks(value: Any) -> Any:
    items = as_list(value)
    if not isinstance(items, list | tuple | set | range):
        return value
    if not items or [as_word(item) for item in items] == ["all"]:
        return None
    ranges = [span for item in items for span in parse_ranges(str(item))]
    if sum(map(len, ranges)) > MAX_RANK:
        raise ValueError(f"at most {MAX_RANK} ranks can be listed. Leave the key out to record all.")
    return sorted(set().union(*ranges))


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false.")
    return value


def _as_size(value: Any) -> int | None:
    if value is None or value is False or as_word(value) in ("off", "false", "none"):
        return None
    try:
        size = int(value) if str(value).strip().isdecimal() else parse_size(str(value))
    except ValueError:
        size = 0
    if size < MIN_SIZE:
        raise ValueError(f"should be a size with its unit, such as 20GiB, from 100kB up, not {quoted(value)[:80]}.")
    return size


def _as_glob(value: Any) -> Any:
    # The children of a Sequential are named by numbers.
    return str(value).strip() if type(value) in (int, str) else value


def _known_statistic(name: str) -> str:
    """A user's own may have capitals, which the config's words have lost."""
    name = name if name in STATISTICS else next((each for each in STATISTICS if each.lower() == name), name)
    try:
        STATISTICS[name]
    except LookupError as error:
        raise ValueError(str(error)) from None
    return name


def _valid_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{quoted(pattern)} is not a regular expression: {error}.") from None
    return pattern


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
Step = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
# Bounds come before validators, or the JSON schema would lack them.
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Factor = Annotated[float, Field(gt=1, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_a_switch)]
Size = Annotated[int | None, BeforeValidator(_as_size)]
Ranks = Annotated[tuple[int, ...] | None, BeforeValidator(_as_ranks)]
Globs = Annotated[tuple[Annotated[str, BeforeValidator(_as_glob)], ...], BeforeValidator(as_list)]
Regexes = Annotated[tuple[Annotated[str, AfterValidator(_valid_regex)], ...], BeforeValidator(as_list)]
StatisticNames = Annotated[
    tuple[Annotated[str, BeforeValidator(as_word), AfterValidator(_known_statistic)], ...],
    BeforeValidator(as_words),
]
