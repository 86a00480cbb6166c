"""Signals that follow from a step's rows. Ranks are compared by these at every step, whatever `write_every` is."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from monitor.records import Frame, KeyTable
from monitor.stats import Column, compute
from monitor.stats.moments import Indices
from monitor.tags import GRAD_NORM, LOSS, LOSS_SCALE, SKIPPED, STEP_SECONDS

#: What marks a signal among a step's scalars, until its frame is made.
SIGNAL = "signal/"
#: Likewise for a part of the loss that the probe may yet take back.
LOSS_PART = "loss part/"
#: Likewise for the number of terms, where backward starts from their sum and the gradients are divided later.
LOSS_TERMS = "loss terms"
#: The kind of the rows that say whether a module's input was finite. They are never written.
SUSPECT_INPUT = "suspect_input"
#: Likewise for its own parameters and buffers, which are named `module/attribute`.
SUSPECT_WEIGHT, SUSPECT_BUFFER = "suspect_weight", "suspect_buffer"
MAX_SUSPECTS = 200


def outcome_signals(own: Mapping[str, float], logged: Mapping[str, float]) -> dict[str, float]:
    """A script may log a `skipped` of its own, such as a count of batches. The rules must not take it for ours."""
    return {"skipped": float(own[SKIPPED] > 0)} if SKIPPED in logged and SKIPPED in own else {}


def suspect_signals(frame: Frame) -> dict[str, float]:
    """Name the inputs and weights that are not finite. Empty for a finished step without a NaN."""
    is_finite = math.isfinite(frame.scalars.get(LOSS, 0) + frame.scalars.get(GRAD_NORM, 0))
    if is_finite and SKIPPED in frame.scalars and not np.count_nonzero(frame.moments.nans):
        return {}
    return _input_signals(frame) | _weight_signals(frame)


def running_signals(frame: Frame) -> dict[str, float]:
    """The first running statistic that is not finite, and how many are not."""
    table, moments = frame.key_table, frame.moments
    if (code := table.code_of("running")) < 0:
        return {}
    rows = np.flatnonzero((table.kind_codes(frame.key_ids) == code) & (moments.nans + moments.infs > 0))
    return {f"nonfinite_running/{table.keys[frame.key_ids[row]].name}": float(len(rows)) for row in rows[:1]}


def _weight_signals(frame: Frame) -> dict[str, float]:
    table, moments = frame.key_table, frame.moments
    codes = table.kind_codes(frame.key_ids)
    # A buffer may be a mask, and hold Inf on purpose.
    counts = (moments.nans + moments.infs) * (codes == table.code_of(SUSPECT_WEIGHT))
    counts += moments.nans * (codes == table.code_of(SUSPECT_BUFFER))
    rows = np.flatnonzero(counts)[:MAX_SUSPECTS].tolist()
    return {f"nonfinite_weight/{table.keys[frame.key_ids[row]].name}": float(counts[row]) for row in rows}


def _input_signals(frame: Frame) -> dict[str, float]:
    code = frame.key_table.code_of(SUSPECT_INPUT)
    # A GPU leaves the row empty where the module's output was finite.
    rows = np.flatnonzero((frame.key_table.kind_codes(frame.key_ids) == code) & (frame.moments.count > 0))
    if not len(counts := (frame.moments.nans + frame.moments.infs)[rows]):
        return {}
    # Where every input is measured, those around the first fault are the ones that tell.
    start = max(0, int((counts > 0).argmax()) - MAX_SUSPECTS // 2)
    names = [frame.key_table.keys[key_id].name for key_id in frame.key_ids[rows[start:][:MAX_SUSPECTS]].tolist()]
    return {f"nonfinite_input/{name}": count for name, count in zip(names, counts[start:].tolist(), strict=False)}


def job_signals(frame: Frame) -> dict[str, float]:
    signals = {}
    if (seconds := frame.scalars.get(STEP_SECONDS)) is not None and frame.collectives:
        signals["step_seconds"], signals["collectives"] = seconds, float(len(frame.collectives))
        signals["blocked_seconds"] = sum(call.seconds for call in frame.collectives)
        signals["blocked_between_passes"] = sum(call.seconds for call in frame.collectives if not call.place.phase)
    if LOSS_SCALE in frame.scalars:
        signals["loss_scale"] = frame.scalars[LOSS_SCALE]
    table, whole = frame.key_table, frame.scalars.get(GRAD_NORM, math.nan)
    if not math.isfinite(whole) or frame.is_skipped:
        return signals
    signals["reduced_norm"] = whole
    codes = table.kind_codes(frame.key_ids)
    for kind, word in (("grad_local", "local"), ("grad_applied", "applied")):
        if not len(rows := np.flatnonzero(codes == table.code_of(kind))):
            continue
        key_ids, norms = frame.key_ids[rows], compute("norm", frame.moments[rows])
        signals[f"largest_{word}/{table.keys[key_ids[norms.argmax()]].name}"] = float(norms.max())
        if kind == "grad_local":
            signals["local_norm"] = float(np.hypot.reduce(norms))
            is_gradient = codes == table.code_of("grad")
            if not (is_listed := table.is_listed(frame.key_ids))[is_gradient].all():
                # The two are compared, and only the targets have local rows.
                signals["reduced_norm"] = float(
                    np.hypot.reduce(compute("norm", frame.moments[is_gradient & is_listed]))
                )
            continue
        signals |= _sums_by_group("applied_norms", table, key_ids, norms)
        rows = np.flatnonzero(codes == table.code_of("grad"))
        if len(rows) == len(norms):
            unclipped = compute("norm", frame.moments[rows])
            signals |= _sums_by_group("reduced_norms", table, frame.key_ids[rows], unclipped)
            signals |= _common_factor(unclipped, norms)
    return signals


def _sums_by_group(signal: str, table: KeyTable, key_ids: Indices, norms: Column) -> dict[str, float]:
    """Not the whole norm, which clipping makes the same on every rank."""
    sums, portions = {}, table.shares.portions(key_ids)[0]
    for portion, first in zip(*np.unique(portions, return_index=True), strict=True):
        if group := table.shares.replica_groups.get(table.shares[key_ids[first]].cut):
            sums[f"{signal}/{group}"] = float(norms[portions == portion].sum())
    return sums


def _common_factor(unclipped: Column, applied: Column) -> dict[str, float]:
    """Nothing unless several gradients were all multiplied by about the same number."""
    ratios = np.sort(applied[unclipped > 0] / unclipped[unclipped > 0])
    is_common = len(ratios) > 2 and ratios[-1] <= 1.02 * ratios[0]
    if not is_common or not (factor := float(ratios[len(ratios) // 2])):
        return {}
    return {"scaled_by": factor, "scaled_within": float(ratios[-1] - ratios[0]) / factor}
