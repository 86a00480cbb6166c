"""A NaN or Inf that has done harm, or that the script has had to catch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.alerts import Phase
from monitor.records import ROOT
from monitor.rules import base
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, rule
from monitor.rules.blind_spots import with_blind_spots
from monitor.rules.first_nonfinite import (
    IN_LOSS,
    STOPPED_AT,
    Origins,
    holds_nonfinite,
    reached_in_every_pass,
)
from monitor.rules.origins import FORWARD_KINDS
from monitor.rules.step import Rows, Step
from monitor.tags import APPLIED_NORM, GRAD_NORM, LOSS, LOSS_SCALE, WEIGHT_NORM

#: A NaN in so many steps in a row has come to stay.
LASTING_STEPS = 5
#: So many times, a NaN in the weights is news at once. Past that the script evidently rolls back, and it has to last.
PROMPT_RUINS = 10
_NORMS = (GRAD_NORM, APPLIED_NORM)
_UNSEEN = (
    "No module's output was measured in this step, so the batch, a module or the loss may have made it. To find which, "
    "resume from a checkpoint with activations on and `every: 1`."
)
_OFF_TARGET = (
    "The loss function has made it, or a module that is not measured: one outside `targets`, or one that returns no "
    "tensors or runs no hooks. To find which, resume from a checkpoint with all modules measured, and pass such a "
    "module's results to watch()."
)
_IN_STATISTICS = (
    "Restore the buffers from a checkpoint, or call reset_running_stats() and run some batches in training mode. "
    "They come from an overflow, or from a bad batch: skipping its update does not undo its forward pass."
)


def _has_root(rows: Rows) -> bool:
    return any(rows.subject(row).endswith(ROOT) for row in range(len(rows)))


def _has_ruined_weights(step: Step) -> bool:
    """A mask may be kept as a parameter. One that does harm shows in the loss."""
    if math.isfinite(step.scalars.get(WEIGHT_NORM, 0.0)):
        return False
    rows = step.rows("weight")
    bad = rows.subjects[holds_nonfinite(rows)]
    return not (len(bad) and len(step.subjects.having("trained"))) or bool(step.subjects.fact("trained", bad).any())


def _is_only_the_loss(step: Step) -> bool:
    """A row with one value for each pass is the loss too, as a model has returned it or a script has reduced it."""
    moments = step.frame.moments
    has_bad_rows = ((moments.nans + moments.infs > 0) & (moments.count > step.passes)).any()
    norms = [step.scalars.get(tag, math.nan) for tag in _NORMS] + [step.scalars.get(WEIGHT_NORM, 0.0)]
    return not (has_bad_rows or step.is_skipped or step.subjects.fact_of("trains_others")) and math.isfinite(sum(norms))


class _Streak:
    """Follows the steps in a row that have a NaN, and marks the finding that shows it to have done lasting harm."""

    def __init__(self) -> None:
        self.latest: Finding | None = None
        self._since = self._length = self._ruins = 0
        self._is_told = self._were_weights_ruined = False

    def end(self, step: Step) -> None:
        self.latest = None
        self._were_weights_ruined &= WEIGHT_NORM not in step.scalars

    def add(self, step: Step, finding: Finding) -> Finding:
        if self.latest is None:
            self._since, self._length, self._is_told = step.number, 0, False
        elif finding.name != self.latest.name and self.latest.advice != _UNSEEN:
            self._since = step.number  # another fault has followed at once
        self.latest, self._length = finding, self._length + 1
        self._ruins += (is_ruin := self._has_just_ruined_weights(step) and not self._is_told)
        if self._is_told or not (self._length >= LASTING_STEPS or (is_ruin and self._ruins <= PROMPT_RUINS)):
            return finding
        self._is_told = True
        return replace(finding, step=self._since, last_step=step.number, is_news=True)

    def _has_just_ruined_weights(self, step: Step) -> bool:
        if WEIGHT_NORM not in step.scalars:
            return not (math.isfinite(step.scalars.get(APPLIED_NORM, 0.0)) or step.is_skipped)
        before, self._were_weights_ruined = self._were_weights_ruined, _has_ruined_weights(step)
        return self._were_weights_ruined and not before


@rule
class Nonfinite(Rule):
    severity = "error"
    # Scripts raise, or skip the step, on the ranks that see a NaN loss. A later stage's inputs are then all NaN.
    explains = NUMERICAL_FAULTS | {"rank_lost", "collective_mismatch", "duplicate_data", "repeated_batch"}
    precedence = 0

    def __init__(self, options: base.Options) -> None:
        super().__init__(options)
        self._origins = Origins()
        self._ongoing: Finding | None = None
        self._in_running: Finding | None = None
        self._streak = _Streak()
        #: Whether a step has shown that each forward pass gets a backward pass, and that both are measured.
        self._has_seen_both_ways = False

    def check(self, step: Step) -> Iterator[Finding]:
        if step.signals.get("overdue") == 0:
            return  # it may yet end well
        moments, loss = step.frame.moments, step.scalars.get(LOSS, 0.0)
        bad_rows = int(np.count_nonzero(moments.nans + moments.infs))
        is_harmed = not math.isfinite(loss + sum(step.scalars.get(tag, 0.0) for tag in _NORMS))
        is_harmed = (
            is_harmed or _has_ruined_weights(step) or (not step.is_finished and bool(step.named_signals(STOPPED_AT)))
        )
        if bad_rows and not is_harmed:
            # A script may itself drop the passes in which its loss scale was too high, and then make the update.
            has_retried = step.signals.get("discarded_passes") and step.scalars.get(LOSS_SCALE, 1) != 1
            kinds = ("state",) if has_retried else ("activation_grad", "grad_local", "state")
            is_harmed = bool(holds_nonfinite(step.rows(*kinds)).any())
            # A script that checks its loss gives up before backward, and so before the monitor has seen that loss.
            is_harmed |= not step.is_finished and self._origins.has_news_in_forward(step)
        if not is_harmed:
            self._streak.end(step)
            yield from self._in_statistics(step)
            if len(moments):
                self._ongoing = None
                yield from self._in_sound_step(step, bad_rows > 0 and self._in_running is None)
            return
        is_unseen_skip = step.is_skipped and not len(moments)
        finding = self._ongoing or (self._streak.latest if is_unseen_skip else None)
        if finding is None and (origin := self._origin(step, loss)) is not None:
            finding = with_blind_spots(origin, step)
        if finding is None:
            self._streak.end(step)
        elif _is_only_the_loss(step):
            # As when all of a batch's labels are ignored.
            self._ongoing = None
            self._streak.end(step)
            message = f"{finding.message} Its gradient was finite, so the weights are unharmed."
            yield replace(finding, message=message, severity="warning")
        else:
            # Once the weights hold NaN, every later step has it from its first layer on.
            self._ongoing = finding if not step.is_skipped else None
            yield self._streak.add(step, replace(finding, findings=max(bad_rows, 1)))

    def _in_sound_step(self, step: Step, has_any: bool) -> Iterator[Finding]:
        """A NaN that does no harm is usual for the model, unless the script has dropped the pass that had it."""
        if not self._has_seen_both_ways:
            if len(step.rows("activation_grad")) and reached_in_every_pass(step).any():
                self._has_seen_both_ways, self._origins = True, Origins()
        elif has_any and step.rows(*FORWARD_KINDS).moments.nans.any() and not reached_in_every_pass(step).any():
            if (found := self._origins.in_forward(step)) is not None:
                message = f"{found.message} The script ran no backward pass from it."
                yield replace(found, message=message, severity="warning")
            return
        self._origins.learn(step, has_any)

    def _in_statistics(self, step: Step) -> Iterator[Finding]:
        """Only once it has lasted, as DDP overwrites each rank's buffers with rank 0's."""
        if not (found := step.named_signals("nonfinite_running")):
            # A stored run may have no rows in a measured step, but it has their norm.
            self._in_running = None if WEIGHT_NORM in step.scalars else self._in_running
        elif self._in_running is not None:
            yield replace(self._in_running, last_step=step.number)
        else:
            ((name, count),) = found.items()
            others = f", as {'does' if count == 2 else 'do'} {count - 1:,.0f} more" if count > 1 else ""
            message = (
                f"the running statistic {name} holds NaN or Inf{others}. Training does not use it, but evaluation "
                "and checkpoints do."
            )
            origin = self._origins.in_forward(step) if step.rows(*FORWARD_KINDS).moments.nans.any() else None
            evidence = [] if origin is None else [f"in this step, {origin.message.rstrip('.')}"]
            self._in_running = Finding(
                message, "running", name, evidence=evidence, advice=_IN_STATISTICS, step=step.number
            )

    def _origin(self, step: Step, loss: float) -> Finding | None:
        is_loss_finite = math.isfinite(loss)
        has_scaler = LOSS_SCALE in step.scalars and "skipped_without_scaler" not in step.signals
        is_accumulating = step.signals.get("may_accumulate") and step.scalars.get(LOSS_SCALE, 1) != 1
        may_be_scale = (step.is_skipped or is_accumulating) and is_loss_finite and has_scaler
        # A ReLU or a mask may keep a batch's NaN from the loss, and not from the gradients.
        if may_be_scale and not self._origins.has_news_in_batch(step):
            return None  # a loss scaler is finding its scale
        if found := self._origins.in_forward(step):
            return found
        # A scale that has fallen to 0 leaves the loss unknown.
        if not is_loss_finite and step.scalars.get(LOSS_SCALE) != 0:
            is_measured = len(step.rows("activation")) > 0
            message = f"the loss is {loss}" + (", though the model's outputs were finite." if is_measured else ".")
            advice = IN_LOSS if is_measured else _UNSEEN
            has_root_run = _has_root(step.rows("input")) or step.subjects.fact_of("hooks_bypassed")
            if is_measured and has_root_run and not _has_root(step.rows("activation")):
                message, advice = f"the loss is {loss}, though the measured outputs were finite.", _OFF_TARGET
            return Finding(message, "scalar", LOSS, phase=Phase.LOSS, advice=advice)
        return self._origins.in_backward(step) or self._origins.in_parameters(step)
