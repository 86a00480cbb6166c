"""Copies of tensors for `mode: tensors`, within a budget."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels.forks import kept_in_children
from monitor.notes import Notes
from monitor.store.files import replacing
from monitor.traces import files

#: A reader of one tensor loads its whole file, so files are kept about this small.
FILE_BYTES = 64 << 20
#: More than a tensor takes in its file's header.
HEADER_BYTES = 256


@dataclass
class Budget:
    """The bytes that one rank's traces have taken."""

    used: int = 0


class Copies:
    def __init__(self, budget: Budget, limit: int, notes: Notes) -> None:
        self._budget, self._limit, self._notes = budget, limit, notes
        #: Those that are yet to be written, by their number.
        self._files: dict[int, dict[str, Tensor]] = {}
        self._number = -1
        self._room = 0
        self._known: dict[Hashable, str] = {}
        kept_in_children(self)

    def keep(self, tensor: Tensor, checksum: int | None) -> str | None:
        """Where the values will be. Equal ones are kept once, where the checksum is known without waiting."""
        identity = checksum, tensor.shape, tensor.dtype
        if checksum is not None and identity in self._known:
            return self._known[identity]
        if self._budget.used + (size := tensor.nbytes + HEADER_BYTES) > self._limit:
            self._notes.say(
                f"trace.max_bytes ({self._limit:,}) is used up, so further tensors keep only their statistics. "
                "Raise it, or narrow trace.targets."
            )
            return None
        self._budget.used += size
        if size > self._room:
            self._number, self._room = self._number + 1, FILE_BYTES
        self._room -= size
        key = str(len(file := self._files.setdefault(self._number, {})))
        with torch_private.unobserved():
            order = torch.contiguous_format
            file[key] = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True, memory_format=order)
        place = self._known[identity] = f"{self._number}/{key}"
        return place

    def write(self, attempt: Path, step: int) -> None:
        from safetensors.torch import save

        for number, tensors in self._files.items():
            with replacing(files.values_path(attempt, step, number)) as temporary:
                # `save_file` has an error of its own for a full disk.
                temporary.write_bytes(save(tensors))
        self._files, self._room = {}, 0
