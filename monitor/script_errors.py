"""Tells the exception that ends training from one that training has gone on after."""

from __future__ import annotations

import sys

_Mark = tuple[int, ...]


class ScriptErrors:
    """A script may train inside an `except` block, and a notebook keeps its last error for as long as it runs."""

    def __init__(self) -> None:
        #: Of the error that training has gone on after, and of the one that was being handled in the last step.
        self._survived = self._in_last_step = _mark_of(sys.exc_info()[1])
        self._printed = _mark_of(_last_printed())

    def note_step(self) -> None:
        """One step may be a last one before the error is raised again. Two mean that training goes on."""
        handled = _mark_of(sys.exc_info()[1])
        self._survived = handled if handled == self._in_last_step else ()
        self._in_last_step, self._printed = handled, _mark_of(_last_printed())

    def note_escape(self) -> None:
        """The error that is being handled is leaving the monitor's `with` block."""
        if self._survived == _mark_of(sys.exc_info()[1]):
            self._survived = ()

    def is_new(self, error: BaseException) -> bool:
        return _mark_of(error) != (self._printed if error is _last_printed() else self._survived)

    def ending_error(self) -> BaseException | None:
        """The new one that is being handled or, at exit, that has ended the script."""
        errors = sys.exc_info()[1], _last_printed()
        return next((each for each in errors if each is not None and self.is_new(each)), None)


def _last_printed() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _mark_of(error: BaseException | None) -> _Mark:
    """Holding the error would keep its frames' tensors alive. A later one may get its id, but is caught elsewhere."""
    if error is None or (caught := error.__traceback__) is None:
        return (id(error),)
    return id(error), id(caught.tb_frame), caught.tb_lasti
