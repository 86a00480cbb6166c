"""Launches the Triton programs on the stream that training is using. Nothing here waits for the device.

csrc/launch.c does the usual case of `Launcher.measure` again, on the same attributes.
"""

from __future__ import annotations

import struct
import threading
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monitor import torch_private
from monitor.kernels import streams
from monitor.kernels.cuda import programs
from monitor.kernels.cuda.direct import direct_launch
from monitor.kernels.cuda.reductions import FLOAT64, TILE
from monitor.kernels.device_rows import ROW_WIDTH, DeviceRows
from monitor.kernels.forks import kept_in_children
from monitor.kernels.sampling import sample_grid
from monitor.kernels.spans import Span, Table

SLAB_ROWS = 4096
#: A lane adds up one value of each tile in float32, so more tiles than this in a part would lose digits.
MAX_TILES = 64
_TILE: int = TILE.value


@dataclass(frozen=True)
class DeviceSample:
    copy: Tensor
    counts: NDArray[np.int64]
    #: For each tensor: its sample's size, spacing and address.
    places: NDArray[np.int64]


class _Workspace:
    """The memory of one stream. It is allocated there, so that the allocator never hands it on too early."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.key = device.index, stream
        self.stream = None if programs.IS_INTERPRETED else torch.cuda.current_stream(device)
        self._device = device
        self._taking = threading.Lock()
        self._taken = self._rows = self._parts = self._tensors = 0
        #: The last loss scale, and its copy here. A copy between devices makes their streams wait for each other.
        self.scales: tuple[Tensor, Tensor] | None = None

    def take(self, rows: int, parts: int) -> tuple[DeviceRows, int, int, Tensor]:
        """Rows for the result, and the addresses of room for the parts' rows and of a zero for each tensor.

        The caller must keep their tensor until it has launched, as another thread may replace it with a larger one.
        """
        with self._taking:
            if self._taken + rows > self._rows:
                self._slab = kept_in_children(self._zeros(size := max(rows, SLAB_ROWS), ROW_WIDTH))
                self._slab_at, self._taken, self._rows = self._slab.data_ptr(), 0, size
            if parts > self._parts or rows > self._tensors:
                # The sizes change last, as the device may have no memory left.
                all_parts, tensors = max(2 * parts, self._parts), max(2 * rows, self._tensors)
                self._scratch = self._zeros(8 * all_parts + tensors)
                self._scratch_at, self._parts, self._tensors = self._scratch.data_ptr(), all_parts, tensors
            first = self._taken
            self._taken = first + rows
            taken = DeviceRows(self._slab, first, rows, self._slab_at + 8 * ROW_WIDTH * first)
            return taken, self._scratch_at, self._scratch_at + 64 * self._parts, self._scratch

    def _zeros(self, *shape: int) -> Tensor:
        with torch_private.unobserved():
            return torch.zeros(shape, dtype=torch.float64, device=self._device)


class Launcher:
    """Of one device. Under Triton's interpreter that is the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._workspaces: dict[int, _Workspace] = {}
        self._programs = programs.PROGRAMS_PER_PROCESSOR
        if not programs.IS_INTERPRETED:
            self._programs *= torch.cuda.get_device_properties(device).multi_processor_count
        kernels = list(map(self._compiled, (programs.measure_tensor, programs.measure_list, programs.copy_samples)))
        launch = _interpret if programs.IS_INTERPRETED else _launch
        self._measure_tensor, self._measure_list, self._copy_samples = (
            partial(launch, kernel, self._index) for kernel in kernels
        )
        self.sizing = self._programs, _TILE, MAX_TILES
        self.direct = None if programs.IS_INTERPRETED else direct_launch(kernels[0], self.sizing)

    def measure(self, span: Span, eps: float, scale: float | Tensor, only_if: DeviceRows | None = None) -> DeviceRows:
        """If `only_if` is finite, nothing is read, and the row is empty."""
        stream, workspace = self._workspace()
        part_size = self._part_size(span[2])
        parts = -(-span[2] // part_size) or 1
        row, partials, tickets, _scratch = workspace.take(1, parts)
        divisor, scale = self._divisor(scale, workspace)
        condition = only_if.address if only_if is not None and only_if.slab is row.slab else 0
        self._measure_tensor(
            parts, stream, *span, condition, part_size, _bits(eps), *divisor, row.address, partials, tickets
        )
        return row

    def sample(self, table: Table, limit: int) -> DeviceSample:
        counts = table[:, 2]
        distinct, inverse = np.unique(counts, return_inverse=True)
        grids = np.array([sample_grid(count, limit) for count in distinct.tolist()], np.int64)[inverse]
        with torch_private.unobserved():
            copy = torch.empty(int(grids[:, 0].sum()), dtype=torch.float64, device=self._device)
        addresses = copy.data_ptr() + 8 * (grids[:, 0].cumsum() - grids[:, 0])
        sample = DeviceSample(copy, counts, np.column_stack([grids, addresses]))
        self._copy(table, sample, as_change=False)
        return sample

    def measure_changes(self, table: Table, sample: DeviceSample, eps: float) -> DeviceRows:
        """The table must have the sample's counts. Uses the sample up."""
        self._copy(table, sample, as_change=True)
        sizes, _, addresses = sample.places.T
        changes = np.column_stack([addresses, np.full(len(table), FLOAT64.value), sizes, sample.counts])
        return self.measure_list(changes, eps, 1.0)

    def _copy(self, table: Table, sample: DeviceSample, as_change: bool) -> None:
        uploaded = self._upload(np.column_stack([table[:, :2], sample.places]))
        self._copy_samples(len(table), self._workspace()[0], uploaded.data_ptr(), int(as_change))

    def measure_list(self, table: Table, eps: float, scale: float | Tensor) -> DeviceRows:
        """In one launch."""
        stream, workspace = self._workspace()
        # Several rounds of programs even out the tensors' sizes.
        part_size = self._part_size(int(table[:, 2].sum()) // 8)
        parts = np.maximum(-(-table[:, 2] // part_size), 1)
        uploaded, all_parts = self._upload(np.column_stack([table, parts.cumsum() - parts, parts])), int(parts.sum())
        rows, partials, tickets, _scratch = workspace.take(len(table), all_parts)
        divisor, scale = self._divisor(scale, workspace)
        arguments = uploaded.data_ptr(), len(table), part_size, _bits(eps), *divisor, rows.address, partials, tickets
        self._measure_list(all_parts, stream, *arguments)
        return rows

    def _part_size(self, count: int) -> int:
        return _TILE * min(-(-count // (_TILE * self._programs)) or 1, MAX_TILES)

    def _divisor(self, scale: float | Tensor, workspace: _Workspace) -> tuple[tuple[int, int], float | Tensor]:
        """The two arguments, and what the caller must keep until it has launched."""
        if not isinstance(scale, Tensor):
            return (_bits(scale), 0), scale
        if scale.dtype is not torch.float64 or scale.device != self._device:
            if (scales := workspace.scales) is None or scales[0] is not scale:
                with torch_private.unobserved():
                    scales = workspace.scales = scale, scale.to(self._device, torch.float64, non_blocking=True)
            scale = scales[1]
        return (0, scale.data_ptr()), scale

    def _workspace(self) -> tuple[int, _Workspace]:
        stream = 0 if self._index is None else torch_private.current_raw_stream(self._index)
        if (workspace := self._workspaces.get(stream)) is None:
            workspace = self._workspaces.setdefault(stream, _Workspace(self._device, stream))
        if workspace.stream is not None:
            streams.WRITTEN_ON[workspace.key] = workspace.stream
        return stream, workspace

    def _upload(self, table: NDArray[np.int64]) -> Tensor:
        with torch_private.unobserved():
            return streams.to_device(torch.from_numpy(np.ascontiguousarray(table)), self._device)

    def _compiled(self, program: Any) -> Any:
        if programs.IS_INTERPRETED:
            return program
        with torch.cuda.device(self._device):
            kernel = program.warmup(*[0] * len(program.arg_names), grid=(1,), **programs.OPTIONS)
            kernel[1, 1, 1]  # loads it on this device
        return kernel


def _interpret(program: Any, device: int | None, count: int, stream: int, *arguments: int) -> None:
    program[(count,)](*arguments)


def _launch(kernel: Any, device: int | None, count: int, stream: int, *arguments: int) -> None:
    """Going through the compiled kernel spares Triton its look at each argument."""
    if torch_private.current_cuda_device() == device:
        kernel[count, 1, 1](*arguments, stream=stream)
    else:
        with torch.cuda.device(device):
            kernel[count, 1, 1](*arguments, stream=stream)


@lru_cache(maxsize=16)
def _bits(value: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits
