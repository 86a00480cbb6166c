"""Prints every figure of docs/performance.md. Run it on an otherwise idle machine."""

import argparse
import os
import platform
import sys
from pathlib import Path

import torch

from benchmarks import board, collectives, estimates, kernel, kills, memory, mindspore, overhead, scale, soak, trace
from monitor import TrainerMon

PARTS = {
    "kernel": kernel.report,
    "overhead": overhead.report,
    "trace": trace.report,
    "memory": memory.report,
    "soak": soak.report_soak,
    "width": soak.report_width,
    "kills": kills.report,
    "calls": collectives.report_calls,
    "ranks": collectives.report_steps,
    "mindspore": mindspore.report,
    "scale": scale.report,
    "board": board.report,
    "estimates": estimates.report,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--peer", type=Path, help="the folder that msprobe is installed in (default: leave it out)")
    parser.add_argument("--workloads", nargs="+", choices=list(overhead.TURN_STEPS), default=list(overhead.TURN_STEPS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.peer:
        sys.path.append(str(arguments.peer.absolute()))
        os.environ["PYTHONPATH"] = str(arguments.peer.absolute())
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, Python {platform.python_version()}, "
        f"torch {torch.__version__}, kernel {TrainerMon().kernel}"
    )
    for name in arguments.parts or PARTS:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
