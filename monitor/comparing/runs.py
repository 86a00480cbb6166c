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
from monitor.setups.resumes import changes_at_resumes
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
#: The folder of each trace's attempt, by step and then by rank.
_Traces = dict[int, dict[int, Path]]


def compare(a: Run, b: Run, asked: float | str | None = None) -> Comparison:
    """`asked` is a relative tolerance, 0 for exact, `dtype`, or None to go by the two setups."""
    runs, ours, theirs = (a, b), of_job(a.address), of_job(b.address)
    sizes = a.world_size(), b.world_size()
    attempts = [each for run in runs for each in Surveyor(run.path, run.last_job).survey() if each.stands]
    configs = [attempt.config for attempt in attempts]
    traces = _traces_by_step(a), _traces_by_step(b)
    numerics = ours, theirs
    if all(traces) and (ours.get(IS_PARTIAL) or theirs.get(IS_PARTIAL)):  # as for a PrecisionDebugger's dump
        numerics = ours | _numerics_in(traces[0]), theirs | _numerics_in(traces[1])
    passes = [_passes_in(run, max(each.first_step() for each in runs)) for run in runs]
    is_sharded_alike = _are_sharded_alike(ours, theirs, sizes)
    is_split_alike = passes[0] == passes[1] or ours.get(BATCH_SHAPES) == theirs.get(BATCH_SHAPES) or asked == 0
    is_cut_alike = is_sharded_alike and is_split_alike

    chosen = tolerance.choose(*numerics, is_sharded_alike, asked)
    is_ours_to_loosen = asked is None and not chosen.relative
    if is_ours_to_loosen and not is_split_alike:
        reason = f"a step has {passes[0]} and {passes[1]} micro-batches"
        chosen = replace(tolerance.choose(*numerics, is_sharded_alike, "dtype"), reason=reason)
    elif is_ours_to_loosen and len({"torch" in (each.kernel, each.config.kernel) for each in attempts}) > 1:
        chosen = tolerance.OF_TWO_KERNELS

    result = Comparison(chosen, setups.diff(ours, theirs))
    result.port, result.can_trace = side_of_port(ours, theirs), is_split_alike and MINDSPORE not in ours | theirs
    result.gradient_factors = set() if is_cut_alike else tolerance.gradient_factors(ours, theirs, sizes)
    result.is_traced_alike = all(each.trace_filters == configs[0].trace_filters for each in configs)
    is_sampled_alike = all(each.update_sample == configs[0].update_sample for each in configs)
    rows = RowComparison(runs, is_cut_alike, is_sampled_alike, result)
    logged = LoggedComparison(runs, is_cut_alike, chosen.relative)
    found = _first_in_rows(runs, rows, logged) if all(sizes) else None
    if is_split_alike:
        found = _first_with_traces(runs, traces, found, is_cut_alike, result)
    elif traces[0].keys() & traces[1].keys():
        result.notes.append("The traces are not compared, as the runs cut a step into other micro-batches.")

    _check_coverage(a, b, result)
    result.steps = sorted(step for step in {*result.steps, *result.traced_steps} if not found or step <= found.step)
    result.first_difference = found
    result.notes += logged.notes(before=found.step if found else math.inf)
    result.notes += [*_left_out("A", a, b, found, is_cut_alike), *_left_out("B", b, a, found, is_cut_alike)]
    if found:
        for side, run in zip("AB", runs, strict=True):
            result.notes += [f"{side}: {line}" for line in changes_at_resumes(run.address, found.step)]
    return result


def _are_sharded_alike(ours: Setup, theirs: Setup, sizes: tuple[int, int]) -> bool:
    # A port has other wrappers and another backend, and is never sharded.
    prefix = "parallel." if side_of_port(ours, theirs) is None else "parallel.layouts"
    cuts = (key for key in ours.keys() & theirs.keys() if key.startswith(prefix))
    return sizes[0] == sizes[1] and (sizes[0] == 1 or all(ours[key] == theirs[key] for key in cuts))


def _first_with_traces(
    runs: tuple[Run, Run],
    traces: tuple[_Traces, _Traces],
    found: FirstDifference | None,
    is_cut_alike: bool,
    result: Comparison,
) -> FirstDifference | None:
    """`found` is the first in the rows. A trace of the same step or an earlier one may tell more."""
    (a, b), (traces_a, traces_b) = runs, traces
    has_rows = a.world_size() and b.world_size()
    for step in sorted(traces_a.keys() & traces_b.keys()):
        if found is not None and found.step < step:
            break
        result.traced_steps.append(step)
        is_scaled_alike = not has_rows or _loss_scales_in(a, step) == _loss_scales_in(b, step)
        if differences := list(_in_traces(traces_a[step], traces_b[step], step, is_cut_alike, is_scaled_alike, result)):
            # A rank that was handed a difference is not where it began.
            first = min(differences, key=lambda each: (_PHASES.index(each.phase), bool(each.inputs_differ)))
            is_in_rows = found and any(_comes_first(found, first, side[step]) for side in traces)
            found = found if is_in_rows else first
    return found


def _check_coverage(a: Run, b: Run, result: Comparison) -> None:
    for side in sorted(result.partial_sides):
        if not result.compared:
            raise RunError(f"Nothing of {side} can be compared, as only some of its ranks were recorded. Record all.")
        result.notes.append(f"{side}: some ranks have no record, so the loss and what else they add to is left out.")
    if not result.compared:
        raise RunError(f"{quoted(a.path)} and {quoted(b.path)} have no recorded step in common.")


def _left_out(side: str, run: Run, other: Run, found: FirstDifference | None, is_cut_alike: bool) -> Iterator[str]:
    """What one run lacks, or has alone."""
    gaps = [(gap, rank) for gap, rank in run.find_gaps() if not found or gap.first_step <= found.step]
    yield from (f"{side}: {line}" for line in missing_in_words(run.missing_ranks()) + gaps_in_words(gaps))
    if is_cut_alike and (alone := set(run.ranks()).difference(other.ranks(), other.missing_ranks())):
        yield f"Only {side} has recorded {ranks_in_words(list(alone))}, so that is not compared."
    if not found and run.last_step() > other.last_step() >= 0:
        yield f"Only {side} goes on after step {other.last_step():,}, to step {run.last_step():,}."


def _numerics_in(traces: _Traces) -> Setup:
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


def _traces_by_step(run: Run) -> _Traces:
    found: _Traces = {}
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
