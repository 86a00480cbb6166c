"""A number that changes with any bit of some tensors, and with their order, and is the same on every device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import Unmeasurable, Value, checksum
from monitor.kernels.unpacking import plain_pieces

#: Few enough for the parts to add up exactly in a float64.
BITS = 48

_MASK = (1 << BITS) - 1
#: Odd, so that multiplying by it loses no bit.
_MULTIPLIER = 0xF4914F6CDD1D


def fingerprint_parts(tensors: Iterable[Tensor], use_native: bool) -> list[Value]:
    """One for the host and one on each device. The fingerprint is the low `BITS` of their sum."""
    on_host, weight = 0, 1
    on_devices: dict[torch.device, Tensor] = {}
    with torch_private.unobserved():
        for piece in _pieces_of(tensors):
            weight = weight * _MULTIPLIER & _MASK
            if use_native and (number := checksum.in_c(piece)) is not None:
                on_host += number * weight
            else:
                low, high = checksum.on_device(piece)
                on_devices[piece.device] = (low + (high << 32)) * weight + on_devices.get(piece.device, 0)
        return [float(on_host & _MASK), *(total & _MASK for total in on_devices.values())]


def as_text(total: float) -> str:
    return f"{int(total) & _MASK:0{BITS // 4}x}"


def _pieces_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        # Coalescing a sparse tensor would wait for its device.
        if tensor.layout == torch.strided:
            with suppress(Unmeasurable):
                yield from plain_pieces(tensor)
