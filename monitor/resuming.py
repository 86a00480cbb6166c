"""Tells the rules where the earlier attempt stood, so that they can check what a resume has restored."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from types import MappingProxyType

from monitor.records import CHECKED_STEPS, WEIGHT_COUNT, Attempt, Frame
from monitor.store import RunError
from monitor.store.filters import NumberFilter
from monitor.store.labels import Labels
from monitor.store.queries import named_values
from monitor.store.survey import StoredAttempt, Surveyor
from monitor.tags import LOSS, RATE, WEIGHT_NORM

#: Of the earlier attempt.
LAST_STEPS = 20
#: A schedule is known to be cyclic if it comes back to its first rate within these. So many are also searched for two
#: measurements of the weights, which `every` and `max_overhead` may have spaced out.
CYCLE_STEPS = 10_000
#: How far back a resume's first batch is looked for.
EPOCH_STEPS = 100_000
_BATCH = "batch"
#: By name and step, in order.
_Series = dict[str, dict[int, float]]


def with_earlier_figures(attempt: Attempt, first: Frame) -> Frame:
    """Runs on the writer thread."""
    figures = _before_the_resume(attempt, first.signals.get(_BATCH))
    signals = {f"earlier/{name}": float(value) for name, value in figures.items()}
    return replace(first, signals=MappingProxyType({**first.signals, **signals}))


def _before_the_resume(attempt: Attempt, batch: float | None) -> dict[str, float]:
    """A survey lists every rank's folder, so rank 0 alone makes one."""
    if attempt.rank or not attempt.first_step:
        return {}
    end = attempt.first_step
    steps = range(max(end - LAST_STEPS, 0), end)
    found: _Series = {}
    schedule: dict[str, float] = {}
    again: dict[str, float] = {}
    at_start: dict[str, float] = {}
    with suppress(RunError, OSError):  # the run may have begun in another folder, or be damaged
        # A rank's norm is that of its own shards.
        own = (0, attempt.world_size)
        earlier = _leading_up_to(attempt)
        alike = [each for each in earlier if (each.rank, each.world_size) == own]
        found = _read(alike, "scalars", steps, lambda tag: tag in (LOSS, WEIGHT_NORM) or tag.startswith(RATE))
        if len(found.get(WEIGHT_NORM, ())) < 2:
            steps = range(max(end - CYCLE_STEPS, 0), end)
            norms = _read(alike, "scalars", steps, WEIGHT_NORM.__eq__).get(WEIGHT_NORM, {})
            found[WEIGHT_NORM] = dict(list(norms.items())[-2:])
        found |= _read(alike, "signals", steps, WEIGHT_COUNT.__eq__)
        if first_norms := _read(alike, "scalars", range(2), WEIGHT_NORM.__eq__).get(WEIGHT_NORM):
            at_start["first_weight_norm"] = first_norms[min(first_norms)]
        schedule = _of_schedule([each for each in earlier if not each.rank and each.stands], end)
        again = _of_steps_run_again([each for each in alike if each.stands], end, found.get(LOSS, {}), batch)
    rates = {tag: max(series.values()) for tag, series in found.items() if tag.startswith(RATE)}
    rates |= {f"schedule/{name}": rate for name, rate in schedule.items()}
    return rates | again | at_start | _of_weights(found)


def _leading_up_to(attempt: Attempt) -> list[StoredAttempt]:
    """The run as it was before any job resumed from this checkpoint, which a requeued job may do several times."""
    earlier = Surveyor(attempt.folder, attempt.job - 1 if attempt.job else None).survey()
    for each in earlier:
        if each.superseded_from >= attempt.first_step:
            each.superseded_from = sys.maxsize
    return [each for each in earlier if each.first_step < attempt.first_step]


