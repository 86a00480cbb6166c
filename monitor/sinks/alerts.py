"""Takes new alerts to the console, the user's callbacks and the webhook."""

from __future__ import annotations

import hashlib
import logging
from functools import partial

from monitor.alerts import Alert
from monitor.delivery import Courier, post
from monitor.notes import to_console
from monitor.records import Attempt, Frame
from monitor.store import layout

#: How long `flush` and `close` wait for a callback, and `close` for the webhook.
CALLBACK_SECONDS, WEBHOOK_SECONDS = 3.0, 8.0
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "note": logging.INFO}


class AlertSink:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._options = attempt, attempt.config.alerts
        self._callbacks, self._webhook = Courier("callback", attempt.notes), Courier("webhook", attempt.notes)

    def reconfigure(self, attempt: Attempt) -> None:
        self._options = attempt.config.alerts

    def write(self, frame: Frame) -> None:
        for alert in frame.alerts:
            to_console(f"{alert.headline} Try: {alert.advice}", _LEVELS[alert.severity])
            for callback in filter(None, [self._options.callback, *self._attempt.callbacks]):
                self._callbacks.send(partial(callback, alert))
            if self._options.webhook is not None:
                self._webhook.send(partial(self._post, self._options.webhook.get_secret_value(), alert))

    def flush(self) -> None:
        pass

    def settle(self) -> None:
        self._callbacks.settle(CALLBACK_SECONDS)

    def await_posts(self) -> None:
        self._webhook.settle(WEBHOOK_SECONDS)

    def close(self) -> None:
        self._callbacks.close(CALLBACK_SECONDS)
        self._webhook.close(WEBHOOK_SECONDS)

    def _post(self, url: str, alert: Alert) -> None:
        if self._attempt.world_size == 1 or self._is_first_with(alert):
            post(url, alert, str(self._attempt.folder), self._attempt.notes)

    def _is_first_with(self, alert: Alert) -> bool:
        """A thousand ranks may find the same thing in one step. The first to make this file speaks for all."""
        digest = hashlib.blake2b(ascii((self._attempt.job, alert.identity)).encode(), digest_size=8).hexdigest()
        try:
            (folder := self._attempt.folder / layout.POSTED_FOLDER).mkdir(parents=True, exist_ok=True)
            (folder / digest).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
