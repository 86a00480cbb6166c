"""What a rule is, and what it yields."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from monitor.alerts import SEVERITIES, Phase, Severity
from monitor.fields import Count, Globs
from monitor.patterns import row_pattern
from monitor.registry import Registry
from monitor.wording import first_few, quoted

if TYPE_CHECKING:
    from monitor.heartbeat import Heartbeat
    from monitor.rules.job import JobSteps
    from monitor.rules.step import Step
    from monitor.stats.moments import Indices

Steps = Count

MAX_LISTED = 12
#: What goes wrong once a model's numbers have gone wrong.
NUMERICAL_FAULTS = frozenset(
    {
        "anomaly", "attention_logits", "dead_layer", "divergence", "lost_update", "near_overflow", "no_gradient",
        "nonfinite", "rank_outlier", "replica_drift", "router_collapse", "skipped_steps", "spike", "stale_moment",
        "threshold", "vanishing_gradient",
    }
)  # fmt: skip


@dataclass(frozen=True)
class Finding:
    """One sighting of a fault. Those with the same kind and name fold into one alert."""

    message: str
    kind: str = ""
    name: str = ""
    #: The first step with evidence, if that is earlier than the step being checked.
    since: int | None = None
    phase: Phase = Phase.AFTER
    position: int = 0
    #: How many rows show it.
    findings: int = 1
    evidence: Sequence[str] = ()
    #: In place of the rule's own.
    advice: str | None = None
    severity: Severity | None = None
    #: Rules over a whole job give these.
    step: int | None = None
    last_step: int | None = None
    ranks: Sequence[int] = field(default=())
    #: It is graver than the earlier ones, and gets an alert of its own unless it follows straight on from one.
    is_news: bool = False


class Options(BaseModel):
    """A rule's settings: what the config has under `alerts.<rule>`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    enabled: bool = True
    severity: Annotated[Severity | None, BeforeValidator(lambda word: word and str(word).strip().lower())] = None
    """In place of the rule's own."""
    exclude: Globs = ()
    """Globs over names to say nothing about."""


class Rule:
    """Override one or more of the `check` methods. One object sees a run's steps in order, so it can keep state."""

    Options: ClassVar[type[Options]] = Options
    severity: ClassVar[Severity] = "warning"
    advice: ClassVar[str] = ""
    #: The rules whose alerts may be effects of this one's.
    explains: ClassVar[frozenset[str]] = frozenset()
    #: Those that are its effects only if they begin within two steps of it.
    explains_at_once: ClassVar[frozenset[str]] = frozenset()
    #: Of two faults that begin in the same phase of a step, the lower number is the cause.
    precedence: ClassVar[int] = 5
    #: Which fault is the verdict if neither explains the other: the lowest number, and then the earliest.
    urgency: ClassVar[int] = 2
    #: The config's switches without which it finds nothing: each a probe, `probe.option`, or `probe or probe`.
    needs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self, step: Step) -> Iterable[Finding]:
        """One step of one rank, on that rank's writer thread."""
        return ()

    def check_job(self, steps: JobSteps) -> Iterable[Finding]:
        """The signals of all ranks over some steps, in whichever process reads the run."""
        return ()

    def check_heartbeats(self, beats: Sequence[Heartbeat]) -> Iterable[Finding]:
        """The last sign of life of each rank."""
        return ()

    def heeds(self, name: str) -> bool:
        """False if `exclude` names it. A rule that speaks of several at once leaves those out first."""
        return not (self.options.exclude and row_pattern(self.options.exclude).match(name))

    @classmethod
    def has(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Rule, method)


def heeded(rule: Rule, found: Indices, name_of: Callable[[int], str]) -> Indices:
    return found[[rule.heeds(name_of(each)) for each in found.tolist()]] if rule.options.exclude else found


RuleClass = TypeVar("RuleClass", bound=type[Rule])

#: The methods that a rule may override, and what each is called with.
CHECKS = {"check": ["step"], "check_job": ["steps"], "check_heartbeats": ["beats"]}
RULES: Registry[type[Rule]] = Registry("rule", ["options"], methods=CHECKS)
#: Keys under `alerts` that are not rules, and words that `stop_on` takes.
RESERVED = ("webhook", "callback", "stop_on", "thresholds", "enabled", "error", "warning", "note")


def rule(cls: RuleClass) -> RuleClass:
    """Adds a rule, under the class's name in snake case, to every monitor that is made from now on."""
    if not (isinstance(cls, type) and issubclass(cls, Rule)):
        raise TypeError("A rule should be a subclass of monitor.Rule.")
    if not any(map(cls.has, CHECKS)):
        raise TypeError(f"A rule needs the method {cls.__name__}.check(self, step).")
    if not (isinstance(cls.Options, type) and issubclass(cls.Options, Options)):
        raise TypeError(f"{cls.__name__}.Options should be a subclass of Rule.Options.")
    checked_severity(cls.severity)
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
    if name in RESERVED:
        raise ValueError(f'"{name}" already has a meaning under alerts. Rename the rule.')
    RULES.add(cls, name)
    return cls


def checked_severity(word: Severity) -> Severity:
    if word not in SEVERITIES:
        raise ValueError(f'A severity should be "error", "warning" or "note", not {quoted(word)}.')
    return word


def figure(value: float) -> str:
    """Three significant digits, without an exponent for everyday sizes."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def and_others(names: Sequence[str]) -> str:
    """`a`, `a and b`, or `a and 4 others`."""
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1:,} others"


def listed(label: str, names: Sequence[str]) -> list[str]:
    """A line of evidence, if the message could not name them all."""
    return [f"{label}: {first_few(names, MAX_LISTED)}"] if len(names) > 2 else []


def reads_heartbeats(name: str) -> bool:
    """False for a rule that this process lacks."""
    return name in RULES and RULES[name].has("check_heartbeats")
