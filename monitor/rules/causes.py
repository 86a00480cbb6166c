"""Orders alerts from cause to effect, and picks the verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from monitor.alerts import SEVERITIES, Alert
from monitor.rules.base import NUMERICAL_FAULTS, RULES, Rule
from monitor.rules.judge import FOLD_STEPS

#: An effect begins at most this many steps after its cause was last seen.
REACH_STEPS = 20
#: One that follows at once begins within so many.
PROMPT_STEPS = 2
#: Rules about time see a slow rank and its stalled loader begin up to this many steps apart, in either order.
TIMING_SLACK_STEPS = 30
#: The only notes that are a verdict. The others tell of something that is no fault.
_VERDICT_NOTES = "repeated_batch", "data_reset", "resume_mismatch"
_HARMLESS_BEFORE_ERROR = "nonfinite", "warning", "error"
#: Their repeats are separate events, though they fold into one alert. It names the first, so only that one explains.
_EVENTS = "spike", "stale_moment", "nonfinite", "rank_outlier"
#: A model can train on like this for good. An error that comes much later has some other cause.
_STATES = "eval_mode", "dead_layer", "router_collapse"
#: Errors that leave no harm behind once they have ended.
_PASSING = "nonfinite", "skipped_steps", "stale_gradient", "divergence", "threshold"
_PLAIN_WARNING = SEVERITIES.index("warning"), Rule.urgency
#: A sound loss scaler may skip so many steps in a row.
USUAL_SKIPS = 3


@dataclass(frozen=True)
class Diagnosis:
    verdict: Alert | None
    #: What follows from the verdict, and what does not.
    effects: list[Alert]
    others: list[Alert]

    @property
    def later_findings(self) -> int:
        return 0 if self.verdict is None else sum(each.findings for each in [self.verdict, *self.effects]) - 1


def in_order(alerts: Iterable[Alert]) -> list[Alert]:
    """By when each began. What several ranks found in the same place and step becomes one alert."""
    joined: dict[tuple[object, ...], list[Alert]] = {}
    for alert in sorted(alerts, key=_onset):
        joined.setdefault((alert.identity, alert.severity, alert.phase), []).append(alert)
    return [
        replace(
            same[0],
            ranks=tuple(sorted({rank for each in same for rank in each.ranks})),
            last_step=max(each.last_step for each in same),
            findings=sum(each.findings for each in same),
        )
        for same in joined.values()
    ]


def diagnose(alerts: Sequence[Alert]) -> Diagnosis:
    """Starts from the gravest alert, and goes back from effect to cause. `alerts` are `in_order`."""
    faults = [each for each in alerts if each.severity != "note" or each.rule in _VERDICT_NOTES]
    if not faults:
        return Diagnosis(None, [], list(alerts))
    verdict = min(
        _standing(faults), key=lambda each: (each.severity == "note", _gravity(each), _onset(each)), default=faults[0]
    )
    chain = [verdict]
    while cause := next((each for each in faults if each not in chain and _explains(each, verdict)), None):
        chain.append(verdict := cause)
    family = [verdict]
    rest = [each for each in alerts if each is not verdict]
    for cause in family:
        family += (effects := [each for each in rest if _explains(cause, each)])
        rest = [each for each in rest if each not in effects] if effects else rest
    return Diagnosis(verdict, sorted(family[1:], key=_onset), rest)


def most_pressing(alerts: Sequence[Alert], count: int) -> list[Alert]:
    """Of a list that is too long, the gravest and then the latest, in their order."""
    ranked = sorted(range(len(alerts)), key=lambda at: (SEVERITIES.index(alerts[at].severity), -alerts[at].last_step))
    return [alerts[at] for at in sorted(ranked[:count])]


def _rule_of(alert: Alert) -> type[Rule]:
    """A user's rule may be unknown to the process that reads the run."""
    return RULES[alert.rule] if alert.rule in RULES else Rule  # noqa: SIM401


