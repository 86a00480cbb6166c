"""Keeps what the monitor has on a CUDA device from being freed in a forked child, or after a fault of the device.

The destructor of an event, or of memory that another stream has used, calls CUDA. There, that aborts the process.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

Thing = TypeVar("Thing")

_ALIVE: weakref.WeakSet[object] = weakref.WeakSet()
_INHERITED: list[object] = []
#: Each gives what it holds at the moment of a fork, and would let go of in the child.
HOLDERS: list[Callable[[], Iterable[object]]] = [lambda: _ALIVE]


def kept_in_children(thing: Thing) -> Thing:
    _ALIVE.add(thing)
    return thing


def keep_for_good() -> None:
    """A list would not do, as the interpreter empties its modules when it ends."""
    for thing in list(_ALIVE):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


atexit.register(keep_for_good)
# Registered before the monitor's other handler, which lets go of everything.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _INHERITED.extend(each for held in HOLDERS for each in held()))
