"""What the script hands over itself, through `log` and `watch`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import Value
from monitor.loop import StepTracker, Target
from monitor.loop.tensors import named_tensors
from monitor.recording import Recorder
from monitor.wording import quoted


class ManualProbe:
    def __init__(self, target: Target, recorder: Recorder, steps: StepTracker) -> None:
        self._target = target
        self._recorder = recorder
        self._steps = steps
        self._schedule = recorder.schedule(None, "watched", "watched_grad")
        #: For each name, the first step in which it was passed over. None once it has been measured.
        self._missed_since: dict[str, int | None] = {}

    def log(self, given: Mapping[str, Any]) -> None:
        if self._steps.is_trying_weights:
            return
        values: dict[str, Value] = {}
        for name, value in given.items():
            if (number := _as_value(value)) is not None:
                values[f"overview/{name}"] = number
            elif value is not None:
                found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                self._recorder.notes.say(
                    f"log() takes numbers and one-element tensors, so {quoted(name)} ({found}) is left out. "
                    "For a larger tensor, use watch().",
                    topic=("log", name),
                )
        self._recorder.log(values, self._steps.is_between_steps)

    def watch(self, name: str, value: Any) -> None:
        if self._steps.is_trying_weights:
            return
        if not self._schedule.due:
            self._say_if_always_missed(name)
            return
        recorder, self._missed_since[name] = self._recorder, None
        found = named_tensors(name or "(unnamed)", value, recorder.notes)
        if not found and value is not None:
            recorder.notes.say(
                f"watch() found no tensor in {quoted(name)} ({type(value).__name__}). For a number, use log().",
                topic=("watch", name),
            )
        for tensor_name, tensor in found:
            # A checkpoint's second run would count the same values twice.
            if not self._is_recomputed():
                recorder.rows.measure(recorder.key("watched", tensor_name), tensor)
            if tensor.requires_grad and torch.is_grad_enabled() and not torch_private.is_in_function_transform():
                self._target.gradients.follow(tensor, recorder.key("watched_grad", tensor_name), None)
        recorder.rows.compact()

    def _say_if_always_missed(self, name: str) -> None:
        recorder = self._recorder
        if recorder.is_recording and (since := self._missed_since.setdefault(name, recorder.step)) is not None:
            every = recorder.config.every * self._schedule.account.spacing
            if recorder.step >= since + every:
                recorder.notes.say(
                    f"watch() has not recorded {quoted(name)}, as it is only called in steps that `every` leaves out. "
                    "After optimizer.step() a call counts for the next step, so make it before.",
                    topic="watch between measured steps",
                )

    def _is_recomputed(self) -> bool:
        return torch_private.graph_task_id() >= 0


def _as_value(value: Any) -> Value | None:
    if isinstance(value, Tensor):
        return value if value.numel() == 1 and not value.is_complex() else None
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
