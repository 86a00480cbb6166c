"""`trainermon demo`"""

from __future__ import annotations

import argparse
import json
import shlex
from pathlib import Path

from monitor.cli.arguments import BadInput, add_address, add_json, whole_number
from monitor.cli.serve import serve_until_stopped, start_tensorboard
from monitor.notes import quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=whole_number(1), default=1000, help="default: %(default)s")
    parser.add_argument("--no-serve", dest="serve", action="store_false", help="train and exit, without TensorBoard")
    parser.add_argument("-c", "--config", help="a YAML or JSON file, or a preset's name")
    parser.add_argument("-o", "--output-dir", type=Path, help="default: monitor_output/<start time>")
    add_address(parser)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from monitor import TrainerMon
    from monitor.demo.training import train

    console = Console(stderr=arguments.json, markup=False, highlight=False, emoji=False, soft_wrap=True)
    mon = TrainerMon(arguments.config, **({"output_dir": arguments.output_dir} if arguments.output_dir else {}))
    try:
        mon.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write to {quoted(mon.output_dir)}: {error.strerror}.") from None
    console.print(f"Recording to {mon.output_dir}")
    url = start_tensorboard(mon.output_dir, arguments.host, arguments.port) if arguments.serve else None
    if url:
        console.print(f"TensorBoard: {url}")

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    losses = []
    with mon, Progress(*columns, console=console) as progress:
        task = progress.add_task("training", total=arguments.steps)
        for loss in train(mon, arguments.steps):
            losses.append(loss)
            progress.update(task, advance=1, description=f"loss {loss:.3f}")

    console.print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. Kernel: {mon.kernel}.")
    if arguments.json:
        result = {
            "output_dir": str(mon.output_dir),
            "steps": len(losses),
            "loss": losses[-1],
            "kernel": mon.kernel,
        }
        print(json.dumps(result | {"url": url}), flush=True)
    if url:
        console.print(f"TensorBoard is still at {url}  (Ctrl-C stops it)")
        serve_until_stopped()
    else:
        console.print(f"To see the curves: trainermon serve {shlex.quote(str(mon.output_dir))}")
    return 0
