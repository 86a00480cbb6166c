"""Rules turn measurements into alerts. A file holds one family of faults. None needs torch."""

# Importing a family adds its rules.
from monitor.rules import (  # noqa: F401
    architecture,
    data,
    divergence,
    flow,
    hangs,
    lockstep,
    nonfinite,
    overflow,
    rates,
    recipe,
    replicas,
    resources,
    resumes,
    spikes,
    thresholds,
    updates,
    waiting,
)
from monitor.rules.base import RULES, Finding, Options, Rule, rule
from monitor.rules.causes import Diagnosis, diagnose, in_order
from monitor.rules.judge import Judge

__all__ = ["RULES", "Diagnosis", "Finding", "Judge", "Options", "Rule", "diagnose", "in_order", "rule"]
