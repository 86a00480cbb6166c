"""Sends each tensor to the kernel that serves it."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import native, reference
from monitor.kernels.sampling import sample_grid, sample_of
from monitor.kernels.unpacking import Unmeasurable, plain_pieces
from monitor.stats import Moments
from monitor.stats.moments import COUNTS

#: Rows of moments: float64 bytes from the C kernel, or a matrix that is still on its device.
Block = bytes | Tensor
#: A number on the host, or a 0-d tensor that is still on its device.
Value = float | Tensor


@dataclass(frozen=True)
class Sample:
    """Some elements of each of several tensors, as they were. Positions refer to `tensors`."""

    tensors: Sequence[Tensor]
    limit: int
    native_positions: list[int]
    native_copy: bytes
    other_copies: dict[int, Tensor]


class Kernels:
    """The C kernel for CPU tensors, where it is built and wanted, and torch operations for the rest."""

    def __init__(self, eps: float, use_native: bool = True) -> None:
        self.is_native = use_native and native.IS_BUILT
        self._eps = max(eps, math.ulp(0))
        self._span_of: Callable[[Tensor], native.Span | None] = native.span_of if self.is_native else _no_span

    @property
    def name(self) -> str:
        return f"c-{native.kernel.instruction_set()}" if self.is_native else "torch"

    def measure(self, tensor: Tensor, scale: Value = 1.0) -> Block:
        """The rows of `tensor / scale`. Raises `Unmeasurable`."""
        span = self._span_of(tensor)
        if span is not None and isinstance(scale, float):
            return native.kernel.measure([span], self._eps, scale, torch.get_num_threads())
        with torch_private.unobserved():
            pieces = plain_pieces(tensor)
            block, others = self.measure_many(pieces, scale)
            if not others:
                return block
            return torch.cat([reference.measure(piece, self._eps, scale) for piece in pieces])

    def measure_many(self, tensors: Sequence[Tensor], scale: Value = 1.0) -> tuple[bytes, list[int]]:
        """A row for each tensor that one call of the C kernel can take, and the positions of the others."""
        if not self.is_native or not isinstance(scale, float):
            return b"", list(range(len(tensors)))
        found = list(map(self._span_of, tensors))
        spans = [span for span in found if span is not None]
        others = [i for i, span in enumerate(found) if span is None] if len(spans) < len(found) else []
        return native.kernel.measure(spans, self._eps, scale, torch.get_num_threads()), others

    def histogram(self, tensor: Tensor, scale: Value = 1.0) -> list[Tensor]:
        with torch_private.unobserved():
            return [reference.histogram(piece, scale) for piece in plain_pieces(tensor)]

    def value(self, tensor: Tensor, scale: Value = 1.0) -> Value:
        """A copy of a one-element tensor, divided by `scale`. Raises `Unmeasurable`."""
        span = self._span_of(tensor)
        if span is not None and isinstance(scale, float) and scale:
            number: float = struct.unpack("d", native.kernel.copy([span], 1))[0]
            return number / scale
        with torch_private.unobserved():
            piece = _only_piece(tensor)
            return piece.reshape(()).to(reference.wide_dtype(piece.device)) / scale

    def sample(self, tensors: Sequence[Tensor], limit: int) -> Sample:
        """Copies at most `limit` elements of each tensor. Leaves out those that cannot be read."""
        positions, spans, other_copies = [], [], {}
        for position, tensor in enumerate(tensors):
            if span := self._sample_span(tensor, limit):
                positions.append(position)
                spans.append(span)
            elif (copy := _copy_sample(tensor, limit)) is not None:
                other_copies[position] = copy
        native_copy = native.kernel.copy(spans, torch.get_num_threads()) if spans else b""
        return Sample(tensors, limit, positions, native_copy, other_copies)

    def changes(self, sample: Sample) -> list[tuple[list[int], Block]]:
        """The positions and rows of the change since `sample`, with counts scaled up to whole tensors."""
        blocks: list[tuple[list[int], Block]] = []
        if sample.native_positions:
            tensors = [sample.tensors[position] for position in sample.native_positions]
            spans = [span for tensor in tensors if (span := self._sample_span(tensor, sample.limit))]
            threads = torch.get_num_threads()
            rows = Moments.from_bytes(native.kernel.measure_change(spans, sample.native_copy, self._eps, threads))
            matrix = rows.matrix.copy()
            factors = np.fromiter(map(Tensor.numel, tensors), np.float64) / rows.count
            matrix[:, COUNTS] = np.rint(matrix[:, COUNTS] * factors[:, None])
            blocks.append((sample.native_positions, matrix.tobytes()))
        with torch_private.unobserved():
            for position, before in sample.other_copies.items():
                piece = _only_piece(sample.tensors[position])
                change = sample_of(piece, sample.limit).to(before.dtype) - before
                block = reference.measure(change, self._eps)
                block[:, COUNTS] = (block[:, COUNTS] * (piece.numel() / max(len(before), 1))).round()
                blocks.append(([position] * len(block), block))
        return blocks

    def _sample_span(self, tensor: Tensor, limit: int) -> native.Span | None:
        span = self._span_of(tensor)
        if span is None or not (tensor.is_contiguous() or _is_dense(span)):
            return None
        count, spacing = sample_grid(tensor.numel(), limit)
        return (span[0], span[1], (count,), (spacing,)) if count else None


def _no_span(tensor: Tensor) -> None:
    return None


def _is_dense(span: native.Span) -> bool:
    """Whether the elements fill their memory in some order, as a channels-last weight's do."""
    filled = 1
    for stride, size in sorted(zip(span[3], span[2], strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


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
