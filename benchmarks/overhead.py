"""Step time added. A shared machine drifts over seconds, so arms alternate in short turns and turns are paired."""

import argparse
import time
from collections.abc import Iterator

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
COLUMNS = "workload", "arm", "median (quartiles)", "doubt", "in total", "own figure", "pairs", "plain step", "target"
#: How often each of two processes gets the monitor, and the pairs of turns each time, after the first steps.
SWAPS = {"compute": 1, "launch": 3}
PAIRS = {"compute": 60, "launch": 25}
OWN_FIGURE_STEPS = 20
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
    # The half-width of a box plot's notch: about a 95% interval for the median.
    doubt = 1.57 * np.ptp(np.percentile(added, [25, 75])) / np.sqrt(len(added))
    figures = spread(added, "+.1%"), f"±{100 * doubt:.1f}", f"{total:+.1%}", own
    row(f"`{workload}`", label, *figures, len(added), plain_step, outcome)


def swapping(arms: list[Arm], swaps: int = 1) -> Iterator[list[Arm]]:
    """Yields the one that has the monitor, and the other. Two processes differ by a few percent as they are."""
    for ours, plain in [arms, arms[::-1]] * swaps:
        ours.ask("attach")
        yield [ours, plain]
        ours.ask("check")
        ours.ask("detach")


def compare(workload: str, kind: str) -> None:
    steps, first, steady, own = TURN_STEPS[workload], [], [], []
    with start(workload, kind, STEADY_MALLOC) as one, start(workload, kind, STEADY_MALLOC) as other:
        take_turns([one, other], steps, 3)
        for arms in swapping([one, other], SWAPS[workload]):
            if kind == "default":
                first.append(take_turns(arms, steps, FIRST_STEPS // steps))
            else:
                arms[0].ask("train", FIRST_STEPS)
            steady.append(take_turns(arms, steps, PAIRS[workload]))
            own.append(arms[0].ask("own_figure", OWN_FIGURE_STEPS))
    if first:
        summarise(workload, f"{kind}, first 100 steps", *np.concatenate(first).T, FIRST_STEPS_TARGETS[workload])
    # Else the median would be that of a step which is not measured.
    turns = max(1, CONFIGS[kind].get("every", 1) // steps)
    rounds = np.concatenate(steady).reshape(-1, turns, 2).mean(axis=1)
    summarise(workload, kind, *rounds.T, TARGETS[workload][kind], f"{np.mean(own):+.1%}")


def compare_peer(workload: str) -> None:
    with start(workload, "msprobe", STEADY_MALLOC) as peer, start(workload, "plain", STEADY_MALLOC) as plain:
        peer.ask("attach")
        take_turns([peer, plain], 2, 1)
        seconds = take_turns([peer, plain], TURN_STEPS[workload], PEER_PAIRS[workload])
        peer.ask("check")
    summarise(workload, "msprobe", *seconds.T)


def report(arguments: argparse.Namespace) -> None:
    heading("Step time added", *COLUMNS)
    for workload in arguments.workloads:
        for kind in CONFIGS:
            compare(workload, kind)
        if arguments.peer:
            compare_peer(workload)
