"""Tells each alert of a followed run once to each place, and remembers that across restarts."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from monitor.alerts import Alert
from monitor.analysis.charge import Charge
from monitor.delivery import Courier, post
from monitor.notes import Notes
from monitor.store import layout
from monitor.store.files import append_whole

LEDGER_FILE, LOCK_FILE = "announced.jsonl", "announcing.lock"
#: After a webhook has refused an alert, or not answered.
REPOST_SECONDS, MAX_POSTS = 60.0, 5
CLOSING_SECONDS = 8.0


class Announcer:
    """An alert is marked after it has arrived, so only a kill between the two can repeat one, and none is lost."""

    def __init__(self, run: Path, notes: Notes, show: Callable[[Alert], None], webhook: str | None) -> None:
        self._run, self._notes, self._show, self._webhook = run, notes, show, webhook
        self._ledger = run / layout.MERGED_FOLDER / LEDGER_FILE
        self._charge = Charge(self._ledger.with_name(LOCK_FILE))
        self._courier = Courier("webhook", notes)
        self._is_in_charge = False
        self._writing = threading.Lock()
        self._told: set[str] = set()
        #: When each may next be posted, and how often it has been.
        self._posts: dict[str, tuple[float, int]] = {}
        self._read_ledger()

    def announce(self, alerts: Sequence[Alert], job_of: Callable[[Alert], int]) -> None:
        """While another process is in charge of the run, this one only shows them."""
        if alerts and not self._charge.is_held:
            self._take_charge()
        for alert in alerts:
            shown, posted = (mark_of(place, alert, job_of(alert)) for place in ("console", "webhook"))
            if shown not in self._told:
                self._show(alert)
                self._mark(shown)
            due_at, tries = self._posts.get(posted, (0.0, 0))
            is_due = posted not in self._told and time.monotonic() >= due_at and tries < MAX_POSTS
            if self._webhook and self._is_in_charge and is_due:
                self._posts[posted] = float("inf"), tries + 1
                self._courier.send(partial(self._post, self._webhook, alert, posted))

    def close(self) -> None:
        self._courier.close(CLOSING_SECONDS)
        self._charge.close()

    def _post(self, url: str, alert: Alert, mark: str) -> None:
        if post(url, alert, str(self._run), self._notes):
            self._mark(mark)
        self._posts[mark] = time.monotonic() + REPOST_SECONDS, self._posts[mark][1]

    def _take_charge(self) -> None:
        self._is_in_charge = self._charge.take()
        if self._is_in_charge:
            self._ledger.touch()
            self._read_ledger()

    def _read_ledger(self) -> None:
        with suppress(FileNotFoundError):
            self._told.update(self._ledger.read_text(encoding="ascii", errors="replace").splitlines())

    def _mark(self, mark: str) -> None:
        self._told.add(mark)
        if self._is_in_charge:
            try:
                # The line break comes first, so that a line which a kill has cut short spoils no other.
                with self._writing:
                    append_whole(self._ledger, f"\n{mark}".encode(), is_new=False)
            except OSError as error:
                self._notes.say(f"cannot note which alerts were told ({error.strerror}), so a restart may repeat them.")


def mark_of(place: str, alert: Alert, job: int) -> str:
    """The same while an alert's count grows, and while more ranks join it."""
    return json.dumps([place, job, *alert.identity, alert.severity])
