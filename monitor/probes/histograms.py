"""Turns histograms on for some steps. They are taken of the tensors that other probes measure."""

from __future__ import annotations

from contextlib import ExitStack

from torch import Tensor

from monitor.config import Config
from monitor.kernels import Value
from monitor.loop import Target
from monitor.loop.selection import narrowing
from monitor.recording import Recorder, Rows
from monitor.records import subject_of


class HistogramProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.histograms
        self._has_unchecked_globs = bool(self._options.targets or self._options.exclude)

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        options = self._options
        if not options.enabled:
            return
        schedules = recorder.schedules_along(options, options.kinds)
        selection = target.selection(narrowing(options))

        def count_bins(rows: Rows, key_id: int, tensor: Tensor, scale: Value) -> None:
            kind, name = recorder.key_table.keys[key_id]
            is_due = kind in schedules and schedules[kind].due
            if is_due and recorder.key_table.is_key_listed(key_id) and selection.includes([subject_of(name)]):
                rows.add_histogram(key_id, tensor, scale)

        def switch() -> None:
            recorder.inspect(count_bins, any(each.due for each in schedules.values()))

        def check_globs(is_finished: bool) -> None:
            """Not sooner, as only a step shows what the script gives to `watch`."""
            if self._has_unchecked_globs and is_finished and any(each.due for each in schedules.values()):
                self._has_unchecked_globs = False
                watched = [subject_of(key.name) for key in recorder.key_table.keys if key.kind == "watched"]
                target.glob_check().check_histograms(watched)

        target.events.step_started.subscribe(switch)
        target.events.step_ending.subscribe(check_globs)
