"""Waits for MindSpore's queue of operators, and hands on the errors that come out of it.

An operator that fails raises once, in whoever waits next. When that is the monitor, the error is still the script's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from monitor.integrations.mindspore import private

_MARK = "_met_by_trainermon"
_errors: list[Exception] = []


def await_address(tensor: Any) -> int:
    """Of the first element, once all queued operators have run. 0 if there are no values to read."""
    try:
        return 0 if _errors else int(private.address_of(tensor))
    except Exception as error:
        _errors.append(error)
        return 0


@contextmanager
def reading_after(tensor: Any) -> Iterator[bool]:
    """Yields whether a queued operator has failed. Inside, tensors are read anyway, so they must be older than that."""
    await_address(tensor)
    met, _errors[:] = list(_errors), []
    try:
        yield bool(met)
    finally:
        _errors[:] = met or _errors


def raise_deferred_error() -> None:
    """For where an exception reaches the script."""
    if _errors:
        error = _errors.pop()
        vars(error)[_MARK] = True
        raise error


def was_handed_on(error: Exception) -> bool:
    return _MARK in vars(error)
