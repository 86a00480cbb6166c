"""Sudden jumps of the loss, an output or a gradient."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from monitor.alerts import Phase
from monitor.rules import base
from monitor.rules.base import LOSS, NUMERICAL_FAULTS, Factor, Finding, Rule, figure, rule
from monitor.rules.origins import FORWARD_KINDS, PHASES, WHAT, is_models_input, maker_in_backward
from monitor.rules.step import Mask, Memory, Rows, Step
from monitor.stats import Column

_GRADIENT_KINDS = ("activation_grad", "grad_local", "grad", "grad_applied")
#: Steps before a row is judged at all, and before it is judged by the plain factor.
FEW_STEPS, ENOUGH_STEPS = 3, 8
#: What is left after a step of the recent high, and of the long-term high.
RECENT_DECAY, LONG_DECAY = 0.9, 0.998
#: One element strays further than the rms does.
PEAK_ALLOWANCE = 4
#: Fewer values than this are a loss or a gate, whose size varies freely.
MIN_COUNT = 4
#: Below this share of where it began, a loss is mostly near zero, and one hard example multiplies it.
CONVERGED = 0.25

_BAD_BATCH = (
    "Look at this step's batch, and skip it if it is corrupt. If the loss has not come back down, restart from a "
    "checkpoint before this step."
)


class LossHistory:
    """What the loss usually is."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=30)
        self._first: list[float] = []

    def add(self, loss: float) -> None:
        self.recent.append(loss)
        self._first += [loss] * (len(self._first) < 3)

    @property
    def start(self) -> float:
        return median(self._first)

    @property
    def usual(self) -> float:
        return median(list(self.recent)[-9:])

    @property
    def noise(self) -> float:
        """A standard deviation, from the changes between steps, so that a falling loss does not count as noisy."""
        return 1.05 * median(abs(after - before) for before, after in pairwise(self.recent))

    @property
    def has_converged(self) -> bool:
        return 0 <= self.usual < CONVERGED * self.start


class _Highs:
    """Each row's recent and long-term high of one measure."""

    def __init__(self) -> None:
        self._recent, self._long = Memory(), Memory()

    def exceeded(self, rows: Rows, size: Column) -> tuple[Column, Column]:
        """By what factor each row is above the two. Then takes the step in."""
        recent, long = self._recent[rows.ids], self._long[rows.ids]
        self._recent[rows.ids] = np.maximum(RECENT_DECAY * recent, size)
        # One spike must not blind the rule to the next for thousands of steps.
        self._long[rows.ids] = np.maximum(LONG_DECAY * long, np.minimum(size, np.where(long > 0, 4 * long, size)))
        return size / recent, size / long


