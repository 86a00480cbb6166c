"""Activations inside `torch.compile`, on request, and where this torch allows it."""

from __future__ import annotations

from contextlib import ExitStack

from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder
from monitor.torch_private import needs


class CompiledProbe:
    def __init__(self, config: Config) -> None:
        self._config = config

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._config.activations.enabled and self._config.activations.compiled):
            return
        if needs.TAP.lack:
            recorder.notes.say(needs.TAP.lack)
            return
        if (features := self._config.features).enabled and (features.attention or features.routers):
            recorder.notes.say(
                "the tap takes no attention or router figures. Those inside torch.compile may be missing."
            )
        # Importing it needs those names, and makes the tap known to the compiler.
        from monitor.probes.compiled_sites import CompiledSites

        CompiledSites(self._config).attach(target, recorder, stack)
