"""A loss that goes up and stays up."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from monitor.alerts import Phase
from monitor.fields import Factor
from monitor.rules import base
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, Steps, figure, rule
from monitor.rules.losses import LossHistory, noise_of
from monitor.rules.mishaps import Mishaps, underflowed_moment
from monitor.rules.origins import is_models_input
from monitor.rules.step import Step
from monitor.tags import GRAD_NORM, LOSS, RATE, UPDATE_RATIO, WEIGHT_NORM

#: An update of this share of the weights is large whatever came before, and one below the second never is.
LARGE_UPDATE, SMALL_UPDATE = 0.1, 0.003
#: One of this share all but replaces them.
HUGE_UPDATE = 0.25
#: How many times the usual an update or a learning rate has to be, to count as a leap.
LEAP = 8
#: A loss is far up at so many times its first.
FAR = 5
#: A loss rises within this many steps of the update that causes it.
DELAY_STEPS = 5
#: A learning rate that climbs within this many steps has leapt too.
RAMP_STEPS = 50
#: A climb counts from a high that has stood for so many steps, which none does in a warm-up.
PLATEAU_STEPS = 10
#: A rise after so many steps without one is another divergence.
CALM_STEPS = 40
#: A loss that stays up, and level, for longer than this has become the usual one.
UNHEALED_STEPS = 200
#: A first loss below this share of the following ones may be that of a batch without labels.
EMPTY_BATCH = 1e-3
#: A rise with no known cause has to span so many usual changes between steps, all as logarithms.
SCATTERS = 3
#: Or it has to be so many standard errors above the usual level, for which it gets so many times `steps`.
DOUBTS, PATIENCE = 6, 6
#: An update changes the loss by about its norm times the gradient's at most. So many times that is not its doing.
OUT_OF_REACH = 4
_PARTS = "may_be_stage", "trains_others"


@dataclass(frozen=True)
class _Blow:
    """An update that could have thrown the model off."""

    step: int
    in_words: str
    is_leap: bool
    is_huge: bool
    #: The learning rate has leapt far above any before it, which a warm restart does not.
    is_unheard_of: bool = False
    #: It stands out only against tiny updates, as when layers are unfrozen.
    is_mild: bool = False
    #: The rate has only gone back to one that the model has trained at, as in a warm restart.
    is_return: bool = False
    advice: str | None = None


@rule
class Divergence(Rule):
    class Options(base.Options):
        factor: Factor = 2
        """How many times its usual value the loss has to be. After a very large update, less will do."""
        steps: Steps = 8
        """In how many steps, of at most twice as many. After a very large update, fewer do."""

    severity = "error"
    advice = (
        "Lower the learning rate, by ten at first, or warm it up for longer, and clip gradients. Restart from a "
        "checkpoint before the rise."
    )
    explains = NUMERICAL_FAULTS
    precedence = 6

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._mishaps = Mishaps()
        #: Whether the model takes batches with NaN, as one does that fills in missing values.
        self._takes_nans = False
        #: The last step in which the loss was seen to diverge.
        self._risen_at = -math.inf
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._losses = LossHistory()
        self._updates: deque[float] = deque(maxlen=20)
        self._rates: dict[str, float] = {}
        #: The highest of each group's.
        self._peaks: dict[str, float] = defaultdict(float)
        #: The highest learning rate up to each of the last steps.
        self._highest_rates: deque[float] = deque(maxlen=RAMP_STEPS + PLATEAU_STEPS)
        self._blows: deque[_Blow] = deque(maxlen=DELAY_STEPS)
        #: Of the rise under way: its losses, its first step and its cause.
        self._rise: list[float] = []
        self._high_steps = self._raised_steps = self._since = 0
        self._blow: _Blow | None = None
        self._is_not_from_update = False
        #: The last step's number, and the norms of its gradient and update.
        self._last_move = -1, math.nan, math.nan
        self._finding: Finding | None = None
        #: The last that the loss has not come back from, and the limit that it passed.
        self._unhealed: tuple[Finding, float] | None = None
        #: The usual loss at each of the last steps. The lowest shows a rise that is too slow to stand out.
        self._levels: deque[float] = deque(maxlen=200)

    def check(self, step: Step) -> Iterator[Finding]:
        self._mishaps.observe(step)
        if step.has_new_loss:
            self._start_afresh()
        if (loss := step.comparable_loss) is None:
            return
        if self._levels and (self._rise or not loss <= min(0.8 + self.options.factor / 5, 1.2) * min(self._levels)):
            yield from self._follow_rise(step, loss)
        if not self._rise and math.isfinite(loss):
            self._takes_nans = self._takes_nans or _has_nan_in_batch(step)
            self._losses.add(loss)
            if self._losses.recent:
                self._levels.append(self._losses.usual)
            is_recent = step.number <= self._risen_at + UNHEALED_STEPS
            if self._unhealed and self._losses.usual > self._unhealed[1] and is_recent:
                yield replace(self._unhealed[0], findings=0)
            else:
                self._unhealed = None
        self._note_update(step)

    def _limit(self, blow: _Blow | None) -> float:
        losses, lowest = self._losses, min(self._levels)
        rise = (self.options.factor - 1) * abs(lowest)
        if blow and (blow.is_huge or blow.is_leap):
            rise /= 4 if blow.is_huge else 2
        noise = 4 * noise_of(losses.recent) if len(losses.recent) > (8 if blow else 2) else 0
        # Near zero a loss can double many times over, and a few hard batches take it back to where it began.
        floor = -math.inf
        if losses.start > 0 and lowest < 0.5 * losses.start:
            floor = losses.start * (1.5 if lowest < 0.1 * losses.start else 0.9)
        if lowest < 0 and blow is None:
            floor = max(floor, losses.start + 1)  # a critic's loss goes back up to zero as its generator learns
        return max(lowest + max(rise, noise, losses.least_rise), floor)

    def _is_raised(self, loss: float) -> bool:
        """After an unheard-of learning rate, what has been learnt is lost well before the loss is back at its start."""
        if self._blow is None or not self._blow.is_unheard_of:
            return False
        losses, level = self._losses, min(list(self._levels)[-RAMP_STEPS // 2 :])
        return loss > level + max(abs(level) / 2, 2 * noise_of(losses.recent), losses.least_rise)

    def _follow_rise(self, step: Step, loss: float) -> Iterator[Finding]:
        if not self._rise:
            self._since, self._blow = step.number, self._blow_before(step, loss)
            self._high_steps = self._raised_steps = 0
            self._is_not_from_update = self._is_early_and_unexplained() and self._is_out_of_reach(step, loss)
        if not (math.isfinite(loss) or self._high_steps or self._takes_nans) and _has_nan_in_batch(step):
            self._blow = None
        is_high, is_raised = not loss <= self._limit(self._blow), self._is_raised(loss)
        if not (self._rise or is_high or is_raised):
            return
        self._raised_steps += is_raised
        self._rise.append(loss)
        self._high_steps += is_high and math.isfinite(loss)
        if self._finding is None and self._has_diverged(loss):
            # A loss that has never come back may only be going on rising.
            is_news = self._since > self._risen_at + CALM_STEPS and (self._unhealed is None or self._blow is not None)
            self._finding = replace(self._describe(step), is_news=is_news)
        if self._finding is not None and (is_high or is_raised):
            self._risen_at = step.number
            yield self._finding
        if len(self._rise) >= 2 * self.options.steps and not self._needs_longer():
            is_chance = self._was_low_by_chance()
            if self._finding is not None and self._finding.severity is None:
                self._unhealed = self._unhealed or (self._finding, self._limit(self._blow))
            # Whatever it has come to is the new usual.
            for each in filter(math.isfinite, self._rise):
                self._losses.add(each)
            if self._finding is not None or is_chance:
                self._levels.clear()
                self._levels.append(self._losses.usual)
            self._rise, self._finding = [], None

    def _is_out_of_reach(self, step: Step, loss: float) -> bool:
        """Of the last update. That takes the norms of all that is trained."""
        number, slope, length = self._last_move
        is_a_part = step.rows("grad").are_shards.any() or any(map(step.subjects.fact_of, _PARTS))
        reach = np.maximum(slope, step.scalars.get(GRAD_NORM, math.nan)) * length
        return bool(
            not is_a_part and number == step.number - 1 and loss - self._losses.recent[-1] > OUT_OF_REACH * reach
        )

    def _needs_longer(self) -> bool:
        """Whether the loss is mostly high, and only its scatter leaves the rise in doubt."""
        may_go_on = len(self._rise) < PATIENCE * self.options.steps and 2 * self._high_steps >= len(self._rise)
        return self._finding is None and may_go_on and self._is_within_scatter()

    def _blow_before(self, step: Step, loss: float) -> _Blow | None:
        """A warm restart may undo what was learnt, but does not throw the loss far past its start in one go."""
        recent = [blow for blow in self._blows if blow.step >= step.number - DELAY_STEPS]
        if not loss <= FAR * abs(self._losses.start):
            recent = [blow for blow in recent if not blow.is_return]
        return min(recent, key=lambda blow: blow.is_return, default=None)

    def _has_diverged(self, loss: float) -> bool:
        if max(self._high_steps, self._raised_steps) >= self.options.steps:
            return not (self._was_low_by_chance() or self._is_within_scatter())
        if self._blow is None:
            return False
        is_far = not loss <= FAR * max(abs(self._losses.start), abs(self._losses.usual))
        if not math.isfinite(loss):
            return (self._blow.is_leap and not self._blow.is_mild) or self._high_steps > 0
        # Without a warm-up, a sound run may throw its loss far up for a step or two.
        if self._blow.is_leap:
            return is_far or self._high_steps >= 2
        return self._high_steps >= 3 and (is_far or self._blow.is_huge)

    def _was_low_by_chance(self) -> bool:
        """The first loss or two, before any noise is known, may be those of easy batches."""
        losses = list(filter(math.isfinite, self._rise))
        if not self._is_early_and_unexplained() or len(losses) < 3:
            return False
        # MoCo's first loss is against a queue of random keys, and each step puts as many real ones in.
        is_filling = 1.1 * median(losses[:2]) < median(losses[-3:]) and max(losses) <= len(losses) * losses[0]
        if self._is_not_from_update and is_filling and self._mishaps.latest is None:
            return True
        lowest = min(self._levels)
        # A few hard examples make most of a trained model's small loss, and a batch may have none.
        scatter = max(4 * noise_of(losses), min(3 * lowest, 0.3) * _is_level(losses))
        return median(losses) - lowest <= min(scatter, 9 * abs(lowest))

    def _is_within_scatter(self) -> bool:
        """A few squared errors make a loss that jumps severalfold by the step, and whose lowest level is mere luck."""
        losses, lowest = [*self._losses.recent, *self._rise], min(self._levels)
        if self._blow is not None or lowest <= 0 or not all(0 < each < math.inf for each in losses):
            return False
        # With a rare class, the loss has two levels: that of batches with an example of it, and that of the others.
        recent = self._losses.recent
        may_come_back = self._high_steps <= 0.75 * len(self._rise)
        if may_come_back and median(self._rise) <= np.quantile(recent, 0.9):
            return True
        changes = np.diff(np.log(losses))
        # A steady climb is no scatter, and a level that rests on few steps is less sure.
        scatter = np.median(abs(changes - np.median(changes))) * (1 + 2 / len(recent))
        doubt = scatter * math.sqrt(1 / len(self._rise) + 1 / len(self._levels))
        over_lowest, over_usual = np.log(median(self._rise) / np.array([lowest, median(self._levels)]))
        return bool(over_lowest < SCATTERS * scatter and over_usual < DOUBTS * doubt)

    def _may_have_begun_empty(self) -> bool:
        """An image without objects has only its background's loss. A fitted model that is ruined looks the same."""
        has_begun_at_nothing = 0 <= min(self._levels) < EMPTY_BATCH * median(self._rise)
        return has_begun_at_nothing and self._is_early_and_unexplained() and _is_level(self._rise)

    def _is_early_and_unexplained(self) -> bool:
        return self._blow is None and len(self._losses.recent) <= 2

    def _note_update(self, step: Step) -> None:
        ratio, rate = step.scalars.get(UPDATE_RATIO, math.nan), step.rates.get(RATE, math.nan)
        if step.is_skipped:
            return
        length = ratio * step.scalars.get(WEIGHT_NORM, math.nan)
        self._last_move = step.number, step.scalars.get(GRAD_NORM, math.nan), length
        is_settled = len(self._updates) >= 3
        is_leap = ratio >= 1 or (is_settled and ratio >= max(SMALL_UPDATE, LEAP * median(self._updates)))
        size = f"the update of step {step.number} was {figure(100 * ratio)}% of the weights' norm"
        highest = self._highest_rates
        known = self._known_rate() if ratio >= LARGE_UPDATE / 2 and len(highest) > 3 else math.inf
        is_unheard_of = rate >= LEAP * known > 0
        # A later group's rate often leaps on purpose, as when it is unfrozen.
        suspects = step.rates if is_leap else {RATE: rate}
        tag = next((tag for tag, each in suspects.items() if each >= LEAP * self._rates.get(tag, 0) > 0), None)
        is_return = ratio < LARGE_UPDATE and all(each <= 1.1 * self._peaks[tag] for tag, each in step.rates.items())
        if tag is not None and len(self._losses.recent) > 3 and not ratio < SMALL_UPDATE:
            which = "the learning rate" + (f" {tag}" if tag != RATE else "")
            leap = f"{which} leapt from {figure(self._rates[tag])} to {figure(step.rates[tag])} in step {step.number}"
            self._blows.append(_Blow(step.number, leap, True, ratio >= HUGE_UPDATE, is_unheard_of, False, is_return))
        elif is_unheard_of:
            climb = f"the learning rate climbed from {figure(known)} to {figure(rate)} by step {step.number}"
            self._blows.append(_Blow(step.number, climb, is_leap, ratio >= HUGE_UPDATE, True))
        elif is_leap or ratio >= LARGE_UPDATE:
            if rates := set(filter(math.isfinite, step.rates.values())):
                size += f", at a learning rate of {'up to ' if len(rates) > 1 else ''}{figure(max(rates))}"
            is_return &= any(each.is_return and each.step >= step.number - DELAY_STEPS for each in self._blows)
            is_mild = ratio < LARGE_UPDATE
            blow = _Blow(step.number, size, is_leap, ratio >= HUGE_UPDATE, False, is_mild, is_return)
            if underflow := underflowed_moment(step):
                blow = replace(blow, in_words=f"{size}: {underflow.in_words}", advice=underflow.advice)
            self._blows.append(blow)
        if ratio > 0 and math.isfinite(ratio):
            self._updates.append(ratio)
        self._rates |= step.rates
        self._peaks.update({tag: each for tag, each in step.rates.items() if each > self._peaks[tag]})
        if math.isfinite(rate):
            highest.append(max(rate, highest[-1] if highest else 0))

    def _known_rate(self) -> float:
        """The earliest recent high that stood for a while, or else the latest."""
        highs = list(self._highest_rates)
        return next(
            (high for high, later in zip(highs, highs[PLATEAU_STEPS:], strict=False) if high == later), highs[-1]
        )

    def _describe(self, step: Step) -> Finding:
        worst = max(self._rise, key=lambda loss: math.inf if math.isnan(loss) else loss)
        since = self._since if self._blow is None else self._blow.step
        message = f"the loss has diverged, from about {figure(min(self._levels))} to {figure(worst)}"
        mishap = self._mishaps.latest
        mishap = mishap if mishap and mishap.step >= since - DELAY_STEPS else None
        message += f", after {cause.in_words}." if (cause := mishap or self._blow) else "."
        if grown := _grew_first(step, since):
            message += f" The first to grow: {', '.join(grown)}."
        evidence = [f"the loss from step {self._since} on: {', '.join(map(figure, self._rise))}"]
        advice = cause.advice if cause else None
        if not cause and step.frame.portions:
            advice = f"If other ranks' losses have not risen, look at this rank's data. Otherwise: {self.advice}"
        finding = Finding(message, "scalar", LOSS, since, Phase.UPDATE, evidence=evidence, advice=advice)
        if mishap or not self._may_have_begun_empty():
            return finding
        message += " Or the first batch had no labels, and nothing is wrong."
        return replace(finding, message=message, severity="note")


def _has_nan_in_batch(step: Step) -> bool:
    rows = step.rows("input")
    return bool(rows) and any(is_models_input(rows, row) for row in np.flatnonzero(rows.moments.nans).tolist())


def _is_level(losses: list[float]) -> bool:
    return median(losses[-3:]) <= 1.5 * median(losses[:3])


def _grew_first(step: Step, since: int) -> list[str]:
    """Of the outputs that were first to triple, those that grew most."""
    rows = step.rows("activation")
    steps, sizes = step.past.activations(rows.ids)
    before = max(int(np.searchsorted(steps, since, "right")) - 1, 0)
    if not (len(rows) and steps):
        return []
    for growth in np.nan_to_num(np.vstack([sizes[before + 1 :], rows.rms]) / sizes[before], posinf=0):
        if len(grown := np.flatnonzero(growth >= 3)):
            chosen = sorted(grown[np.argsort(-growth[grown])[:3]].tolist())
            return [f"{rows.name(row)} ({figure(growth[row])}-fold)" for row in chosen]
    return []
