"""Puts users' text and figures into messages. Their text stays text, whatever it holds."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Sequence


def quoted(text: object) -> str:
    """A user's text in quotes, with newlines and terminal escapes spelt out."""
    return printable(json.dumps(str(text), ensure_ascii=False))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """File names that are not UTF-8 reach Python as lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def some_of(names: Iterable[str], shown: int = 3) -> str:
    """`"a", "b", "c" and 4 more`."""
    listed = list(names)
    more = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(map(quoted, listed[:shown])) + more


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence, with a space before it, that names the nearest choice. Empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {quoted(nearest[0])}?" if nearest else ""


def duration(seconds: float) -> str:
    units = (86_400, "days"), (3600, "hours"), (60, "minutes")
    unit, name = next((pair for pair in units if seconds >= 2 * pair[0]), (1, "seconds"))
    return f"{seconds / unit:,.0f} {name}"


def table(rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """The columns in `left` are text, and the others figures."""
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]
