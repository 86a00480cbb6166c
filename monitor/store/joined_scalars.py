"""Joins the ranks' scalars: whole-model norms from their portions, and a mean or a worst case of the rest."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monitor.shares import NO_PORTION, NORM_TAGS, OWN_PORTION, PARTIAL, overview_of
from monitor.stats import Column
from monitor.stats.moments import Indices
from monitor.store.join_gaps import JoinGaps
from monitor.store.joining import REPLICA_TOLERANCE
from monitor.store.layout import WALL_TIME
from monitor.store.windows import Window
from monitor.tags import UPDATE_RATIO

_KINDS_OF_TAGS = {tag: [kind] for kind, tag in NORM_TAGS.items()} | {UPDATE_RATIO: ["update", "weight"]}


@dataclass(frozen=True)
class JoinedScalars:
    """One step's scalars, joined over its ranks."""

    values: dict[str, float]
    #: The tags that only some of the ranks have. The others may yet log them.
    sparse_tags: set[str]
    wall_time: float | None


class Portions:
    """The norms that one step's ranks have given of their portions of the model."""

    def __init__(self) -> None:
        self.wall_time: float | None = None
        self._norms: dict[str, dict[str, float]] = defaultdict(dict)
        self._ranks: dict[str, set[int]] = defaultdict(set)
        self._disagreeing: set[str] = set()

    def add(self, rank: int, label: str, value: float) -> None:
        if label == WALL_TIME:
            self.wall_time = self.wall_time or value
            return
        kind, _, name = label.partition("/")
        name += f" {value}" if name.startswith(OWN_PORTION) else ""
        self._ranks[kind].add(rank)
        first = self._norms[kind].setdefault(name, value)
        if not math.isfinite(value):
            self._norms[kind][name] = value
        elif name != PARTIAL.cut and abs(value - first) > REPLICA_TOLERANCE * first:
            self._disagreeing.add(kind)

    def is_only_logged(self, tag: str) -> bool:
        """Whether no rank has measured it in this step, so that the value is the script's own."""
        return self.wall_time is not None and not any(map(self._is_measured, _KINDS_OF_TAGS[tag]))

    def _is_measured(self, kind: str) -> bool:
        return bool(self._norms[kind].keys() - {NO_PORTION})

    def whole(self, tag: str, world_size: int, gaps: JoinGaps) -> float | None:
        """None, with the reason in `gaps`, if the figure cannot be given for the whole model."""
        whole = {}
        for kind in _KINDS_OF_TAGS[tag]:
            norms = self._norms[kind]
            if PARTIAL.cut in norms:
                gaps.unreduced[tag] = None
            elif kind in self._disagreeing:
                gaps.disagreeing[tag] = None
            elif len(self._ranks[kind]) < world_size or not self._is_measured(kind):
                gaps.lacking[tag] = None
            else:
                whole[kind] = math.nan if any(map(math.isnan, norms.values())) else math.hypot(*norms.values())
        return overview_of(whole).get(tag)


class OverRanks(NamedTuple):
    """Columns, with a row for each step and tag."""

    steps: Indices
    names: Indices
    values: Column
    ranks: Indices
    are_agreed: NDArray[np.bool_]


@np.errstate(all="ignore")
def over_ranks(window: Window, tags: list[str]) -> OverRanks:
    steps, names, values = (window.columns[name] for name in ("step", "name", "value"))
    groups, position = np.unique(steps * len(tags) + names, return_inverse=True)
    ranks, largest = np.bincount(position), np.full(len(groups), -np.inf)
    means = np.bincount(position, values) / ranks
    np.maximum.at(largest, position, values)
    steps, names = np.divmod(groups, max(len(tags), 1))
    values = np.where(np.array(list(map(is_worst_case, tags)), bool)[names], largest, means)
    are_agreed = np.isnan(means) | np.isclose(means, largest, rtol=REPLICA_TOLERANCE, atol=0)
    return OverRanks(steps, names, values, ranks, are_agreed)


def is_worst_case(tag: str) -> bool:
    """Whether the job's value is the largest of its ranks', and not their mean."""
    return tag.startswith("system/") or tag.endswith(("_seconds", "/skipped", "/monitor_overhead"))


def join_scalars(
    window: Window, tags: list[str], portions: dict[int, Portions], gaps: JoinGaps
) -> dict[int, JoinedScalars]:
    """The mean over ranks, but the largest for times, skips and system figures. Norms are those of the whole model."""
    gaps.note_missing_ranks(window)
    joined = {step: JoinedScalars({}, set(), portions[step].wall_time) for step in sorted(window.ranks)}
    for step, name, value, count, is_agreed in zip(*(each.tolist() for each in over_ranks(window, tags)), strict=True):
        tag = tags[name]
        # A script's own norms differ where each rank has logged that of its part.
        is_measured = tag in _KINDS_OF_TAGS and not (is_agreed and portions[step].is_only_logged(tag))
        if is_measured and window.world_sizes[step] > 1:
            value = portions[step].whole(tag, window.world_sizes[step], gaps)
        if value is not None:
            joined[step].values[tag] = value
        if count < len(window.ranks[step]):
            joined[step].sparse_tags.add(tag)
    return joined
