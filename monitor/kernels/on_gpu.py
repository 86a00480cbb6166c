"""Sends CUDA tensors to the Triton kernel, for as long as that works on their device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from monitor.kernels import native, streams
from monitor.kernels.device_rows import DeviceRows
from monitor.kernels.spans import Table, index_of, span_of, tables_of
from monitor.notes import device_fault_in

if TYPE_CHECKING:
    from monitor.kernels.cuda import DeviceSample, Launcher

#: Under Triton's interpreter, the tests make this the CPU.
DEVICE_TYPE = "cuda"
Result = TypeVar("Result")


@dataclass(frozen=True)
class GpuSample:
    positions: list[int]
    device: torch.device
    copy: DeviceSample


class GpuKernel:
    """What it cannot take, it leaves to the torch-ops kernel."""

    def __init__(self, eps: float, say: Callable[[str], object]) -> None:
        self._eps, self._say = eps, say
        #: None for a device that is not served.
        self._launchers: dict[torch.device, Launcher | None] = {}
        #: Those that C can stand in for, by the index of their device.
        self._direct: dict[int, Launcher] = {}
        #: Does the usual case of `measure`, and gives None for any other.
        self.measure_usual: Callable[[Tensor, float | Tensor, DeviceRows | None], DeviceRows | None] = native.decline
        if native.IS_BUILT:
            self.measure_usual = partial(native.kernel.launch_one, self._direct, float(eps))

    def serves(self, device: torch.device) -> bool:
        """The first time, this compiles the kernel and checks it, which waits for the device."""
        if device.type != DEVICE_TYPE or streams.is_capturing():
            return False
        if device not in self._launchers:
            self._launchers[device] = None
            try:
                self._launchers[device] = self._attempt(device, _checked_launcher, device)
            except torch.OutOfMemoryError:
                del self._launchers[device]  # there may be room next time
                raise
            if (launcher := self._launchers[device]) is not None and launcher.direct is not None:
                self._direct[index_of(device)] = launcher
        return self._launchers[device] is not None

    def measure(self, tensor: Tensor, scale: float | Tensor, only_if: DeviceRows | None = None) -> DeviceRows | None:
        if (rows := self.measure_usual(tensor, scale, only_if)) is not None:
            return rows
        launcher = self._launchers.get(device := tensor.device)
        if launcher is None and not self.serves(device):
            return None
        if (span := span_of(tensor)) is None or streams.is_capturing():
            return None
        return self._attempt(device, self._launcher(device).measure, span, self._eps, scale, only_if)

    def measure_many(self, tensors: Sequence[Tensor], scale: float | Tensor) -> list[tuple[list[int], DeviceRows]]:
        """The positions and rows of those that it took, in one launch for each device."""
        return [
            (positions, rows)
            for device, (positions, table) in self._by_device(tensors).items()
            if (rows := self._attempt(device, self._launcher(device).measure_list, table, self._eps, scale)) is not None
        ]

    def sample(self, tensors: Sequence[Tensor], limit: int) -> list[GpuSample]:
        return [
            GpuSample(positions, device, copy)
            for device, (positions, table) in self._by_device(tensors).items()
            if (copy := self._attempt(device, self._launcher(device).sample, table, limit)) is not None
        ]

    def measure_changes(self, tensors: Sequence[Tensor], sample: GpuSample) -> DeviceRows | None:
        """None if the tensors have since been moved or freed."""
        found = self._by_device([tensors[position] for position in sample.positions]).get(sample.device)
        if found is None or not np.array_equal(found[1][:, 2], sample.copy.counts):
            return None
        measure = self._launcher(sample.device).measure_changes
        return self._attempt(sample.device, measure, found[1], sample.copy, self._eps)

    def _launcher(self, device: torch.device) -> Launcher:
        launcher = self._launchers[device]
        assert launcher is not None
        return launcher

    def _by_device(self, tensors: Sequence[Tensor]) -> dict[torch.device, tuple[list[int], Table]]:
        return {device: found for device, found in tables_of(tensors).items() if self.serves(device)}

    def _attempt(self, device: torch.device, function: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return function(*arguments)
        except torch.OutOfMemoryError:
            raise  # torch operations would need more
        except Exception as error:
            if device_fault_in(error):
                raise
            self._launchers[device] = None
            self._direct.pop(index_of(device), None)
            reason = next(iter(str(error).strip().splitlines()), "")
            self._say(
                f"the Triton kernel does not work on {device} ({type(error).__name__}: {reason}), so its tensors are "
                "measured with torch operations, which is much slower. Install the Triton that came with this torch, "
                "and a C compiler, or set `kernel: torch` to accept this."
            )
            return None


def _checked_launcher(device: torch.device) -> Launcher:
    from monitor.kernels.cuda import checked_launcher

    return checked_launcher(device)
