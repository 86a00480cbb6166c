"""Finds the steps of a MindSpore training loop, in which gradients are values that the script hands on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import mindspore as ms
import torch
from mindspore import nn

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.interception import DIFFERENTIATED, FAILED, INTERCEPTION, Ending
from monitor.integrations.mindspore.optimizers import CellOptimizer
from monitor.integrations.mindspore.pipeline import reading_after
from monitor.integrations.mindspore.target import CellTarget
from monitor.loop import Clipping, StepTracker
from monitor.recording import Recorder
from monitor.recording.signals import SIGNAL
from monitor.wording import quoted

_SCALE_UPDATERS = nn.DynamicLossScaleUpdateCell, nn.FixedLossScaleUpdateCell
_HIDDEN = (
    "Cells, collectives, log() and watch() inside compiled code are not recorded, and no step at all if the optimizer "
    "is called there. What runs outside it is recorded."
)


class CellSteps(StepTracker):
    _target: CellTarget

    def __init__(self, target: CellTarget, recorder: Recorder) -> None:
        super().__init__(target, recorder)
        self.has_met_compiled_code = False
        self._calls, self._viewer = target.calls, target.viewer
        #: The parameters of the last backward pass, in the order of its gradients.
        self._weights: Sequence[Any] = ()
        #: The last of that pass's gradients.
        self._last_gradient: Callable[[], Any] = lambda: None
        #: Whether the step's first pass was clipped by itself.
        self._clips_each_pass = False
        self._has_overflowed = False
        #: The limit that scaled gradients were clipped to. It counts only if a scaler then unscales them, as a
        #: script's own division is not seen.
        self._limit_while_scaled: float | None = None

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(INTERCEPTION.joined(self))
        stack.callback(setattr, self, "_weights", ())
        self._follow_calls(stack)
        if ms.get_context("mode") == ms.GRAPH_MODE:
            self.before_compiled(None, None)

    def finish(self) -> None:
        self._skip_if_overflowed()
        if self.has_met_compiled_code and not self.has_stepped:
            self._recorder.rows.signal("compiled")  # notes are stored with a step, so the run needs one
        super().finish()

    def say_why_none_ended(self) -> None:
        if not self.has_met_compiled_code:
            super().say_why_none_ended()

    def before_cell(self, cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        if self._call is not None:
            return None
        if (module := self._target.mirror.modules.get(id(cell))) is not None and module in self._calls:
            if self._has_overflowed and not self._calls.path:
                self._skip_if_overflowed()
            self._calls.enter_cell(module, args, kwargs, any(each is cell for each in DIFFERENTIATED))
            return partial(self._calls.exit_cell, module)
        if (optimizer := self._target.stand_ins.get(id(cell))) is not None:
            return self._before_update(optimizer, next(iter([*args, *kwargs.values()]), None))
        if isinstance(cell, private.GlobalNormClipper) and args:
            self._before_clipping(args[0], self._viewer.number(cell.clip_norm))
        elif isinstance(cell, nn.DistributedGradReducer):
            return self._after_reducer
        elif isinstance(cell, _SCALE_UPDATERS) and len(args) > 1 and self._viewer.number(args[1]):
            self._note_overflow(None)
        return None

    def before_gradients(self, weights: Sequence[Any], roots: Sequence[Any], sens: Any) -> Ending | None:
        if self._calls.is_in_backward:
            return None  # a recomputed cell runs a backward pass inside the real one
        is_ours = any(id(each) in self._target.mirror.holdings for each in weights)
        if is_ours and not self._calls.has_forward:
            self._skip_if_overflowed()
        # `sens` scales the gradients, and leaves the loss as it is.
        scale = self._viewer.number(sens) or 1.0
        if len(roots) == 1 and (factor := self._factor_on_examples(roots[0], sens)) >= 1:
            scale = factor
        else:
            roots = [each for each in roots if self._viewer.number(each) is not None]
        if is_scaled := is_ours and scale > 1:
            self._target.scaling.announce(scale)
        started = self._passes.before_backward(accumulates=is_ours)
        self._calls.is_in_backward = True
        return partial(self._after_gradients, started, weights, roots if is_ours else (), is_scaled)

    def _factor_on_examples(self, root: Any, sens: Any) -> float:
        """0 unless the root has a value for each example, and all get the same factor. It is then a loss."""
        if not (isinstance(root, private.AnyTensor) and root.shape[:1] == (root.size,)):
            return 0.0
        view = self._viewer.view(sens) if isinstance(sens, private.AnyTensor) else None
        return float(view.max()) if view is not None and len(view.unique()) == 1 else float(sens is None)

    def before_scaling(self, scale: Any) -> None:
        if (number := self._viewer.number(scale)) is not None:
            self._target.scaling.announce(number)

    def before_unscaling(self, values: Any) -> None:
        if all(getattr(each, "size", None) == 1 for each in _leaves(values)):
            return  # its loss, which a script may unscale at any time
        if (limit := self._limit_while_scaled) is not None:
            self._recorder.rows.set(f"{SIGNAL}clipped_while_scaled", limit)
        for optimizer in self._target.managed:
            self._target.scaling.mark_unscaled(optimizer)

    def before_finite_check(self, gradients: Any) -> Ending | None:
        return lambda is_finite: self._note_overflow(gradients) if self._viewer.number(is_finite) == 0 else None

    def before_adjusting(self, is_finite: Any) -> None:
        if self._viewer.number(is_finite) == 0:
            self._note_overflow(None)

    def before_plain_clipping(self, gradients: Any) -> None:
        self._before_clipping(gradients, None)

    def before_compiled(self, function: Any, owner: Any) -> None:
        """MindSpore compiles its own optimizers and helpers, which hide nothing."""
        home = getattr(function, "__module__", None) or ""
        holds_model = (
            isinstance(owner, nn.TrainOneStepCell | nn.WithLossCell) or id(owner) in self._target.mirror.modules
        )
        is_builtin = home.startswith("mindspore.") and not holds_model and function.__name__ != "after_grad"
        if self._call is not None or is_builtin:
            return
        self.has_met_compiled_code = True
        self._target.gradients.release_leaves()  # their hooks would be compiled in
        if ms.get_context("mode") == ms.GRAPH_MODE:
            what, remedy = "MindSpore is in graph mode", "Use mindspore.set_context(mode=mindspore.PYNATIVE_MODE)"
        else:
            module = self._target.mirror.modules.get(id(owner))
            name = (
                self._calls[module].name if module and module in self._calls else getattr(function, "__qualname__", "")
            )
            what, remedy = f"{quoted(name) if name else 'a function'} is compiled by jit", "Take the jit off"
        self.notes.say(f"{what}. {_HIDDEN} {remedy} to record everything.", topic="compiled")

    def _after_gradients(
        self, started: Any, weights: Sequence[Any], roots: Sequence[Any], is_scaled: bool, result: Any
    ) -> None:
        target, self._calls.is_in_backward = self._target, False
        if started.marks is None:
            self._passes.after_backward(started, (), result is FAILED)
            return
        self._weights, losses = weights, [self._viewer.mean(each) for each in roots]
        self._clips_each_pass &= self._passes.count > 0
        if result is not FAILED:
            self._last_gradient = weakref.ref(_leaves(result)[-1])
        factor = target.scaling.scale if is_scaled else 1.0
        tensors = [torch.tensor(each, dtype=torch.float64) * factor for each in losses if each is not None]
        with self._showing(weights, _leaves(result)[-len(weights) :], is_new=True):
            self._passes.after_backward(started, tensors, result is FAILED)
        target.gradients.release_leaves()
        if is_scaled:
            # Whoever passes `sens` divides by it in code of their own, or leaves that to the optimizer.
            target.scaling.scale = max(each.loss_scale() for each in target.stand_ins.values())
        if self._passes.count > 1 or target.has_other_ranks():
            self._events.gradients_reduced.emit(False)  # the script has yet to add them up

    def _after_reducer(self, gradients: Any) -> None:
        with self._showing(self._parameters_for(gradients), gradients) as is_shown:
            if is_shown and self._passes.count <= 1:
                self._events.gradients_reduced.emit(True)

    def _before_clipping(self, gradients: Any, limit: float | None) -> None:
        if any(each is self._last_gradient() for each in _leaves(gradients)[-1:]):
            if self._passes.count > 1 and self._clips_each_pass:
                return  # one micro-batch's, which the script has yet to add to the others
            self._clips_each_pass = self._passes.count == 1
        with self._showing(self._parameters_for(gradients), gradients) as is_shown:
            if is_shown and self._recorder.is_recording:
                if not self._passes.count:
                    self._events.gradients_reduced.emit(True)  # they were made in compiled code
                is_scaled = any(map(self._target.scaling.is_scaled, self._target.managed))
                self._limit_while_scaled = limit if is_scaled else None
                self._events.clipping.emit(Clipping(None, float("nan") if limit is None else limit))

    def _note_overflow(self, gradients: Any) -> None:
        """The step is skipped if the next one begins with no call of the optimizer."""
        self._has_overflowed = self._passes.count > 0
        if self._passes.count > 1 or self._target.has_other_ranks():
            with self._showing(self._parameters_for(gradients), gradients) as is_shown:
                if is_shown:
                    self._events.gradients_reduced.emit(True)

    def _skip_if_overflowed(self) -> None:
        has_overflowed, self._has_overflowed = self._has_overflowed, False
        trained = set(map(id, self._weights))
        for optimizer in list(self._target.stand_ins.values()) if has_overflowed else ():
            if not trained.isdisjoint(map(id, optimizer.original.parameters)):
                self._before_update(optimizer, None)
                self._after_update(optimizer, FAILED)

    def _before_update(self, optimizer: CellOptimizer, gradients: Any) -> Ending:
        started, self._has_overflowed, self._limit_while_scaled = perf_counter(), False, None
        if self._recorder.is_recording:
            self._target.refresh()
            optimizer.read_groups(with_rates=True)
            self._target.refresh()  # for a group that was added
        self._recorder.hook_seconds += perf_counter() - started
        optimizer.forget_state()
        self.start_managed_step(optimizer)
        if self._target.scaling.is_scaled(optimizer) and optimizer.loss_scale() == 1:
            self._events.left_to_script.emit(optimizer)  # it has divided by hand, as no scaler has
        with self._showing(optimizer.original.parameters, gradients):
            for each in self._target.managed:
                self._target.scaling.mark_scaled(each, is_fixed=False)
            self.finalise_managed_gradients(optimizer, optimizer.loss_scale())
        return partial(self._after_update, optimizer)

    def _after_update(self, optimizer: CellOptimizer, result: Any) -> None:
        optimizer.forget_state()
        is_recording = self._recorder.is_recording
        with reading_after(optimizer.original.parameters[0]) if is_recording else nullcontext(False) as has_failed:
            for holding in self._target.holdings if is_recording else ():
                holding.weight()
            try:
                self.end_managed_step(optimizer, skipped=float(has_failed or result is FAILED))
            finally:
                optimizer.forget_state()

    def _parameters_for(self, gradients: Any) -> Sequence[Any]:
        count = len(gradients) if isinstance(gradients, list | tuple) else -1
        lists = [self._weights, *(each.original.parameters for each in self._target.stand_ins.values())]
        return next((each for each in lists if len(each) == count), ())

    @contextmanager
    def _showing(self, parameters: Sequence[Any], gradients: Any, is_new: bool = False) -> Iterator[bool]:
        try:
            yield self._target.show_gradients(parameters, gradients, is_new)
        finally:
            self._target.hide_gradients()

    def _is_paused(self) -> bool:
        return self._call is not None


def _leaves(result: Any) -> list[Any]:
    """The gradients of the weights come after those of any inputs."""
    return [leaf for each in result for leaf in _leaves(each)] if isinstance(result, list | tuple) else [result]
