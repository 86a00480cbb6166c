"""A long run, and a wide model: what must stay flat, and what may grow no faster than the modules."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.processes import in_own_process
from benchmarks.tables import heading, row
from monitor import TrainerMon, open_run

STEPS, READINGS, PAIRED_STEPS = 200_000, 5, 500
#: The last fifth of the soak would outgrow it.
RETENTION = "400MB"
MODULES = 500, 5_000, 50_000
#: Of one chain. Deeper ones would vanish, and raise alerts.
DEPTH = 10


class Branches(torch.nn.ModuleList):
    def __init__(self, modules: int) -> None:
        pairs = [(torch.nn.Linear, (8, 8)), (torch.nn.Tanh, ())] * (DEPTH // 2)
        count = max(modules // (DEPTH + 1), 1)
        super().__init__(torch.nn.Sequential(*(kind(*sizes) for kind, sizes in pairs)) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([branch(x) for branch in self]).mean(0)


class Training:
    def __init__(self, modules: int) -> None:
        torch.manual_seed(0)
        self.model = Branches(modules)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def step_seconds(self) -> float:
        started = time.perf_counter()
        self.optimizer.zero_grad()
        (self.model(x := torch.randn(16, 8)) - x.sin() + torch.randn(16, 8)).square().mean().backward()
        self.optimizer.step()
        return time.perf_counter() - started


def size_of(folder: str, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file())


def soak(steps: int, retention: str | None) -> None:
    """Step time is in times that of an unmonitored twin, since the machine's pace drifts."""
    torch.set_num_threads(1)
    training, twin, process = Training(1), Training(1), psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        mon = TrainerMon(output_dir=folder, retention=retention, strict=True)
        mon.monitor(training.model, training.optimizer)
        for end in np.linspace(0, steps, READINGS + 1, dtype=int)[1:]:
            while mon.step < end - PAIRED_STEPS:
                training.step_seconds()
            ratio = np.median([training.step_seconds() / twin.step_seconds() for _ in range(PAIRED_STEPS)])
            mon.flush()
            held = f"{process.memory_info().rss / 2**20:.0f}", process.num_threads(), process.num_fds()
            row(f"{end:,}", *held, f"{ratio:.2f}", f"{size_of(folder) / 1e6:,.0f}")
        mon.close()
        run = open_run(folder)
        assert len(run.scalars("overview/loss")) == steps and not len(run.gaps()) and not run.alerts(), run.alerts()
        rows = sum(map(len, run.stats_in_parts()))
        values = sum(map(len, run.scalars_in_parts())) + len(run.signals())
        stored = (
            size_of(folder, "stats.*") / rows,
            (size_of(folder, "scalars.*") + size_of(folder, "signals.*")) / values,
        )
        print(f"\nIn the store, a row took {stored[0]:.0f} bytes, and a scalar or signal {stored[1]:.0f}.")
        print(f"TensorBoard's files took {size_of(folder, 'events.*') / steps:,.0f} bytes a step.")


def widen(modules: int) -> None:
    torch.set_num_threads(1)
    training, process = Training(modules), psutil.Process()
    count, steps = len(list(training.model.modules())), max(5, 50_000 // modules)
    plain = np.median([training.step_seconds() for _ in range(steps)])
    before = process.memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        mon, started = TrainerMon(output_dir=folder, strict=True), time.perf_counter()
        mon.monitor(training.model, training.optimizer)
        attaching = time.perf_counter() - started
        training.step_seconds()
        mon.flush()
        first = time.perf_counter() - started - attaching
        started = time.perf_counter()
        for _ in range(steps):
            training.step_seconds()
        mon.flush()
        added, memory = (time.perf_counter() - started) / steps - plain, process.memory_info().rss - before
        mon.close()
        assert len(open_run(folder).stats("activation", steps=steps)) == count
    costs = f"{1e6 * plain / count:.0f}", f"{1e6 * added / count:.0f}", f"{memory / 1e6:,.0f}"
    row(f"{count:,}", f"{attaching:.2f}", f"{first:.2f}", *costs)


def report_soak(arguments: argparse.Namespace) -> None:
    heading(f"A soak, with retention: {RETENTION}", "step", "MiB", "threads", "open files", "step time", "MB on disk")
    in_own_process(soak, STEPS, RETENTION, start_method="spawn")


def report_width(arguments: argparse.Namespace) -> None:
    columns = "attaching, s", "first step, s", "plain step, µs a module", "added, µs a module", "MB added"
    heading("Wide models, with every step written", "modules", *columns)
    for modules in MODULES:
        in_own_process(widen, modules, start_method="spawn")
