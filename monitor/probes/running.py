"""The running statistics of batch norms. Only evaluation uses them, so training shows nothing when they go wrong."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from monitor import torch_private
from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder
from monitor.records import ROOT


class RunningStatisticsProbe:
    #: Another framework's adapter has its own.
    names: tuple[str, ...] = "running_mean", "running_var"

    def __init__(self, config: Config) -> None:
        self._options = config.weights
        self._is_wanted = config.weights.running or config.alerts.enabled

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._options.enabled and self._is_wanted):
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options, "running")
        target.events.model_changed.subscribe(self._find_buffers)
        target.events.step_ending.subscribe(self._measure)

    def _find_buffers(self) -> None:
        """Their places are kept and not the tensors, which `to()` replaces."""
        self._places: list[tuple[int, Mapping[str, Any], str]] = []
        for name, module in self._target.modules(self._options):
            prefix, buffers = f"{name}.".removesuffix(f"{ROOT}."), self._buffers_of(module)
            for key in filter(buffers.__contains__, self.names):
                self._places.append((self._recorder.key("running", prefix + key, self._options.running), buffers, key))

    def _measure(self, is_finished: bool) -> None:
        if self._places and is_finished and self._schedule.due:
            views = ((key_id, self._viewed(buffers.get(key))) for key_id, buffers, key in self._places)
            found = {key_id: tensor for key_id, tensor in views if tensor is not None}
            self._recorder.rows.measure_many(list(found), list(found.values()))

    def _buffers_of(self, module: Any) -> Mapping[str, Any]:
        return torch_private.own_buffers(module)

    def _viewed(self, buffer: Any) -> Tensor | None:
        return None if nn.parameter.is_lazy(buffer) else buffer
