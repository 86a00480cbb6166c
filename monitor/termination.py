"""Gives each monitor a moment to write its steps when SIGTERM is about to end the process."""

from __future__ import annotations

import threading
import time
from contextlib import ExitStack
from importlib import import_module
from typing import Any, Protocol

from monitor.patching import SharedPatch

#: The process dies after this long, whatever has been written. Slurm, Kubernetes and torchrun allow 30 seconds.
GRACE_SECONDS = 5

_is_dying = False


class Mortal(Protocol):
    def save_before_dying(self) -> None: ...

    def await_posts(self) -> None:
        """Only once all have saved, as a webhook may take the rest of the time."""


def halt_if_dying() -> None:
    """For the end of a step. Without the monitor the process would be gone, so it must not begin another."""
    if _is_dying:
        time.sleep(2 * GRACE_SECONDS)


def _install(stack: ExitStack) -> None:
    try:
        sigterm = import_module("monitor._sigterm")
    except ImportError:
        return  # there was no C compiler, which the kernel's note tells
    if sigterm.install():
        thread = threading.Thread(target=_save_before_dying, args=[sigterm], name="trainermon-sigterm", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            sigterm.uninstall()  # with no thread to hear of it, the signal would be ignored
        else:
            stack.callback(thread.join)
            stack.callback(sigterm.uninstall)


def _save_before_dying(sigterm: Any) -> None:
    global _is_dying
    if sigterm.wait(GRACE_SECONDS):
        _is_dying = True
        try:
            for member in (members := BEFORE_SIGTERM.members):
                member.save_before_dying()
            for member in members:
                member.await_posts()
        finally:
            sigterm.die()


#: Its members are called on a thread of their own. A script that handles the signal itself is left to do so.
BEFORE_SIGTERM: SharedPatch[Mortal] = SharedPatch(_install)
