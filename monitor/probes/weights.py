"""Parameters after the step, and how the step changed them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import Config
from monitor.kernels import Sample, Value
from monitor.loop import Target
from monitor.recording import Recorder


class WeightProbe:
    """The change is read off the weights, so it is right for any optimizer and shows rounding too.

    Parameters outside the targets get no row, but count towards the overview.
    """

    def __init__(self, config: Config) -> None:
        self._options = config.weights
        self._before: tuple[list[int], Sample] | None = None

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._options.enabled:
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options, "weight", "update")
        target.events.model_changed.subscribe(self._name_parameters)
        target.events.step_ending.subscribe(self._measure_weights)
        if self._options.updates:
            target.events.optimizer_started.subscribe(self._take_sample)
            target.events.optimizer_ended.subscribe(self._measure_updates)

    def _name_parameters(self) -> None:
        self._weight_ids = self._target.parameter_keys("weight", self._options)
        self._update_ids = self._target.parameter_keys("update", self._options)
        self._is_distributed = any(torch_private.as_distributed(each.parameter) for each in self._target.holdings)
        if not self._weight_ids:
            self._before = None

    def _take_sample(self, optimizer: Optimizer) -> None:
        self._before = None
        if self._schedule.due:
            holdings = self._target.holdings
            positions = [i for i in self._target.positions_of(optimizer) if holdings[i].parameter.requires_grad]
            key_ids, weights = self._weights(self._update_ids, positions)
            if self._is_distributed:
                key_ids, weights = self._recorder.rows.local_pieces(key_ids, weights)
            self._before = key_ids, self._recorder.kernels.sample(weights, self._options.sample)

    def _measure_updates(self, optimizer: Optimizer, skipped: Value) -> None:
        before, self._before = self._before, None
        if before is not None:
            self._recorder.rows.measure_changes(*before)

    def _measure_weights(self, is_finished: bool) -> None:
        if is_finished and self._schedule.due:
            self._recorder.rows.measure_many(*self._weights(self._weight_ids, range(len(self._weight_ids))))

    def _weights(self, key_ids: list[int], positions: Iterable[int]) -> tuple[list[int], list[Tensor]]:
        holdings = self._target.holdings
        found = {key_ids[i]: weight for i in positions if (weight := holdings[i].weight()) is not None}
        return list(found), list(found.values())
