"""Brings a step's results to the host in one copy for each device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monitor import torch_private
from monitor.stats import Column


class Transfer:
    """Starts on the training thread, which does not wait. `wait` is for the writer thread."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        positions: dict[torch.device, list[int]] = defaultdict(list)
        for position, tensor in enumerate(tensors):
            positions[tensor.device].append(position)
        self._sizes = np.array([tensor.numel() for tensor in tensors])
        self._copies: list[tuple[list[int], Tensor, torch.Event | None]] = []
        for device, group in positions.items():
            with torch_private.unobserved():
                joined = torch.cat([tensors[position].flatten() for position in group])
                # Other backends have no event that would say when the copy is done.
                has_events = device.type in ("cuda", "xpu")
                copy = joined.to("cpu", non_blocking=has_events)
            done = torch.get_device_module(device).current_stream(device).record_event() if has_events else None
            self._copies.append((group, copy, done))

    def wait(self) -> list[Column]:
        """The tensors' values, flattened, in their first order."""
        arrays: dict[int, Column] = {}
        for group, copy, done in self._copies:
            if done is not None:
                done.synchronize()
            parts = np.split(copy.numpy().astype(np.float64), np.cumsum(self._sizes[group])[:-1])
            arrays.update(zip(group, parts, strict=True))
        return [arrays[position] for position in range(len(arrays))]
