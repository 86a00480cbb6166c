"""Collectives added up by module, op and call site, as a tree."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.records import ROOT, Place
from monitor.sizes import size_in_words
from monitor.wording import printable, table

_KEYS = ["module", "phase", "op", "site"]
_HEADINGS = ("module / op", "phase", "calls", "bytes", "blocked", "call site")


@dataclass
class Totals:
    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0
    not_observed: int = 0

    def add(self, other: Totals) -> None:
        self.calls += other.calls
        self.bytes += other.bytes
        self.seconds += other.seconds
        self.not_observed += other.not_observed

    def cells(self) -> tuple[str, str, str]:
        return f"{self.calls:,}", size_in_words(self.bytes), _as_time(self.seconds)


@dataclass
class _Node:
    #: Its own calls and all below it.
    totals: Totals = field(default_factory=Totals)
    own: list[tuple[str, str, str, Totals]] = field(default_factory=list)
    children: dict[str, _Node] = field(default_factory=dict)


class CommSummary:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, str, str], Totals] = defaultdict(Totals)

    def add(self, place: Place, totals: Totals) -> None:
        self._totals[place.module, place.phase, place.op, place.site].add(totals)

    def add_table(self, calls: pa.Table) -> None:
        """Rows of `run.collectives()`."""
        calls = calls.append_column("not_observed", pc.invert(calls["observed"]))
        calls = calls.append_column("position", pa.array(np.arange(len(calls))))
        sums = [("seq", "count"), ("bytes", "sum"), ("seconds", "sum"), ("not_observed", "sum")]
        groups = calls.group_by(_KEYS, use_threads=False).aggregate([*sums, ("position", "min")])
        # Arrow gives groups in no promised order, even on one thread.
        for row in groups.sort_by("position_min").to_pylist():
            totals = Totals(*(row[f"{column}_{how}"] for column, how in sums))
            self._totals[row["module"], row["phase"], row["op"], row["site"]].add(totals)

    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(_KEYS, key, strict=True)) | asdict(totals) for key, totals in self._totals.items()]

    def table(self) -> str:
        """A module's line counts all below it."""
        if not self._totals:
            return "No collectives."
        return "\n".join(table([_HEADINGS, *_lines(ROOT, self._tree(), "")], left=(0, 1, 5)))

    def _tree(self) -> _Node:
        root = _Node()
        for (module, phase, op, site), totals in self._totals.items():
            node, parts = root, module.removesuffix(ROOT).split(".")
            node.totals.add(totals)
            for end in range(1, len(parts) + bool(parts[-1])):
                node = node.children.setdefault(".".join(parts[:end]), _Node())
                node.totals.add(totals)
            node.own.append((op, phase, site, totals))
        return root


def _lines(name: str, node: _Node, indent: str) -> list[tuple[str, ...]]:
    lines: list[tuple[str, ...]] = [(indent + printable(name), "", *node.totals.cells(), "")]
    for op, phase, site, totals in node.own:
        unseen = f"  ({totals.not_observed:,} not observed)" if totals.not_observed else ""
        lines.append((f"{indent}  - {printable(op)}", printable(phase), *totals.cells(), printable(site) + unseen))
    # Block 2 comes before block 10, whichever pipeline stage has it.
    for child in sorted(node.children, key=lambda each: re.sub(r"\d+", lambda digits: digits[0].zfill(12), each)):
        lines += _lines(child, node.children[child], f"{indent}  ")
    return lines


def _as_time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"
