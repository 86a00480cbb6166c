"""Whatever tensors the optimizer keeps for each parameter, after the step."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from monitor.config import Config
from monitor.loop import Target
from monitor.loop.holdings import Holding
from monitor.loop.optimizers import encodes_narrow_state, state_of
from monitor.loop.tensors import tensors_by_path
from monitor.recording import Recorder

_PLAIN_DTYPES = torch.float32, torch.bfloat16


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
        target.events.took_over.subscribe(lambda *_: self._name_parameters())
        target.events.step_ending.subscribe(self._measure)

    def _name_parameters(self) -> None:
        self._shortcut: _Shortcut | None = None
        # A flat parameter of FSDP1 has one state for several names.
        self._key_ids: dict[int, list[_KeyIds]] = {}
        for holding, name in zip(self._target.holdings, self._target.parameter_names(self._options), strict=True):
            if name is not None:
                self._key_ids.setdefault(id(holding.parameter), []).append(_KeyIds(name, holding, self._target))

    def _measure(self, is_finished: bool) -> None:
        if not (is_finished and self._schedule.due):
            return
        tables = [state_of(each) for each in self._target.optimizers.values()]
        states = list(chain.from_iterable(table.values() for table in tables))
        values, outline = [], None
        if set(map(type, states)) <= {dict}:
            values = list(chain.from_iterable(map(dict.values, states)))
            parameters = list(map(id, chain.from_iterable(tables)))
            outline = parameters, list(map(len, states)), list(chain.from_iterable(states)), list(map(type, values))
        if self._shortcut is not None and self._shortcut.outline == outline:
            self._recorder.rows.measure_many(self._shortcut.key_ids, [values[i] for i in self._shortcut.positions])
            return

        found: dict[int, Tensor] = {}
        for optimizer, table in zip(self._target.optimizers.values(), tables, strict=True):
            owned = {id(self._target.holdings[at].parameter) for at in self._target.positions_of(optimizer)}
            has_rivals, is_encoded = bool(self._target.rivals_of(optimizer)), encodes_narrow_state(optimizer)
            for parameter, state in table.items():
                if isinstance(state, Mapping) and (id(parameter) in owned or not has_rivals):
                    for key_ids in self._key_ids.get(id(parameter), ()):
                        self._collect(self._without_codes(state) if is_encoded else state, key_ids, found)
        self._recorder.rows.measure_many(list(found), list(found.values()))
        self._shortcut = _Shortcut.to(found, values, outline)

    def _without_codes(self, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
        plain = {key: each for key, each in state.items() if getattr(each, "dtype", None) in _PLAIN_DTYPES}
        if len(plain) < len(state):
            self._recorder.notes.say("the optimizer keeps some of its state scaled or in pieces, and that is left out.")
        return plain

    def _collect(self, state: Mapping[Any, Any], key_ids: _KeyIds, found: dict[int, Tensor]) -> None:
        for key, value in state.items():
            if not isinstance(value, Tensor):
                self._collect(dict(tensors_by_path(key_ids.name, {key: value}, self._recorder.notes)), key_ids, found)
            elif getattr(value, "is_paged", False):
                self._recorder.notes.say(
                    "a paged optimizer's large states are left out, as reading them would move them off the GPU at "
                    "each step."
                )
            # `step` is a counter, and the same for every parameter.
            elif key != "step" and (part := key_ids.holding.state(value)) is not None:
                found[key_ids[key]] = part


@dataclass(frozen=True)
class _Shortcut:
    """Where the measured tensors are among all values, for as long as the state has this outline."""

    outline: object
    key_ids: list[int]
    positions: list[int]

    @staticmethod
    def to(found: dict[int, Tensor], values: list[Any], outline: object) -> _Shortcut | None:
        """None if a tensor is shared, cut out of another, or could be inside another value."""
        places = {id(value): position for position, value in enumerate(values) if isinstance(value, Tensor)}
        is_flat = len(places) + sum(isinstance(value, int | float | str | None) for value in values) == len(values)
        if outline is None or not is_flat or any(id(tensor) not in places for tensor in found.values()):
            return None
        return _Shortcut(outline, list(found), [places[id(tensor)] for tensor in found.values()])


class _KeyIds(dict[Any, int]):
    """One parameter's key ids, by state key."""

    def __init__(self, name: str, holding: Holding, target: Target) -> None:
        self.name = name
        self.holding = holding
        self._target = target

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, self._target.key_for(self.holding, "state", f"{self.name}:{key}"))
