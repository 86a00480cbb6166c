"""Sends each tensor to the kernel that serves it."""

from __future__ import annotations

import math
import struct
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import native, reference, streams
from monitor.kernels.device_rows import DeviceRows
from monitor.kernels.on_gpu import GpuKernel, GpuSample
from monitor.kernels.sampling import sample_grid, sample_of
from monitor.kernels.unpacking import Unmeasurable, plain_pieces
from monitor.stats.moments import COUNTS

#: Rows of moments: float64 bytes from the C kernel, or still on a device, from Triton or from torch operations.
Block = bytes | DeviceRows | Tensor
#: A number on the host, or a 0-d tensor that is still on its device.
Value = float | Tensor
FINGERPRINT_SAMPLE = 4096


@dataclass(frozen=True)
class Sample:
    """Some elements of each of several tensors, as they were. Positions refer to `tensors`."""

    tensors: Sequence[Tensor]
    limit: int
    native_positions: list[int]
    native_copy: bytes
    other_copies: dict[int, Tensor]
    gpu_copies: Sequence[GpuSample] = ()


class Kernels:
    """The C kernel for CPU tensors and Triton for CUDA ones, where they work and are wanted. Else torch operations."""

    def __init__(self, eps: float, use_native: bool = True, say: Callable[[str], object] = warnings.warn) -> None:
        self.is_native = use_native and native.IS_BUILT
        self._eps = max(eps, math.ulp(0))
        self.gpu = GpuKernel(self._eps, say) if use_native else None
        #: The row of `tensor / scale` if the C kernel can take the tensor as it is, else None. Runs no Python code.
        self.measure_plain: Callable[[Tensor, Value], bytes | None] = native.decline
        if self.is_native:
            self.measure_plain = partial(native.kernel.measure_one, float(self._eps), torch.get_num_threads)

    @property
    def name(self) -> str:
        return f"c-{native.kernel.instruction_set()}" if self.is_native else "torch"

    def measure(self, tensor: Tensor, scale: Value = 1.0) -> Block:
        """The rows of `tensor / scale`. Raises `Unmeasurable`."""
        if row := self.measure_plain(tensor, scale):
            return row
        with torch_private.unobserved():
            pieces = plain_pieces(tensor)
            if self.gpu is not None and len(pieces) == 1 and (rows := self.gpu.measure(pieces[0], scale)):
                return rows
            block, others = self.measure_many(pieces, scale)
            if not others:
                return block
            return torch.cat([reference.measure(piece, self._eps, scale) for piece in pieces])

    def measure_many(self, tensors: Sequence[Tensor], scale: Value = 1.0) -> tuple[bytes, list[int]]:
        """A row for each tensor that one call of the C kernel can take, and the positions of the others."""
        if not self.is_native or not isinstance(scale, float):
            return b"", list(range(len(tensors)))
        return native.kernel.measure(list(tensors), self._eps, scale, torch.get_num_threads())

    def histogram(self, tensor: Tensor, scale: Value = 1.0) -> list[Tensor]:
        with torch_private.unobserved():
            return [reference.histogram(piece, scale) for piece in plain_pieces(tensor)]

    @staticmethod
    def share(hits: Tensor, count: int) -> Block:
        if hits.is_cuda:
            streams.note_current(hits.get_device())
        with torch_private.unobserved():
            return reference.share(hits, count)

    def checksums(self, tensors: Sequence[Tensor]) -> Tensor:
        """One for each tensor, on the first one's device. Raises `Unmeasurable`."""
        with torch_private.unobserved():
            is_native = self.is_native and tensors[0].is_cpu
            if is_native and (words := native.kernel.sum_words(list(tensors), torch.get_num_threads())):
                return torch.frombuffer(bytearray(words), dtype=torch.int32).long()
            sums = [reference.checksum(_only_piece(tensor)) for tensor in tensors]
            return torch.stack([each.to(sums[0].device, non_blocking=not sums[0].is_cpu) for each in sums])

    def fingerprint(self, tensor: Tensor) -> Value | None:
        """A number that changes with a sample of the values, and with their order."""
        if self.is_native and (copy := native.kernel.copy([tensor], FINGERPRINT_SAMPLE, 1)[0]):
            return float(zlib.crc32(copy))
        if self.is_native and (span := native.span_of(tensor)) is not None:
            # It has gaps, as `batch[:, :-1]` has, and torch would copy all of it to take a sample.
            values = native.as_integers(span, tensor.element_size())
            return float(zlib.crc32(values.flat[:: sample_grid(values.size, FINGERPRINT_SAMPLE)[1]].tobytes()))
        if (sample := _copy_sample(tensor, FINGERPRINT_SAMPLE)) is None:
            return None
        with torch_private.unobserved():
            weights = torch.arange(1, len(sample) + 1, dtype=sample.dtype, device=sample.device).sin()
            return (sample.nan_to_num(0.5, 1.5, -1.5).clamp(-1e9, 1e9) * weights).sum()

    def value(self, tensor: Tensor, scale: Value = 1.0) -> Value:
        """A copy of a one-element tensor, divided by `scale`. Raises `Unmeasurable`."""
        if self.is_native and isinstance(scale, float) and scale and (copy := native.kernel.copy([tensor], 1, 1)[0]):
            number: float = struct.unpack("d", copy)[0]
            return number / scale
        with torch_private.unobserved():
            piece = _only_piece(tensor)
            if isinstance(scale, Tensor) and not piece.is_cpu:
                scale = scale.to(piece.device, non_blocking=True)
            return piece.reshape(()).to(reference.wide_dtype(piece.device)) / scale

    def sample(self, tensors: Sequence[Tensor], limit: int) -> Sample:
        """Copies at most `limit` elements of each tensor. Leaves out those that cannot be read."""
        native_copy, others = b"", list(range(len(tensors)))
        if self.is_native:
            native_copy, others = native.kernel.copy(list(tensors), limit, torch.get_num_threads())
        if not others:
            return Sample(tensors, limit, list(range(len(tensors))), native_copy, {})
        gpu_copies = self.gpu.sample(tensors, limit) if self.gpu is not None else []
        left = sorted(set(others).difference(*(each.positions for each in gpu_copies)))
        other_copies = {i: copy for i in left if (copy := _copy_sample(tensors[i], limit)) is not None}
        positions = sorted(set(range(len(tensors))).difference(others))
        return Sample(tensors, limit, positions, native_copy, other_copies, gpu_copies)

    def changes(self, sample: Sample) -> list[tuple[list[int], Block]]:
        """The positions and rows of the change since `sample`, with counts scaled up to whole tensors."""
        blocks: list[tuple[list[int], Block]] = []
        if sample.native_positions:
            tensors = [sample.tensors[position] for position in sample.native_positions]
            threads = torch.get_num_threads()
            rows, _ = native.kernel.measure_change(tensors, sample.limit, sample.native_copy, self._eps, threads)
            blocks.append((sample.native_positions, rows))
        for copy in sample.gpu_copies:
            if self.gpu is not None and (launched := self.gpu.measure_changes(sample.tensors, copy)):
                blocks.append((copy.positions, launched))
        with torch_private.unobserved():
            for position, before in sample.other_copies.items():
                piece = _only_piece(sample.tensors[position])
                change = sample_of(piece, sample.limit).to(before.dtype) - before
                block = reference.measure(change, self._eps)
                block[:, COUNTS] = (block[:, COUNTS] * (piece.numel() / max(len(before), 1))).round()
                blocks.append(([position] * len(block), block))
        return blocks


def _only_piece(tensor: Tensor) -> Tensor:
    pieces = plain_pieces(tensor)
    if len(pieces) != 1:
        raise Unmeasurable("sparse and nested values")
    return pieces[0]


def _copy_sample(tensor: Tensor, limit: int) -> Tensor | None:
    with torch_private.unobserved():
        try:
            piece = _only_piece(tensor)
        except Unmeasurable:
            return None
        return sample_of(piece, limit).to(reference.wide_dtype(piece.device), copy=True)
