"""Ranks that run the training loop differently from one another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.alerts import Phase, ranks_in_words
from monitor.rules import base
from monitor.rules.agreement import ROUNDING, Replicas, differ, passes_of
from monitor.rules.base import Finding, Rule, figure, rule
from monitor.rules.history import Mask
from monitor.rules.job import JobSteps, odd_ones
from monitor.stats import Column
from monitor.stats.moments import Indices

#: Rounding to bfloat16 does not part the factors of small shards by as much.
FACTORS_APART = 0.02
#: A corrupt gradient changes its rank's clipping too, though by less than it departs from the others' factor.
SPREADS_APART = 4

_IF_PASSES = (
    "Look for an update or a micro-batch that only some ranks skip, or a stray backward pass. To skip together, "
    "all-reduce the condition first, or test the reduced gradient's norm and not the rank's own loss."
)
_IF_SCALES = (
    "Load the GradScaler's state_dict on every rank, and call its update() on all alike. FSDP1 needs ShardedGradScaler."
)
_IF_FACTORS = (
    "Clip on every rank, by the norm of the whole model: under FSDP1 with model.clip_grad_norm_, and without "
    "to_local() on DTensors. Divide by no count that is a rank's own."
)
_LAG = "after a skipped update, a rank's step numbers lag behind the others'"


def mismatch_of_replicas(replicas: Replicas, steps: JobSteps, group: str, columns: Indices, row: int) -> Finding | None:
    """What the script did, if that is why their gradients differ in this row."""
    if np.nansum(steps.signal("unreduced")[row]):
        return None
    ranks, reduced = steps.ranks[columns], steps.signal(f"reduced_norms/{group}")[row, columns]
    passes, usual = passes_of(steps)[row, columns], replicas.usual_passes.get(group, np.nan)
    if replicas.have_agreed_before(group, steps.steps[row]) and usual > 0 and differ(passes[None])[0]:
        return _of_passes(ranks, passes, np.full(len(ranks), usual if usual in passes else np.nanmin(passes)))
    scales = steps.signal("loss_scale")[row, columns]
    if differ(scales[None])[0] and _agree(reduced * scales):
        return _of_scales(ranks, scales)
    if _factors_differ(steps, columns, ROUNDING)[row] and _agree(reduced):
        return _of_factors(ranks, steps.signal("scaled_by")[row, columns])
    return _of_own_gradients(steps, columns, row)


def _agree(values: Column) -> bool:
    return not (np.isnan(values).any() or differ(values[None], ROUNDING)[0])


def _factors_differ(steps: JobSteps, columns: Indices, least: float) -> Mask:
    spreads = np.fmax.reduce(steps.signal("scaled_within")[:, columns], axis=1)
    return differ(steps.signal("scaled_by")[:, columns], np.fmax(least, SPREADS_APART * spreads))


def _extremes(ranks: Indices, values: Column) -> str:
    low, high = np.nanargmin(values), np.nanargmax(values)
    in_words = figure if figure(values[low]) != figure(values[high]) else "{:.6g}".format
    return f"{in_words(values[low])} on rank {ranks[low]}, and {in_words(values[high])} on rank {ranks[high]}"


def _of_passes(ranks: Indices, passes: Column, usual: Column) -> Finding:
    odd = np.flatnonzero(abs(passes - usual) > 0)
    made, then, who = passes[odd[0]], usual[odd[0]], ranks[odd].tolist()
    message = f"on {ranks_in_words(who)} alone, the backward passes for an update went from {then:.0f} to {made:.0f}"
    message += ", as when an update is skipped." if made == 2 * then else "."
    return Finding(message, evidence=[_LAG] if made > then else [], advice=_IF_PASSES, ranks=who)


def _of_scales(ranks: Indices, scales: Column) -> Finding:
    message = f"the ranks' gradients are added up under different loss scales: {_extremes(ranks, scales)}."
    return Finding(message, advice=_IF_SCALES, ranks=ranks[odd_ones(scales)].tolist())


def _of_factors(ranks: Indices, factors: Column) -> Finding:
    message = f"the ranks clip or scale their gradients by different factors: {_extremes(ranks, factors)}."
    return Finding(message, advice=_IF_FACTORS, ranks=ranks[odd_ones(factors)].tolist())


def _of_own_gradients(steps: JobSteps, columns: Indices, row: int) -> Finding | None:
    """Ranks that share their data have their own gradient for the reduced one, and rightly."""
    local, reduced = (steps.signal(name)[row, columns] for name in ("local_norm", "reduced_norm"))
    if not differ(local[None], ROUNDING)[0] or steps.facts.of("follows_data", int(steps.ranks[columns[-1]])):
        return None
    who = steps.ranks[columns[abs(local - reduced) <= ROUNDING * local]].tolist()
    if not (who and (abs(local - reduced) > ROUNDING * local).any()):
        return None
    message = f"the gradients were averaged, but the update on {ranks_in_words(who)} uses its own."
    return Finding(message, ranks=who)


@rule
class LoopMismatch(Rule):
    """Replicas drift apart from it. Shards and stages do not, and only train a little wrongly."""

    severity = "error"
    advice = "Look for code between the reduction and optimizer.step() that only some ranks run."
    explains = frozenset({"learning_rate"})
    explains_at_once = frozenset({"replica_drift", "rank_outlier", "unsynced_gradients"})
    precedence = 0

    def __init__(self, options: base.Options) -> None:
        super().__init__(options)
        self._replicas = Replicas()
        #: Each rank's passes and collectives in the last step.
        self._last_counts: Column = np.empty((2, 0, 0))
        #: A rank may have skipped an update in this step, after which one number means different steps.
        self._lags_from = np.inf

    def check_job(self, steps: JobSteps) -> Iterator[Finding]:
        found: dict[int, Finding] = {}
        for group, columns, _, rows in self._replicas.gradient_norms(steps):
            for row in rows.tolist():
                if mismatch := mismatch_of_replicas(self._replicas, steps, group, columns, row):
                    found.setdefault(row, mismatch)
        for row, mismatch in [*self._skips_of_parts(steps), *self._of_shards(steps)]:
            found.setdefault(row, replace(mismatch, severity="warning"))
        for row in sorted(found):
            yield replace(found[row], phase=Phase.GRADIENT, step=int(steps.steps[row]))

    def _skips_of_parts(self, steps: JobSteps) -> Iterator[tuple[int, Finding]]:
        """A shard or stage that skips an update has a step with twice the passes, and about twice the collectives."""
        stages = {steps.facts.of("stage", rank) for rank in steps.ranks.tolist()}
        if not (len(stages) > 1 or _are_shards(steps)):
            return
        now = np.stack([passes_of(steps), steps.signal("collectives")])
        last = self._last_counts if self._last_counts.shape[2] == now.shape[2] else now[:, :1]
        before, self._last_counts = np.hstack([last, now[:, :-1]]), now[:, -1:]
        passes, collectives = now / before
        has_skipped, is_as_before = (passes == 2) & (collectives > 1.5), (passes == 1) & (collectives < 1.5)
        is_split = (has_skipped | is_as_before).all(axis=1) & has_skipped.any(axis=1) & is_as_before.any(axis=1)
        for row in np.flatnonzero(is_split).tolist():
            yield row, _of_passes(steps.ranks, now[0, row], before[0, row])

    def _of_shards(self, steps: JobSteps) -> Iterator[tuple[int, Finding]]:
        if not _are_shards(steps):
            return
        # A shard that only cuts a batch in two makes no more collectives for it.
        counts = steps.signal("collectives")
        is_in_step = ~differ(passes_of(steps)) | (counts.max(axis=1) < 1.5 * counts.min(axis=1))
        self._lags_from = min([self._lags_from, *steps.steps[~is_in_step][:1]])
        scales, is_aligned = steps.signal("loss_scale"), steps.steps < self._lags_from
        for row in np.flatnonzero(is_aligned & differ(scales)).tolist():
            yield row, _of_scales(steps.ranks, scales[row])
        are_apart = _factors_differ(steps, np.arange(len(steps.ranks)), FACTORS_APART)
        for row in np.flatnonzero(is_aligned & are_apart).tolist():
            yield row, _of_factors(steps.ranks, steps.signal("scaled_by")[row])


def _are_shards(steps: JobSteps) -> bool:
    """Of one model. DiLoCo's islands each have their own."""
    fact = steps.facts.of
    return all(fact("data_parallel", rank) and not fact("may_be_stage", rank) for rank in steps.ranks.tolist())
