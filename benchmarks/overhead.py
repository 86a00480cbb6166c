"""Step time added. A shared machine drifts over seconds, so arms alternate in short turns and turns are paired."""

import argparse
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.arm import CONFIGS, Arm, start
from benchmarks.tables import heading, row, spread, verdict
from monitor.recording.thinning import FIRST_STEPS

TURN_STEPS = {"compute": 1, "launch": 10}
TARGETS = {
    "compute": dict(zip(CONFIGS, (0.03, 0.01, 0.005), strict=True)),
    "launch": dict(zip(CONFIGS, (0.2, 0.05, 0.03), strict=True)),
}
FIRST_STEPS_TARGETS = {"compute": 0.04, "launch": 0.5}
COLUMNS = "workload", "arm", "median (quartiles)", "in total", "own figure", "pairs", "plain step", "target"
PAIRS = 100
#: Turns with no monitor, before the others and again after them. Two processes differ by a few percent as they are.
BARE_TURNS = 30
OWN_FIGURE_TURNS = 20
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


def summarise(
    workload: str, label: str, ours: np.ndarray, plain: np.ndarray, target: float | None = None, own: str = ""
) -> None:
    added, total = ours / plain - 1, ours.sum() / plain.sum() - 1
    plain_step = f"{1000 * np.median(plain) / TURN_STEPS[workload]:.0f} ms"
    outcome = verdict(max(np.median(added), total), target, "+.1%")
    row(f"`{workload}`", label, spread(added, "+.1%"), f"{total:+.1%}", own, len(added), plain_step, outcome)


def report(arguments: argparse.Namespace) -> None:
    heading("Step time added", *COLUMNS)
    for workload in arguments.workloads:
        steps = TURN_STEPS[workload]
        with ExitStack() as stack:
            default, light, sparse = CONFIGS
            # The plain arm is in the middle, so that no other is far from it in time.
            kinds = [default, sparse, "plain", light, "plain"]
            arms = [stack.enter_context(start(workload, kind, STEADY_MALLOC)) for kind in kinds]
            monitored, plain, control = {kind: arms[kinds.index(kind)] for kind in CONFIGS}, 2, 4
            take_turns(arms, steps, 3)
            bare = take_turns(arms, steps, BARE_TURNS)

            for arm in monitored.values():
                arm.ask("attach")
            first = take_turns([monitored[default], arms[plain]], steps, FIRST_STEPS // steps)
            for kind in (light, sparse):
                monitored[kind].ask("train", FIRST_STEPS)
            steady = take_turns(arms, steps, PAIRS)
            own = {kind: arm.ask("own_figure", OWN_FIGURE_TURNS * steps) for kind, arm in monitored.items()}
            for arm in monitored.values():
                arm.ask("check")
                arm.ask("detach")

            bare = np.concatenate([bare, take_turns(arms, steps, BARE_TURNS)])
            paces = np.median(bare / bare[:, [plain]], axis=0)
            steady /= paces
            label = "default, first 100 steps"
            summarise(workload, label, first[:, 0] / paces[0], first[:, 1], FIRST_STEPS_TARGETS[workload])
            for kind, target in TARGETS[workload].items():
                summarise(workload, kind, steady[:, kinds.index(kind)], steady[:, plain], target, f"{own[kind]:+.1%}")
            summarise(workload, "no monitor (control)", steady[:, control], steady[:, plain])

            if arguments.peer:
                peer = stack.enter_context(start(workload, "msprobe", STEADY_MALLOC))
                peer.ask("attach")
                peer.ask("train", 2)
                seconds = take_turns([peer, arms[plain]], steps, PEER_PAIRS[workload])
                peer.ask("check")
                summarise(workload, "msprobe", *seconds.T)