def _of_schedule(attempts: Sequence[StoredAttempt], end: int) -> dict[str, float]:
    """The run's second rate, its peak, the last before the resume and the second after it. None if it is cyclic."""
    before = [each for each in attempts if each.first_step < end <= each.superseded_from]
    if not before or (start := attempts[0].first_step) > 1:
        return {}
    rates = _read(attempts, "scalars", range(min(end, CYCLE_STEPS)), RATE.__eq__).get(RATE, {})
    is_at_start = [math.isclose(rate, rates.get(start, math.nan), rel_tol=1e-6) for rate in rates.values()]
    if (False, True) in pairwise(is_at_start):
        return {}
    peak = {"peak": max(rates.values())} if rates else {}
    rates |= _read(before, "scalars", range(end - 1, end + 2), RATE.__eq__).get(RATE, {})
    named = {"second": start + 1, "last": end - 1, "next": end + 1}
    return {name: rates[step] for name, step in named.items() if step in rates} | peak


def _of_steps_run_again(
    attempts: Sequence[StoredAttempt], end: int, losses: dict[int, float], batch: float | None
) -> dict[str, float]:
    """What a job that got past its last checkpoint had there, with what it takes to judge a difference."""

    def from_step(first: int, table: str, name: str, prefix: str) -> dict[str, float]:
        series = _read(attempts, table, range(first, first + CHECKED_STEPS), name.__eq__).get(name, {})
        return {f"{prefix}/{step - first}": value for step, value in series.items()}

    if not (found := from_step(end, "signals", _BATCH, "same_step/batch")):
        return {}
    found |= from_step(attempts[0].first_step, "signals", _BATCH, "first_batch")
    if batch not in (None, found.get("same_step/batch/0")):
        steps = range(max(end - EPOCH_STEPS, 0), end + CHECKED_STEPS)
        batches = _read(attempts, "signals", steps, _BATCH.__eq__).get(_BATCH, {})
        if (start := _step_gone_back_to(batches, end, batch)) is not None:
            found |= from_step(start, "signals", _BATCH, "old_batch") | {"old_batch_step": start}
    if len(losses) == LAST_STEPS:
        found |= from_step(end, "scalars", LOSS, "same_step/loss")
        found["loss_change"] = max(abs(now - then) for then, now in pairwise(losses.values()))
    return found


def _step_gone_back_to(batches: dict[int, float], end: int, batch: float | None) -> int | None:
    """None where the order is fixed: there every place has come before, also one that lies ahead."""

    def last_step_of(wanted: float | None) -> int:
        return max((step for step, each in batches.items() if each == wanted and step < end), default=end)

    epoch = end - last_step_of(batches.get(end))
    since = {step: each for step, each in batches.items() if step >= end - epoch}
    if epoch and all(batches.get(step - epoch, each) == each for step, each in since.items()):
        return None
    # A step or two either way is a way of counting, and no other place in the data.
    is_ahead = batch in map(batches.get, range(end, end + CHECKED_STEPS))
    return last if (last := last_step_of(batch)) <= end - CHECKED_STEPS and not is_ahead else None


def _of_weights(found: _Series) -> dict[str, float]:
    if LOSS not in found:
        return {}
    loss = {"loss": max(list(found[LOSS].values())[-LAST_STEPS:])}
    if WEIGHT_COUNT not in found or len(norms := list(found.get(WEIGHT_NORM, {}).items())) < 2:
        return loss
    return loss | {
        WEIGHT_COUNT: found[WEIGHT_COUNT].popitem()[1],
        "weight_norm": norms[-1][1],
        "step": norms[-1][0],
        "pace": max(abs(now - then) / (step - before) for (before, then), (step, now) in pairwise(norms)),
    }


def _read(attempts: Sequence[StoredAttempt], table: str, steps: range, is_wanted: Callable[[str], bool]) -> _Series:
    found: _Series = defaultdict(dict)
    for step, _, name, value in named_values(attempts, table, NumberFilter(steps, "steps"), Labels(is_wanted)):
        found[name][step] = value
    return dict(found)
