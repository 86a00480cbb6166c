"""A learning rate at which nothing can be learnt, that differs between ranks, or that a resume has set back."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from monitor.alerts import Phase
from monitor.rules import base
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, Steps, figure, rule
from monitor.rules.job import JobSteps, RecentHits, odd_ones
from monitor.rules.step import Step
from monitor.tags import RATE, UPDATE_RATIO

#: A schedule may end below zero by this share of its highest rate, from rounding alone.
ROUNDING = 1e-9
#: Of the highest rate, or of the weights. A cosine over ten million steps is above it until its last few.
NEGLIGIBLE = 1e-12
#: Ranks' rates differ by this share in so many steps. Those of a schedule by the clock differ by less.
APART, APART_STEPS = 0.02, 3
_IF_APART = (
    "Step the scheduler on every rank. Give one that follows a metric, as ReduceLROnPlateau does, the metric's mean "
    "over the ranks."
)
#: A schedule that starts over does no harm if the rate was still within this share of its first.
ALIKE = 0.1
#: A rate this many times that of the earlier job is no tuning. That lowers it, or raises it a little.
LEAP = 4


@rule
class LearningRate(Rule):
    class Options(base.Options):
        steps: Steps = 50
        """In a row, at a rate of zero."""

    advice = (
        "Check that the scheduler's periods count what it is stepped for: epochs, or optimizer steps, with "
        "accumulation and the number of ranks taken into account."
    )
    explains = NUMERICAL_FAULTS
    precedence = 1

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._highest: dict[str, float] = {}
        self._since = self._length = 0
        self._has_stood_still = False
        self._apart = RecentHits(APART_STEPS)

    def check(self, step: Step) -> Iterator[Finding]:
        rates = step.rates
        for tag, rate in rates.items():
            earlier = self._highest.get(tag) or step.signals.get(f"earlier/{tag}", 0.0)
            highest = self._highest[tag] = max(earlier, rate, 0.0)
            # One that was never positive climbs on purpose, as a Lagrange multiplier's does.
            if highest > 0 and rate < -ROUNDING * highest:
                message = f"the learning rate has gone below zero, to {figure(rate)}, so updates now raise the loss."
                yield Finding(message, "scalar", tag, phase=Phase.SETUP)
                return
        if not rates or step.is_skipped:
            return
        # An optimizer that finds its own rate may leave this one at zero.
        if (ratio := step.scalars.get(UPDATE_RATIO)) is not None:
            self._has_stood_still = ratio == 0
        is_learning = not all(abs(rate) <= NEGLIGIBLE * self._highest[tag] for tag, rate in rates.items())
        if is_learning or not (ratio or 0) <= NEGLIGIBLE:
            self._length = 0
        elif any(self._highest.values()) or self._has_stood_still or step.subjects.fact_of("obeys_rate"):
            self._since, self._length = self._since if self._length else step.number, self._length + 1
            if self._length >= self.options.steps:
                now = f"next to 0 (now {figure(rate)})" if (rate := max(rates.values())) > 0 else "0"
                message = f"the learning rate has been {now} since step {self._since}, so the weights do not change."
                yield Finding(message, "scalar", next(iter(rates)), self._since, Phase.SETUP)

    def check_job(self, steps: JobSteps) -> Iterator[Finding]:
        """For shards of one model. Replicas would drift, and other stages may have rates of their own."""
        all_rates = steps.signal("rate")
        for columns in steps.peers():
            ranks = steps.ranks[columns]
            is_given = ~np.isnan(all_rates[:, columns]).any(axis=1)
            are_shards = any(steps.facts.of(each, int(ranks[0])) for each in ("data_parallel", "steps_a_share"))
            if not (are_shards and is_given.any()):
                continue
            rates, numbers = all_rates[is_given][:, columns], steps.steps[is_given]
            are_apart = np.ptp(rates, axis=1, keepdims=True) > APART * abs(rates).max(axis=1, keepdims=True)
            for row, since, last in self._apart.first_with(tuple(ranks), numbers, are_apart, APART_STEPS).values():
                low, high = (f"{figure(rates[row, at])} on rank {ranks[at]}" for at in rates[row].argsort()[[0, -1]])
                message = f"the shards of one model are trained at different learning rates: {low}, and {high}."
                odd = ranks[odd_ones(rates[row])].tolist()
                yield Finding(
                    message,
                    "scalar",
                    RATE,
                    since,
                    Phase.SETUP,
                    advice=_IF_APART,
                    step=int(numbers[row]),
                    last_step=last,
                    ranks=odd,
                )


@rule
class ScheduleReset(Rule):
    advice = (
        "Save scheduler.state_dict() with each checkpoint, and load it before the first step. If the schedule is "
        "meant to start again here, nothing is wrong."
    )
    explains = NUMERICAL_FAULTS
    precedence = 2

    def __init__(self, options: base.Options) -> None:
        super().__init__(options)
        self._resumed_at: int | None = None
        self._earlier: dict[str, float] = {}
        self._first_rate = math.inf

    def check(self, step: Step) -> Iterator[Finding]:
        if self._resumed_at is None:
            self._resumed_at, self._earlier = step.number, step.named_signals("earlier/schedule")
            self._first_rate = step.scalars.get(RATE, math.inf)
        # The first step tells too little: the optimizer's own state_dict restores its rate, and many schedules end
        # at the rate that they began with.
        if step.number != self._resumed_at + 1 or (rate := step.scalars.get(RATE)) is None:
            return
        second, last = self._earlier.get("second", math.nan), self._earlier.get("last", rate)
        if not rate and last < ALIKE * self._earlier.get("peak", math.inf):
            return  # the schedule has ended
        usual = self._earlier.get("next", math.inf)
        # A warm restart is known by what the earlier attempt did next, if it got that far.
        is_sound = any(math.isclose(rate, each, rel_tol=ALIKE) for each in (last, self._earlier.get("next", last)))
        if math.isclose(rate, second, rel_tol=1e-6) and not is_sound:
            message = (
                f"the resume has started the learning rate's schedule over: the rate is {figure(rate)}, as when the "
                f"run began, and was {figure(last)} in step {self._resumed_at - 1}."
            )
            yield Finding(message, "scalar", RATE, self._resumed_at, Phase.SETUP)
        # A warm-up that multiplies the optimizer's rate, as LinearLR does, now starts from the restored one.
        # A longer schedule stays below its peak, and a rate that was raised by hand is there from the first step.
        elif rate > max(LEAP * last, LEAP * usual, 2 * self._first_rate, 2 * self._earlier.get("peak", math.inf)):
            message = (
                f"the resume has left the learning rate's schedule: the rate is {figure(rate)}, where the earlier "
                f"job had {figure(usual)} in this step."
            )
            yield Finding(message, "scalar", RATE, self._resumed_at, Phase.SETUP)
