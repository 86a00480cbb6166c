"""Figures beyond the moments, for the `full` preset. Each costs passes of its own."""

from __future__ import annotations

import math
from contextlib import ExitStack

from monitor.config import Config
from monitor.loop import Target
from monitor.probes.features.attention import AttentionFeatures
from monitor.probes.features.parameters import SignAgreement, Spectra
from monitor.probes.features.ranges import RangeShares
from monitor.probes.features.routers import RouterFeatures
from monitor.recording import Recorder


class FeatureProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.features

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        options = self._options
        if not options.enabled:
            return
        every = options.every or recorder.config.every
        slow = options.model_copy(update={"every": math.ceil(options.slow_every / every) * every})
        if options.attention:
            AttentionFeatures(options, target, recorder).attach(stack)
        if options.routers:
            RouterFeatures(options, target, recorder)
        if options.spectra:
            Spectra(slow, target, recorder)
        if options.signs:
            SignAgreement(slow, target, recorder)
        if options.ranges:
            RangeShares(slow, target, recorder)
