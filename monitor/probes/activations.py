"""Module outputs, and the gradients that flow back into them."""

from __future__ import annotations

from contextlib import ExitStack
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.config import Config
from monitor.loop import Call, Target
from monitor.loop.shortcuts import shortcut
from monitor.loop.tensors import named_tensors
from monitor.probes.origins import NonfiniteOrigins
from monitor.recording import Recorder, Schedule
from monitor.stats.moments import has_nonfinite

_RECTIFIERS = nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Threshold


class ActivationProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.activations

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        recorder.state("no_activations", "", not self._options.enabled)
        if not self._options.enabled:
            return
        schedule = recorder.schedule(self._options, "activation", "activation_grad")
        target.calls.follow_when(schedule)

        origins = NonfiniteOrigins(target, recorder)

        def tap_modules() -> None:
            chosen = target.modules(self._options)
            recorder.state("some_unmeasured", "", len(chosen) < len(target.named_modules()))
            for name, module in chosen:
                tap = Tap("activation", name, target, recorder, schedule, self._options.gradients, origins)
                recorder.state("rectifier", name, isinstance(module, _RECTIFIERS) - isinstance(module, nn.Dropout))
                # For more than two dimensions, Linear returns a view of a product that nothing else sees.
                tap.owns_base = getattr_static(module, "forward") is nn.Linear.forward
                target.calls[module].on_exit.append(shortcut(tap, "__call__"))

        target.events.model_changed.subscribe(tap_modules)


class Tap:
    """Measures the tensors of one side of a module."""

    __slots__ = (
        "_dtype", "_gradients", "_key_ids", "_kind", "_name", "_origins", "_own_ids", "_recorder", "_schedule",
        "owns_base",
    )  # fmt: skip

    def __init__(
        self,
        kind: str,
        name: str,
        target: Target,
        recorder: Recorder,
        schedule: Schedule,
        has_gradients: bool,
        origins: NonfiniteOrigins | None = None,
    ) -> None:
        self._origins = origins
        self._dtype: torch.dtype | None = None
        self.owns_base = False
        self._kind = kind
        self._name = name
        self._gradients = target.gradients if has_gradients else None
        self._recorder = recorder
        self._schedule = schedule
        self._key_ids: dict[str, tuple[int, int]] = {}
        #: Those of the module's own name, once it has been used.
        self._own_ids: tuple[int, int] | None = None

    def __call__(self, call: Call, value: Any) -> None:
        if not self._schedule.due:
            return
        if isinstance(value, Tensor):
            self._measure(call, self._name, value)
        else:
            for name, tensor in named_tensors(self._name, value, self._recorder.notes, self._kind != "input"):
                self._measure(call, name, tensor)

    def _measure(self, call: Call, name: str, tensor: Tensor) -> None:
        if (key_ids := self._key_ids.get(name)) is None:
            key = self._recorder.key
            key_ids = self._key_ids[name] = key(self._kind, name), key(f"{self._kind}_grad", name)
            self._own_ids = self._key_ids.get(self._name)
        if call.rows is not None and not call.is_recomputed:
            self._measure_value(call, key_ids[0], tensor)
        self._follow_gradient(call, key_ids[1], tensor)

    def _measure_value(self, call: Call, key_id: int, tensor: Tensor) -> None:
        assert call.rows is not None
        row = call.rows.measure(key_id, tensor)
        if (origins := self._origins) is not None:
            origins.spans.append((self._name, call.first_node, torch_private.next_node_number()))
            if has_nonfinite(row) is not False:
                origins.suspect(call, tensor, row)
            if tensor.dtype is not self._dtype and tensor.is_floating_point():
                self._dtype = tensor.dtype
                self._recorder.state("float16", self._name, tensor.dtype == torch.float16)

    def _follow_gradient(self, call: Call, key_id: int, tensor: Tensor) -> None:
        if self._gradients is not None and tensor.requires_grad and torch.is_grad_enabled():
            # A hook of the user's may have put some other view in the output's place.
            owns_base = self.owns_base and not call.late_hook
            self._gradients.follow(tensor, key_id, call.first_node, owns_base, call.is_recomputed)
