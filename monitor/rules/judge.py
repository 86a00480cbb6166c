"""Runs the rules, and folds their findings into alerts. The same code serves a live run and a stored one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np

from monitor.alerts import Alert
from monitor.heartbeat import Heartbeat
from monitor.records import Frame
from monitor.registry import is_built_in
from monitor.rules.base import CHECKS, RULES, Finding, Options, Rule, checked_severity
from monitor.rules.job import JobSteps
from monitor.rules.step import Past

#: A fault that returns within this many steps is the same alert.
FOLD_STEPS = 1000
#: Beyond this, a rule's findings all fold into its latest alert of the same severity. News may raise as many again.
MAX_ALERTS_OF_A_RULE = 50
_OF_OVERDUE_STEPS = "nonfinite", "skipped_steps"

OnFailure = Callable[[str, Exception], None]


class Judge:
    """Each method returns the alerts that are new. A rule that fails is reported, and stops no other."""

    def __init__(self, options: Mapping[str, Options], on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._rules: dict[str, Rule] = {}
        self._past = Past()
        self._last_step = -1
        self._alerts: list[Alert] = []
        #: Positions among the alerts: of the latest in each place, and of the latest of each rule and severity.
        self._latest: dict[tuple[object, ...], int] = {}
        self._latest_of_family: dict[tuple[str, str], int] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        #: By position, for those into which repeats have been folded: each as it was last taken.
        self._changed: dict[int, Alert] = {}
        #: By identity, for the alerts that have other than `FOLD_STEPS`.
        self._fold_steps: dict[object, int] = {}
        self.reconfigure(options)

    def reconfigure(self, options: Mapping[str, Options]) -> None:
        """A rule whose options stay the same keeps what it has learnt. What another finds is news."""
        self._past.forget_a_lone_head(self._last_step)
        kept = {name: each for name, each in self._rules.items() if each.options == options.get(name)}
        self._rules = {}
        self._latest = {key: index for key, index in self._latest.items() if key[0] in kept}
        for name in (name for name, each in options.items() if each.enabled):
            try:
                self._rules[name] = kept.get(name) or RULES[name](options[name])
            except Exception as error:
                self._on_failure(f"the rule {name}", error)
        self._by_method = {
            method: {name: each for name, each in self._rules.items() if each.has(method)} for method in CHECKS
        }

    @property
    def alerts(self) -> list[Alert]:
        return list(self._alerts)

    def has(self, rule: str) -> bool:
        return rule in self._rules

    def fold_only_within(self, alert: Alert, steps: int) -> None:
        """If its fault returns after a longer break, that is another alert."""
        self._fold_steps[alert.identity] = min(steps, FOLD_STEPS)

    def has_outgrown_any(self) -> bool:
        """Whether an alert has gone on for more than `most_lag` since it was last taken."""
        return any(self._alerts[at].last_step > old.last_step + most_lag(old) for at, old in self._changed.items())

    def take_changed(self) -> list[Alert]:
        """The alerts into which repeats have been folded since the last call."""
        changed, self._changed = self._changed, {}
        return [self._alerts[index] for index in sorted(changed)]

    @np.errstate(all="ignore")
    def check(self, frame: Frame, rank: int) -> list[Alert]:
        rules = self._by_method["check"]
        if frame.step == self._last_step:
            # Only what was logged late. To most rules this would look like a step in which nothing ran.
            rules = {name: each for name, each in rules.items() if name == "threshold"}
        if not rules:
            return []
        self._last_step, step = frame.step, self._past.begin(frame)
        new = self._run(rules, "check", step, frame.step, (rank,))
        self._past.end(step)
        return new

    def check_open(self, frame: Frame, rank: int) -> list[Alert]:
        """For a step that is overdue. Copies of the rules see it, as they are to see each step only once."""
        rules = {name: deepcopy(each) for name, each in self._rules.items() if name in _OF_OVERDUE_STEPS}
        return self._run(rules, "check", self._past.aside(frame), frame.step, (rank,))

    def check_job(self, steps: JobSteps) -> list[Alert]:
        return self._run(self._by_method["check_job"], "check_job", steps, int(steps.steps[0]), ())

    def check_heartbeats(self, beats: Sequence[Heartbeat]) -> list[Alert]:
        if not (beats := [beat for beat in beats if not beat.has_retired]):
            return []
        step = max(beat.step for beat in beats)
        return self._run(self._by_method["check_heartbeats"], "check_heartbeats", beats, step, ())

    @np.errstate(all="ignore")
    def _run(
        self, rules: Mapping[str, Rule], method: str, subject: object, step: int, ranks: Sequence[int]
    ) -> list[Alert]:
        before = len(self._alerts)
        for name, rule in rules.items():
            try:
                for finding in getattr(rule, method)(subject) or ():
                    if rule.heeds(str(finding.name)):
                        self._fold(_as_alert(name, rule, finding, step, ranks), finding.is_news)
            except Exception as error:
                self._on_failure(f"the rule {name}", error)
        return self._alerts[before:]

    def _fold(self, alert: Alert, is_news: bool) -> None:
        key = alert.rule, alert.severity, alert.kind, alert.name, alert.ranks
        index = self._latest.get(key)
        if index is None or not self._is_repeat(alert, self._alerts[index], is_news):
            if self._counts[family := key[:2]] < MAX_ALERTS_OF_A_RULE * (2 if is_news else 1):
                self._counts[family] += 1
                self._latest[key] = self._latest_of_family[family] = len(self._alerts)
                self._alerts.append(alert)
                return
            index = self._latest_of_family[family]
        known = self._alerts[index]
        last_step = max(known.last_step, alert.last_step)
        self._alerts[index] = replace(known, last_step=last_step, findings=known.findings + alert.findings)
        self._changed.setdefault(index, known)

    def _is_repeat(self, alert: Alert, known: Alert, is_news: bool) -> bool:
        is_near = alert.step <= known.last_step + self._fold_steps.get(known.identity, FOLD_STEPS)
        return is_near and not (is_news and alert.since > known.step)


def most_lag(stored: Alert) -> int:
    """By how many steps an alert may have outlasted its stored state, in a job that is running or was killed."""
    return 10 + (stored.last_step - stored.step) // 10


def _as_alert(name: str, rule: Rule, finding: Finding, step: int, ranks: Sequence[int]) -> Alert:
    step = int(step if finding.step is None else finding.step)
    return Alert(
        rule=name,
        severity=checked_severity(rule.options.severity or finding.severity or rule.severity),
        step=step,
        ranks=tuple(sorted(map(int, finding.ranks if len(finding.ranks) else ranks))),
        kind=str(finding.kind),
        name=str(finding.name),
        message=str(finding.message),
        advice=str(finding.advice or rule.advice),
        since=step if finding.since is None else int(finding.since),
        last_step=step if finding.last_step is None else int(finding.last_step),
        findings=int(finding.findings),
        evidence=tuple(map(str, finding.evidence)),
        phase=int(finding.phase),
        position=int(finding.position),
        explains=() if is_built_in(type(rule)) else tuple(sorted(rule.explains)),
    )
