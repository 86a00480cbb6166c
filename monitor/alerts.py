"""What a rule has found, as users, sinks and the store see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any, Literal

from pydantic import TypeAdapter

from monitor.ranges import format_ranges
from monitor.wording import plural

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

#: So many steps before an alert, and after it, are stored whole and never thinned.
STEPS_AROUND = 10


class Phase(IntEnum):
    """The parts of a step, in the order in which a fault can pass through them."""

    SETUP = 0
    INPUT = 1
    FORWARD = 2
    #: In the forward pass, but after another rank has sent the fault over.
    RECEIVED = 3
    LOSS = 4
    BACKWARD = 5
    LOCAL_GRADIENT = 6
    GRADIENT = 7
    APPLIED_GRADIENT = 8
    UPDATE = 9
    AFTER = 10


@dataclass(frozen=True)
class Alert:
    """One fault in one place. Its repeats are folded in."""

    rule: str
    severity: Severity
    #: When it was raised.
    step: int
    ranks: tuple[int, ...]
    #: The kind and name of a row, or `scalar` and a tag. Empty if the fault has no one place.
    kind: str
    name: str
    message: str
    advice: str
    #: The first step with evidence of it, and the last.
    since: int = 0
    last_step: int = 0
    #: How many rows and steps showed it.
    findings: int = 1
    evidence: tuple[str, ...] = ()
    #: Where in step `since` it began: the phase, and the position in the order of execution.
    phase: int = Phase.AFTER
    position: int = 0
    #: The `explains` of a user's rule, which the process that reads the run may lack.
    explains: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"step {self.step}, {ranks_in_words(self.ranks)}: {self.message}"

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """Stays the same as repeats and other ranks are folded in."""
        return self.rule, self.kind, self.name, self.step

    @property
    def headline(self) -> str:
        return f"{self.severity}: {self.rule} at {self}"

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"ranks": list(self.ranks), "evidence": list(self.evidence), "phase": int(self.phase)}
        del fields["explains"]
        return fields | {"explains": list(self.explains)} if self.explains else fields

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> Alert:
        """Raises `ValueError` if it is damaged."""
        return _ALERTS.validate_python(given)


_ALERTS = TypeAdapter(Alert)


class TrainingStopped(RuntimeError):
    """Raised into training between steps or passes, and only if the config's `alerts.stop_on` asks for it."""

    def __init__(self, alert: Alert) -> None:
        super().__init__(alert)
        self.alert = alert

    def __str__(self) -> str:
        return f"alerts.stop_on: {self.alert.rule} at {self.alert}"


def ranks_in_words(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0-2,5`."""
    listed = format_ranges(sorted(ranks))
    if len(listed) > 60:
        listed = f"{listed[:60].rpartition(',')[0]},... ({len(ranks):,} in all)"
    return f"{plural('rank', len(ranks))} {listed}"
