"""`trainermon watch RUN`"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.live import Live

from monitor.alerts import Alert
from monitor.analysis.announcer import Announcer
from monitor.analysis.findings import Findings
from monitor.analysis.following import POLL_SECONDS, update_or_say
from monitor.analysis.merged_run import PATIENCE_SECONDS, MergedRun, Status
from monitor.analysis.run import Run, open_run
from monitor.analysis.verdicts import headline, last_error, untold_error
from monitor.cli.arguments import BadInput, add_json, add_run
from monitor.cli.live_table import COLOURS, TAGS, chosen_rows, live_table
from monitor.config import load_config
from monitor.config.alerts import check_webhook
from monitor.heartbeat import Heartbeat
from monitor.notes import Notes
from monitor.paths import expanded
from monitor.rules import diagnose
from monitor.rules.base import reads_heartbeats
from monitor.store import RunError, layout, queries
from monitor.store.filters import NumberFilter
from monitor.store.labels import Labels
from monitor.wording import printable, quoted

#: A job that was launched together with this command needs a moment to make its folder.
GRACE_SECONDS = 20.0
#: A job that still trains makes a deleted folder again with its next step.
GONE_SECONDS = 300.0
WEBHOOK_VARIABLE = "TRAINERMON_WEBHOOK"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    how_long = parser.add_mutually_exclusive_group()
    how_long.add_argument("--wait", action="store_true", help="wait for the run to begin, and stay for it to resume")
    how_long.add_argument("--once", action="store_true", help="join what there is now, and exit")
    parser.add_argument("--webhook", metavar="URL", help=f"post each alert there (default: ${WEBHOOK_VARIABLE})")
    parser.add_argument("-c", "--config", help="compare ranks by the `alerts` of this file, not by the run's own")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    try:
        webhook = check_webhook(given) if (given := arguments.webhook or os.environ.get(WEBHOOK_VARIABLE)) else None
    except ValueError as error:
        raise BadInput(f"the webhook {error}") from None
    stopping = threading.Event()
    previous = signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    try:
        patience = None if arguments.wait else 0 if arguments.once else GRACE_SECONDS
        if (run := _when_it_begins(expanded(arguments.run), patience, stopping)) is None:
            return 0
        with ExitStack() as stack:
            watcher = _Watcher(run, arguments, webhook, stack)
            watcher.follow(arguments, stopping)
    finally:
        signal.signal(signal.SIGTERM, previous)
    # To a service manager, any other status after SIGTERM is a failure to stop.
    return int(not stopping.is_set() and any(alert.severity != "note" for alert in watcher.alerts))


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


class _Watcher:
    def __init__(self, run: Run, arguments: argparse.Namespace, webhook: str | None, stack: ExitStack) -> None:
        self.alerts: list[Alert] = []
        self._run, self._is_json, self._notes = run, arguments.json, Notes()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._merged = stack.enter_context(closing(MergedRun(run.path, self._notes)))
        options = load_config(arguments.config).alerts if arguments.config else None
        self._findings = Findings(run.path, self._notes, options)
        webhook = webhook or (options and options.webhook and options.webhook.get_secret_value()) or None
        self._announcer = stack.enter_context(closing(Announcer(run.path, self._notes, self._show, webhook)))
        is_live = self._console.is_terminal and not (arguments.json or arguments.once)
        self._live = stack.enter_context(Live(console=self._console, auto_refresh=False)) if is_live else None
        self._shown: Status | None = None
        self._has_shown_alert = False
        #: Of the newest heartbeats, and the number of each earlier job by what stopped it.
        self._last_job = 0
        self._earlier_stops: dict[Alert, int] = {}

    def follow(self, arguments: argparse.Namespace, stopping: threading.Event) -> None:
        # A run that is damaged or read-only from the start is bad input. Later, such things may pass.
        try:
            has_ended = self._update()
        except BrokenPipeError:
            raise
        except OSError as error:
            folder = self._run.path / layout.MERGED_FOLDER
            raise BadInput(f"cannot write to {quoted(folder)}: {error.strerror}.") from None
        if not self._has_shown_alert and (verdict := diagnose(self.alerts).verdict) is not None:
            self._notes.say(f"told before: {headline(verdict)}")
        if has_ended and not (arguments.once or arguments.wait):
            self._notes.say("the job had already ended. To stay for one that resumes it, pass --wait.")
        manifest, seen_at = self._run.path / layout.MANIFEST, time.monotonic()
        while not (arguments.once or (has_ended and not arguments.wait) or stopping.wait(POLL_SECONDS)):
            has_ended = bool(update_or_say(self._update, self._run.path, self._notes))
            if arguments.wait or os.path.exists(manifest):  # noqa: PTH110 (pathlib raises on a stale mount)
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > GONE_SECONDS:
                raise BadInput(f"{quoted(self._run.path)} was deleted or moved, and no job has made it again.")

    def _update(self) -> bool:
        status = self._merged.update()
        attempts = self._merged.attempts
        self.alerts = self._findings.alerts(attempts, None if status.has_ended else self._merged.ready)
        self._findings.tell_ranks(self._merged.running)
        beats = self._findings.beats
        if (job := max((beat.job for beat in beats), default=0)) != self._last_job:
            # A restart takes away the heartbeats of a hang, which may not have been told or posted yet.
            self._earlier_stops = {
                replace(alert, message=f"in an earlier job, which has been restarted, {alert.message}"): attempt.job
                for attempt, alert in self._findings.earlier_stops(attempts)
            }
            self._last_job = job
        self._announcer.announce(list(self._earlier_stops), self._earlier_stops.__getitem__)
        self._announcer.announce(self.alerts, self._job_of)
        crashed = [beat for beat in beats if beat.has_crashed]
        if status.has_ended and crashed:
            self._tell_of_crash(crashed)
        if self._live is not None:
            table = live_table(_described(status, self._run), beats, self._last_scalars(), self.alerts)
            self._live.update(table, refresh=True)
        elif status != self._shown:
            self._shown = status
            print(json.dumps(asdict(status)) if self._is_json else _described(status, self._run), flush=True)
        return status.has_ended and not self._may_restart()

    def _tell_of_crash(self, crashed: list[Heartbeat]) -> None:
        if all(alert.severity == "note" for alert in self.alerts):
            self._notes.say(f"no rule has found a fault. {last_error(crashed)}", topic=crashed[0].job)
        elif error := untold_error(crashed, diagnose(self.alerts).verdict):
            self._notes.say(f"the job has crashed. {error}", topic=crashed[0].job)

    def _job_of(self, alert: Alert) -> int:
        """A job that finishes no step leaves only heartbeats."""
        if reads_heartbeats(alert.rule):
            return self._last_job
        return max((each.job for each in self._merged.attempts if each.first_step <= alert.step), default=0)

    def _may_restart(self) -> bool:
        """A launcher may start the ranks again after one has failed, and their first step takes a while."""
        last_job = max((each.job for each in self._merged.attempts), default=0)
        recent = [beat for beat in self._findings.beats if beat.age_seconds < PATIENCE_SECONDS]
        return any((beat.has_crashed and beat.world_size > 1) or beat.job > last_job > 0 for beat in recent)

    def _last_scalars(self) -> dict[tuple[int, str], float]:
        ranks = {beat.rank for beat in chosen_rows(self._findings.beats, self.alerts)}
        attempts = [each for each in self._merged.attempts if each.rank in ranks]
        tags = Labels(lambda tag: tag in TAGS.values())
        steps = NumberFilter([each.last_step() for each in attempts], "steps")
        return {(rank, tag): value for _, rank, tag, value in queries.named_values(attempts, "scalars", steps, tags)}

    def _show(self, alert: Alert) -> None:
        self._merged.add_alert(alert)
        self._has_shown_alert = True
        if self._is_json:
            print(json.dumps({"alert": alert.as_json()}), flush=True)
        else:
            text = f"{headline(alert)}\n  Try: {printable(alert.advice)}"
            self._console.print(text, style=COLOURS[alert.severity], soft_wrap=True)


def _described(status: Status, run: Run) -> str:
    ending = " The job has ended." if status.has_ended else ""
    if not status.ranks:
        return "The job has ended, and no rank has recorded a step." if ending else "No rank has finished a step yet."
    if status.world_size == 1:
        reached = f"Step {status.step}" if status.step >= 0 else "No step has ended"
        return f"{reached}. The job has one rank, so there is nothing to join.{ending}"
    if status.is_taken:
        return printable(f"Another process is writing {run.path / layout.MERGED_FOLDER}. Standing by.{ending}")
    joined = f"Joined up to step {status.step}" if status.step >= 0 else "No step is joined yet"
    return f"{joined}, from {status.ranks} of {status.world_size} ranks.{ending}"
