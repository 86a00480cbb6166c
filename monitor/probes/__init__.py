"""Probes choose what to measure. Each is built from the config, and subscribes to the loop's events."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from monitor.config import Config
from monitor.probes.activations import ActivationProbe
from monitor.probes.awaited import AwaitedProbe
from monitor.probes.collectives import CollectiveProbe
from monitor.probes.compiled import CompiledProbe
from monitor.probes.cost import CostProbe
from monitor.probes.coverage import CoverageProbe
from monitor.probes.features import FeatureProbe
from monitor.probes.gpu import GpuProbe
from monitor.probes.gradients import GradientProbe
from monitor.probes.histograms import HistogramProbe
from monitor.probes.inputs import InputProbe
from monitor.probes.local_gradients import LocalGradientProbe
from monitor.probes.managed import ManagedProbe
from monitor.probes.memory import MemoryProbe
from monitor.probes.modes import ModeProbe
from monitor.probes.overdue import OverdueProbe
from monitor.probes.overview import OverviewProbe
from monitor.probes.recipe import RecipeProbe
from monitor.probes.replicas import ReplicaProbe
from monitor.probes.running import RunningStatisticsProbe
from monitor.probes.setup import SetupProbe
from monitor.probes.snapshot import SnapshotProbe
from monitor.probes.state import StateProbe
from monitor.probes.system import SystemProbe
from monitor.probes.timing import TimingProbe
from monitor.probes.unregistered import UnregisteredProbe
from monitor.probes.weights import WeightProbe
from monitor.records import Probe
from monitor.registry import Registry

ProbeClass = TypeVar("ProbeClass", bound=Callable[[Config], Probe])

PROBES: Registry[Callable[[Config], Probe]] = Registry(
    "probe", ["config"], methods={"attach": ["target", "recorder", "stack"]}
)


def probe(cls: ProbeClass) -> ProbeClass:
    """Adds a probe to every monitor that is attached from now on."""
    PROBES.add(cls)
    return cls


# Listeners run in this order. Timing comes last, so that a step's time includes the monitor's own.
for _builtin in (
    CostProbe,
    HistogramProbe,
    InputProbe,
    ActivationProbe,
    CompiledProbe,
    CoverageProbe,
    LocalGradientProbe,
    GradientProbe,
    CollectiveProbe,
    WeightProbe,
    StateProbe,
    RunningStatisticsProbe,
    AwaitedProbe,
    ManagedProbe,  # forgets the passes that a script has cleared, before the recipe's probe looks for them
    RecipeProbe,
    SetupProbe,
    UnregisteredProbe,
    SnapshotProbe,
    ModeProbe,
    ReplicaProbe,
    FeatureProbe,
    OverviewProbe,
    OverdueProbe,
    SystemProbe,
    MemoryProbe,
    GpuProbe,
    TimingProbe,
):
    PROBES.add(_builtin)