@rule
class Spike(Rule):
    class Options(base.Options):
        factor: Factor = 10
        """How many times its recent high a layer's rms has to be."""
        deviations: Factor = 7
        """How many times its noise the loss has to rise."""

    advice = (
        "Check what changed for that layer in this step: its input, its weights or a mask. If spikes recur, clip "
        "gradients or lower the learning rate."
    )
    explains = NUMERICAL_FAULTS

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._losses = LossHistory()
        self._rms, self._peak, self._seen = _Highs(), _Highs(), Memory()

    def check(self, step: Step) -> Iterator[Finding]:
        loss = step.scalars.get(LOSS, math.nan)
        has_jumped = math.isfinite(loss) and self._has_loss_jumped(loss)
        kinds = FORWARD_KINDS if step.is_skipped else FORWARD_KINDS + _GRADIENT_KINDS
        jumps = self._jumps(step, step.rows(*kinds)) if len(step.frame.moments) else None
        if (has_jumped or jumps) and (finding := self._origin(step, loss, has_jumped, jumps)):
            yield finding
        if math.isfinite(loss):
            self._losses.add(loss)

    def _has_loss_jumped(self, loss: float) -> bool:
        losses = self._losses
        if len(losses.recent) < 5 or loss <= (highest := max(list(losses.recent)[-9:])):
            return False
        usual, rise = losses.usual, loss - losses.usual
        if losses.has_converged and loss < 2 * losses.start:
            return False
        return rise >= max(self.options.deviations * losses.noise, 0.4 * abs(usual), 1.5 * (highest - usual))

    def _jumps(self, step: Step, rows: Rows) -> tuple[Memory, Memory] | None:
        """By key: the factor over the recent high, and whether that is a spike. None if none is."""
        seen = self._seen[rows.ids]
        self._seen[rows.ids] = seen + (rows.rms > 0)
        (recent, long), (peak_recent, peak_long) = (
            self._rms.exceeded(rows, rows.rms),
            self._peak.exceeded(rows, rows.peak),
        )
        jump = np.fmax(recent, peak_recent / PEAK_ALLOWANCE)
        if not (is_spike := (jump >= self.options.factor) & (seen >= FEW_STEPS)).any():
            return None
        is_spike &= jump >= np.where(seen < ENOUGH_STEPS, 3, 1) * self.options.factor
        is_spike &= (np.fmax(long, peak_long / PEAK_ALLOWANCE) >= 3) & (rows.moments.count >= MIN_COUNT)
        factors, spikes = Memory(), Memory()
        factors[rows.ids], spikes[rows.ids] = np.where(recent >= self.options.factor, recent, peak_recent), is_spike
        # A hard batch raises every gradient alike. A layer's own spike is what it adds to that.
        flowing = step.rows("activation_grad") if len(step.rows("activation_grad")) else step.rows("grad")
        driven = np.fmax(
            1, np.nanmin(factors[flowing.ids[:1] if flowing is not step.rows("grad") else flowing.ids], initial=np.inf)
        )
        for kind in _GRADIENT_KINDS:
            if len(each := step.rows(kind)) and not step.is_skipped:
                is_own = factors[each.ids] >= self.options.factor * driven
                is_own |= not self._losses.recent or not self._losses.has_converged
                # A gradient that is only noise, or that comes back from nothing, jumps without being large.
                is_large = each.rms >= np.median(each.rms) * (1 if kind == "activation_grad" else 2)
                spikes[each.ids] = (spikes[each.ids] > 0) & is_own & is_large
        return factors, spikes

    def _origin(self, step: Step, loss: float, has_jumped: bool, jumps: tuple[Memory, Memory] | None) -> Finding | None:
        factors, spikes = jumps or (Memory(), Memory())
        count = int(spikes[step.frame.key_ids].sum()) + has_jumped if len(step.frame.key_ids) else 1

        def spiking(*kinds: str) -> tuple[Rows, Mask]:
            rows = step.rows(*kinds)
            return rows, spikes[rows.ids] > 0

        def of_row(rows: Rows, row: int) -> Finding:
            kind, name, factor = rows.kind(row), rows.subject(row), factors[rows.ids[[row]]][0]
            phase = Phase.FORWARD if kind == "input" and not is_models_input(rows, row) else PHASES[kind]
            message = f"the {WHAT[kind]} of {rows.name(row)} jumped to {figure(factor)} times its recent high."
            evidence = [f"its rms is {figure(rows.rms[row])}, and its largest value {figure(rows.peak[row])}"]
            evidence += [self._loss_in_words(loss)] * has_jumped
            return Finding(message, kind, name, None, phase, int(rows.onsets[row]), count, evidence)

        is_up = has_jumped or (len(self._losses.recent) > 0 and loss - self._losses.usual > abs(self._losses.usual) / 2)
        of_loss = Finding("", "scalar", LOSS, phase=Phase.LOSS, findings=count, advice=_BAD_BATCH)
        rows, is_spike = spiking(*FORWARD_KINDS)
        if (row := rows.first(is_spike)) is not None:
            if not is_models_input(rows, row):
                return of_row(rows, row)
            finding = replace(of_row(rows, row), advice=_BAD_BATCH)
            of_loss = replace(of_loss, phase=Phase.INPUT, evidence=[finding.message.rstrip(".")])
            return replace(of_loss, message=f"{self._loss_in_words(loss)}.") if is_up else finding
        rows, is_spike = spiking("activation_grad")
        row = rows.first(is_spike)
        if has_jumped or (is_up and row is not None and rows.onsets[row] == rows.onsets.min()):
            return replace(of_loss, message=f"{self._loss_in_words(loss)}.")
        if row is not None:
            gradients, is_high = spiking("grad_local" if len(step.rows("grad_local")) else "grad")
            # Its own gradient has to be quite ordinary, or it is only the first to stay under the threshold.
            is_raised = factors[rows.ids] > math.sqrt(self.options.factor)
            maker = maker_in_backward(step, is_raised, row, gradients.names(np.flatnonzero(is_high)))
            finding = of_row(rows, row)
            if maker is None:
                return finding
            factor, name = figure(factors[rows.ids[[row]]][0]), rows.subject(maker)
            message = f"the backward of {name} raised the gradient to {factor} times its recent high."
            return replace(finding, message=message, name=name, evidence=[finding.message.rstrip(".")])
        for kind in _GRADIENT_KINDS[1:]:
            rows, is_spike = spiking(kind)
            if is_spike.any():
                return of_row(rows, int(np.where(is_spike, factors[rows.ids], 0).argmax()))
        return None

    def _loss_in_words(self, loss: float) -> str:
        return f"the loss jumped from about {figure(self._losses.usual)} to {figure(loss)}"
