"""msprobe's two rules, on the statistics of a stored run, so that both monitors judge the very same training."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from monitor import Run

#: Of `AnomalyTurbulence`, from low to high. The first is that of the example in its own source.
THRESHOLDS = 0.5, 2, 10, 100, 1000
#: What it records, by the order of its analyser's phases: parameters, forward, backward, optimizer.
PHASES = {"weight": 0, "input": 1, "activation": 1, "activation_grad": 2, "grad_local": 2, "grad": 2, "state": 3}
#: The phases that a user may turn on. It ranks a weight before the forward pass that has spoilt it.
SWITCHES = {"all": (0, 1, 2, 3), "activations and gradients": (1, 2)}
HISTORY_WEIGHT = 0.99


class Anomaly(NamedTuple):
    step: int
    phase: int
    position: int
    name: str
    #: The highest at which it is one.
    threshold: float


class Setting(NamedTuple):
    switches: str
    threshold: float

    def keeps(self, found: list[Anomaly]) -> list[Anomaly]:
        return [each for each in found if each.threshold >= self.threshold and each.phase in SWITCHES[self.switches]]


SETTINGS = [Setting(switches, threshold) for switches in SWITCHES for threshold in THRESHOLDS]


def anomalies(run: Run) -> list[Anomaly]:
    """In its analyser's order, on its default statistic, the norm. The run needs `write_every: 1`."""
    return sorted(_scan(run))


def _scan(run: Run) -> Iterator[Anomaly]:
    from msprobe.core.monitor.anomaly_processor import AnomalyScanner

    def rules_at(threshold: float) -> list[object]:
        turbulence = {"rule_name": "AnomalyTurbulence", "args": {"threshold": threshold}}
        return AnomalyScanner.load_rules([turbulence, {"rule_name": "AnomalyNan"}])

    def highest_passed(average: float, norm: float) -> float:
        return max(takewhile(lambda each: AnomalyScanner.scan(rules[each], average, norm)[0], THRESHOLDS), default=0)

    rules, history = {threshold: rules_at(threshold) for threshold in THRESHOLDS}, {}
    for part in run.stats_in_parts(list(PHASES)):
        columns = (part[name].to_pylist() for name in ("step", "rank", "kind", "name", "norm", "nans", "infs"))
        for position, (step, rank, kind, name, norm, nans, infs) in enumerate(zip(*columns, strict=True)):
            # Its norm is over all values, and ours over the finite ones.
            norm = float("nan") if nans else float("inf") if infs else norm
            average = history.setdefault(key := (rank, kind, name), norm)
            if threshold := highest_passed(average, norm):
                yield Anomaly(step, PHASES[kind], position, name, threshold)
            history[key] = HISTORY_WEIGHT * average + (1 - HISTORY_WEIGHT) * norm
