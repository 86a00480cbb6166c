"""`trainermon watch RUN`"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from monitor.analysis.following import POLL_SECONDS, update_or_say
from monitor.analysis.merged_run import MergedRun, Status
from monitor.cli.arguments import BadInput, add_json, add_run
from monitor.notes import Notes, printable, quoted
from monitor.store import Run, RunError, layout, open_run

#: A job that was launched together with this command needs a moment to make its folder.
GRACE_SECONDS = 20.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    how_long = parser.add_mutually_exclusive_group()
    how_long.add_argument("--wait", action="store_true", help="wait for the run to begin, and stay for it to resume")
    how_long.add_argument("--once", action="store_true", help="join what there is now, and exit")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    stopping = threading.Event()
    previous = signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    try:
        patience = None if arguments.wait else 0 if arguments.once else GRACE_SECONDS
        if (run := _when_it_begins(Path(arguments.run).expanduser(), patience, stopping)) is not None:
            _follow(run, arguments, stopping)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _when_it_begins(path: Path, patience: float | None, stopping: threading.Event) -> Run | None:
    started, has_said = time.monotonic(), False
    while True:
        try:
            return open_run(path)
        except RunError as error:
            is_hopeless = path.is_file() or (path / layout.MANIFEST).exists()
            if is_hopeless or (patience is not None and time.monotonic() >= started + patience):
                return open_run(path)  # which raises, unless the run has begun this very moment
            if not has_said:
                has_said = True
                print(printable(f"{error} Waiting for a run to begin there."), file=sys.stderr, flush=True)
        if stopping.wait(0.2):
            return None


def _follow(run: Run, arguments: argparse.Namespace, stopping: threading.Event) -> None:
    notes, shown = Notes(), None
    with closing(MergedRun(run.path, notes)) as merged:
        # A run that is damaged or read-only from the start is bad input. Later, such things may pass.
        try:
            status: Status | None = merged.update()
        except OSError as error:
            raise BadInput(f"cannot write to {quoted(run.path / layout.MERGED_FOLDER)}: {error.strerror}.") from None
        while True:
            if status is not None and status != shown:
                shown = status
                print(json.dumps(asdict(status)) if arguments.json else _described(status, run), flush=True)
            if arguments.once or (status and status.has_ended and not arguments.wait) or stopping.wait(POLL_SECONDS):
                return
            status = update_or_say(merged, run.path, notes)


def _described(status: Status, run: Run) -> str:
    ending = " The job has ended." * status.has_ended
    if not status.ranks:
        return "No rank has finished a step yet."
    if status.world_size == 1:
        return f"Step {status.step}. The job has one rank, so there is nothing to join.{ending}"
    if status.is_taken:
        return printable(f"Another process is writing {run.path / layout.MERGED_FOLDER}. Standing by.{ending}")
    joined = f"Joined up to step {status.step}" if status.step >= 0 else "No step is joined yet"
    return f"{joined}, from {status.ranks} of {status.world_size} ranks.{ending}"
