"""Kills a job at random moments, resumes it as a scheduler would, and accounts for every step."""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.processes import in_own_process
from benchmarks.tables import heading, row
from monitor import TrainerMon, open_run

KILLS, LONGEST_LIFE_SECONDS = 100, 3.0
CHECKPOINT_STEPS = 50
#: Small enough that files are being rewritten when some kills arrive.
CONFIG = {"retention": "8MB", "write_every": 1, "alerts": False}


def train(folder: Path, first_step: int, finished: int) -> None:
    """Each step logs its own number, and is then reported through the pipe."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters())
    mon = TrainerMon(CONFIG, output_dir=folder).monitor(model, optimizer, step=first_step)
    while True:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        mon.log(number=(step := mon.step))
        optimizer.step()
        os.write(finished, f"{step} {time.time()}\n".encode())
        time.sleep(0.02)


@dataclass
class Tally:
    steps: int = 0
    #: For each kill, the age of the oldest finished step that was lost.
    lost_seconds: list[float] = field(default_factory=list)
    #: Steps that the run has neither stored nor lists as a gap, and values that are wrong or doubled.
    unaccounted: int = 0


def kill_and_resume(folder: Path, kills: int, number: signal.Signals, longest_seconds: float) -> Tally:
    """For a process with one thread, as it forks."""
    chance, tally, first_step, ever_stored = random.Random(0), Tally(), 0, set()
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # which imports much, once for all the children
    for _ in range(kills):
        reading, writing = os.pipe()
        (child := multiprocessing.get_context("fork").Process(target=train, args=(folder, first_step, writing))).start()
        os.close(writing)
        time.sleep(chance.uniform(0, longest_seconds))
        killed_at = time.time()
        os.kill(child.pid, number)
        with os.fdopen(reading) as lines:
            ended = {int(line.split()[0]): float(line.split()[1]) for line in lines}
        child.join()
        assert child.exitcode == -number
        run = open_run(folder) if (folder / "trainermon.json").exists() else None
        values = run.scalars("overview/number").to_pylist() if run else []
        stored = {each["step"] for each in values}
        tally.lost_seconds.append(max([0, *(killed_at - at for step, at in ended.items() if step not in stored)]))
        if ever_stored := ever_stored | stored:
            gaps = {step for gap, _ in run.find_gaps() for step in range(gap.first_step, gap.last_step + 1)}
            tally.unaccounted += len(set(range(min(ever_stored), max(stored))) - stored - gaps) + len(stored & gaps)
            tally.unaccounted += len(values) - len(stored) + sum(each["step"] != each["value"] for each in values)
            rows = run.stats("grad", "0.weight")["step"].to_pylist()
            tally.unaccounted += len(rows) - len(set(rows)) + (max(stored) not in rows)
        tally.steps += len(ended)
        first_step = max(first_step, max(ended, default=0) // CHECKPOINT_STEPS * CHECKPOINT_STEPS)
    return tally


def report_signal(number: signal.Signals) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tally = kill_and_resume(Path(folder), KILLS, number, LONGEST_LIFE_SECONDS)
    losses = tally.lost_seconds
    row(number.name, f"{tally.steps:,}", sum(map(bool, losses)), f"{max(losses):.1f} s", tally.unaccounted)


def report(arguments: argparse.Namespace) -> None:
    heading(f"{KILLS} kills", "signal", "steps", "kills that lost a step", "most lost", "unaccounted for")
    for number in (signal.SIGKILL, signal.SIGTERM):
        in_own_process(report_signal, number, start_method="spawn")
