"""Chooses how far apart each section's probes must run for the monitor to stay within `max_overhead`."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

#: Each divides 10 or is a multiple of it, so ranks that choose differently still meet on written steps.
SPACINGS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
#: The first steps compile, allocate and name things.
WARM_UP_STEPS = 5
REVIEW_STEPS, REMEMBERED = 10, 50
#: Shares of the limit. A plan aims below it, and gives way to a denser one only if that fits with room to spare.
AIM, AIM_WHEN_RELAXING = 0.9, 0.7
#: Where the fixed cost alone is over the limit, spacing stops once the rest is this share of it.
NEGLIGIBLE = 0.25
#: Sections with parts at different intervals, where one dear step among many is the rule.
UNEVEN = ("features",)


@dataclass(frozen=True)
class StepCost:
    """One step's seconds: of training, of following it, and of each section of the config."""

    plain: float
    fixed: float
    #: Of the sections that measured in this step.
    sections: Mapping[str, float]


@dataclass(frozen=True)
class Plan:
    spacings: Mapping[str, int]
    #: As shares of a plain step: the cost with this plan, with no spacing, and with no probes.
    overhead: float
    unspaced: float
    fixed: float


class Budget:
    def __init__(self, limit: float, every: Mapping[str, int]) -> None:
        self._limit, self._every = limit, every
        self._spacings: Mapping[str, int] = {}
        self._steps = 0
        self._recent: deque[StepCost] = deque(maxlen=REMEMBERED)
        self._sections: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=REMEMBERED))

    def observe(self, cost: StepCost) -> Plan | None:
        """Returns a plan when it is time for another one."""
        self._steps += 1
        if self._steps <= WARM_UP_STEPS:
            return None
        self._recent.append(cost)
        for section, seconds in cost.sections.items():
            self._sections[section].append(seconds)
        return None if (self._steps - WARM_UP_STEPS) % REVIEW_STEPS else self._review()

    def _review(self) -> Plan | None:
        if (plain := median(cost.plain for cost in self._recent)) <= 0:
            return None
        fixed = _usual([cost.fixed for cost in self._recent]) / plain
        shares = {
            name: (fmean if name in UNEVEN else _usual)(seconds) / self._every[name] / plain
            for name, seconds in self._sections.items()
        }

        def overhead(spacings: Mapping[str, int]) -> float:
            return fixed + sum(share / spacings.get(name, 1) for name, share in shares.items())

        def fit(aim: float) -> dict[str, int]:
            return _fit(shares, max(aim * self._limit - fixed, aim * NEGLIGIBLE * min(fixed, self._limit)))

        now = overhead(self._spacings)
        if now > self._limit and overhead(sparser := fit(AIM)) < now:
            self._spacings = sparser
        elif overhead(denser := fit(AIM_WHEN_RELAXING)) > now:
            self._spacings = denser
        else:
            return None
        return Plan(self._spacings, overhead(self._spacings), overhead({}), fixed)


def _usual(seconds: Iterable[float]) -> float:
    """The mean without the largest, which may be a pause of the garbage collector. Spacing would keep that for long."""
    ordered = sorted(seconds)
    return fmean(ordered[:-1] or ordered)


def _fit(shares: Mapping[str, float], room: float) -> dict[str, int]:
    """Spaces out whichever section costs most, until all fit."""
    spacings = dict.fromkeys(shares, 1)
    while sum(shares[name] / spacings[name] for name in shares) > room:
        if not (movable := [name for name in shares if spacings[name] < SPACINGS[-1]]):
            break
        dearest = max(movable, key=lambda name: shares[name] / spacings[name])
        spacings[dearest] = SPACINGS[SPACINGS.index(spacings[dearest]) + 1]
    return {name: spacing for name, spacing in spacings.items() if spacing > 1}
