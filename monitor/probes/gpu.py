"""The GPU that holds the model: its allocator's counts, and what the driver says of its load."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from monitor.config import Config
from monitor.loop import Target
from monitor.probes.system import MEMORY_STEPS, SURVEY_SECONDS
from monitor.recording import Recorder


class GpuProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.system
        self._properties: Any = None
        self._driver: Driver | None = None
        self._survey_at = 0.0
        self._next_count = 0

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder, self._schedule = target, recorder, recorder.schedule(self._options)
        recorder.sample_on_writer(self._schedule, self._survey)
        target.events.model_changed.subscribe(self._prepare_kernel)
        target.events.step_ending.subscribe(self._count_memory)

    def _prepare_kernel(self) -> None:
        """Its self-check waits for the device, which no step should."""
        if (gpu := self._recorder.kernels.gpu) is not None:
            for device in {holding.device for holding in self._target.holdings}:
                gpu.serves(device)

    def _count_memory(self, is_finished: bool) -> None:
        """Always at the same point of a step. These are the allocator's own counts, so nothing waits for the device."""
        if not self._schedule.due or (device := self._target.cuda_device) is None:
            return
        self._properties = self._properties or torch.cuda.get_device_properties(device)
        if self._recorder.step >= self._next_count:
            self._next_count = self._recorder.step + MEMORY_STEPS
            rows, counts = self._recorder.rows, torch.cuda.memory_stats_as_nested_dict(device)
            allocated = counts["allocated_bytes"]["all"]
            rows.set("system/device_bytes", allocated["current"])
            rows.set("system/device_peak_bytes", allocated["peak"])
            rows.set("system/device_reserved_bytes", counts["reserved_bytes"]["all"]["current"])
            rows.set("system/device_free_bytes", self._properties.total_memory - allocated["current"])
            rows.signal("memory/device", allocated["current"])

    def _survey(self) -> dict[str, float]:
        """Runs on the writer thread."""
        if self._properties is None or (now := time.monotonic()) < self._survey_at:
            return {}
        self._survey_at = now + SURVEY_SECONDS
        try:
            self._driver = self._driver or Driver(f"GPU-{self._properties.uuid}")
        except Exception as error:
            self._survey_at = float("inf")
            self._recorder.notes.say(
                f"the GPU's utilisation, power and temperature are not recorded, as NVML cannot read them ({error}). "
                "That is usual for a MIG slice, and in a container without the driver's `utility` capability."
            )
            return {}
        return self._driver.read()


class Driver:
    """NVML's view of one GPU. It goes by UUID, as NVML numbers devices without regard to CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        import pynvml as nvml

        nvml.nvmlInit()
        self._error, gpu = nvml.NVMLError, nvml.nvmlDeviceGetHandleByUUID(uuid)
        slowdowns = (
            nvml.nvmlClocksThrottleReasonHwSlowdown
            | nvml.nvmlClocksThrottleReasonSwThermalSlowdown
            | nvml.nvmlClocksThrottleReasonHwThermalSlowdown
            | nvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown
        )
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons
        self._readers: dict[str, Callable[[], float]] = {
            "utilization_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "temperature_celsius": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            "clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
            # A busy GPU is often held at its power limit, which is no fault, so the two are kept apart.
            "throttled": lambda: bool(reasons(gpu) & slowdowns),
            "power_capped": lambda: bool(reasons(gpu) & nvml.nvmlClocksThrottleReasonSwPowerCap),
        }

    def read(self) -> dict[str, float]:
        figures = {}
        for name, read in self._readers.items():
            with suppress(self._error):  # not every GPU has every sensor
                figures[f"system/device_{name}"] = float(read())
        return figures
