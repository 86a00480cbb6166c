"""Activations inside `torch.compile`, on request, and where this torch allows it."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder
from monitor.torch_private import compiler


class CompiledProbe:
    def __init__(self, config: Config) -> None:
        self._config = config

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._config.activations.enabled and self._config.activations.compiled):
            return
        if missing := compiler.missing_names():
            recorder.notes.say(
                f"activations.compiled is off, as torch {torch.__version__} has no {missing[0]}. It works with torch "
                "2.11 and 2.13. Weights, gradients, optimizer state and uncompiled modules are recorded."
            )
            return
        # Importing it needs those names, and makes the tap known to the compiler.
        from monitor.probes.compiled_sites import CompiledSites

        CompiledSites(self._config).attach(target, recorder, stack)
