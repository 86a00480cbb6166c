"""Parameters after the step, and how the step changed them."""

from __future__ import annotations

from contextlib import ExitStack

from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import Config
from monitor.kernels import Sample, Value
from monitor.loop import Target
from monitor.recording import Recorder
from monitor.wording import quoted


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
        self._parameters = [each.parameter for each in self._target.holdings]
        masters = [getattr(each, "master", each.parameter) for each in self._target.holdings]
        self._is_distributed = any(torch_private.as_distributed(each) for each in masters if each is not None)
        self._readable = [at for at, each in enumerate(self._target.holdings) if not each.is_encoded]
        if encoded := [each.name for each in self._target.named_parameters() if each.item.is_encoded]:
            self._recorder.notes.say(
                f"quantized and other integer parameters, such as {quoted(encoded[0])}, have no weight rows and are "
                "no part of overview/weight_norm. To see one, pass its dequantized values to watch().",
                topic="encoded weights",
            )
        if not self._weight_ids:
            self._before = None

    def _take_sample(self, optimizer: Optimizer) -> None:
        self._before = None
        if self._schedule.due:
            positions = [i for i in self._target.positions_of(optimizer) if self._parameters[i].requires_grad]
            key_ids, weights = self._target.weights_at(positions, self._update_ids)
            if self._is_distributed:
                key_ids, weights = self._recorder.rows.local_pieces(key_ids, weights)
            self._before = key_ids, self._recorder.kernels.sample(weights, self._options.sample)

    def _measure_updates(self, optimizer: Optimizer, skipped: Value) -> None:
        before, self._before = self._before, None
        if before is not None:
            self._recorder.rows.measure_changes(*before)

    def _measure_weights(self, is_finished: bool) -> None:
        if is_finished and self._schedule.due:
            self._recorder.rows.measure_many(*self._target.weights_at(self._readable, self._weight_ids))
