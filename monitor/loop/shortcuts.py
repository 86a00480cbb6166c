"""Runs the usual case of a hook in C. Between torch's operators, Python runs from cold caches, at a third of its speed.

The Python method says what is right. Its shortcut in csrc/hooks.c reads and writes the same attributes, and calls the
method for any case but the usual one. tests/test_shortcuts.py holds the two to the same results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from monitor import torch_private

try:
    from monitor.loop import _hooks
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True
    _hooks.connect(
        torch.Tensor,
        torch_private.graph_task_id,
        torch_private.next_node_number,
        torch_private.is_in_function_transform,
        torch.is_grad_enabled,
    )


def shortcut(owner: object, method: str) -> Callable[[Any, Any], None]:
    """For `ModuleCalls.enter` and `exit`, `Tap.__call__` and `GradientHooks.receive`."""
    return _hooks.bind(owner, method) if IS_BUILT else getattr(owner, method)
