"""Joins the ranks of a job: shards are merged, replicas count once, and a part is never given as the whole."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.notes import some_of
from monitor.shares import NORM_TAGS, OWN, PARTIAL, overview_of
from monitor.stats import Moments, compute
from monitor.stats.moments import Indices
from monitor.store.layout import WALL_TIME
from monitor.store.windows import Columns, Window

#: Replicas that a nondeterministic kernel has made differ by far less.
REPLICA_TOLERANCE = 1e-3
#: A step of a large job is worked on so many rows at a time, which stay in the processor's cache.
CACHED_ROWS = 8192
#: What `join_stats` needs of the table.
JOINED_COLUMNS = ("shard", "shards", "moments")

_KINDS_OF_TAGS = {tag: [kind] for kind, tag in NORM_TAGS.items()} | {"overview/update_ratio": ["update", "weight"]}


class IncompleteWarning(UserWarning):
    """A merged result leaves something out. The message says what, and why."""


@dataclass
class JoinGaps:
    """What a join could not give."""

    missing_ranks: set[int] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    lacking: dict[str, None] = field(default_factory=dict)
    unreduced: dict[str, None] = field(default_factory=dict)
    disagreeing: dict[str, None] = field(default_factory=dict)

    def note_missing_ranks(self, window: Window) -> list[int]:
        """Returns the steps that lack some."""
        steps = [step for step in window.ranks if len(window.ranks[step]) < window.world_sizes[step]]
        self.steps.update(steps)
        for step in steps:
            self.missing_ranks |= window.missing_ranks(step)
        return steps

    def messages(self) -> dict[str, str]:
        """A warning for each kind of omission, by its topic."""
        said = {}
        left_out = f" Left out as incomplete: {some_of(self.lacking)}." if self.lacking else ""
        if self.missing_ranks:
            said["missing"] = (
                f"{_numbers('rank', self.missing_ranks)} missing from {_numbers('step', self.steps, verb=False)}, so "
                f"whatever only they hold is not in the merged result.{left_out}"
            )
        elif left_out:
            said["lacking"] = f"not every shard was recorded.{left_out}"
        if self.unreduced:
            said["unreduced"] = (
                f"left out of the merged result, as each rank holds only a term of a sum (a Partial DTensor): "
                f"{some_of(self.unreduced)}. Read them by rank."
            )
        if self.disagreeing:
            said["disagreeing"] = (
                f"ranks that should hold replicas differ in {some_of(self.disagreeing)}, so rows are the lowest "
                "rank's and whole-model norms are left out. A lost rank or drifting replicas do that, and `trainermon "
                "diagnose` tells of those. If these are different pipeline stages or shards, "
                'name them apart: monitor({f"stage{n}": model}, optimizer).'
            )
        return said

    def warn(self, stacklevel: int) -> None:
        for message in self.messages().values():
            warnings.warn(message, IncompleteWarning, stacklevel=stacklevel + 1)


def _numbers(noun: str, numbers: set[int], verb: bool = True) -> str:
    listed = sorted(numbers)
    more = f" and {len(listed) - 8:,} more" if len(listed) > 8 else ""
    text = f"{noun}{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:8]))}{more}"
    return f"{text} {'are' if len(listed) > 1 else 'is'}" if verb else text


@np.errstate(all="ignore")
def join_stats(window: Window, keys: list[str], gaps: JoinGaps) -> tuple[NDArray[np.int64], NDArray[np.int32], Moments]:
    """The step, key and moments of each joined row, in the order of execution of the lowest rank that has it."""
    columns, incomplete_steps = window.columns, gaps.note_missing_ranks(window)
    moments = Moments(columns["moments"])
    if not len(window):
        return columns["step"], columns["key"], moments
    shard = np.where(columns["shard"] == OWN.shard, columns["rank"], columns["shard"])
    most_shards = int(shard.max()) + 1
    # In place, as a large job's step has a million rows.
    piece = columns["step"] - columns["step"][0]
    piece *= len(keys)
    piece += columns["key"]
    piece *= most_shards
    piece += shard
    order = np.argsort(piece, kind="stable")
    cuts = piece.searchsorted(piece[order[::CACHED_ROWS]] // most_shards * most_shards, sorter=order)
    parts = []
    for start, stop in pairwise([0, *sorted(set(cuts.tolist()) - {0}), len(order)]):
        rows = order[start:stop]
        parts.append(_join_rows(columns, rows, piece[rows], most_shards, incomplete_steps))
    appearance, is_whole, is_unreduced, disagrees, merged = map(np.concatenate, zip(*parts, strict=True))
    steps, key_ids = columns["step"][appearance], columns["key"][appearance]
    gaps.disagreeing |= _names(keys, key_ids[disagrees])
    gaps.unreduced |= _names(keys, key_ids[is_unreduced])
    gaps.lacking |= _names(keys, key_ids[~is_whole & ~is_unreduced])
    given = np.flatnonzero(is_whole & ~is_unreduced)
    given = given[np.argsort(appearance[given])]
    return steps[given], key_ids[given], Moments(merged)[given]


def _join_rows(
    columns: Columns, rows: Indices, piece: Indices, most_shards: int, incomplete_steps: list[int]
) -> tuple[NDArray[Any], ...]:
    """`rows` are all those of some steps and keys, in order of `piece`.

    For each step and key: its first row, whether it is whole, is unreduced and has replicas that disagree, and its
    moments.
    """
    moments, shards = Moments(columns["moments"])[rows], columns["shards"][rows]
    starts = np.flatnonzero(np.diff(piece // most_shards, prepend=-1))
    appearance = np.minimum.reduceat(rows, starts)

    # A piece's first row stands for it. A later one is a replica, unless it is a rank's own data and differs.
    is_kept, differs = np.diff(piece, prepend=-1) != 0, np.zeros(len(rows), bool)
    if len(later := np.flatnonzero(~is_kept)):
        firsts = np.flatnonzero(is_kept)[np.cumsum(is_kept)[later] - 1]
        # A row's eight answers make one word, which is far quicker than `any` along so short an axis.
        is_unequal = (moments[later].matrix != moments[firsts].matrix).view(np.uint64).any(axis=1)
        later, firsts = later[is_unequal], firsts[is_unequal]
        is_kept[later] = shards[later] == OWN.shards
        own, usual = moments[later], moments[firsts]
        norms = compute("norm", usual)
        is_far = (abs(compute("norm", own) - norms) > REPLICA_TOLERANCE * norms) | (own.count != usual.count)
        differs[later] = is_far & (shards[later] > 0)
        moments = moments[is_kept]

    least, most = np.minimum.reduceat(shards, starts), np.maximum.reduceat(shards, starts)
    found = np.add.reduceat(is_kept, starts, dtype=np.int64)
    has_all_ranks = ~np.isin(columns["step"][appearance], incomplete_steps)
    is_whole = (least == most) & np.where(most > 0, found == most, has_all_ranks)
    merged = moments.merged_runs(np.cumsum(found) - found)
    return appearance, is_whole, least == PARTIAL.shards, np.logical_or.reduceat(differs, starts), merged.matrix


def _names(keys: list[str], key_ids: NDArray[np.int32]) -> dict[str, None]:
    return dict.fromkeys(keys[key_id] for key_id in np.unique(key_ids).tolist())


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
        self._ranks[kind].add(rank)
        first = self._norms[kind].setdefault(name, value)
        if not math.isfinite(value):
            self._norms[kind][name] = value
        elif name != PARTIAL.cut and abs(value - first) > REPLICA_TOLERANCE * first:
            self._disagreeing.add(kind)

    def whole(self, tag: str, world_size: int, gaps: JoinGaps) -> float | None:
        """None, with the reason in `gaps`, if the figure cannot be given for the whole model."""
        whole = {}
        for kind in _KINDS_OF_TAGS[tag]:
            norms = self._norms[kind]
            if PARTIAL.cut in norms:
                gaps.unreduced[tag] = None
            elif kind in self._disagreeing:
                gaps.disagreeing[tag] = None
            elif len(self._ranks[kind]) < world_size:
                gaps.lacking[tag] = None
            else:
                whole[kind] = math.nan if any(map(math.isnan, norms.values())) else math.hypot(*norms.values())
        return overview_of(whole).get(tag)


def is_worst_case(tag: str) -> bool:
    """Whether the job's value is the largest of its ranks', and not their mean."""
    return tag.startswith("system/") or tag.endswith(("_seconds", "/skipped", "/monitor_overhead"))


def join_scalars(
    window: Window, tags: list[str], portions: dict[int, Portions], gaps: JoinGaps
) -> dict[int, JoinedScalars]:
    """The mean over ranks, but the largest for times, skips and system figures. Norms are those of the whole model."""
    columns = window.columns
    gaps.note_missing_ranks(window)
    groups, position = np.unique(columns["step"] * len(tags) + columns["name"], return_inverse=True)
    ranks, largest = np.bincount(position), np.full(len(groups), -np.inf)
    with np.errstate(all="ignore"):
        means = np.bincount(position, columns["value"]) / ranks
        np.maximum.at(largest, position, columns["value"])
    joined = {step: JoinedScalars({}, set(), portions[step].wall_time) for step in sorted(window.ranks)}
    for group, count, mean, top in zip(*(each.tolist() for each in (groups, ranks, means, largest)), strict=True):
        step, tag = group // len(tags), tags[group % len(tags)]
        value = top if is_worst_case(tag) else mean
        if tag in _KINDS_OF_TAGS and window.world_sizes[step] > 1:
            value = portions[step].whole(tag, window.world_sizes[step], gaps)
        if value is not None:
            joined[step].values[tag] = value
        if count < len(window.ranks[step]):
            joined[step].sparse_tags.add(tag)
    return joined
