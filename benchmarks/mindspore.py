"""Step time added to the reference workloads in MindSpore, in paired turns as in overhead.py."""

import argparse
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.arm import start
from benchmarks.overhead import COLUMNS, STEADY_MALLOC, TURN_STEPS, summarise, take_turns
from benchmarks.tables import heading

TARGETS = {"compute": 0.1}
#: Few enough that each step has its rows written, which is when the monitor costs most.
PAIRS = {"compute": 20, "launch": 8}
BARE_TURNS = 4


def report(arguments: argparse.Namespace) -> None:
    # `make` gives MindSpore an environment of its own, inside this one.
    python = Path(sys.executable if find_spec("mindspore") else f"{sys.prefix}/mindspore/bin/python")
    if not python.exists():
        print('\nMindSpore is left out. Run `make bench`, or `pip install ".[mindspore]"`.')
        return
    heading("Step time added in MindSpore", *COLUMNS)
    program = str(python), "-m", "benchmarks.mindspore_gpt"
    for workload in arguments.workloads:
        steps = TURN_STEPS[workload]
        with ExitStack() as stack:
            kinds = "default", "plain", "plain"
            arms = [stack.enter_context(start(workload, kind, STEADY_MALLOC, program=program)) for kind in kinds]
            take_turns(arms, 1, 2)
            bare = take_turns(arms, steps, BARE_TURNS)
            arms[0].ask("attach")
            seconds = take_turns(arms, steps, PAIRS[workload])
            own = arms[0].ask("own_figure", BARE_TURNS * steps)
            arms[0].ask("check")
            arms[0].ask("detach")
            bare = np.concatenate([bare, take_turns(arms, steps, BARE_TURNS)])
            seconds /= np.median(bare / bare[:, [1]], axis=0)
            summarise(workload, "default", seconds[:, 0], seconds[:, 1], TARGETS.get(workload), f"{own:+.1%}")
            summarise(workload, "no monitor (control)", seconds[:, 2], seconds[:, 1])
