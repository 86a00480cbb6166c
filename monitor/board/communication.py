"""Collectives: what each module and call site spends on them, and which ranks keep the others waiting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from monitor.alerts import ranks_in_words
from monitor.board.query import Query
from monitor.board.runs import FollowedRun, as_filter
from monitor.stats.moments import Indices
from monitor.store import queries
from monitor.store.labels import Labels
from monitor.store.shapes import TABLES
from monitor.store.survey import StoredAttempt
from monitor.store.windows import Columns, read_windows

#: Of more calls than this, the latest are counted.
MAX_CALLS = 500_000
MAX_WAIT_STEPS, MAX_LATE_RANKS = 50, 16
_CALL_BYTES = sum(column.row_bytes for column in TABLES["collectives"].columns.values())
_PLACE = ("module", "phase", "op", "site")


def calls(run: FollowedRun, query: Query) -> dict[str, Any]:
    """Of one rank, by default the first."""
    attempts = run.attempts(query.rank)
    attempts = [each for each in attempts if each.rank == attempts[0].rank]
    steps = _latest_steps(attempts, run.steps(query), len(run.steps()))
    columns, texts = _read(attempts, steps)
    firsts, place_of = _groups(columns, _PLACE)
    sums = {"calls": None, "bytes": columns["bytes"], "seconds": columns["seconds"], "unseen": columns["observed"] == 0}
    totals = {
        name: np.bincount(place_of, np.nan_to_num(w) if w is not None else w).tolist() for name, w in sums.items()
    }
    rows = [
        {name: texts[name][columns[name][row]] for name in _PLACE} | {name: totals[name][place] for name in totals}
        for place, row in sorted(enumerate(firsts.tolist()), key=lambda pair: pair[1])
    ]
    span = {"first": steps.start, "last": steps.stop - 1, "steps": len(np.unique(columns["step"]))}
    return {"rank": attempts[0].rank if attempts else None, **span, "rows": rows}


def waits(run: FollowedRun, query: Query) -> dict[str, Any]:
    """The rank that is blocked least in a collective came last. The others' longer time was spent waiting for it."""
    attempts = run.attempts()
    steps = _latest_steps(attempts, run.steps(query)[-MAX_WAIT_STEPS:], len(run.steps()))
    columns, texts = _read(attempts, steps)
    ranks, seconds = columns["rank"], np.nan_to_num(columns["seconds"])
    is_send, is_receive = (np.array([op == name for op in texts["op"]])[columns["op"]] for name in ("send", "recv"))
    columns["is_p2p"] = (is_send | is_receive).astype(np.int64)
    _, call_of = _groups(columns, ("step", "group", "members", "seq", "is_p2p"))
    order = np.lexsort([seconds, call_of])
    last_to_come = order[np.diff(call_of[order], prepend=-1) != 0][call_of]
    awaited = np.where(is_receive, columns["peer"], ranks[last_to_come])
    lost = np.where(is_receive, seconds, seconds - seconds[last_to_come]) * (~is_send & (awaited >= 0))
    known, position = np.unique(awaited, return_inverse=True)
    by_awaited = np.bincount(position, lost)
    rows, measured_steps = [], len(np.unique(columns["step"]))
    for index in np.argsort(-by_awaited)[:MAX_LATE_RANKS].tolist():
        if by_awaited[index] > 0:
            is_theirs = (position == index) & (lost > 0)
            waiting = np.unique(ranks[is_theirs]).tolist()
            worst = np.flatnonzero(is_theirs)[_costliest(columns["site"][is_theirs], lost[is_theirs])]
            rows.append(
                {
                    "rank": int(known[index]),
                    "waiting": ranks_in_words(waiting),
                    "share": by_awaited[index] / by_awaited.sum(),
                    "seconds": by_awaited[index] / len(waiting) / measured_steps,
                }
                | {name: texts[name][columns[name][worst]] for name in ("op", "site")}
            )
    return {"first": steps.start, "last": steps.stop - 1, "rows": rows}


def _costliest(labels: Indices, costs: Any) -> int:
    """The dearest row of the label that costs most in all."""
    return int(np.where(labels == np.bincount(labels + 1, costs).argmax() - 1, costs, -1).argmax())


def _latest_steps(attempts: Sequence[StoredAttempt], steps: range, steps_in_run: int) -> range:
    stored = sum(entry.stat().st_size for each in attempts for _, entry in each.files.get("collectives", ()))
    calls_a_step = stored / _CALL_BYTES / max(steps_in_run, 1)
    return steps[-max(1, int(MAX_CALLS / max(calls_a_step, 1e-9))) :]


def _read(attempts: Sequence[StoredAttempt], steps: range) -> tuple[Columns, dict[str, list[str]]]:
    labels = {name: Labels() for name in ("op", "group", "site", "module", "phase", "members")}
    windows = read_windows(attempts, "collectives", as_filter(steps), labels)
    parts = [queries.keep_last(window, "order").columns for window in windows]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    # The last text stands for a damaged index.
    return columns, {name: [*each.texts, ""] for name, each in labels.items()}


def _groups(columns: Columns, names: Sequence[str]) -> tuple[Indices, Indices]:
    """The first row of each group that agrees in these columns, and each row's group."""
    order = np.lexsort([columns[name] for name in names])
    is_new = np.any([np.diff(columns[name][order], prepend=-2) != 0 for name in names], axis=0)
    group_of = np.empty(len(order), np.int64)
    group_of[order] = np.cumsum(is_new) - 1
    return order[is_new], group_of
