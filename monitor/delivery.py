"""Takes alerts to where they may be slow to arrive, from a thread of their own."""

from __future__ import annotations

import base64
import html
import http.client
import json
import queue
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

from monitor.alerts import Alert
from monitor.notes import Notes
from monitor.wording import printable

MAX_WAITING = 1000
TIMEOUT_SECONDS = 5.0
#: Before the second and the third try.
RETRY_SECONDS = (1.0, 4.0)
MAX_RETRY_AFTER_SECONDS = 30.0
#: Slack cuts a message's text at 40,000 characters, and advises 4,000.
MAX_TEXT = 3500


class Courier:
    """Runs jobs in order. Its thread starts with the first, so a healthy run has none."""

    def __init__(self, name: str, notes: Notes) -> None:
        self._name, self._notes = name, notes
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._thread: threading.Thread | None = None

    @property
    def has_room(self) -> bool:
        return self._jobs.qsize() < MAX_WAITING

    def send(self, job: Callable[[], object]) -> None:
        if not self.has_room:
            self._notes.say(f"the alert {self._name} is stuck, so further alerts do not reach it.")
            return
        self._jobs.put(job)
        if self._thread is None:
            # If it cannot start, the job waits for the next try.
            (thread := threading.Thread(target=self._run, name=f"trainermon-{self._name}", daemon=True)).start()
            self._thread = thread

    def settle(self, seconds: float) -> bool:
        """Whether all that was sent so far is done within this time."""
        if self._thread is None:
            return True
        done = threading.Event()
        self._jobs.put(done.set)
        return done.wait(seconds)

    def close(self, seconds: float) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(seconds)
            if self._thread.is_alive():
                self._notes.say(f"some alerts had not reached the {self._name} by the end. The run's folder has all.")

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except BaseException as error:  # a callback may even call sys.exit
                message = f"the alert {self._name} raised {type(error).__name__}: {error}. Training goes on."
                self._notes.say(message, topic=("courier", self._name))


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one as a GET without the body, and report success."""

    def redirect_request(self, *args: Any) -> None:
        return None


def webhook_body(alert: Alert, run: str) -> bytes:
    lines = f"{alert.severity}: {alert.rule} in {run}", str(alert), f"Try: {alert.advice}"
    text = "\n".join(map(printable, lines))[:MAX_TEXT]
    # Slack reads &, < and > as markup, even with mrkdwn off.
    body = {"text": html.escape(text, quote=False), "mrkdwn": False, "run": run, "alert": alert.as_json()}
    return json.dumps(body).encode()


def _request(url: str, body: bytes) -> urllib.request.Request:
    """urllib would take `user:password@` for a part of the host's name."""
    parts, headers = urllib.parse.urlsplit(url), {"Content-Type": "application/json"}
    if parts.username is not None:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return urllib.request.Request(url, body, headers)


def post(url: str, alert: Alert, run: str, notes: Notes) -> bool:
    """Whether it arrived. No message has the URL, nor any text of an error, which might."""
    request = _request(url, webhook_body(alert, run))
    for pause in (*RETRY_SECONDS, None):
        remedy = "Check its URL."
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS):
                return True
        except urllib.error.HTTPError as error:
            with error:
                cause, asked = f"HTTP status {error.code}", error.headers.get("Retry-After", "")
            if error.code < 500 and error.code not in (408, 429):
                break
            remedy = "Its server is down or busy."
            if pause is not None and asked.isdecimal():
                pause = min(float(asked), MAX_RETRY_AFTER_SECONDS)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__
        if pause is not None:
            time.sleep(pause)
    notes.say(f"an alert did not reach the webhook ({cause}). {remedy} The run's folder has all alerts.")
    return False
