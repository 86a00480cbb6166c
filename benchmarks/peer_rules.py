"""msprobe's two rules, on the statistics of a stored run, so that both monitors judge the very same training."""

from collections.abc import Iterator
from typing import NamedTuple

from monitor import Run

#: The threshold of the example in its own source.
RULES = [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}, {"rule_name": "AnomalyNan"}]
#: What it records, by the order of its analyser's phases: parameters, forward, backward, optimizer.
PHASES = {"weight": 0, "input": 1, "activation": 1, "activation_grad": 2, "grad_local": 2, "grad": 2, "state": 3}
HISTORY_WEIGHT = 0.99


class Anomaly(NamedTuple):
    step: int
    phase: int
    position: int
    name: str


def anomalies(run: Run) -> list[Anomaly]:
    """In its analyser's order, on its default statistic, the norm. The run needs `write_every: 1`."""
    return sorted(_scan(run))


def _scan(run: Run) -> Iterator[Anomaly]:
    from msprobe.core.monitor.anomaly_processor import AnomalyScanner

    rules, history = AnomalyScanner.load_rules(RULES), {}
    for part in run.stats_in_parts(list(PHASES)):
        columns = (part[name].to_pylist() for name in ("step", "rank", "kind", "name", "norm", "nans", "infs"))
        for position, (step, rank, kind, name, norm, nans, infs) in enumerate(zip(*columns, strict=True)):
            # Its norm is over all values, and ours over the finite ones.
            norm = float("nan") if nans else float("inf") if infs else norm
            average = history.setdefault(key := (rank, kind, name), norm)
            if AnomalyScanner.scan(rules, average, norm)[0]:
                yield Anomaly(step, PHASES[kind], position, name.partition(":")[0])
            history[key] = HISTORY_WEIGHT * average + (1 - HISTORY_WEIGHT) * norm