def _onset(alert: Alert) -> tuple[int, ...]:
    return alert.since, alert.phase, _rule_of(alert).precedence, alert.position, alert.step, *alert.ranks


def _gravity(alert: Alert) -> tuple[int, int]:
    urgency = _rule_of(alert).urgency
    return SEVERITIES.index(alert.severity), urgency


def _explains(cause: Alert, effect: Alert) -> bool:
    is_prompt = effect.rule in _rule_of(cause).explains_at_once and effect.since <= cause.since + PROMPT_STEPS
    if not (is_prompt or effect.rule in (cause.explains or _rule_of(cause).explains)) or cause.severity == "note":
        return False
    if (cause.rule, cause.severity, effect.severity) == _HARMLESS_BEFORE_ERROR and effect.rule in NUMERICAL_FAULTS:
        return False  # it has harmed no number, though a script may give up over it
    if cause.rule == "straggler":
        return effect.ranks == cause.ranks and abs(effect.since - cause.since) <= TIMING_SLACK_STEPS
    if (effect.rule, effect.kind) == ("nonfinite", "input") and cause.rule != "nonfinite":
        return False  # it came with the batch
    if (cause.rule, effect.rule) == ("nonfinite", "skipped_steps") and 0 <= cause.since - effect.since <= USUAL_SKIPS:
        return True
    return _onset(cause)[:4] < _onset(effect)[:4] and effect.since <= _last_step_in_reach(cause, effect)


def _last_step_in_reach(cause: Alert, effect: Alert) -> int:
    of_first, of_last = _end_of_first(cause) + REACH_STEPS, cause.last_step + REACH_STEPS
    if cause.rule in _STATES:
        return of_first if effect.severity == "error" or effect.rule in _EVENTS else of_last
    if cause.rule not in _EVENTS or _has_recurred_up_to(cause, effect):
        return of_last
    # A script that gives up over a NaN does so at once.
    return of_first if effect.rule in NUMERICAL_FAULTS else max(of_first, cause.last_step + PROMPT_STEPS)


def _end_of_first(alert: Alert) -> int:
    """Where its first occurrence is taken to have ended."""
    return min(alert.last_step, alert.step + REACH_STEPS)


def _has_recurred_up_to(cause: Alert, effect: Alert) -> bool:
    """One layer's spikes may go on until they overflow the next, and one device's faults until one is fatal."""
    if cause.rule == "rank_outlier":
        return not set(cause.ranks).isdisjoint(effect.ranks)
    is_of_a_layer = cause.rule == "spike" and cause.kind not in ("scalar", "input")
    return is_of_a_layer and effect.rule == "nonfinite" and effect.since >= cause.last_step


def _standing(faults: Sequence[Alert]) -> Iterator[Alert]:
    """Without those that the run has survived."""
    errors = [each for each in faults if each.severity == "error"]
    warnings = [each for each in faults if _gravity(each) == _PLAIN_WARNING]
    states = [each for each in warnings if each.rule not in _EVENTS and each.last_step > each.step]
    last_error, last_warning = (max((each.since for each in kind), default=0) for kind in (errors, warnings))
    for alert in faults:
        # Some rules tell of a lasting fault only once, so a single step is no sign of its end.
        has_end = alert.rule in _EVENTS or (alert.severity == "error" and alert.last_step > alert.step)
        is_long_past = alert.last_step + FOLD_STEPS < (last_error if alert.severity == "error" else last_warning)
        is_of_a_batch = alert.rule == "nonfinite" and alert.kind != "running"
        rivals = errors + states if is_of_a_batch else errors if alert.rule in _PASSING else []
        if not ((has_end and is_long_past) or any(_outlasts(each, alert) for each in rivals)):
            yield alert


def _outlasts(later: Alert, alert: Alert) -> bool:
    """It began well after the other, and was seen after its end. A warning has to begin after that end."""
    end = _end_of_first(alert) if later.severity == "error" else alert.last_step
    return later.since > end + REACH_STEPS and later.last_step > alert.last_step
