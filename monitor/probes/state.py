"""Whatever tensors the optimizer keeps for each parameter, after the step."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from monitor.config import Config
from monitor.loop import Target
from monitor.loop.tensors import tensors_by_path
from monitor.recording import Recorder


class StateProbe:
    """Looks the state up afresh at each step, since `load_state_dict` replaces its tensors."""

    def __init__(self, config: Config) -> None:
        self._options = config.optimizer

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._options.enabled:
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options, "state")
        target.events.model_changed.subscribe(self._name_parameters)
        target.events.step_ending.subscribe(self._measure)

    def _name_parameters(self) -> None:
        names = self._target.parameter_names(self._options)
        self._key_ids = {
            id(parameter): _KeyIds(name, self._recorder)
            for parameter, name in zip(self._target.parameters, names, strict=True)
            if name is not None
        }

    def _measure(self, is_finished: bool) -> None:
        if not (is_finished and self._schedule.due):
            return
        found: dict[int, Tensor] = {}
        for optimizer in self._target.optimizers.values():
            # ZeroRedundancyOptimizer keeps its state in an inner optimizer.
            for parameter, state in getattr(optimizer, "optim", optimizer).state.items():
                key_ids = self._key_ids.get(id(parameter))
                if key_ids is None or not (type(state) is dict or isinstance(state, Mapping)):
                    continue
                for key, value in state.items():
                    if not isinstance(value, Tensor):
                        inner = tensors_by_path(key_ids.name, {key: value}, self._recorder.notes)
                        found.update((key_ids[path], tensor) for path, tensor in inner)
                    elif key != "step":  # a counter, and the same for every parameter
                        found[key_ids[key]] = value
        self._recorder.rows.measure_many(list(found), list(found.values()))


class _KeyIds(dict[Any, int]):
    """One parameter's key ids, by state key."""

    def __init__(self, name: str, recorder: Recorder) -> None:
        self.name = name
        self._recorder = recorder

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, self._recorder.key("state", f"{self.name}:{key}"))
