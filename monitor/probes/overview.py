"""The loss, learning rates, loss scale and skipped steps. Cheap, so taken at every step whatever `every` is."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack

from torch.optim import Optimizer

from monitor.config import Config
from monitor.kernels import Value
from monitor.loop import Backward, Target
from monitor.recording import Recorder
from monitor.recording.signals import LOSS_PART


class OverviewProbe:
    def __init__(self, config: Config) -> None:
        self._needs_advice = True
        self._steps_without_loss: set[int] = set()
        self._step_of_last_pass: int | None = None
        #: The number of the open run of passes with the same traits, and the gradients' marks after its last.
        self._side_run = 0
        self._side_traits: frozenset[str] = frozenset()
        self._side_marks: Sequence[Hashable] = ()

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder = target, recorder
        self._labels = {id(each): label for label, each in reversed(target.optimizers.items())}
        self._first_label, self._has_several = next(iter(target.optimizers), ""), len(target.optimizers) > 1
        target.events.model_changed.subscribe(self._end_side_run)
        target.events.backward_started.subscribe(self._drop_cleared_passes)
        target.events.backward_ended.subscribe(self._add_loss)
        target.events.optimizer_started.subscribe(self._end_side_run)
        target.events.took_over.subscribe(self._follow_take_over)
        target.events.optimizer_started.subscribe(self._set_rates)
        target.events.optimizer_ended.subscribe(self._set_outcome)

    def _find_traits(self) -> frozenset[str]:
        # A framework's own optimizer takes the gradients away, which would look like clearing.
        return frozenset() if self._target.managed else self._target.traits_of_pass()

    def _drop_cleared_passes(self) -> None:
        if not self._side_marks or (traits := self._find_traits()) == self._side_traits:
            return
        pairs = zip(self._side_marks, self._target.gradient_marks(), strict=True)
        if self._side_traits - traits and all(then is None or now != then for then, now in pairs):
            self._recorder.rows.set(f"{LOSS_PART}{self._side_run}", 0.0)
            self._recorder.rows.signal("dropped_side_passes")
        self._end_side_run()

    def _end_side_run(self, *_: object) -> None:
        self._side_run, self._side_marks = self._side_run + 1, ()

    def _add_loss(self, backward: Backward) -> None:
        tag = "overview/loss"
        if traits := self._find_traits():
            tag, self._side_marks, self._side_traits = f"{LOSS_PART}{self._side_run}", backward.marks, traits
        for root in backward.roots:
            if root.numel() == 1:
                self._recorder.rows.add(tag, root, backward.scale)
                self._needs_advice = False
        if self._step_of_last_pass == self._recorder.step:
            self._recorder.rows.signal("further_passes")
        self._step_of_last_pass = self._recorder.step
        # Of a pipeline's stages, only the last has the loss.
        self._needs_advice = self._needs_advice and not self._target.has_other_ranks()
        self._recorder.rows.set("overview/loss_scale", backward.scale)

    def _follow_take_over(self, optimizer: Optimizer, positions: list[int]) -> None:
        if id(self._target.optimizers.get(self._first_label)) in self._target.rivals_of(optimizer):
            self._first_label = self._labels[id(optimizer)]

    def _set_rates(self, optimizer: Optimizer) -> None:
        """`overview/lr` is the first group's. With several groups, each also has a tag of its own."""
        label = self._labels[id(optimizer)]
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is None:
                continue
            if index == 0 and label == self._first_label:
                self._recorder.rows.set("overview/lr", group["lr"])
            parts = [label] * self._has_several + [str(index)] * (len(optimizer.param_groups) > 1)
            if parts:
                self._recorder.rows.set("/".join(["overview/lr", *parts]), group["lr"])

    def _set_outcome(self, optimizer: Optimizer, skipped: Value) -> None:
        self._recorder.rows.add("overview/skipped", skipped)
        if self._recorder.is_recording and self._needs_advice and not self._recorder.has_logged("overview/loss"):
            self._steps_without_loss.add(self._recorder.step)
            # Not at once: the script may log its loss after each step.
            if len(self._steps_without_loss) == 3:
                self._needs_advice = False
                self._recorder.notes.say(
                    "no loss is recorded, as no backward pass from a scalar has reached the model. "
                    "Call log(loss=...) to record one."
                )
