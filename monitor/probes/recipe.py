"""What becomes of each optimizer's gradients between its steps: cleared too late, too early, or clipped wrongly.

A few parameters stand for all, since `zero_grad` treats them alike. Their values are read only under suspicion.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from monitor import torch_private
from monitor.config import Config
from monitor.kernels import Value
from monitor.kernels.unpacking import computable
from monitor.loop import Backward, Clipping, Target
from monitor.loop.holdings import STEADY_HOLDINGS, Holding
from monitor.recording import Recorder
from monitor.recording.signals import SIGNAL
from monitor.torch_private import compiler

#: About so many of a gradient's values tell whether the script has mixed another into it: if this share has turned.
SAMPLED_VALUES, MIXED_SHARE = 1024, 0.01


@dataclass
class _Witnessed:
    positions: list[int] = field(default_factory=list)
    witnesses: list[Holding] = field(default_factory=list)
    marks: list[Hashable] = field(default_factory=list)
    #: Whether their gradients still hold what the last step applied.
    has_leftovers: bool | Tensor = False

    def look_again(self) -> None:
        marks, self.marks = self.marks, [holding.mark() for holding in self.witnesses]
        if self.has_leftovers is not False:
            # Clearing through `.data` changes no mark. A module's zero_grad() may leave out other modules.
            kept = [each for each, old, new in zip(self.witnesses, marks, self.marks, strict=True) if old == new]
            self.has_leftovers = bool(kept) and _both(self.has_leftovers, _has_values(kept))


@dataclass
class _Gradients(_Witnessed):
    """Of one optimizer."""

    #: The backward passes that it has yet to apply, and how many steps any optimizer had made by the last.
    passes: int = 0
    steps_by_then: int = 0
    #: Witnesses to leftovers, while passes reach only other parameters, as an actor's does before a critic's.
    set_aside: _Witnessed | None = None
    #: How many passes were dropped each time, and the traits of the last of them.
    discarded: list[tuple[Value, frozenset[str]]] = field(default_factory=list)
    #: The passes since the gradients last changed, and those of the last step that dropped none.
    fresh_passes: int = 0
    usual_passes: float = math.inf
    traits: frozenset[str] = frozenset()
    weight_marks: list[Hashable] = field(default_factory=list)
    gradient_ids: list[int] = field(default_factory=list)
    #: Samples of what the last pass left, if an earlier one was dropped.
    signs: list[Tensor | None] = field(default_factory=list)

    def has_kept_signs(self) -> Value:
        """Scaling and clamping turn no sign, and mixing in another pass does. Through `.data`, nothing else tells."""
        pairs = zip(self.signs, map(_sampled_signs, self.witnesses), strict=False)
        products = [then * now for then, now in pairs if then is not None and now is not None and len(now) == len(then)]
        if not products:
            return 1.0
        # Not counting zeros, as most of an embedding's are.
        together = torch.cat([each.to(products[0].device) for each in products])
        return (together < 0).sum() <= MIXED_SHARE * (together != 0).sum()

    def ids_of_gradients(self) -> list[int]:
        return [id(each.parameter.grad) for each in self.witnesses if type(each) in STEADY_HOLDINGS]

    def marks_of_weights(self) -> list[Hashable]:
        return [torch_private.write_mark(holding.parameter) for holding in self.witnesses]

    @property
    def have_moved_weights(self) -> bool:
        """As in SAM, which uses a pass to step uphill, and then drops it."""
        return all(map(operator.ne, self.weight_marks, self.marks_of_weights()))

    def lost_passes(self) -> list[Value]:
        """Adversarial training makes some passes in eval mode or for the input's gradient, and the last one not.

        A method such as PCGrad keeps copies of each pass's gradients, and assigns what it makes of them.
        """
        if not self.discarded or self.gradient_ids != self.ids_of_gradients():
            return []
        if not (lost := [passes for passes, traits in self.discarded if traits <= self.traits]):
            return []
        with torch_private.unobserved():
            is_as_left = self.has_kept_signs()
            return [passes * is_as_left for passes in lost]


class RecipeProbe:
    def __init__(self, config: Config) -> None:
        self._is_enabled = config.alerts.enabled
        self._by_optimizer: dict[int, _Gradients] = {}
        self._steps_of_any = 0
        #: Whether one that is not monitored has stepped since the last update.
        self._has_other_stepped = False
        #: By the optimizer's id: the limit that its gradients were clipped to before any scaler had unscaled them.
        self._early_limits: dict[int, float] = {}

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._is_enabled:
            return
        self._target, self._recorder = target, recorder
        stack.enter_context(register_optimizer_step_post_hook(self._after_any_optimizer))
        target.events.model_changed.subscribe(self._by_optimizer.clear)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.gradients_reduced.subscribe(self._after_reduction)
        target.events.clipping.subscribe(self._before_clipping)
        target.events.left_to_script.subscribe(self._tell_of_no_scaler)
        target.events.gradients_final.subscribe(self._tell_of_clipping)
        target.events.gradients_final.subscribe(self._before_update)
        target.events.optimizer_ended.subscribe(self._after_update)

    @compiler.only_inlined
    def _after_any_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """A GAN's generator leaves gradients on the discriminator, which are rightly dropped once it has stepped."""
        if not torch.compiler.is_compiling():
            self._steps_of_any += 1
            self._has_other_stepped |= not self._target.positions_of(optimizer)

    def _before_backward(self) -> None:
        for held in self._by_optimizer.values():
            marks = held.marks
            held.look_again()
            if held.set_aside is not None:
                held.set_aside.look_again()
            if held.marks == marks:
                continue
            held.fresh_passes = 0
            if held.passes and held.steps_by_then == self._steps_of_any and not held.have_moved_weights:
                if not any(held.marks):
                    held.discarded.append((float(held.passes), held.traits))
                elif (has_values := _has_values(held.witnesses)) is not None:
                    with torch_private.unobserved():
                        held.discarded.append((has_values.logical_not() * float(held.passes), held.traits))
            if not any(held.marks):
                held.passes = 0

    def _after_backward(self, backward: Backward) -> None:
        for optimizer in self._target.optimizers.values():
            held = self._held_by(optimizer)
            if not (held.positions and all(backward.reached[position] for position in held.positions)):
                if not (reached := [at for at in self._target.positions_of(optimizer) if backward.reached[at]]):
                    continue
                positions = sorted({reached[0], reached[len(reached) // 2], reached[-1]})
                # A parameter that only some batches reach is no witness to what the others held before.
                if held.has_leftovers is not False and set(positions).isdisjoint(held.positions):
                    held.set_aside = _Witnessed(held.positions, held.witnesses, held.marks, held.has_leftovers)
                    held.has_leftovers = False
                held.positions, held.witnesses = positions, [self._target.holdings[at] for at in positions]
            if (aside := held.set_aside) is not None and all(backward.reached[at] for at in aside.positions):
                held.has_leftovers, held.set_aside = aside.has_leftovers, None
            held.marks = [backward.marks[position] for position in held.positions]
            held.passes, held.steps_by_then = held.passes + 1, self._steps_of_any
            held.fresh_passes += 1
            held.gradient_ids = held.ids_of_gradients()
            held.weight_marks, held.traits = held.marks_of_weights(), self._target.traits_of_pass()
            held.signs = list(map(_sampled_signs, held.witnesses)) if held.discarded else []

    def _after_reduction(self, is_ready: bool) -> None:
        for held in self._by_optimizer.values():
            held.signs = []

    def _before_clipping(self, clipping: Clipping) -> None:
        target = self._target
        scaled = (each for each in target.optimizers.values() if target.scaling.is_scaled(each))
        if clipping.limit <= 0 and any(self._is_clipped(each, clipping) for each in target.optimizers.values()):
            self._recorder.rows.set(f"{SIGNAL}clipped_to", clipping.limit)
        if not math.isnan(clipping.limit):
            self._early_limits |= {id(each): clipping.limit for each in scaled if self._is_clipped(each, clipping)}

    def _tell_of_no_scaler(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._early_limits:
            self._recorder.rows.signal("left_to_script")

    def _tell_of_clipping(self, optimizer: Optimizer) -> None:
        if (limit := self._early_limits.pop(id(optimizer), None)) is not None:
            self._recorder.rows.set(f"{SIGNAL}clipped_while_scaled", limit)

    def _is_clipped(self, optimizer: Optimizer, clipping: Clipping) -> bool:
        target = self._target
        if not target.rivals_of(optimizer):
            held = (each for group in optimizer.param_groups for each in group["params"])
            return clipping.parameter is None or any(each is clipping.parameter for each in held)
        # A shared gradient is unscaled through one optimizer, and a later stage's has none yet.
        marks = target.gradient_marks()
        own = {id(target.holdings[at].parameter) for at in target.positions_of(optimizer) if marks[at] is not None}
        return bool(own) and (clipping.parameter is None or not own.isdisjoint(map(id, clipping.parameters)))

    def _before_update(self, optimizer: Optimizer) -> None:
        if (held := self._by_optimizer.get(id(optimizer))) is None or not held.passes:
            if self._target.is_in_backward:
                self._before_update_in_backward(optimizer)
            elif self._has_other_stepped:
                self._recorder.rows.signal("others_stepped")
            return
        rows = self._recorder.rows
        if not any(holding.mark() for holding in held.witnesses):
            if held.steps_by_then == self._steps_of_any:
                rows.signal("discarded_before_step")
            return
        for passes in (lost := held.lost_passes()):
            rows.signal("discarded_passes", passes)
        if not held.discarded:
            held.usual_passes = held.passes
        elif lost and held.fresh_passes >= held.usual_passes:
            rows.signal("started_over")
        self._tell_of_leftovers(held)

    def _before_update_in_backward(self, optimizer: Optimizer) -> None:
        """It spends its gradients before the pass ends, so no pass has chosen it a witness."""
        held = self._held_by(optimizer)
        if not held.witnesses:
            holdings = self._target.holdings
            held.positions = [at for at in self._target.positions_of(optimizer) if holdings[at].mark()][:1]
            held.witnesses = [holdings[at] for at in held.positions]
        self._tell_of_leftovers(held)

    def _tell_of_leftovers(self, held: _Gradients) -> None:
        if isinstance(held.has_leftovers, Tensor):
            self._recorder.rows.signal("leftover", held.has_leftovers)

    def _held_by(self, optimizer: Optimizer) -> _Gradients:
        return self._by_optimizer.get(id(optimizer)) or self._by_optimizer.setdefault(id(optimizer), _Gradients())

    def _after_update(self, optimizer: Optimizer, skipped: Value) -> None:
        self._has_other_stepped = False
        if (held := self._by_optimizer.get(id(optimizer))) is not None:
            held.marks = [holding.mark() for holding in held.witnesses]
            held.passes, held.has_leftovers, held.discarded = 0, any(held.marks), []
            held.fresh_passes, held.set_aside = 0, None


def _has_values(holdings: list[Holding]) -> Tensor | None:
    """Whether any of their gradients is not zero. None if this rank holds none."""
    gradients = [torch_private.local_values(each) for holding in holdings if (each := holding.gradient()) is not None]
    with torch_private.unobserved():
        plain = (computable(torch_private.stored_values(each)) for each in gradients)
        found = [each.any() for each in plain if each is not None and each.numel()]
        return torch.stack([each.to(found[0].device) for each in found]).any() if found else None


def _sampled_signs(holding: Holding) -> Tensor | None:
    gradient = holding.gradient() if type(holding) in STEADY_HOLDINGS else None
    with torch_private.unobserved():
        if gradient is None or (values := computable(gradient)) is None or not values.is_floating_point():
            return None
        return values.detach().flatten()[:: values.numel() // SAMPLED_VALUES + 1].float().sign()


def _both(first: bool | Tensor, second: Tensor | None) -> bool | Tensor:
    with torch_private.unobserved():
        return False if second is None else second & first
