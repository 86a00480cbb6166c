"""`trainermon diagnose RUN`"""

from __future__ import annotations

import argparse
import json
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from monitor.analysis.findings import earlier_jobs
from monitor.analysis.run import Run, open_run
from monitor.analysis.verdicts import earlier_stop, in_words, last_error, untold_error
from monitor.cli.arguments import BadInput, add_json, add_run
from monitor.config import load_config
from monitor.ranges import format_ranges
from monitor.rules import Diagnosis, diagnose
from monitor.rules.base import figure
from monitor.store.gaps import gaps_in_words, missing_in_words
from monitor.store.heartbeats import read_heartbeats
from monitor.store.survey import Surveyor
from monitor.tags import LOSS, SKIPPED
from monitor.wording import plural, printable, quoted

#: So many steps at the run's end have to be as low as the best before a divergence, for it to have healed.
LEVEL_STEPS = 20
_RULES_OFF = "The run had `alerts: false`, so no rule has checked it. `-c default` checks the steps that are stored."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--all", action="store_true", help="list every alert")
    parser.add_argument("--replay", action="store_true", help="run the rules again, on the stored steps")
    parser.add_argument("-c", "--config", help="replay with the `alerts` of this YAML or JSON file")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    run = open_run(arguments.run)
    if arguments.replay or arguments.config:
        options = load_config(arguments.config).alerts if arguments.config else None
        if options is not None and not options.enabled:
            raise BadInput(f"{quoted(arguments.config)} has `alerts: false`, so there is no rule to replay.")
        alerts = run.replay(options)
    else:
        alerts = run.alerts(wait=True)
    diagnosis = diagnose(alerts)
    verdict = diagnosis.verdict
    beats = read_heartbeats(run.path, run.last_job)
    if arguments.json:
        print(json.dumps({"verdict": verdict and verdict.as_json(), "alerts": [each.as_json() for each in alerts]}))
    else:
        width = min(shutil.get_terminal_size().columns, 120)
        print(in_words(diagnosis, width, arguments.all, any(beat.has_crashed for beat in beats)))
        if verdict is None:
            print(printable(f"{_what_was_checked(run)} {last_error(beats)}".strip()))
    is_unchecked = not (alerts or arguments.config or run.has_rules())
    for line in [
        *filter(None, [untold_error(beats, verdict)] if verdict or arguments.json else []),
        *_recovery(run, diagnosis),
        *([_RULES_OFF] if is_unchecked else []),
        *_earlier_ends(run),
        *missing_in_words(run.missing_ranks()),
        *gaps_in_words(run.find_gaps()),
    ]:
        print(printable(line), file=sys.stderr if arguments.json else sys.stdout)
    return int(verdict is not None and verdict.severity != "note")


def _earlier_ends(run: Run) -> Iterator[str]:
    stops = run.earlier_stops()
    for first, beats in earlier_jobs(run.path, run.last_job, Surveyor(run.path, run.last_job).survey()):
        if (alert := stops.get(folder := Path(first.folder))) is not None:
            yield earlier_stop(folder, alert)
        elif error := untold_error(beats, None):
            yield f"The earlier job {quoted(folder)} got to step {max(beat.step for beat in beats):,}. {error}"


def _recovery(run: Run, diagnosis: Diagnosis) -> list[str]:
    """There is then no need to restart, as a divergence's advice has it. Other effects may have lasted."""
    chain = [each for each in (diagnosis.verdict, *diagnosis.effects) if each]
    if (divergence := next((each for each in chain if each.rule == "divergence"), None)) is None:
        return []
    if (end := run.last_step()) < max(each.last_step for each in chain) + LEVEL_STEPS:
        return []

    def levels_up_to(last: int) -> list[float]:
        steps = range(max(last + 1 - LEVEL_STEPS, 0), last + 1)
        losses = run.scalars(LOSS, divergence.ranks[0], steps)["value"].to_numpy()
        return [float(np.median(losses[at : at + 5])) for at in range(max(len(losses) - 4, 1)) if len(losses)]

    before, latest = min(levels_up_to(divergence.since), default=math.nan), levels_up_to(end) or [math.nan]
    # On a plateau, noise alone parts the highest level now from the lowest then.
    now, noise = np.max(latest), min(3 * np.ptp(latest), abs(before) / 10)
    levels = f"it was about {figure(before)} before, and is under {figure(now)} by step {end:,}"
    return [f"The loss has come back since: {levels}."] if now <= before + noise else []


def _what_was_checked(run: Run) -> str:
    if run.is_dump():
        has_values = any(each.count for each in run.traced_calls().tensors())
        search = "was searched only for NaN" if has_values else "has no values to search"
        return f"This is a dump, and {search}. Its steps: {format_ranges(run.traced_steps())}."
    last, ranks = run.last_step(), len(run.ranks())
    if last < 0 or (last == 0 and not len(run.scalars(SKIPPED))):
        notes = dict.fromkeys(run.notes()["message"].to_pylist())
        return " ".join(["The run has no finished step yet.", *(f"The monitor has said: {each}" for each in notes)])
    now = f" ({size:,} in its last job)" if (size := run.world_size()) < ranks else ""
    return f"The run has {ranks:,} {plural('rank', ranks)}{now}, and has got to step {last:,}."
