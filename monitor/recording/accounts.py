"""The monitor's own time on the training thread, by the config section that it is spent for."""

from __future__ import annotations

from dataclasses import dataclass, field

from monitor.config import Config, ProbeOptions

#: The time that no spacing of probes can save.
FIXED = ""
#: Inputs are measured in the same hooks as activations.
_SECTIONS = {name: name for name in ("activations", "gradients", "weights", "optimizer", "collectives", "histograms")}
_SECTIONS["inputs"] = "activations"


@dataclass(slots=True)
class Account:
    seconds: float = 0.0
    #: What `max_overhead` has multiplied the section's `every` by.
    spacing: int = 1
    kinds: set[str] = field(default_factory=set)


def section_of(options: ProbeOptions | None, config: Config) -> str:
    # Slow features have a copy of their section, with another `every`.
    if isinstance(options, type(config.features)):
        return "features"
    return next((section for key, section in _SECTIONS.items() if getattr(config, key) is options), FIXED)
