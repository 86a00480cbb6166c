"""What csrc/launch.c needs in order to launch a compiled Triton program by itself."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from monitor import torch_private
from monitor.kernels import streams
from monitor.kernels.device_rows import ROW_WIDTH, DeviceRows


class Direct(NamedTuple):
    #: The address of cuLaunchKernel, the program's handle, threads and shared bytes, its sizing, and a row's bytes.
    numbers: bytes
    current_device: Callable[[], int] = torch_private.current_cuda_device
    current_stream: Callable[[int], int] = torch_private.current_raw_stream
    is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing
    written_on: object = streams.WRITTEN_ON
    rows_type: type = DeviceRows


def numbers_of(launch_kernel: Any, program: tuple[int, int, int], sizing: tuple[int, int, int]) -> bytes:
    return struct.pack("8q", ctypes.cast(launch_kernel, ctypes.c_void_p).value, *program, *sizing, 8 * ROW_WIDTH)


def direct_launch(kernel: Any, sizing: tuple[int, int, int]) -> Direct | None:
    """None on AMD's GPUs, and where a profiler or sanitizer has given the program arguments that only Triton has.

    Args:
        sizing: The programs that fill the device, a tile's elements, and the most tiles in a part.
    """
    facts = kernel.metadata
    extras = [each for name, each in facts._asdict().items() if name.endswith(("scratch_size", "instrumentation_mode"))]
    if facts.target.backend != "cuda" or any(extras):
        return None
    program = kernel.function, 32 * facts.num_warps, facts.shared
    return Direct(numbers_of(streams.driver().cuLaunchKernel, program, sizing))
