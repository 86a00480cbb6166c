"""One monitor on MindSpore's cells."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import mindspore as ms

from monitor.attachment import Attachment, Owner
from monitor.config import Config
from monitor.integrations.mindspore import probes, ranks
from monitor.integrations.mindspore.cells import OPTIMIZERS
from monitor.integrations.mindspore.disguise import DISGUISE
from monitor.integrations.mindspore.pipeline import raise_deferred_error
from monitor.integrations.mindspore.steps import CellSteps
from monitor.integrations.mindspore.target import CellTarget
from monitor.loop.target import by_label
from monitor.patching import SharedPatch
from monitor.records import Probe


class CellAttachment(Attachment):
    target_class, steps_class = CellTarget, CellSteps
    manual_class, trace_class = probes.CellManualProbe, probes.CellTraceProbe

    def _attach(self, stack: ExitStack) -> None:
        stack.enter_context(_LOGGING.joined(self))
        super()._attach(stack)

    def call_manual(self, method: str, *args: Any) -> None:
        super().call_manual(method, *args)
        raise_deferred_error()

    def close(self, is_exiting: bool = False) -> None:
        super().close(is_exiting)
        raise_deferred_error()

    def _probe_builders(self) -> list[tuple[str, Callable[[Config], Probe]]]:
        if self._config.msprobe is not None:
            self._notes.say(
                "on MindSpore, msprobe's config only chooses what is recorded: no CSV tables are written, and its "
                "alert.rules do not run. Our own rules do. To be rid of this note, run `trainermon config convert` on "
                "it, and delete the section `msprobe`."
            )
        if keys := _unsupported_keys(self._config):
            self._notes.say(
                f"MindSpore has no support for {', '.join(keys)}. The rest of the config is in effect. Turn "
                f"{'it' if len(keys) == 1 else 'them'} off to be rid of this note."
            )
        return probes.probe_builders()


def _record_nothing(attachment: Attachment, method: str, *args: Any) -> None:
    """What `log` and `watch` are compiled to."""
    return


_LOGGING: SharedPatch[CellAttachment] = SharedPatch(
    lambda stack: stack.enter_context(DISGUISE.replacing(CellAttachment, "call_manual", _record_nothing))
)


def _unsupported_keys(config: Config) -> list[str]:
    is_set = {
        "activations.compiled": config.activations.enabled and config.activations.compiled,
        "features": config.features.enabled,
        "trace": bool(config.trace.steps or config.trace.on_alert),
    }
    return [key for key, is_on in is_set.items() if is_on]


def by_labels(model: Any, optimizer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return by_label(model, ms.nn.Cell, "model"), by_label(optimizer, OPTIMIZERS, "optimizer")


def attach(
    config: Config, owner: Owner, first_step: int, models: Mapping[str, Any], optimizers: Mapping[str, Any]
) -> Attachment | None:
    return None if ranks.is_scheduler() else CellAttachment(config, owner, first_step, models, optimizers)
