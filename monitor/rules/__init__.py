"""Rules turn measurements into alerts. A file holds one family of faults. NumPy only."""

from monitor.rules import (
    architecture,
    data,
    divergence,
    flow,
    hangs,
    nonfinite,
    rates,
    recipe,
    replicas,
    resources,
    spikes,
    thresholds,
    updates,
    waiting,
)
from monitor.rules.base import RULES, Finding, Options, Rule, rule
from monitor.rules.causes import Diagnosis, diagnose, in_order
from monitor.rules.judge import Judge

#: Importing these has added their rules.
FAMILIES = (
    architecture,
    data,
    divergence,
    flow,
    hangs,
    nonfinite,
    rates,
    recipe,
    replicas,
    resources,
    spikes,
    thresholds,
    updates,
    waiting,
)

__all__ = ["RULES", "Diagnosis", "Finding", "Judge", "Options", "Rule", "diagnose", "in_order", "rule"]
