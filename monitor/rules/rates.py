"""A learning rate at which nothing can be learnt."""

from __future__ import annotations

from collections.abc import Iterator

from monitor.alerts import Phase
from monitor.rules import base
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, Steps, figure, rule
from monitor.rules.step import Step

RATE = "overview/lr"
#: A schedule may end below zero by this share of its highest rate, from rounding alone.
ROUNDING = 1e-9


@rule
class LearningRate(Rule):
    class Options(base.Options):
        steps: Steps = 50
        """In a row, at a rate of zero."""

    advice = (
        "Check that the scheduler steps once for each optimizer step, and that its total is the number of optimizer "
        "steps: not of epochs, and with accumulation and the number of ranks taken into account."
    )
    explains = NUMERICAL_FAULTS
    precedence = 1

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._highest: dict[str, float] = {}
        self._since = self._length = 0

    def check(self, step: Step) -> Iterator[Finding]:
        rates = {tag: value for tag, value in step.scalars.items() if tag == RATE or tag.startswith(f"{RATE}/")}
        for tag, rate in rates.items():
            highest = self._highest[tag] = max(self._highest.get(tag, 0.0), rate)
            # One that was never positive climbs on purpose, as a Lagrange multiplier's does.
            if highest > 0 and rate < -ROUNDING * highest:
                message = f"the learning rate has gone below zero, to {figure(rate)}, so updates now raise the loss."
                yield Finding(message, "scalar", tag, phase=Phase.SETUP)
                return
        if not rates or step.is_skipped:
            return
        # An optimizer that finds its own rate may leave this one at zero.
        ratio, was_positive = step.scalars.get("overview/update_ratio"), any(self._highest.values())
        if any(rates.values()) or ratio:
            self._length = 0
        elif was_positive or ratio == 0:
            self._since, self._length = self._since if self._length else step.number, self._length + 1
            if self._length >= self.options.steps:
                message = f"the learning rate has been 0 since step {self._since}, so the weights do not change."
                yield Finding(message, "scalar", next(iter(rates)), self._since, Phase.SETUP)
