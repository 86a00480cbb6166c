"""Compares two runs step by step, by their traces where both have one, and by their rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monitor import setups
from monitor.alerts import ranks_in_words
from monitor.analysis.run import Run
from monitor.comparing import tolerance
from monitor.comparing.findings import Comparison, FirstDifference
from monitor.comparing.logged import LoggedComparison
from monitor.comparing.rows import RowComparison
from monitor.comparing.tolerance import BATCH_SHAPES
from monitor.comparing.traces import TraceComparison
from monitor.setups.ports import MINDSPORE, side_of_port
from monitor.setups.runs import IS_PARTIAL, of_job
from monitor.setups.values import Setup
from monitor.store import RunError
from monitor.store.gaps import gaps_in_words, missing_in_words
from monitor.store.survey import Surveyor
from monitor.tags import LOSS_SCALE
from monitor.traces.calls import Trace
from monitor.wording import quoted

#: The steps of all ranks that are read at a time.
WINDOW = 500
_PHASES = "forward", "backward", "optimizer"


def compare(a: Run, b: Run, asked: float | str | None = None) -> Comparison:
    """`asked` is a relative tolerance, 0 for exact, `dtype`, or None to go by the two setups."""
    runs, ours, theirs = (a, b), of_job(a.address), of_job(b.address)
    sizes = a.world_size(), b.world_size()
    port = side_of_port(ours, theirs)
    # A port has other wrappers and another backend, and is never sharded.
    prefix = "parallel." if port is None else "parallel.layouts"
    cuts = (key for key in ours.keys() & theirs.keys() if key.startswith(prefix))
    is_cut_alike = sizes[0] == sizes[1] and (sizes[0] == 1 or all(ours[key] == theirs[key] for key in cuts))
    attempts = [each for run in runs for each in Surveyor(run.path, run.last_job).survey() if each.stands]
    configs = [attempt.config for attempt in attempts]
    traces_a, traces_b = map(_traces_by_step, runs)
    numerics = ours, theirs
    if traces_a and traces_b and (ours.get(IS_PARTIAL) or theirs.get(IS_PARTIAL)):  # as for a PrecisionDebugger's dump
        numerics = ours | _numerics_in(traces_a), theirs | _numerics_in(traces_b)
    chosen = tolerance.choose(*numerics, is_cut_alike, asked)
    passes = [_passes_in(run, max(each.first_step() for each in runs)) for run in runs]
    is_split_alike = passes[0] == passes[1] or ours.get(BATCH_SHAPES) == theirs.get(BATCH_SHAPES) or asked == 0
    if asked is None and not (is_split_alike or chosen.relative):
        reason = f"a step has {passes[0]} and {passes[1]} micro-batches"
        chosen = replace(tolerance.choose(*numerics, is_cut_alike, "dtype"), reason=reason)
    is_cut_alike &= is_split_alike
    if (
        asked is None
        and not chosen.relative
        and len({"torch" in (each.kernel, each.config.kernel) for each in attempts}) > 1
    ):
        chosen = tolerance.OF_TWO_KERNELS
    result = Comparison(chosen, setups.diff(ours, theirs))
    result.port, result.can_trace = port, is_split_alike and MINDSPORE not in ours | theirs
    result.gradient_factors = set() if is_cut_alike else tolerance.gradient_factors(ours, theirs, sizes)
    is_sampled_alike = all(each.update_sample == configs[0].update_sample for each in configs)
    rows = RowComparison(runs, is_cut_alike, is_sampled_alike, result)
    logged = LoggedComparison(runs, is_cut_alike, chosen.relative)
    found = _first_in_rows(runs, rows, logged) if all(sizes) else None
    result.is_traced_alike = all(each.trace_filters == configs[0].trace_filters for each in configs)
    for step in sorted(traces_a.keys() & traces_b.keys()):
        if not is_split_alike:
            result.notes.append("The traces are not compared, as the runs cut a step into other micro-batches.")
            break
        if found is not None and found.step < step:
            break
        result.traced_steps.append(step)
        is_scaled_alike = not all(sizes) or _loss_scales_in(a, step) == _loss_scales_in(b, step)
        if differences := list(_in_traces(traces_a[step], traces_b[step], step, is_cut_alike, is_scaled_alike, result)):
            # A rank that was handed a difference is not where it began.
            first = min(differences, key=lambda each: (_PHASES.index(each.phase), bool(each.inputs_differ)))
            found = found if found and _comes_first(found, first, traces_a[step]) else first
    for side in sorted(result.partial_sides):
        if not result.compared:
            raise RunError(f"Nothing of {side} can be compared, as only some of its ranks were recorded. Record all.")
        result.notes.append(f"{side}: some ranks have no record, so the loss and what else they add to is left out.")
    if not result.compared:
        raise RunError(f"{quoted(a.path)} and {quoted(b.path)} have no recorded step in common.")
    result.steps = sorted(step for step in {*result.steps, *result.traced_steps} if not found or step <= found.step)
    result.first_difference = found
    result.notes += logged.notes(before=found.step if found else math.inf)
    for side, run, other in (("A", a, b), ("B", b, a)):
        gaps = [(gap, rank) for gap, rank in run.find_gaps() if not found or gap.first_step <= found.step]
        result.notes += [f"{side}: {line}" for line in missing_in_words(run.missing_ranks()) + gaps_in_words(gaps)]
        if is_cut_alike and (alone := set(run.ranks()).difference(other.ranks(), other.missing_ranks())):
            result.notes.append(f"Only {side} has recorded {ranks_in_words(list(alone))}, so that is not compared.")
        if not found and run.last_step() > other.last_step() >= 0:
            result.notes.append(f"Only {side} goes on after step {other.last_step():,}, to step {run.last_step():,}.")
    return result


def _numerics_in(traces: dict[int, dict[int, Path]]) -> Setup:
    rank, attempt = min(traces[step := min(traces)].items())
    dtypes = {each.dtype for each in Trace(attempt, step, rank).tensors() if "float" in each.dtype}
    return {tolerance.TRACED_DTYPES: sorted(dtypes)}


def _passes_in(run: Run, step: int) -> int:
    further = run.signals("further_passes", run.ranks()[:1], step)["value"]
    return 1 + int(max(further.to_pylist(), default=0))


def _loss_scales_in(run: Run, step: int) -> set[float]:
    return set(run.scalars(LOSS_SCALE, steps=step)["value"].to_pylist()) or {1}


def _comes_first(in_rows: FirstDifference, in_traces: FirstDifference, attempts: dict[int, Path]) -> bool:
    """A trace has no learning rate. What began in a kept gradient or an untraced module, it can only see arrive."""
    ours, theirs = ((each.step, _PHASES.index(each.phase)) for each in (in_rows, in_traces))
    if ours <= theirs and in_rows.is_of_rate:
        return True
    if ours > theirs or not in_traces.inputs_differ:
        return False
    if ours < theirs or not in_rows.module:
        return ours < theirs
    traces = (Trace(attempt, in_traces.step, rank) for rank, attempt in attempts.items())
    return all(call.module != in_rows.module for trace in traces for call in trace.calls)


def _first_in_rows(runs: Sequence[Run], rows: RowComparison, logged: LoggedComparison) -> FirstDifference | None:
    size = max(WINDOW // max(len(run.ranks()) for run in runs), 1)
    for first in range(max(run.first_step() for run in runs), min(run.last_step() for run in runs) + 1, size):
        logged.add(steps := range(first, first + size))
        if found := rows.first_in(steps):
            return found
    return None


def _traces_by_step(run: Run) -> dict[int, dict[int, Path]]:
    """The folder of each trace's attempt, by step and then by rank."""
    found: dict[int, dict[int, Path]] = {}
    for (step, rank), attempt in run.find_traces().items():
        found.setdefault(step, {})[rank] = attempt
    return found


def _in_traces(
    a: dict[int, Path], b: dict[int, Path], step: int, is_cut_alike: bool, is_scaled_alike: bool, result: Comparison
) -> Iterator[FirstDifference]:
    for rank in sorted(a.keys() & b.keys()) if is_cut_alike else [None]:
        ours, theirs = ([Trace(side[each], step, each) for each in side if rank in (None, each)] for side in (a, b))
        if found := TraceComparison(ours, theirs, rank, is_scaled_alike, result).first():
            yield found
