"""A checksum of a tensor's bits that depends on their order, and not on the strides or the device.

A word is an element, or half of one of 8 bytes, and 1,024 words make a group. The checksum is the sum, modulo 2**64,
of each word times two odd 32-bit hashes: of its place in its group, which the C kernel looks up, and of the group's
number. So a change to one word always shows, and any other change but for a chance of about 1 in 2**31.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monitor.kernels import native
from monitor.kernels.reference import CHUNK, chunks

_WORD, _GROUP = 2**32 - 1, 1024
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def in_c(tensor: Tensor) -> int | None:
    """None for a tensor that the C kernel cannot take."""
    return None if native.span_of(tensor) is None else of_plain(tensor)


def of_plain(tensor: Tensor) -> int:
    """Only for a tensor that the C kernel has been seen to take."""
    return native.kernel.checksum(
        tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride(), torch.get_num_threads()
    )


def on_device(tensor: Tensor) -> Tensor:
    """Its lower and upper half, as float64 can carry these. Call under `torch_private.unobserved()`."""
    total, first, width = torch.zeros((), dtype=torch.int64, device=tensor.device), 0, tensor.element_size()
    for chunk in chunks(tensor.resolve_neg(), CHUNK):
        bits = chunk.view(_INTEGERS[width]).reshape(-1).long()
        words = torch.stack([bits, bits >> 32], 1).view(-1) & _WORD if width == 8 else bits & (256**width - 1)
        groups = torch.nn.functional.pad(words, (first % _GROUP, -(first + len(words)) % _GROUP)).view(-1, _GROUP)
        sums = (groups * _hashes(1, _GROUP, tensor.device)).sum(1)
        total += (sums * _hashes(1 + _GROUP + first // _GROUP, len(sums), tensor.device)).sum()
        first += len(words)
    return torch.stack([total, total >> 32]) & _WORD


def _hashes(first: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(first, first + count, device=device) * 0x9E3779B1 & _WORD
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & _WORD
    return mixed ^ mixed >> 13 | 1
