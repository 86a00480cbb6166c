"""Prints results as Markdown, ready for the docs."""

from collections.abc import Sequence

import numpy as np


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def spread(values: Sequence[float], form: str) -> str:
    """The median, with the quartiles."""
    low, middle, high = (format(value, form) for value in np.percentile(values, [25, 50, 75]))
    return f"{middle} ({low} to {high})"


def verdict(value: float, target: float | None, form: str) -> str:
    return "" if target is None else f"at most {target:{form}}: {'met' if value <= target else 'MISSED'}"
