"""What several commands take on the command line."""

from __future__ import annotations

import argparse
from collections.abc import Callable


class BadInput(Exception):
    """Ends the command with its message and exit status 2."""


def whole_number(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < low or (high is not None and int(text) > high):
            raise argparse.ArgumentTypeError(f"should be a whole number from {low} {f'to {high}' if high else 'up'}")
        return int(text)

    return parse


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")


def add_ranks_and_steps(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=_ranges, help="such as 0,4-7")
    parser.add_argument("--steps", type=_ranges, help="such as 0-99,500")


def _ranges(text: str) -> list[range]:
    from monitor.ranges import parse_ranges

    try:
        return parse_ranges(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        help="default: the first free one from 6006; 0 picks any free one",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
