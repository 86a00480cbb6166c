"""Changes of the recipe that raise the loss by design, so that its history has to start afresh."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from monitor.tags import LOSS

if TYPE_CHECKING:
    from monitor.rules.step import Step
    from monitor.stats.moments import Column

#: A batch has grown at so many times the largest of the last steps. A summed loss follows it, give or take as much.
GROWTH = 1.3
KEPT_STEPS = 30
#: A larger batch is the new usual once it has lasted so long. Nor is an optimizer late before, as behind a zero head.
LASTING_STEPS = 10
#: No batch explains a loss for each value that is so many times the highest of the steps before it grew.
EXCESS = 1.5
#: Scripts make up to so many steps to warm their kernels up, and then load the initial state.
TRIAL_STEPS = 100


class _Growth(NamedTuple):
    step: int
    size: float
    highest_loss_for_a_value: float


class PlannedChanges:
    def __init__(self) -> None:
        #: Of the last measured steps: the number of values that the modules put out, and the loss.
        self._batches: deque[tuple[float, float]] = deque(maxlen=KEPT_STEPS)
        #: Until it has lasted or passed.
        self._growth: _Growth | None = None
        #: The bits of the optimizers that have had gradients, and of those that have had only zeros.
        self._working = self._waiting = 0
        #: The steps in which their gradients were first and last measured.
        self._measured: range | None = None
        #: Each weight's rms after the run's first step, and after the last measured one.
        self._first_sizes: Column = np.empty(0)
        self._last_sizes: Column = np.empty(0)
        self._undone_at = -math.inf

    def mark(self, step: Step) -> None:
        self._follow_batch(step)
        if (growth := self._growth) is not None and not self._is_beyond(growth, step):
            if step.number < growth.step + LASTING_STEPS:
                step.comparable_loss = None
            else:
                self._growth, step.has_new_loss = None, True
        if self._is_trial_undone(step):
            self._undone_at, step.has_new_loss = step.number, True
        # Some optimizers have their first turn a little later.
        step.follows_undone_trial = step.number < self._undone_at + LASTING_STEPS
        step.has_new_loss |= self._has_optimizer_set_in(step)

    def _is_trial_undone(self, step: Step) -> bool:
        """A single norm would not tell, as it may dip and then pass its first value by itself."""
        if step.number > TRIAL_STEPS or not len(weights := step.rows("weight")):
            return False
        first, last, now = self._first_sizes, self._last_sizes, weights.rms
        self._first_sizes, self._last_sizes = now if step.number <= 1 and not len(first) else first, now
        if not (step.reset_optimizers and len(first) == len(last) == len(now) > 1):
            return False
        return math.dist(now, first) < math.dist(now, last) / 2

    def _is_beyond(self, growth: _Growth, step: Step) -> bool:
        return step.scalars.get(LOSS, 0.0) > EXCESS * growth.highest_loss_for_a_value * self._batches[-1][0]

    def _follow_batch(self, step: Step) -> None:
        """Only a loss that is a sum over the batch grows with it."""
        loss = step.scalars.get(LOSS, math.nan)
        if not (len(step.rows("activation")) and loss > 0):
            return
        size = step.values_put_out
        if self._growth is not None and GROWTH * size <= self._growth.size:
            self._growth = None
        if self._batches and size >= GROWTH * max(self._batches)[0] > 0:
            last_size, last_loss = self._batches[-1]
            if loss >= GROWTH * last_loss and 1 / GROWTH <= (loss / size) / (last_loss / last_size) <= GROWTH:
                recent = [*self._batches, (size, loss)][-LASTING_STEPS:]
                self._growth = _Growth(step.number, size, max(total / values for values, total in recent if values))
        self._batches.append((size, loss))

    def _has_optimizer_set_in(self, step: Step) -> bool:
        """As a discriminator's does, whose loss has had a weight of zero."""
        if not (len(step.subjects.having("optimizer")) and len(gradients := step.rows("grad"))):
            return False
        bits = step.subjects.fact("optimizer", gradients.subjects).astype(np.int64)
        working = int(np.bitwise_or.reduce(bits[gradients.peak > 0]))
        # Only what was measured shows that it has waited. With `every`, that may be the first step alone.
        measured = self._measured or range(step.number, step.number)
        has_set_in = bool(working & self._waiting) and len(measured) >= LASTING_STEPS
        self._measured = range(measured.start, step.number + 1)
        self._working |= working
        self._waiting = (self._waiting | int(np.bitwise_or.reduce(bits))) & ~self._working
        return has_set_in
