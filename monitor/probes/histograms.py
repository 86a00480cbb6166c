"""Turns histograms on for some steps. They are taken of the tensors that other probes measure."""

from __future__ import annotations

from contextlib import ExitStack

from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder
from monitor.records import Key


class HistogramProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.histograms

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        options = self._options
        if not options.enabled:
            return
        schedule = recorder.schedule(options)
        # The top-level globs have already chosen what is measured.
        own_globs = {"targets": options.targets or (), "exclude": options.exclude or ()}
        selection = target.selection(options.model_copy(update=own_globs))

        def is_wanted(key: Key) -> bool:
            return key.kind in options.kinds and selection.includes([key.name.partition(":")[0]])

        def switch() -> None:
            recorder.wants_histogram = is_wanted if schedule.due else None

        target.events.step_started.subscribe(switch)
