"""A checksum of a tensor's bits that depends on their order, and not on the strides or the device.

It is the sum, modulo 2**64, of each word times an odd 32-bit hash of its position. A word is an element, or half of
one of 8 bytes. So a change to one word always shows, and any other change but for a chance of about 1 in 2**31.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from monitor.kernels import native
from monitor.kernels.reference import CHUNK

_WORD = 2**32 - 1
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def in_c(tensor: Tensor) -> int | None:
    """None for a tensor that the C kernel cannot take."""
    if (span := native.span_of(tensor)) is None:
        return None
    return native.kernel.checksum(span[0], tensor.element_size(), span[2], span[3], torch.get_num_threads())


def on_device(tensor: Tensor) -> Tensor:
    """Its lower and upper half, as float64 can carry these. Call under `torch_private.unobserved()`."""
    total, first, width = torch.zeros((), dtype=torch.int64, device=tensor.device), 1, tensor.element_size()
    for chunk in _in_order(tensor.resolve_neg()):
        bits = chunk.view(_INTEGERS[width]).reshape(-1).long()
        words = torch.stack([bits, bits >> 32], 1).view(-1) & _WORD if width == 8 else bits & (256**width - 1)
        mixed = torch.arange(first, first + len(words), device=tensor.device).mul_(0x9E3779B1) & _WORD
        mixed = mixed.bitwise_xor_(mixed >> 15).mul_(0x2C1B3C6D) & _WORD
        total += mixed.bitwise_xor_(mixed >> 13).bitwise_or_(1).mul_(words).sum()
        first += len(words)
    return torch.stack([total, total >> 32]) & _WORD


def _in_order(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= CHUNK:
        yield tensor
        return
    for part in tensor.split(max(CHUNK * len(tensor) // tensor.numel(), 1)):
        yield from _in_order(part.squeeze(0))
