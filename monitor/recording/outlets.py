"""Takes frames through the rules to the sinks, so that one's failure stops neither the others nor training."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from monitor.alerts import Alert
from monitor.config import Config
from monitor.recording.thinning import Thinning
from monitor.records import Attempt, Frame, Gap, Sink
from monitor.registry import is_built_in
from monitor.rules import Judge
from monitor.rules.causes import REACH_STEPS
from monitor.wording import quoted

ALERT_UPDATE_SECONDS = 30.0


class Outlets:
    """Lives on the writer thread."""

    def __init__(self, attempt: Attempt, builders: Mapping[str, Callable[[Attempt], Sink]]) -> None:
        self._attempt = attempt
        self._builders = builders
        self._notes = attempt.notes
        self._sinks: dict[str, Sink] = {}
        first_step = max(attempt.first_step, attempt.config.start_step)
        self._thinning = Thinning(attempt.config.write_every, first_step, attempt.world_size > 1)
        self._last: Frame | None = None
        #: Under `strict`, the first failure, for the training thread to raise.
        self.error: Exception | None = None
        #: The first alert that `alerts.stop_on` names.
        self.stopping_alert: Alert | None = None
        self._stopped_for: set[object] = set()
        #: The steps that have raised an error or a warning.
        self.alerted_steps = 0
        self._judge: Judge | None = None
        self._update_alerts_at = 0.0

    @contextmanager
    def guarded(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(part, error)

    def open(self) -> None:
        with self.guarded("the rules"):
            self._judge = Judge(self._attempt.config.alerts.rule_options(), self._report)
        for name, build in self._builders.items():
            with self.guarded(name):
                self._sinks[name] = build(self._attempt)

    def reconfigure(self, config: Config) -> None:
        self._attempt = replace(self._attempt, config=config)
        self._thinning.write_every = config.write_every
        if self._judge is not None:
            with self.guarded("the rules"):
                self._judge.reconfigure(config.alerts.rule_options())
        self._tell_sinks("reconfigure", self._attempt)

    def write(self, frame: Frame) -> None:
        self._last = _emptied(frame)
        alerts = self._judged(frame, Judge.check)
        frame = self._thinning.thin(frame.with_rows(frame.key_table.is_listed(frame.key_ids)))
        notes = self._notes.take_unstored(until=frame.wall_time)
        self._pass_on(replace(frame, notes=notes, alerts=alerts) if notes or alerts else frame)

    def judge_open_step(self, frame: Frame) -> None:
        if alerts := self._judged(frame, Judge.check_open):
            self._last = self._last or _emptied(frame)
            self._pass_on(replace(self._last, alerts=alerts))

    def note_gap(self, gap: Gap) -> None:
        self._tell_sinks("note_gap", gap)

    def write_held_rows(self) -> None:
        for frame in self._thinning.release():
            self._pass_on(frame)

    def flush(self, is_asked_for: bool = False, has_backlog: bool = False) -> None:
        self._heed_alerts_elsewhere()
        updated: tuple[Alert, ...] = ()
        is_due = is_asked_for or time.monotonic() >= self._update_alerts_at
        if self._judge is not None and (is_due or self._judge.has_outgrown_any()):
            updated = tuple(self._judge.take_changed())
            # A fault that lasts for a month must not add a line every second.
            self._update_alerts_at = time.monotonic() + (ALERT_UPDATE_SECONDS if updated else 0)
        if self._last is not None and ((notes := () if has_backlog else self._notes.take_unstored()) or updated):
            self._pass_on(replace(self._last, notes=notes, updated_alerts=updated))
        self._tell_sinks("flush")

    def close(self) -> None:
        self._heed_alerts_elsewhere()  # first, so that the held rows go out in order
        self.write_held_rows()
        self.flush(is_asked_for=True)
        if self._thinning.has_begun:
            # Only now that the last steps are on disk, since a job that has crashed may be killed at any moment.
            self._tell_sinks("await_alerted_steps")
            self.flush()
        self._tell_sinks("close")

    def settle(self) -> None:
        """Waits for sinks that deliver from a thread of their own, though not for the network."""
        self._tell_sinks("settle")

    def await_posts(self) -> None:
        self._tell_sinks("await_posts")

    def _judged(self, frame: Frame, check: Callable[[Judge, Frame, int], list[Alert]]) -> tuple[Alert, ...]:
        """The new alerts. The rows before them, which were held back, are written."""
        alerts: tuple[Alert, ...] = ()
        if self._judge is not None:
            with self.guarded("the rules"):
                alerts = tuple(check(self._judge, frame, self._attempt.rank))
            self._look_for_a_stop(self._judge, alerts, frame.step)
        if alerts:
            self.alerted_steps += any(alert.severity != "note" for alert in alerts)
            self._thinning.keep_around(frame.step)
            self._update_alerts_at = 0.0  # or one that still lasts would seem to have ended before these
        for held in self._thinning.release_alerted(frame.step):
            self._pass_on(held)
        return alerts

    def _look_for_a_stop(self, judge: Judge, new: Sequence[Alert], step: int) -> None:
        """A reload may have named an alert that is still going on. Each stops training once."""
        if (options := self._attempt.config.alerts).stop_on:
            seen = [*new, *(each for each in judge.alerts if each.last_step >= step)]
            due = [each for each in seen if options.stops_on(each) and each.identity not in self._stopped_for]
            self._stopped_for.update(each.identity for each in due)
            for each in due:  # the script may roll back, and is then to be stopped by the next such fault too
                judge.fold_only_within(each, REACH_STEPS * self._attempt.config.every)
            self.stopping_alert = self.stopping_alert or next(iter(due), None)

    def _heed_alerts_elsewhere(self) -> None:
        """Asks the sinks that hear from other ranks and from `watch`."""
        if self._last is None or not self._thinning.has_begun:
            return
        steps: list[int] = []
        for name, sink in self._sinks.items():
            with self.guarded(name):
                steps += getattr(sink, "take_alerted_steps", list)()
        for step in steps:
            if not self._thinning.keep_around(step):
                self._notes.say(
                    f"this rank heard of an alert at step {step} too late to store all the steps around it. Narrow "
                    "targets, lower write_every or, in a large job, keep `trainermon watch` running from the start.",
                    topic="late alert",
                )
        for held in self._thinning.release_alerted(self._last.step + 1):
            self._pass_on(held)

    def _report(self, part: str, error: Exception) -> None:
        if self._notes.strict:
            self.error = self.error or error
        elif (
            isinstance(error, OSError) and error.errno and part in self._builders and is_built_in(self._builders[part])
        ):
            # A full disk stops every sink, and is one piece of news.
            self._notes.say(
                f"cannot write to {quoted(self._attempt.folder)} ({error.strerror}). Training goes on. Steps "
                "wait in memory for writing to work again, and are lost if that takes too long. Free some space, "
                "or choose another output_dir.",
                topic="write",
            )
        else:
            self._notes.failure(part, error)

    def _tell_sinks(self, method: str, *args: object) -> None:
        """Calls the method on each sink that has it."""
        for name, sink in self._sinks.items():
            with self.guarded(name):
                if hasattr(sink, method):
                    getattr(sink, method)(*args)

    def _pass_on(self, frame: Frame) -> None:
        for name, sink in self._sinks.items():
            try:
                sink.write(frame)
            except Exception as error:
                self._report(name, error)


def _emptied(frame: Frame) -> Frame:
    """Of the same step, to carry the notes and alerts that come later."""
    return Frame(frame.step, frame.wall_time, frame.key_table, frame.key_ids[:0], frame.moments[:0], {})
