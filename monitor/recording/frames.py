"""Makes a `Frame` of an ended step, with its whole-model figures. Runs on the writer thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np

from monitor.recording.measurements import InTransit, Measurements, combine
from monitor.recording.signals import (
    LOSS_PART,
    LOSS_TERMS,
    SIGNAL,
    job_signals,
    outcome_signals,
    running_signals,
    suspect_signals,
)
from monitor.records import WEIGHT_COUNT, Collective, Frame, KeyTable
from monitor.shares import NO_PORTION, NORM_TAGS, overview_of
from monitor.stats import Moments, compute
from monitor.stats.moments import Indices
from monitor.tags import LOSS, SKIPPED

Reader = Callable[[Frame], Frame]
#: Beside a sum of squares of this size, those that have underflowed are nothing.
SAFE_SQUARES = 1e-250


@dataclass(frozen=True)
class PendingStep:
    """What crosses the queue."""

    step: int
    wall_time: float
    key_table: KeyTable
    parts: list[Measurements | InTransit]
    #: Measured while it was unclear which step they belonged to, and not wanted in this one.
    kinds_not_due: Collection[str] = ()
    samplers: Sequence[Callable[[], Mapping[str, float]]] = ()
    collectives: tuple[Collective, ...] = ()
    facts: Mapping[str, float] = field(default_factory=dict)
    #: The scalars that say what the monitor cost.
    costs: Callable[[Measurements], Mapping[str, float]] | None = None
    readers: Sequence[Reader] = ()
    #: It is overdue, and will come again once it has ended.
    is_open: bool = False

    @property
    def size(self) -> int:
        rows = sum(part.size if isinstance(part, InTransit) else len(part.key_ids) for part in self.parts)
        return rows + 2 * len(self.collectives)


def build_frame(
    pending: PendingStep, sampled: Mapping[str, float], has_other_ranks: bool = False, has_failed: bool = False
) -> Frame:
    """It has the rows that are not listed too, for the rules."""
    measured = combine(pending.parts)
    code_of, kinds = pending.key_table.code_of, pending.key_table.kind_codes(measured.key_ids)
    present = set(np.flatnonzero(np.bincount(kinds)).tolist())
    unwanted = present.intersection(map(code_of, pending.kinds_not_due))
    whole_norm = _WholeNorm(measured.moments)

    norms: dict[str, float] = {}
    portions: dict[str, float] = {}
    counts: dict[str, float] = {}
    for kind in (*NORM_TAGS, "update"):
        if code_of(kind) in present - unwanted:
            norms[kind] = whole_norm(rows := (kinds == code_of(kind)).nonzero()[0])
            if kind == "weight":
                counts[SIGNAL + WEIGHT_COUNT] = float(measured.moments.count[rows].sum())
            if has_other_ranks:
                indices, labels = pending.key_table.shares.portions(measured.key_ids[rows])
                portions |= {labels[index]: whole_norm(rows[indices == index]) for index in set(indices.tolist())}
        elif has_other_ranks and kind not in pending.kinds_not_due and not has_failed:
            # As on a frozen stage. Without this, the kind counts as missing here.
            portions[f"{kind}/{NO_PORTION}"] = 0.0
    totals = overview_of(norms) | counts
    if SKIPPED in measured.sums:
        # A sum over optimizers and devices.
        totals[SKIPPED] = float(measured.sums[SKIPPED] > 0)

    if pending.costs is not None:
        totals |= pending.costs(measured)

    scalars = {**measured.sums, **totals, **sampled, **measured.values}
    signals = {tag[len(SIGNAL) :]: scalars.pop(tag) for tag in list(scalars) if tag.startswith(SIGNAL)}
    signals |= outcome_signals(measured.sums, measured.values)
    parts = [scalars.pop(tag) for tag in list(scalars) if tag.startswith(LOSS_PART)]
    terms = scalars.pop(LOSS_TERMS, 1.0)
    if parts and LOSS not in measured.values:
        scalars[LOSS] = sum(parts) / max(terms, 1.0)
    frame = Frame(
        pending.step,
        pending.wall_time,
        pending.key_table,
        measured.key_ids,
        measured.moments,
        MappingProxyType(scalars),
        measured.histograms,
        collectives=pending.collectives,
        portions=portions,
        signals=MappingProxyType(signals),
        onsets=measured.onsets,
    )
    frame = frame.with_rows(~np.isin(kinds, list(unwanted))) if unwanted else frame
    # In place, so that the frame shows them.
    signals |= {**pending.facts, **suspect_signals(frame), **running_signals(frame)}
    signals |= job_signals(frame) if has_other_ranks else {}
    return frame


class _WholeNorm:
    """Unlike a row's norm it is NaN or Inf if any element is, as the norm of `clip_grad_norm_` is."""

    @np.errstate(all="ignore")
    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        self._squares = np.where(moments.nans + moments.infs, math.nan, moments.sum_of_squares)

    @np.errstate(all="ignore")
    def __call__(self, rows: Indices) -> float:
        if SAFE_SQUARES < (squares := self._squares.take(rows).sum()) < math.inf:
            return math.sqrt(squares)
        if (moments := self._moments[rows]).nans.any():
            return math.nan
        return math.inf if moments.infs.any() else float(np.hypot.reduce(compute("norm", moments)))
