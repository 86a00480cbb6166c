"""Shows the rules a step that does not end, because the script skips every update, as it may for days on a NaN."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from monitor.config import Config
from monitor.loop import Backward, Clipping, Target
from monitor.recording import Recorder, Rows
from monitor.recording.signals import SIGNAL

#: A step is overdue at so many times the passes of the longest of the last few, and at no fewer than so many.
FACTOR, RECENT_STEPS, FEWEST_PASSES = 10, 8, 50
#: Before any update has shown how many micro-batches there are.
FIRST_PASSES = 1000


@dataclass(slots=True)
class _Counts:
    """Since the last update."""

    forward: int = 0
    backward: int = 0
    clippings: int = 0


class OverdueProbe:
    """It looks again each time the passes have doubled, so a step that is merely long costs next to nothing."""

    def __init__(self, config: Config) -> None:
        self._is_enabled, self._gradients = config.alerts.enabled, config.gradients
        self._open = _Counts()
        self._recent: deque[_Counts] = deque(maxlen=RECENT_STEPS)
        self._looks = 0

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._is_enabled:
            return
        self._target, self._recorder = target, recorder
        stack.enter_context(register_optimizer_step_post_hook(self._after_any_optimizer))
        target.events.pass_started.subscribe(self._before_forward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.clipping.subscribe(self._before_clipping)
        target.events.optimizer_started.subscribe(self._keep_counts)

    def _before_forward(self) -> None:
        if self._looks:
            self._recorder.stop_if_asked()
        if self._is_due(self._open.forward):
            self._look(Rows(self._recorder))
        self._open.forward += 1

    def _after_backward(self, backward: Backward) -> None:
        self._open.backward += 1
        if self._is_due(self._open.backward):
            # The gradient probe holds its own back until an update, and `every` may have passed over this step.
            gradients, target = Rows(self._recorder), self._target
            if self._gradients.enabled:
                reached = [position for position, is_reached in enumerate(backward.reached) if is_reached]
                key_ids = target.parameter_keys("grad", self._gradients)
                gradients.measure_many(*target.gradients_at(reached, key_ids), backward.scale)
            self._look(gradients)

    def _before_clipping(self, clipping: Clipping) -> None:
        self._open.clippings += "eval" not in self._target.traits_of_pass()

    def _keep_counts(self, optimizer: Any) -> None:
        if self._open.forward or self._open.backward:
            self._recent.append(self._open)
        self._open, self._looks = _Counts(), 0

    def _after_any_optimizer(self, *_: Any) -> None:
        """One that is not monitored may have taken over, and then these were its clippings."""
        if not torch.compiler.is_compiling():
            self._open.clippings = 0

    def _is_due(self, passes: int) -> bool:
        if passes < FEWEST_PASSES:
            return False
        usual = [max(each.forward, each.backward) for each in self._recent]
        return passes >= (max(FEWEST_PASSES, FACTOR * max(usual)) if usual else FIRST_PASSES) << self._looks

    def _look(self, besides: Rows) -> None:
        self._looks += 1
        # A loop clips once for each update that it means to make, or as often as it has before.
        if skips := self._open.clippings // max([1, *(each.clippings for each in self._recent)]):
            self._recorder.rows.set(f"{SIGNAL}skipped_by_script", skips)
        besides.signal("overdue")
        self._recorder.show_open_step(besides)
