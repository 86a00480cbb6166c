"""Module inputs, measured before the module can overwrite them, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from monitor.config import Config
from monitor.loop import Call, Target
from monitor.probes.activations import Tap
from monitor.recording import Recorder


class InputProbe:
    """With activations on, the root's inputs are measured whatever the targets: a fault may start there."""

    def __init__(self, config: Config) -> None:
        self._options = config.inputs
        self._root_options = config.inputs if config.inputs.enabled else config.activations

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        schedule = recorder.schedule(self._root_options, "input", "input_grad")
        target.calls.follow_when(schedule)

        def tap_modules() -> None:
            selection = target.selection(self._options)
            for each in target.named_modules():
                is_chosen = self._options.enabled and selection.includes(each.names)
                if is_chosen or (each.item is each.root and self._root_options.enabled):
                    tap = InputTap(
                        "input", each.name, target, recorder, schedule, is_chosen and self._options.gradients
                    )
                    tap.is_of_root, tap.current_arguments = each.item is each.root, target.calls.current_arguments
                    target.calls[each.item].on_enter.append(tap)

        target.events.model_changed.subscribe(tap_modules)


class InputTap(Tap):
    is_of_root = False
    current_arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]

    def __call__(self, call: Call, args: Any) -> None:
        if self._schedule.due:
            super().__call__(call, dict(enumerate(args)) | self.current_arguments()[1])

    def _measure(self, call: Call, name: str, tensor: Tensor) -> None:
        super()._measure(call, name, tensor)
        is_batch = self.is_of_root and not call.is_recomputed
        if is_batch and call.rows is not None and (mark := self._recorder.kernels.fingerprint(tensor)) is not None:
            call.rows.signal("batch", mark)
