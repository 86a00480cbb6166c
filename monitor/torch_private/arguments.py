"""The arguments of a module call, for code that runs inside its global pre-hook and is not handed them."""

from __future__ import annotations

import sys
from typing import Any

from torch.nn.modules import module as module_internals


def of_current_call() -> tuple[tuple[Any, ...], dict[str, Any]]:
    frame = sys._getframe(1)
    while frame.f_globals is not vars(module_internals):
        if frame.f_back is None:
            return (), {}
        frame = frame.f_back
    return frame.f_locals["args"], frame.f_locals["kwargs"]
