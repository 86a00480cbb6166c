"""Where in a step something began, given the rows that show it."""

from __future__ import annotations

import numpy as np

from monitor.alerts import Phase
from monitor.records import ROOT, owner_of
from monitor.rules.history import Mask
from monitor.rules.step import Rows, Step

FORWARD_KINDS = ("input", "activation")
PHASES = {
    "input": Phase.INPUT,
    "activation": Phase.FORWARD,
    "activation_grad": Phase.BACKWARD,
    "grad_local": Phase.LOCAL_GRADIENT,
    "grad": Phase.GRADIENT,
    "grad_applied": Phase.APPLIED_GRADIENT,
    "state": Phase.UPDATE,
    "weight": Phase.UPDATE,
}
WHAT = {
    "input": "input",
    "activation": "output",
    "activation_grad": "output's gradient",
    "grad_local": "gradient before reduction",
    "grad": "gradient",
    "grad_applied": "gradient after backward",
}


def is_models_input(rows: Rows, row: int) -> bool:
    return rows.kind(row) == "input" and rows.subject(row).endswith(ROOT)


def maker_in_backward(step: Step, flowing: Mask, first: int, parameters: list[str]) -> int | None:
    """A module that got a sound gradient and gave its own parameters a faulty one has made the fault itself.

    Args:
        flowing: Which `activation_grad` rows show the fault, of which `first` is the earliest.
        parameters: Those whose gradient shows it.
    """
    rows, owners = step.rows("activation_grad"), step.subjects.ids_of([owner_of(name) for name in parameters])
    is_maker = np.isin(rows.subjects, owners) & ~np.isin(rows.subjects, rows.subjects[flowing])
    # A parent's own parameter, such as a table of positions, may be used before the fault as well as after it.
    is_maker &= ~np.isin(rows.subjects, step.subjects.ids_of(ancestors(rows.subject(first))))
    makers = np.flatnonzero(is_maker & (rows.onsets < rows.onsets[first]))
    return int(makers[rows.onsets[makers].argmax()]) if len(makers) else None


def ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [ROOT, f"{parts[0]}.{ROOT}", *(".".join(parts[:end]) for end in range(1, len(parts)))]
