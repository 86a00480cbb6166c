"""Which switch of a config turns on each kind of tensor, and each rule's evidence.

A switch is a probe, `probe.option`, or `one or another`. A config is given as a mapping, so a stored one serves too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from monitor.rules import RULES

SWITCH_OF_KIND = {
    "activation": "activations",
    "activation_grad": "activations.gradients",
    "input": "inputs or activations",
    "input_grad": "inputs.gradients",
    "grad": "gradients",
    "weight": "weights",
    "state": "optimizer",
}


def probe_behind(switch: str, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of the first probe that has it on. They are empty for a user's own probe, which has no switch."""
    for alternative in switch.split(" or "):
        probe, _, option = alternative.partition(".")
        options = dict(config[probe]) if isinstance(config.get(probe), Mapping) else {}
        if options.get("enabled", True) and options.get(option, True):
            return options
    return None


def every_of(kind: str, config: Mapping[str, Any]) -> int:
    """How often tensors of that kind are measured."""
    every: int = (probe_behind(SWITCH_OF_KIND.get(kind, ""), config) or {}).get("every") or config["every"]
    return every


def blind_rules(names: Iterable[str], config: Mapping[str, Any]) -> dict[str, str]:
    """Those that can find nothing, each with the switches that it lacks."""
    lacking = {name: [each for each in RULES[name].needs if probe_behind(each, config) is None] for name in names}
    return {name: " and ".join(switches) for name, switches in lacking.items() if switches}
