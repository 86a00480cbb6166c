"""Which CUDA streams hold results, and how to wait for them without touching training's own."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels.forks import keep_for_good
from monitor.torch_private import stacks

#: By device and handle: the streams that results were made on since the last transfer.
WRITTEN_ON: dict[tuple[int, int], torch.cuda.Stream] = {}
_RELAXED_CAPTURE_MODE = 2


def is_capturing() -> bool:
    """Whether what is launched now goes into a CUDA graph, or what is allocated now into a graph's own memory."""
    return torch.cuda.is_initialized() and (torch.cuda.is_current_stream_capturing() or stacks.is_warming_up_a_graph())


def note_current(device: int) -> None:
    if (key := (device, torch_private.current_raw_stream(device))) not in WRITTEN_ON:
        WRITTEN_ON[key] = torch.cuda.current_stream(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory may wait for the stream. One from pinned memory never does."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def after_all_results(device: int) -> Iterator[torch.cuda.Stream]:
    """Switches to a stream of our own. If training's had to wait for the others, their overlap would be lost."""
    note_current(device)
    own = _own_stream(device)
    for key in [key for key in list(WRITTEN_ON) if key[0] == device]:
        if (stream := WRITTEN_ON.pop(key, None)) is not None:
            own.wait_stream(stream)
    with torch.cuda.device(device), torch.cuda.stream(own):
        yield own


@contextmanager
def beside_training(device: int) -> Iterator[None]:
    """For asking about events from another thread, which by default would ruin a graph that training is capturing."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange = driver().cuThreadExchangeStreamCaptureMode if torch.version.hip is None else lambda mode: None
    try:
        with torch.cuda.device(device):
            exchange(ctypes.byref(mode))
            try:
                yield
            finally:
                exchange(ctypes.byref(mode))
    except RuntimeError:
        keep_for_good()
        raise


@functools.cache
def _own_stream(device: int) -> torch.cuda.Stream:
    """torch hands out each priority's 32 streams in turn, and a script that keeps asking for one has the default's."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
