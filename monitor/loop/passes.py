"""Follows the backward passes of a training loop, and tells those that train the model from all others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.kernels import Value
from monitor.loop.events import Backward
from monitor.loop.managed import ManagedOptimizer
from monitor.loop.target import Target
from monitor.recording import Recorder
from monitor.recording.signals import SIGNAL
from monitor.torch_private import compiler, distributed

#: More backward passes than anyone accumulates over.
SUSPICIOUS_PASSES = 2049


@dataclass
class _StartedBackward:
    was_listening: bool
    marks: list[Hashable] | None = None
    previous_scale: Value = 1.0
    started_at: float = 0.0
    #: It trains the model, though its gradients are assigned only later.
    is_split: bool = False
    #: It is that later part.
    is_late: bool = False


class PassTracker:
    """`after_updates` is called at the end of a pass in which optimizers have stepped."""

    #: Also within another pass, to leave them out: batched gradients have no memory, which takes milliseconds to find.
    hears_of_batched_passes = True

    def __init__(
        self, target: Target, recorder: Recorder, is_paused: Callable[[], bool], after_updates: Callable[[], None]
    ) -> None:
        self.notes = recorder.notes
        #: The passes that have trained the model since an optimizer last stepped.
        self.count = 0
        #: The optimizers that have stepped from a parameter's hook, in the pass that is running.
        self.stepped_within: list[Optimizer] = []
        #: The handles of optimizer hooks that have to run after any that the script adds.
        self.last_hooks: list[object] = []
        self._target, self._events, self._recorder = target, target.events, recorder
        self._is_paused, self._after_updates = is_paused, after_updates

    def before_backward(self, accumulates: bool, roots: Sequence[Any] = ()) -> _StartedBackward | None:
        target = self._target
        if not target.claims_pass(roots):
            return None
        if compiler.is_autograd_compiled():
            target.gradients.leave_compiled_pass()
        started = _StartedBackward(target.gradients.is_listening)
        started.is_split = not accumulates and distributed.is_in_split_backward()
        if self._is_paused() or not (accumulates or started.is_split) or not self._recorder.is_recording:
            target.gradients.is_listening = False
            if self._recorder.is_recording and distributed.is_in_weight_backward():
                started.is_late = True
                self._events.late_backward.emit(False)
            elif (target.calls.has_forward or self.count) and not accumulates and not self._is_paused():
                target.step_of_unmeasured_pass = self._recorder.step
                self._recorder.rows.set(f"{SIGNAL}unmeasured_pass", 1.0)
            return started
        if target.is_refresh_due or not target.calls.has_forward:
            target.refresh()
        target.gradients.start_pass()
        # A hook that the script has added since may clip gradients.
        for handle in self.last_hooks:
            torch_private.run_hook_last(handle)
        for optimizer in target.managed:
            if isinstance(scale := optimizer.loss_scale(), Tensor) or scale != 1:
                target.scaling.announce(scale)
        started.previous_scale = target.scaling.start_backward(len(roots) or 1)
        self._events.graph_complete.emit(roots)
        self._events.backward_started.emit()
        marking_at = perf_counter()
        started.marks = target.gradient_marks()
        target.is_in_backward = True
        started.started_at = perf_counter()
        self._recorder.hook_seconds += started.started_at - marking_at
        return started

    def after_backward(self, started: _StartedBackward | None, roots: Sequence[Any], has_failed: bool) -> None:
        if started is None:
            return
        target = self._target
        target.gradients.is_listening = started.was_listening
        if started.is_late and not has_failed:
            self._events.late_backward.emit(True)
        if started.marks is None:
            return
        target.is_in_backward = False
        stepped, self.stepped_within = self.stepped_within, []
        if has_failed:
            self._events.tell_of(sys.exc_info()[1])
        first_nonfinite, target.gradients.first_nonfinite = target.gradients.first_nonfinite, None
        marking_at, marks = perf_counter(), target.gradient_marks()
        reached = [now is not None and now != before for before, now in zip(started.marks, marks, strict=False)]
        self._recorder.hook_seconds += perf_counter() - marking_at
        for position in (position for optimizer in stepped for position in target.positions_of(optimizer)):
            reached[position] = False  # its gradient has been measured, and spent
        # Other models train in this process too, and their losses are not ours.
        if not (any(reached) or stepped or started.is_split or (has_failed and target.calls.has_forward)):
            target.scaling.scale = started.previous_scale
            return
        self.count += bool(target.holdings)
        if not target.holdings or self.count == SUSPICIOUS_PASSES:
            self.notes.say(
                f"the model is still training, but the monitored optimizer has not made step {self._recorder.step}. "
                "The script may be skipping every update. If the optimizer was replaced, call close(), then "
                "monitor(model, new_optimizer, step=mon.step)."
            )
        if not target.holdings:
            return
        for owner in [None, *target.optimizers.values()]:
            if isinstance(owner, ManagedOptimizer):
                target.scaling.mark_scaled(owner, is_fixed=False)
            elif any(map(reached.__getitem__, target.positions_of(owner))):
                target.scaling.mark_scaled(owner, rivals=target.ownership.sharers_of(id(owner), reached))
        tensors = [root for root in roots if isinstance(root, Tensor)]
        outcome = reached, started.started_at, marks, first_nonfinite, has_failed
        self._events.backward_ended.emit(Backward(tensors, target.scaling.scale, *outcome))
        self._recorder.rows.compact()
        target.calls.listen(True)
        if stepped and not has_failed:
            self._after_updates()
