"""A training monitor for PyTorch: `TrainerMon(config).monitor(model, optimizer)`.

Names load on first use, so that reading a run, or TensorBoard starting up, never imports torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from monitor.alerts import Alert, TrainingStopped
    from monitor.analysis.run import Run, open_run
    from monitor.comm_debug import CommDebugMode
    from monitor.config import Config, ConfigError
    from monitor.memory.errors import EstimateError
    from monitor.memory.estimate import estimate_memory
    from monitor.memory.experts import MixtureOfExperts
    from monitor.memory.hooks import MemEvalHook, hook_runner
    from monitor.memory.plans import Plan
    from monitor.memory.results import MemoryEstimate
    from monitor.msprobe.debugger import PrecisionDebugger, seed_all
    from monitor.msprobe.v2 import TrainerMonitorV2
    from monitor.probes import probe
    from monitor.records import Frame, Key
    from monitor.rules import Finding, Rule, rule
    from monitor.sinks import sink
    from monitor.stats import Moments, statistic
    from monitor.store import IncompleteWarning, RunError
    from monitor.tracing import traced
    from monitor.tracker import ModuleTracker
    from monitor.trainer import TrainerMon

_HOMES = {
    "Alert": "alerts",
    "CommDebugMode": "comm_debug",
    "Config": "config",
    "ConfigError": "config",
    "EstimateError": "memory.errors",
    "Finding": "rules",
    "Frame": "records",
    "IncompleteWarning": "store",
    "Key": "records",
    "MemEvalHook": "memory.hooks",
    "MemoryEstimate": "memory.results",
    "MixtureOfExperts": "memory.experts",
    "ModuleTracker": "tracker",
    "Moments": "stats",
    "Plan": "memory.plans",
    "PrecisionDebugger": "msprobe.debugger",
    "Rule": "rules",
    "Run": "analysis.run",
    "RunError": "store",
    "TrainerMon": "trainer",
    "TrainerMonitorV2": "msprobe.v2",
    "TrainingStopped": "alerts",
    "estimate_memory": "memory.estimate",
    "hook_runner": "memory.hooks",
    "open_run": "analysis.run",
    "probe": "probes",
    "rule": "rules",
    "seed_all": "msprobe.debugger",
    "sink": "sinks",
    "statistic": "stats",
    "traced": "tracing",
}

__all__ = [
    "Alert",
    "CommDebugMode",
    "Config",
    "ConfigError",
    "EstimateError",
    "Finding",
    "Frame",
    "IncompleteWarning",
    "Key",
    "MemEvalHook",
    "MemoryEstimate",
    "MixtureOfExperts",
    "ModuleTracker",
    "Moments",
    "Plan",
    "PrecisionDebugger",
    "Rule",
    "Run",
    "RunError",
    "TrainerMon",
    "TrainerMonitorV2",
    "TrainingStopped",
    "estimate_memory",
    "hook_runner",
    "open_run",
    "probe",
    "rule",
    "seed_all",
    "sink",
    "statistic",
    "traced",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
