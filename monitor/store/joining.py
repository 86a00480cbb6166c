"""Joins the ranks' rows: shards are merged, replicas count once, and a part is never given as the whole."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.shares import OWN, PARTIAL
from monitor.stats import Moments, compute
from monitor.stats.moments import Indices
from monitor.store.join_gaps import JoinGaps
from monitor.store.windows import Columns, Window

#: Replicas that a nondeterministic kernel has made differ by far less.
REPLICA_TOLERANCE = 1e-3
#: A step of a large job is worked on so many rows at a time, which stay in the processor's cache.
CACHED_ROWS = 8192
#: What `join_stats` needs of the table.
JOINED_COLUMNS = ("shard", "shards", "moments")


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
        is_kept[_distinct(later[shards[later] == OWN.shards], piece, moments)] = True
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


def _distinct(rows: Indices, piece: Indices, moments: Moments) -> Indices:
    """Without those that repeat another of their piece, as where each expert is on several ranks."""
    rows = rows[np.lexsort((moments.sum_of_squares[rows], piece[rows]))]
    matrix, is_new = moments[rows].matrix, np.diff(piece[rows], prepend=-1) != 0
    is_new[1:] |= (matrix[1:] != matrix[:-1]).view(np.uint64).any(axis=1)
    return np.compress(is_new, rows)


def _names(keys: list[str], key_ids: NDArray[np.int32]) -> dict[str, None]:
    return dict.fromkeys(keys[key_id] for key_id in np.unique(key_ids).tolist())
