"""Keeps a forked child, such as a loader worker, from freeing what the monitor has on a CUDA device.

The destructor of an event, or of memory that another stream has used, calls CUDA. After a fork that aborts the process.
"""

from __future__ import annotations

import os
import weakref
from typing import TypeVar

Thing = TypeVar("Thing")

_ALIVE: weakref.WeakSet[object] = weakref.WeakSet()
_INHERITED: list[object] = []


def kept_in_children(thing: Thing) -> Thing:
    _ALIVE.add(thing)
    return thing


# Registered before the monitor's other handler, which lets go of everything.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _INHERITED.extend(_ALIVE))
