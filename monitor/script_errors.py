"""Tells the exception that ends training from one that training has gone on after."""

from __future__ import annotations

import sys


class ScriptErrors:
    """A script may train inside an `except` block, and a notebook keeps its last error for as long as it runs."""

    def __init__(self) -> None:
        self.pass_over_current()

    def pass_over_current(self) -> None:
        self._survived = [_mark_of(error) for error in _current_errors()]

    def is_new(self, error: BaseException) -> bool:
        return _mark_of(error) not in self._survived

    def ending_error(self) -> BaseException | None:
        """The new one that is being handled or, at exit, that has ended the script."""
        return next(filter(self.is_new, _current_errors()), None)


def _current_errors() -> list[BaseException]:
    return [error for error in (sys.exc_info()[1], getattr(sys, "last_value", None)) if error is not None]


def _mark_of(error: BaseException) -> tuple[int, ...]:
    """Holding the error would keep its frames' tensors alive. A later one may get its id, but is caught elsewhere."""
    caught = error.__traceback__
    return (id(error),) if caught is None else (id(error), id(caught.tb_frame), caught.tb_lasti)
