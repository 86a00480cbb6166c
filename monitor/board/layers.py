"""Per-layer statistics over steps: from the rows where few enough are asked for, else from the blocks' extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.board.grids import Grid
from monitor.board.query import Query
from monitor.board.runs import FollowedRun, as_filter, has_all_ranks
from monitor.records import owner_of, subject_of
from monitor.stats import Column, Moments, compute
from monitor.stats.moments import Indices
from monitor.store.filters import NumberFilter
from monitor.store.join_gaps import JoinGaps
from monitor.store.joining import JOINED_COLUMNS, join_stats
from monitor.store.labels import Labels
from monitor.store.layout import EXTREME_STATISTICS
from monitor.store.survey import StoredAttempt
from monitor.store.windows import read_windows

#: The kinds whose names are those of parameters.
KINDS_BY_PARAMETER = (
    *("grad", "grad_local", "grad_applied", "weight", "update", "state", "running"),
    *("spectral_norm", "stable_rank", "sign_agreement"),
)
#: Rows that are read, or joined across ranks, in well under a second. A row that is passed over costs a twentieth.
MAX_READ_ROWS, MAX_JOINED_ROWS, PASSING_COST = 1_200_000, 600_000, 0.05
#: Opening one rank's files costs as much as this many rows.
RANK_COST = 5000


def module_of(kind: str, name: str) -> str:
    name = subject_of(name)
    return owner_of(name) if kind in KINDS_BY_PARAMETER else name


def layers(run: FollowedRun, query: Query) -> dict[str, Any]:
    def is_wanted(key: str) -> bool:
        kind, _, name = key.partition("/")
        return query.kind in (None, kind) and (query.module is None or module_of(kind, name) == query.module)

    return layer_grids(run, query, is_wanted, [query.stat])[query.stat]


def layer_grids(
    run: FollowedRun, query: Query, is_wanted: Callable[[str], bool], stats: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """By statistic. Names are `kind/name`. `rank` is whose rows they are, or None if they are the whole job's."""
    attempts, steps, keys = run.attempts(query.rank), run.steps(query), Labels(is_wanted)
    ranks = sorted({each.rank for each in attempts})
    of_first = [each for each in attempts if each.rank == ranks[0]]
    written, cost = _written_steps(of_first, steps, keys)
    is_joined = len(ranks) > 1 and has_all_ranks(attempts) and (cost + RANK_COST) * len(ranks) <= MAX_JOINED_ROWS
    attempts = attempts if is_joined else of_first
    blocks = _whole_blocks(attempts, steps) if cost > MAX_READ_ROWS else {}
    multiple_of = max((last - first + 1 for first, last in blocks.items()), default=1)
    grids = {stat: Grid(steps, query.columns, len(keys.texts), multiple_of) for stat in stats}

    is_covered = np.zeros(len(written), bool)
    for first, last in blocks.items():
        is_covered[slice(*written.searchsorted([first, last + 1]))] = True
    is_covered[:1] = False  # only rows tell the order of execution
    wanted = NumberFilter(written[~is_covered].tolist(), "steps") if blocks else as_filter(steps)
    gaps, order = JoinGaps(), dict[int, None]()
    for window in read_windows(attempts, "stats", wanted, {"key": keys}, JOINED_COLUMNS if is_joined else ["moments"]):
        at, key_ids, moments = window.columns["step"], window.columns["key"], Moments(window.columns["moments"])
        if is_joined:
            at, key_ids, moments = join_stats(window, keys.texts, gaps)
        order |= dict.fromkeys(_by_appearance(key_ids, len(keys.texts)))
        is_bad = _is_bad(keys, key_ids, moments.nans + moments.infs, moments.count)
        for stat, grid in grids.items():
            grid.add(key_ids, at, compute(stat, moments), is_bad)
    if blocks:
        _add_blocks(grids, attempts, steps, keys)

    rows = np.array([*order, *(each for each in range(len(keys.texts)) if each not in order)], np.int64)
    # The newest step of a live job always lacks some ranks.
    notes = [message for topic, message in gaps.messages().items() if topic != "missing" or len(gaps.steps) > 12]
    about = {"rank": None if is_joined or not ranks else ranks[0], "notes": notes}
    return {stat: grid.as_json(keys.texts, rows) | about for stat, grid in grids.items()}


def _written_steps(attempts: Sequence[StoredAttempt], steps: range, keys: Labels) -> tuple[Indices, float]:
    """The steps that have rows, and what reading the wanted ones would cost, in rows."""
    found: list[Indices] = [np.empty(0, np.int64)]
    cost = 0.0
    for attempt in attempts:
        for _, stream in attempt.streams_of("stats", as_filter(steps)):
            if stream.texts:
                at = np.array(stream.first_steps, np.int64)
                is_inside = (at >= steps.start) & (at < min(steps.stop, attempt.superseded_from))
                share = np.mean(keys.ids_of(stream.texts["key"]) >= 0)
                cost += float(np.array(stream.sizes)[is_inside].sum() * (share + PASSING_COST))
                found.append(at[is_inside])
    return np.unique(np.concatenate(found)), cost


def _whole_blocks(attempts: Sequence[StoredAttempt], steps: range) -> dict[int, int]:
    """The first and last step of each block that lies within the steps, and of which no step was run again."""
    blocks = {}
    for attempt in attempts:
        for _, stream in attempt.streams_of("extremes", as_filter(steps)):
            if stream.texts and stream.first_steps:
                length = int(stream.batches([0]).column("last_step")[0]) - stream.first_steps[0]
                stop = min(steps.stop, attempt.superseded_from) - length
                blocks.update({first: first + length for first in stream.first_steps if steps.start <= first < stop})
    return blocks


def _add_blocks(grids: dict[str, Grid], attempts: Sequence[StoredAttempt], steps: range, keys: Labels) -> None:
    count, nans, infs = map(EXTREME_STATISTICS.index, ("count", "nans", "infs"))
    for attempt in attempts:
        firsts = NumberFilter(list(_whole_blocks([attempt], steps)), "steps")
        for window in read_windows([attempt], "extremes", firsts, {"key": keys}):
            key_ids, first, last, low, high = itemgetter("key", "step", "last_step", "low", "high")(window.columns)
            is_bad = _is_bad(keys, key_ids, high[:, nans] + high[:, infs], high[:, count])
            for stat, grid in grids.items():
                column = EXTREME_STATISTICS.index(stat)
                grid.add_spans(key_ids, first, last, low[:, column].copy(), high[:, column].copy(), is_bad)


def _is_bad(keys: Labels, key_ids: Indices, faulty: Column, count: Column) -> NDArray[np.bool_]:
    """A query that is wholly masked has NaN for its entropy, which is no fault."""
    allows_some = np.array([text.startswith("attention_entropy/") for text in keys.texts], bool)
    return np.where(allows_some[key_ids], faulty >= count, faulty > 0)


def _by_appearance(key_ids: Indices, keys: int) -> list[int]:
    first = np.full(keys, len(key_ids))
    np.minimum.at(first, key_ids, np.arange(len(key_ids)))
    order: list[int] = np.argsort(first)[: np.count_nonzero(first < len(key_ids))].tolist()
    return order
