"""Chooses the subcommand. Exit status: 0 clean, 1 a fault or difference found, 2 bad input."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from monitor import __version__
from monitor.cli.arguments import BadInput
from monitor.wording import printable

COMMANDS = {
    "demo": "train a small GPT under the monitor, with live TensorBoard",
    "run": "run a training script under the monitor, with no edit to it",
    "config": "check a config file, convert one of msprobe's, or print the schema",
    "serve": "show a run in TensorBoard",
    "watch": "follow a live job: join its ranks, compare them, and tell of each alert",
    "diagnose": "say what went wrong first, with the evidence and what to try",
    "trace": "print a traced step as a tree of modules and operations",
    "compare": "find the first step, module and operation at which two runs differ",
    "diff": "list how two runs, launch scripts or config files were set up differently",
    "memory": "estimate a job's peak memory before launching it, and say whether it fits",
    "report": "write a run's dashboards as one HTML file that opens offline",
    "comm": "list a run's collectives by module and call site",
    "export": "write a run's statistics, scalars or collectives as Parquet or CSV",
}
_LOCAL_RANK = "--local_rank=", "--local-rank="


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed's launcher and torch.distributed.launch put this first, and mean it for the script.
    for_script = [words.pop(0)] if words[1:2] == ["run"] and words[0].startswith(_LOCAL_RANK) else []
    parser = argparse.ArgumentParser(prog="trainermon", description="A training monitor for PyTorch.")
    parser.add_argument("--version", action="version", version=f"trainermon {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = import_module(f"monitor.cli.{name}")
            module.add_arguments(command)
            own = 1 + getattr(module, "count_own", len)(words[1:])
            command.set_defaults(execute=module.execute, passed_on=for_script + words[own:])
            words = words[:own]
    arguments = parser.parse_args(words)
    if arguments.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have letters that the locale lacks

    from monitor import ConfigError, RunError

    try:
        outcome: int | Callable[[], None] = arguments.execute(arguments)
    except (BadInput, ConfigError, RunError) as error:
        print(
            f"trainermon {arguments.command}: " + "\n".join(map(printable, str(error).split("\n"))),
            file=sys.stderr,
        )
        return 2
    except BrokenPipeError:
        # As under `| head`. Python would otherwise try to flush the rest at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    if isinstance(outcome, int):
        return outcome
    outcome()  # a user's script, whose exceptions and signals are its own
    return 0
