"""Step time added. A shared machine drifts over seconds, so arms alternate in short turns and turns are paired."""

import argparse
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.arm import Arm, start
from benchmarks.tables import heading, row, spread, verdict
from monitor.recording.thinning import FIRST_STEPS

TURN_STEPS = {"compute": 1, "launch": 10}
TARGETS = {"compute": 0.04, "launch": 0.5}
COLUMNS = "workload", "arm", "median (quartiles)", "in total", "pairs", "plain step", "target"
PAIRS = 100
PEER_PAIRS = {"compute": 10, "launch": 3}
#: Without these, glibc returns memory between steps, and page faults swamp a difference of a few percent.
STEADY_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def take_turns(arms: list[Arm], steps: int, rounds: int) -> np.ndarray:
    """Seconds, by round and arm."""
    seconds = np.zeros((rounds, len(arms)))
    for round_ in range(rounds):
        for index in range(len(arms))[:: -1 if round_ % 2 else 1]:
            time.sleep(0.02)  # the last arm's threads spin for a while
            seconds[round_, index] = arms[index].ask("train", steps)
    return seconds


def summarise(workload: str, label: str, ours: np.ndarray, plain: np.ndarray, target: float | None = None) -> None:
    added, total = ours / plain - 1, ours.sum() / plain.sum() - 1
    plain_step = f"{1000 * np.median(plain) / TURN_STEPS[workload]:.0f} ms"
    outcome = verdict(max(np.median(added), total), target, "+.0%")
    row(f"`{workload}`", label, spread(added, "+.1%"), f"{total:+.1%}", len(added), plain_step, outcome)


def report(arguments: argparse.Namespace) -> None:
    heading("Step time added", *COLUMNS)
    for workload in arguments.workloads:
        steps = TURN_STEPS[workload]
        with ExitStack() as stack:
            kinds = ["default", "plain", "plain"] + ["msprobe"] * bool(arguments.peer)
            ours, plain, control, *peer = arms = [stack.enter_context(start(workload, k, STEADY_MALLOC)) for k in kinds]
            take_turns(arms, steps, 3)

            # Where 100 steps make few turns, the monitor is attached afresh until there are enough.
            first = []
            for _ in range(PAIRS * steps // FIRST_STEPS):
                ours.ask("attach")
                first.append(take_turns([ours, plain], steps, FIRST_STEPS // steps))
            summarise(workload, "default, first 100 steps", *np.concatenate(first).T, TARGETS[workload])

            steady = take_turns([ours, plain, control], steps, PAIRS)
            ours.ask("check")
            summarise(workload, "default, steady state", steady[:, 0], steady[:, 1], TARGETS[workload])
            summarise(workload, "no monitor (control)", steady[:, 2], steady[:, 1])

            for arm in peer:
                arm.ask("attach")
                arm.ask("train", 2)
                seconds = take_turns([arm, plain], steps, PEER_PAIRS[workload])
                arm.ask("check")
                summarise(workload, "msprobe", *seconds.T)
