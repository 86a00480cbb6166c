"""What may have gone wrong with an update, other than its size. None is a fault unless the loss then rises."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from monitor.records import WEIGHT_COUNT
from monitor.rules.base import figure
from monitor.rules.step import Step
from monitor.tags import APPLIED_NORM, GRAD_NORM, LOSS_SCALE, UPDATE_RATIO, WEIGHT_NORM

#: Of the weights' norm. A cast changes it by less.
OVERWRITTEN = 0.01
#: Of the weights, those with a first moment and no second.
UNDERFLOWED = 0.1
NO_CLIPPING = "To turn clipping off, skip the call, or give it a limit of inf."


class Mishap(NamedTuple):
    step: int
    in_words: str
    advice: str


class Mishaps:
    def __init__(self) -> None:
        self.latest: Mishap | None = None
        self._weighed_at, self._norm, self._count = 0, math.nan, math.nan

    def observe(self, step: Step) -> None:
        self.latest = self._overwritten(step) or _still_scaled(step) or _reversed(step) or self.latest

    def _overwritten(self, step: Step) -> Mishap | None:
        norm, ratio = step.scalars.get(WEIGHT_NORM), step.scalars.get(UPDATE_RATIO)
        if norm is None or ratio is None:
            return None
        before, steps = self._norm, step.number - self._weighed_at
        is_comparable = (count := step.signals.get(WEIGHT_COUNT, 0.0)) == self._count and steps == 1
        self._weighed_at, self._norm, self._count = step.number, norm, count
        # An update cannot change the norm by more than its own. Those of unmeasured steps are unknown.
        if not (is_comparable and abs(norm - before) > max(OVERWRITTEN * before, 2 * ratio * norm)):
            return None
        return Mishap(
            step.number,
            f"something other than the optimizer changed the weights' norm from {figure(before)} to {figure(norm)} "
            f"between steps {step.number - 1} and {step.number}",
            "Look for code that writes to the weights: an EMA copy that is swapped in and not back, a checkpoint "
            "that is loaded, or a reset.",
        )


def _still_scaled(step: Step) -> Mishap | None:
    scale, norm = step.scalars.get(LOSS_SCALE, 1), step.scalars.get(GRAD_NORM, 0)
    if not (scale > 2 and norm > 0 and step.scalars.get(APPLIED_NORM, 0) > scale * norm / 2):
        return None
    return Mishap(
        step.number,
        f"the optimizer got gradients that were still multiplied by the loss scale of {figure(scale)}",
        "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
    )


def _reversed(step: Step) -> Mishap | None:
    if not (limit := step.signals.get("clipped_to", 0)) < 0:
        return None
    return Mishap(step.number, f"clipping to a limit of {figure(limit)} reversed the gradients", NO_CLIPPING)


def underflowed_moment(step: Step) -> Mishap | None:
    """Adam then divides by `eps` alone. A run may train on like that, so it only explains too large an update."""
    first, second = (step.rows("state", suffix=f":{key}") for key in ("exp_avg", "exp_avg_sq"))
    # `zeros` also counts values up to the config's `eps`, which wider types do hold.
    is_narrow = (step.subjects.fact("float16", second.subjects) > 0) & (second.moments.min == 0)
    lost = np.nansum((second.moments.zeros - first.by_subject(first.moments.zeros, second.subjects))[is_narrow])
    if not lost > UNDERFLOWED * (count := second.moments.count.sum()):
        return None
    return Mishap(
        step.number,
        f"Adam's second moment had underflowed to 0 in {lost / count:.0%} of the weights",
        "Keep the weights, and so Adam's state, in float32, and use autocast with a GradScaler. Or train in bfloat16.",
    )
