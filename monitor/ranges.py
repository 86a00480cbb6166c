"""Sets of ranks or steps as text, such as `0,4-7`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from monitor.wording import quoted

_RANGE = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")


def parse_ranges(text: str) -> list[range]:
    """`"0,4-7"`, with both ends included."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f'{quoted(part.strip())} is neither a number from 0 up nor a range such as "4-7".')
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def format_ranges(numbers: Sequence[int]) -> str:
    """Sorted numbers, written as `0,4-7`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
