"""Brings a step's results to the host in one copy for each device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import streams
from monitor.kernels.forks import kept_in_children
from monitor.kernels.reference import wide_dtype
from monitor.stats import Column


class Transfer:
    """Starts on the training thread, which does not wait. `wait` is for the writer thread."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        positions: dict[tuple[torch.device, bool], list[int]] = defaultdict(list)
        for position, tensor in enumerate(tensors):
            # Joined with float32 results, a checksum would be rounded.
            goes_apart = not tensor.is_floating_point() and wide_dtype(tensor.device) != torch.float64
            positions[tensor.device, goes_apart].append(position)
        self._sizes = np.array([tensor.numel() for tensor in tensors])
        with torch_private.unobserved():
            self._copies = [
                (device, group, *_start_copy([tensors[position] for position in group], device))
                for (device, _), group in positions.items()
            ]
        if any(done is not None for *_, done in self._copies):
            kept_in_children(self)

    def has_arrived(self) -> bool:
        for device, _, _, done in self._copies:
            with _beside_training(device):
                if done is not None and not done.query():
                    return False
        return True

    def wait(self) -> list[Column]:
        """The tensors' values, flattened, in their first order."""
        arrays: dict[int, Column] = {}
        for at, (device, group, copy, done) in enumerate(self._copies):
            if done is not None:
                with _beside_training(device):
                    done.synchronize()
                # Freeing pinned memory calls CUDA, so it is done now, while the device is known to work.
                with torch_private.unobserved():
                    copy = copy.clone()
                self._copies[at] = device, group, copy, None
            parts = np.split(copy.numpy().astype(np.float64), np.cumsum(self._sizes[group])[:-1])
            arrays.update(zip(group, parts, strict=True))
        return [arrays[position] for position in range(len(arrays))]


def _start_copy(tensors: list[Tensor], device: torch.device) -> tuple[Tensor, Any]:
    """The copy on the host, and the event after which it is valid."""
    if device.type == "cuda":
        with streams.after_all_results(device.index) as stream:
            for tensor in tensors:
                tensor.record_stream(stream)
            copy = _joined(tensors).to("cpu", non_blocking=True)
            # A blocking event lets its waiter sleep. The usual kind spins, and takes a core from the data loader.
            return copy, stream.record_event(torch.cuda.Event(blocking=True))
    # Other backends have no event that would say when the copy is done.
    has_events = device.type == "xpu"
    copy = _joined(tensors).to("cpu", non_blocking=has_events)
    return copy, torch.get_device_module(device).current_stream(device).record_event() if has_events else None


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _beside_training(device: torch.device) -> AbstractContextManager[None]:
    return streams.beside_training(device.index) if device.type == "cuda" else nullcontext()
