"""Tells a fault that a pipeline's stage has only been passed from one that it has made."""

from __future__ import annotations

import numpy as np

from monitor.alerts import Phase
from monitor.records import ROOT, is_within
from monitor.rules.history import Mask
from monitor.rules.step import Step
from monitor.stats.moments import Indices
from monitor.tags import LOSS

#: After all that the sender can have found in its own backward pass, even from its parameters alone.
HANDED_BACK = Phase.APPLIED_GRADIENT
FROM_ANOTHER_RANK = "Look at the rank that sent it. `trainermon diagnose` compares the ranks."


def came_by_message(step: Step, is_faulty: Mask, onset: int) -> bool:
    """Whether one of the `comm` rows that `is_faulty` marks was received from another rank before `onset`."""
    return bool((is_faulty & _are_received(step) & (step.rows("comm").onsets < onset)).any())


def gradients_handed_in(step: Step, name: str) -> Indices:
    """The ids of the `activation_grad` rows at which another stage's gradient enters on its way to this module."""
    rows = step.rows("activation_grad")
    if not (len(rows) and _are_received(step).any()):
        return rows.ids[:0]
    # Each chunk's backward begins at its root. On the rank with the loss, the first of them is the loss's own.
    roots = [row for row in range(len(rows)) if rows.subject(row).endswith(ROOT)]
    starts = [row for row in roots[1:] if is_within(name, rows.subject(row))]
    return rows.ids[starts if LOSS in step.scalars else [0, *starts]]


def _are_received(step: Step) -> Mask:
    rows = step.rows("comm")
    return np.array([rows.name(row).startswith("recv/") for row in range(len(rows))], bool)
