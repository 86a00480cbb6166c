"""Tells each alert of a followed run once to each place, and remembers that across restarts."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from monitor.alerts import Alert
from monitor.analysis.charge import Charge
from monitor.delivery import Courier, post
from monitor.notes import Notes
from monitor.store import layout
from monitor.store.files import append_whole

#: After a webhook has refused an alert, or not answered.
REPOST_SECONDS, MAX_POSTS = 60.0, 5
CLOSING_SECONDS = 8.0
PAUSE_SLACK_SECONDS = 30.0


@dataclass
class _Post:
    alert: Alert
    due_at: float = 0.0
    failures: int = 0


class Announcer:
    """An alert is marked after it has arrived, so only a kill between the two can repeat one, and none is lost."""

    def __init__(self, run: Path, notes: Notes, show: Callable[[Alert], None], webhook: str | None) -> None:
        self._run, self._notes, self._show, self._webhook = run, notes, show, webhook
        # Apart, so that a process without a webhook keeps none from posting.
        folder = run / layout.MERGED_FOLDER
        self._shown = _Ledger(folder / "announced.jsonl", folder / "announcing.lock", notes)
        self._posted = _Ledger(folder / "posted.jsonl", folder / "posting.lock", notes)
        self._courier = Courier("webhook", notes)
        #: By mark. They are kept here, as a rollback takes its alerts out of the run.
        self._posts: dict[str, _Post] = {}
        self._pauses = _Pauses()

    def announce(self, alerts: Sequence[Alert], job_of: Callable[[Alert], int]) -> None:
        """While another process is in charge of posting, this one only shows them."""
        if alerts:
            self._shown.take_charge()
        is_posting = bool(alerts and self._webhook and self._posted.take_charge())
        for alert in alerts:
            shown, posted = (mark_of(place, alert, job_of(alert)) for place in ("console", "webhook"))
            if shown not in self._shown.marks:
                self._show(alert)
                self._shown.add(shown)
            is_routine = self._pauses.is_routine(alert)
            if is_posting and posted not in self._posted.marks and not is_routine:
                self._posts.setdefault(posted, _Post(alert)).alert = alert
        if self._webhook:
            self._send_those_due(self._webhook)

    def close(self) -> None:
        self._courier.close(CLOSING_SECONDS)
        self._shown.close()
        self._posted.close()

    def _send_those_due(self, url: str) -> None:
        self._posts = {mark: each for mark, each in self._posts.items() if mark not in self._posted.marks}
        for mark, each in self._posts.items():
            if time.monotonic() >= each.due_at and each.failures < MAX_POSTS and self._courier.has_room:
                each.due_at = math.inf
                self._courier.send(partial(self._post, url, each, mark))

    def _post(self, url: str, pending: _Post, mark: str) -> None:
        if post(url, pending.alert, str(self._run), self._notes):
            self._posted.add(mark)
        else:
            pending.failures += 1
            pending.due_at = time.monotonic() + REPOST_SECONDS


class _Pauses:
    """Times the pauses that a job is seen to make, from when each is first noted."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._noted_at = self._seconds = 0.0
        #: Of those that have ended.
        self._longest: float | None = None

    def is_routine(self, alert: Alert) -> bool:
        """A checkpoint or an evaluation that comes back for a month is news only if it takes much longer."""
        if (alert.rule, alert.severity) != ("long_pause", "note"):
            return False
        if alert.step != self._step:
            self._longest = None if self._step is None else max(self._longest or 0.0, self._seconds)
            self._step, self._noted_at = alert.step, time.monotonic()
        self._seconds = time.monotonic() - self._noted_at
        return self._longest is not None and self._seconds < 2 * self._longest + PAUSE_SLACK_SECONDS


class _Ledger:
    """A file of marks, which only the process in charge adds to."""

    def __init__(self, path: Path, lock: Path, notes: Notes) -> None:
        self.marks: set[str] = set()
        self._path, self._charge, self._notes = path, Charge(lock), notes
        self._is_in_charge = False
        self._read()

    def take_charge(self) -> bool:
        if not self._charge.is_held:
            self._is_in_charge = self._charge.take()
            if self._is_in_charge:
                self._path.touch()
                self._read()
        return self._is_in_charge

    def add(self, mark: str) -> None:
        self.marks.add(mark)
        if self._is_in_charge:
            try:
                # The line break comes first, so that a line which a kill has cut short spoils no other.
                append_whole(self._path, f"\n{mark}".encode(), is_new=False)
            except OSError as error:
                self._notes.say(f"cannot note which alerts were told ({error.strerror}), so a restart may repeat them.")

    def close(self) -> None:
        self._charge.close()

    def _read(self) -> None:
        with suppress(FileNotFoundError):
            self.marks.update(self._path.read_text(encoding="ascii", errors="replace").splitlines())


def mark_of(place: str, alert: Alert, job: int) -> str:
    """The same while an alert's count grows, and while more ranks join it."""
    return json.dumps([place, job, *alert.identity, alert.severity])
