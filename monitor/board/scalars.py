"""Scalars over steps: the job's, and each rank's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from monitor.board.grids import Grid
from monitor.board.query import Query
from monitor.board.runs import FollowedRun, as_filter, has_all_ranks
from monitor.shares import NO_PORTION, OWN_PORTION, PARTIAL
from monitor.stats.moments import Indices
from monitor.store import queries
from monitor.store.joined_scalars import over_ranks
from monitor.store.joining import REPLICA_TOLERANCE
from monitor.store.labels import Labels
from monitor.store.survey import StoredAttempt
from monitor.store.windows import Window, read_windows
from monitor.tags import GRAD_NORM, LOSS, RATE, STEP_SECONDS

#: No scalar, but a signal: each step's time inside collectives.
BLOCKED = "blocked_seconds"
_OVERVIEW_TAGS = (LOSS, GRAD_NORM, RATE, STEP_SECONDS)
#: As in `view_overview.js`.
_LOSS = re.compile(r"(?i)overview/(?!lr/)(?:.*[^a-z])?loss(?:es)?(?![a-z]|.(?:scale|weight|coef))")
_FAMILIES = "overview/lr/", f"{GRAD_NORM}/rank"


def job_scalars(run: FollowedRun, query: Query) -> dict[str, Any]:
    """The overview's curves, joined as `run.scalars(merged=True)` joins them, but over whole columns."""
    attempts, steps = run.attempts(query.rank), run.steps(query)
    tags = Labels(lambda tag: tag in _OVERVIEW_TAGS or tag.startswith(_FAMILIES) or bool(_LOSS.match(tag)))
    grid = Grid(steps, query.columns, len(_OVERVIEW_TAGS))
    is_shared = [query.rank is None and each.world_size > 1 for each in attempts]
    is_whole_job = has_all_ranks(attempts) or query.rank is not None
    measured: Indices = np.empty(0, np.int64)
    is_joined = is_whole_job
    if is_whole_job and any(is_shared):
        measured, is_joined = _add_gradient_norms(grid, tags.add(GRAD_NORM), attempts, steps)
    for window in queries.scalar_windows(attempts, as_filter(steps), tags):
        at, ids, values = (window.columns[name] for name in ("step", "name", "value"))
        if any(is_shared) and len(window):
            at, ids, values, _, is_agreed = over_ranks(window, tags.texts)
            is_alone = np.isin(at, [step for step, size in window.world_sizes.items() if size == 1])
            is_logged = is_whole_job & is_agreed & ~np.isin(at, measured)
            is_kept = is_alone | is_logged | (ids != tags.add(GRAD_NORM))
            at, ids, values = at[is_kept], ids[is_kept], values[is_kept]
        grid.add(ids, at, values)
    if not is_joined:
        _add_first_ranks_norms(grid, tags.add(f"{GRAD_NORM}/rank{attempts[0].rank}"), attempts, steps)
    return grid.as_json(tags.texts)


def _add_first_ranks_norms(grid: Grid, row: int, attempts: Sequence[StoredAttempt], steps: range) -> None:
    own = [each for each in attempts if each.rank == attempts[0].rank]
    for window in queries.scalar_windows(own, as_filter(steps), Labels(lambda tag: tag == GRAD_NORM)):
        grid.add(np.full(len(window), row), window.columns["step"], window.columns["value"])


def _add_gradient_norms(grid: Grid, row: int, attempts: Sequence[StoredAttempt], steps: range) -> tuple[Indices, bool]:
    """Returns the steps in which any rank has measured a gradient. In others, a norm is the script's own.

    Also returns False if none of them has a whole norm, as under sequence parallelism.
    """
    portions, measured, has_any = Labels(lambda label: label.startswith("grad/")), [], False
    for window in read_windows(attempts, "portions", as_filter(steps), {"name": portions}):
        if len(window):
            at, norms = _whole_norms(window, portions)
            with_rows = np.unique(window.columns["step"][window.columns["name"] != portions.add(f"grad/{NO_PORTION}")])
            is_kept = np.isin(at, with_rows)
            grid.add(np.full(is_kept.sum(), row), at[is_kept], norms[is_kept])
            measured += with_rows.tolist()
            has_any |= bool(is_kept.any())
    return np.array(measured, np.int64), has_any or not measured


@np.errstate(all="ignore")
def _whole_norms(window: Window, portions: Labels) -> tuple[Any, Any]:
    """Of the steps in which all ranks gave their portions, and replicas agree."""
    at, ranks, labels, values = (window.columns[name] for name in ("step", "rank", "name", "value"))
    steps, step_of = np.unique(at, return_inverse=True)
    pieces = step_of * len(portions.texts) + labels
    if (is_own := np.array([text.startswith(f"grad/{OWN_PORTION}") for text in portions.texts])[labels]).any():
        pieces = pieces * len(values) + np.unique(np.where(is_own, values, 0), return_inverse=True)[1]
    _, firsts, piece_of = np.unique(pieces, return_index=True, return_inverse=True)
    is_counted = ~np.isfinite(values)
    is_counted[firsts] = True
    norms = np.sqrt(np.bincount(step_of, np.where(is_counted, values, 0) ** 2))
    is_wrong = abs(values - values[firsts][piece_of]) > REPLICA_TOLERANCE * values[firsts][piece_of]
    is_wrong = (is_wrong & np.isfinite(values)) | (labels == portions.add(f"grad/{PARTIAL.cut}"))
    is_new_rank = (np.diff(step_of, prepend=-1) != 0) | (np.diff(ranks, prepend=-1) != 0)
    is_whole = np.bincount(step_of, is_new_rank) >= [window.world_sizes[step] for step in steps.tolist()]
    is_whole &= np.bincount(step_of, is_wrong) == 0
    return steps[is_whole], norms[is_whole]


def by_rank(run: FollowedRun, query: Query) -> dict[str, Any]:
    """One tag, with a row for each rank."""
    attempts, steps, tags = run.attempts(), run.steps(query), Labels(lambda tag: tag == query.tag)
    ranks = np.unique([each.rank for each in attempts])
    grid = Grid(steps, query.columns, len(ranks))
    if query.tag == BLOCKED:
        windows = read_windows(attempts, "signals", as_filter(steps), {"name": tags})
    else:
        windows = queries.scalar_windows(attempts, as_filter(steps), tags)
    for window in windows:
        grid.add(ranks.searchsorted(window.columns["rank"]), window.columns["step"], window.columns["value"])
    return grid.as_json(list(map(str, ranks.tolist())))
