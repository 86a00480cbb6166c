"""`trainermon compare A B`"""

from __future__ import annotations

import argparse
import json
import math

from monitor.analysis.run import open_run
from monitor.cli.arguments import add_json
from monitor.comparing import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's folder")
    parser.add_argument("b", metavar="B", help="another")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--tolerance",
        nargs="?",
        const="dtype",
        type=_tolerance,
        help="a relative difference to allow, such as 1e-3; alone, one that suits the runs' dtypes",
    )
    how.add_argument(
        "--exact",
        dest="tolerance",
        action="store_const",
        const=0.0,
        help="even across hardware",
    )
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    result = compare(open_run(arguments.a), open_run(arguments.b), arguments.tolerance)
    print(json.dumps(result.as_json()) if arguments.json else result.in_words())
    return int(result.first_difference is not None)


def _tolerance(text: str) -> float | str:
    try:
        if text == "dtype" or 0 <= float(text) < math.inf:
            return text if text == "dtype" else float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("should be a number from 0 up, such as 1e-3")
