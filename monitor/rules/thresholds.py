"""Plain limits that the user sets on any tag."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from monitor.alerts import Severity
from monitor.patterns import word_pattern
from monitor.records import KINDS
from monitor.rules import base
from monitor.rules.base import Finding, Rule, Steps, and_others, figure, heeded, listed, rule
from monitor.rules.history import Memory, Streaks
from monitor.rules.origins import PHASES
from monitor.rules.step import Step
from monitor.stats import STATISTICS, Column, compute
from monitor.stats.moments import Indices

_Bound = Annotated[float | None, Field(allow_inf_nan=False)]
#: Steps after which a tag that has matched nothing is reported. A validation loss may be slow to come.
ROW_PATIENCE_STEPS, SCALAR_PATIENCE_STEPS = 100, 10_000
#: Kinds that are given as long as a scalar to turn up: a probe may have a long interval, and a script may begin late.
_LATE = {*PHASES, "update", "comm", "watched", "watched_grad"}
#: The kind of the alert that says so. It is about the config, and never stops training.
REMINDER = "config"


class Limit(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    above: _Bound = None
    below: _Bound = None
    steps: Steps = 1
    """How many values in a row have to be past the limit."""
    severity: Annotated[Severity, BeforeValidator(lambda word: str(word).strip().lower())] = "warning"

    @model_validator(mode="after")
    def _has_a_bound(self) -> Limit:
        if self.above is None and self.below is None:
            raise ValueError("needs above, below or both, such as {above: 10}.")
        if self.above is not None and self.below is not None and self.below > self.above:
            raise ValueError("below is more than above, so every value would raise an alert.")
        return self

    def is_passed(self, values: Column) -> np.typing.NDArray[np.bool_]:
        return (values > (np.inf if self.above is None else self.above)) | (
            values < (-np.inf if self.below is None else self.below)
        )

    def in_words(self, value: float) -> str:
        if np.isnan(value):
            return "NaN, which is within no limit"
        if self.above is not None and value > self.above:
            return f"{figure(value)}, above the limit of {self.above:g}"
        return f"{figure(value)}, below the limit of {self.below:g}"


def row_tag(tag: str) -> tuple[str, str, str] | None:
    """The kind, statistic and glob of a tag such as `grad.norm/blocks.*`. None for a scalar's."""
    match = re.fullmatch(r"(\w+)\.(\w+)/(.+)", tag, re.DOTALL)
    return None if match is None else (match[1], match[2], match[3])


def _spelt_out(tag: str) -> list[str]:
    """With a tag for each kind and statistic that a glob such as `*.norm/head` covers."""
    head, _, name = tag.partition("/")
    heads = [f"{kind}.{statistic}" for kind in KINDS for statistic in STATISTICS] if "." in head else []
    return list(dict.fromkeys([tag, *(f"{each}/{name}" for each in fnmatch.filter(heads, head))]))


def check_tag(tag: str) -> str:
    if (parts := row_tag(tag)) is not None:
        try:
            STATISTICS[parts[1]]
        except LookupError as error:
            raise ValueError(str(error)) from None
    elif "/" not in tag:
        raise ValueError(f'should be a whole tag, such as "overview/{tag}" or "grad.norm/{tag}".')
    return tag


class _Watch:
    def __init__(self, tag: str, limit: Limit) -> None:
        self.limit, self.has_matched = limit, False
        self._parts = row_tag(tag)
        self.patience = ROW_PATIENCE_STEPS if self._parts and self._parts[0] not in _LATE else SCALAR_PATIENCE_STEPS
        glob = tag if self._parts is None else self._parts[2]
        self._matches = word_pattern(glob).match
        self._is_wanted, self._streaks = Memory(-1), Streaks()

    def check(self, step: Step, rule: Rule) -> Iterator[Finding]:
        if self._parts is None:
            tags = list(filter(self._matches, step.scalars))
            values = np.array([step.scalars[tag] for tag in tags], float)
            for row in self._passed(step, step.subjects.ids_of(tags), values).tolist():
                message = f"{tags[row]} is {self.limit.in_words(values[row])}."
                yield Finding(message, "scalar", tags[row], severity=self.limit.severity)
            return
        kind, statistic, _ = self._parts
        if len(rows := step.rows(kind)):
            self.patience = ROW_PATIENCE_STEPS
        if len(new := np.flatnonzero(self._is_wanted[rows.ids] < 0)):
            self._is_wanted[rows.ids[new]] = [bool(self._matches(name)) for name in rows.names(new)]
        wanted = np.flatnonzero(self._is_wanted[rows.ids])
        values = compute(statistic, rows.moments[wanted])
        passed = heeded(rule, self._passed(step, rows.ids[wanted], values), lambda at: rows.name(int(wanted[at])))
        if len(passed):
            names = rows.names(wanted[passed])
            message = f"{kind}.{statistic} of {and_others(names)} is {self.limit.in_words(values[passed[0]])}."
            yield Finding(
                message,
                kind,
                names[0],
                phase=PHASES.get(kind, Finding.phase),
                findings=len(names),
                evidence=listed("past the limit", names),
                severity=self.limit.severity,
            )

    def _passed(self, step: Step, ids: Indices, values: Column) -> Indices:
        self.has_matched |= bool(len(ids))
        # A row's statistic is NaN where it has no values, and a norm in the steps that a loss scaler skips.
        is_passed = self.limit.is_passed(values) | (np.isnan(values) & (self._parts is None and not step.is_skipped))
        return self._streaks.update(ids, is_passed, step.number, self.limit.steps)


@rule
class Threshold(Rule):
    class Options(base.Options):
        limits: dict[str, Limit] = Field(default_factory=dict)
        """Joined by what the config has under `alerts.thresholds`."""

    advice = "This limit is your own, under alerts.thresholds."
    precedence = 9

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._watches = {tag: [_Watch(each, its) for each in _spelt_out(tag)] for tag, its in options.limits.items()}
        self._reported: set[str] = set()
        self._steps = 0

    def check(self, step: Step) -> Iterator[Finding]:
        self._steps += 1
        for tag, watches in self._watches.items():
            for watch in watches:
                yield from watch.check(step, self)
            is_due = self._steps >= max(each.patience for each in watches[1:] or watches) and tag not in self._reported
            if is_due and not any(each.has_matched for each in watches):
                self._reported.add(tag)
                message = f"the threshold on {tag} has matched no tag so far, so it guards nothing."
                advice = "Check the tag against those in TensorBoard."
                yield Finding(message, REMINDER, tag, advice=advice, severity="note")


@rule
class Anomaly(Rule):
    """Passes on the signals `anomaly/<check>/<statistic>/<table>/<name>` of checks that a config has brought along."""

    advice = "This check is your own, under the config's `alert`. Raise its threshold if the value is healthy."
    precedence = 9

    def check(self, step: Step) -> Iterator[Finding]:
        for signal, value in step.named_signals("anomaly").items():
            check, statistic, table, name = signal.split("/", 3)
            advice = None if np.isfinite(value) else "Look for the alert of `nonfinite`, which tells where it began."
            yield Finding(
                f"{check}: the {statistic} of {name} in {table} is {figure(value)}.", table, name, advice=advice
            )
