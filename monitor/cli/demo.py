"""`trainermon demo`"""

from __future__ import annotations

import argparse
import json
import shlex
from contextlib import ExitStack
from pathlib import Path

from monitor.cli.arguments import BadInput, add_address, add_json, whole_number
from monitor.cli.serve import serve_until_stopped, start_tensorboard
from monitor.notes import quoted

MAX_RANKS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=whole_number(1), default=1000, help="default: %(default)s")
    parser.add_argument("--ranks", type=whole_number(1, MAX_RANKS), default=1, help="train under FSDP2 on this many")
    parser.add_argument("--no-serve", dest="serve", action="store_false", help="train and exit, without TensorBoard")
    parser.add_argument("-c", "--config", help="a YAML or JSON file, or a preset's name")
    parser.add_argument("-o", "--output-dir", type=Path, help="default: monitor_output/<start time>")
    add_address(parser)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        _run(arguments, stack)
    return 0


def _run(arguments: argparse.Namespace, stack: ExitStack) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from monitor import TrainerMon, open_run
    from monitor.analysis.comm import CommSummary
    from monitor.analysis.following import joining_ranks
    from monitor.demo.ranks import train_on_ranks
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

    if arguments.ranks > 1:
        stack.enter_context(joining_ranks(mon.output_dir))
        training = train_on_ranks(mon.config, mon.output_dir, arguments.steps, arguments.ranks)
    else:
        training = train(mon, arguments.steps)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    losses = []
    with mon, Progress(*columns, console=console) as progress:
        task = progress.add_task("training", total=arguments.steps)
        for loss in training:
            losses.append(loss)
            progress.update(task, advance=1, description=f"loss {loss:.3f}")

    console.print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. Kernel: {mon.kernel}.")
    if arguments.ranks > 1:
        summary = CommSummary()
        summary.add_table(open_run(mon.output_dir).collectives(ranks=0))
        console.print(f"\nRank 0's collectives, as `trainermon comm` shows them:\n\n{summary.table()}\n")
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
