"""Parts of a model that nothing flows through, forwards or backwards."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from monitor.alerts import Phase
from monitor.fields import Fraction
from monitor.records import ROOT, owner_of
from monitor.rules import base
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, Steps, and_others, figure, heeded, listed, rule
from monitor.rules.history import Mask, Memory, Streaks
from monitor.rules.losses import ROUNDING
from monitor.rules.step import Rows, Step
from monitor.stats.moments import Column, Indices
from monitor.tags import GRAD_NORM, LOSS, WEIGHT_NORM

#: A layer that shrinks a gradient so many times is a gate, such as ControlNet's zero convolutions early on.
GATE = 30
IF_FROZEN = (
    "Check that the parameters have requires_grad before the optimizer is built; PEFT loads an adapter frozen without "
    "is_trainable=True. Build the optimizer on the model that the loss comes from, and not on a frozen copy of it."
)
#: The parts of pretrained models that only pretraining needs.
_SPARE = re.compile(r"(?:^|\.)(?:pooler\.|(?:mask_token|masked_spec_embed|mask_emb)$)")
_IF_SPARE = "Nothing, unless the loss is meant to depend on it. requires_grad_(False) says that it is not."
_IF_NO_PASS = (
    "No gradient reached the model at all. Call loss.backward() before optimizer.step(), or manual_backward(loss) in "
    "Lightning's manual loop. If it is called, look for .detach(), .item() or a new torch.tensor(...) in the loss."
)
_IF_STOPPED = (
    "Look for what ran in that step, such as an evaluation that disables or merges an adapter, or freezes the model, "
    "and undo it before training goes on."
)
_IF_UNREDUCED = (
    "Reduce in each step's last backward pass: call set_requires_gradient_sync(True) before it, or run it outside "
    "no_sync()."
)
_IF_FLAT = (
    "Look for an operation without a slope on the way to the loss: round, sign, a clamp that always bites, or a "
    "softmax over one value. In float16, use a loss scaler."
)


@rule
class VanishingGradient(Rule):
    class Options(base.Options):
        ratio: Fraction = 1e-4
        """The gradient's norm at the first layers, over that at the last."""
        steps: Steps = 5

    advice = (
        "Add residual connections or normalisation, replace saturating activations such as sigmoid and tanh, or "
        "initialise for the activation in use."
    )
    explains = frozenset({"no_gradient", "lost_update", "stale_moment"})
    precedence = 6

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._length = self._since = 0
        self._finding: Finding | None = None

    def check(self, step: Step) -> Iterator[Finding]:
        rows = step.rows("activation_grad")
        if is_of_parameters := len(rows) < 4:
            rows = step.rows("grad")
        if len(rows) < 4 or step.is_skipped:
            return
        # From the first layer to the last. Each row's envelope is the largest gradient that gets at least that far.
        order = np.flatnonzero(rows.rms > 0)[:: 1 if is_of_parameters else -1]
        if _fades(np.maximum.accumulate(rows.norm[order]), self.options.ratio):
            order = order[[_is_on_main_path(step, rows, row) for row in order.tolist()]]
        envelope = np.maximum.accumulate(rows.norm[order])
        if not _fades(envelope, self.options.ratio):
            self._length, self._finding = 0, None
            return
        self._since = self._since if self._length else step.number
        self._length += 1
        faint = heeded(self, order[envelope <= self.options.ratio * envelope[-1]], rows.name)
        if self._length >= self.options.steps and len(faint):
            starved, least = rows.names(faint), envelope[order == faint[0]][0]
            self._finding = self._finding or Finding(
                f"the gradient fades on its way back: at {starved[0]} its norm is {figure(least)}, against "
                f"{figure(envelope[-1])} at {rows.name(int(order[envelope.argmax()]))}. It is too small to train "
                f"{and_others(starved)}.",
                rows.kind(int(order[0])),
                starved[0],
                self._since,
                Phase.BACKWARD,
                findings=len(starved),
                evidence=listed("starved", starved),
            )
            yield self._finding


def _is_on_main_path(step: Step, rows: Rows, row: int) -> bool:
    """LoRA's first matrix lies behind one of zeros. A loss that the model returns has a gradient of 1 in any case."""
    is_loss = rows.kind(row) == "activation_grad" and rows.moments.count[row] <= step.passes
    return not (is_loss or ".lora_A." in rows.name(row) or ".lora_dropout." in rows.name(row))


def _fades(envelope: Column, ratio: float) -> bool:
    """A zero-initialised layer, or a small gate, cuts a gradient down in one or two steps and on purpose."""
    if not (len(envelope) > 3 and envelope[0] <= ratio * envelope[-1]):
        return False
    drops = np.sort(np.diff(np.log(envelope)))
    at_gates = drops[-2:].sum(where=drops[-2:] >= np.log(GATE))
    is_gradual = drops[:-2].sum() >= max(0.4 * drops.sum(), np.log(100))
    return bool(is_gradual and drops.sum() - at_gates >= -np.log(ratio))


@rule
class DeadLayer(Rule):
    class Options(base.Options):
        zeros: Fraction = 0.9999
        """The share of a rectifier's output that is zero."""
        steps: Steps = 10

    needs = ("activations",)
    advice = (
        "A dead ReLU gets no gradient, and cannot recover. Restart from before it died, with a lower learning rate; "
        "check the bias and initialisation of the layer that feeds it, or use a leaky activation."
    )
    explains = NUMERICAL_FAULTS
    precedence = 2

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._streaks = Streaks()

    def check(self, step: Step) -> Iterator[Finding]:
        if not len(rows := step.rows("activation")):
            return
        moments = rows.moments
        is_zero = (moments.zeros >= self.options.zeros * moments.count) & (moments.count > 1)
        is_dead = is_negative = (moments.max <= 0) & (moments.min < 0) & (moments.nans == 0)
        if is_zero.any() or is_negative.any():
            # A layer that starts at zero gives zeros too, but is no rectifier, and is not fed by negative values.
            follows_negative = np.roll(is_negative, 1) & (np.roll(moments.count, 1) == moments.count)
            is_dead = is_zero & (step.subjects.fact("rectifier", rows.subjects) + follows_negative > 0)
            # A functional ReLU has no row. It shows as an output that is all negative, and gets no gradient.
            gradients = step.rows("activation_grad")
            is_cut_off = gradients.by_subject(gradients.peak, rows.subjects) <= 1e-20
            # Log-probabilities are negative too, and without a reward there is neither a loss nor a gradient.
            is_cut_off &= bool((gradients.peak > 1e-20).any() or abs(step.scalars.get(LOSS, 1)) > ROUNDING)
            is_dead |= is_negative & is_cut_off & ~np.roll(is_dead, -1)
        dead = heeded(self, self._streaks.update(rows.ids, is_dead, step.number, self.options.steps), rows.name)
        if not len(dead):
            return
        row = int(dead[0])
        if is_zero[row]:
            message = f"{rows.name(row)} has died: its output is all zeros."
            feeder = row and is_negative[row - 1]
            if feeder:
                message += f" {rows.name(row - 1)} gives it nothing above {figure(moments.max[row - 1])}."
        else:
            message = (
                f"{rows.name(row)} has died: it gives nothing above {figure(moments.max[row])}, and the rectifier "
                "after it passes no gradient back."
            )
        since, evidence = self._streaks.since(rows.ids[[row]]), listed("dead", rows.names(dead))
        yield Finding(message, "activation", rows.subject(row), since, Phase.FORWARD, row, len(dead), evidence)


@rule
class NoGradient(Rule):
    class Options(base.Options):
        steps: Steps = 15

    needs = ("gradients",)
    advice = (
        "Look for .detach(), .data, .item(), torch.no_grad() or a new torch.tensor(...) between that module and the "
        "loss. Under checkpointing, pass use_reentrant=False. If it is meant to be frozen, or its output is not "
        "needed, call requires_grad_(False) on it."
    )
    precedence = 7

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._streaks = Streaks()
        self._owners = Memory(-1)
        self._steps_with_one, self._has_had_gaps = Memory(), Memory()
        self._was_lacking, self._has_run = Memory(), Memory()
        self._steps_seen = 0
        #: Of the steps in a row without any gradient: the first, the weights' norm then, and their number.
        self._idle_from: tuple[int, float | None] | None = None
        self._idle_steps = 0.0
        self._has_had_gradients = False
        #: The steps that have had a loss, and gradients that were all zero. None once any was not.
        self._flat_steps: list[int] | None = []

    def check(self, step: Step) -> Iterator[Finding]:
        gradients, trained = step.rows("grad"), step.subjects.having("trained")
        if idle := int(step.signals.get("idle_optimizers", 0)):
            # Gradients are recorded as they are applied, so those of an optimizer that sits a step out are unknown.
            bits = step.subjects.fact("optimizer", trained).astype(np.int64)
            trained = trained[bits & ~idle > 0]
        if step.is_skipped or "gradients_measured" not in step.signals:
            return
        if len(gradients):
            self._idle_from, self._idle_steps, self._has_had_gradients = None, 0, True
        idle_model = None if len(gradients) else self._if_nothing_trains(step)
        found = list(self._of_parameters(step, gradients, trained)) if len(trained) else []
        yield from found or ([idle_model] if idle_model and (self._has_had_gradients or not len(trained)) else [])

    def _of_parameters(self, step: Step, gradients: Rows, trained: Indices) -> Iterator[Finding]:
        self._steps_seen += 1
        yield from self._if_all_are_zero(step)
        peak = gradients.by_subject(gradients.peak + gradients.moments.nans, trained)
        # FSDP1, and DDP when it looks for unused parameters, leave zeros. So do a warm-up and a layer that starts at 0.
        lacks = np.isnan(peak) | ((peak == 0) & (step.scalars.get(GRAD_NORM, 0) > 0))
        # One that has come back is used only now and then, as an expert is.
        self._has_had_gaps[trained[(self._was_lacking[trained] > 0) & (peak > 0)]] = 1
        self._was_lacking[trained] = lacks
        if lacks.any() and not len(step.rows("activation_grad")):
            # Only its past then tells a shard of unused rows from one that is cut off.
            is_shard = gradients.by_subject(gradients.are_shards.astype(float), trained) == 1
            is_seldom_used = (self._steps_with_one[trained] < self.options.steps) | (self._has_had_gaps[trained] > 0)
            lacks &= np.isnan(peak) | ~(is_shard & is_seldom_used)
        self._steps_with_one[trained] += peak > 0
        self._has_run[step.rows("activation").subjects], checked = 1, trained
        if lacks.any():
            is_checked = ~lacks | self._should_have_one(step, trained, np.isnan(peak))
            self._has_had_gaps[trained[~is_checked]] = 1
            checked, lacks = trained[is_checked], lacks[is_checked]
        found = checked[self._streaks.update(checked, lacks, step.number, self.options.steps)]
        if len(found := heeded(self, found, step.subjects.names.__getitem__)):
            yield from self._findings(step, found)

    def _findings(self, step: Step, found: Indices) -> Iterator[Finding]:
        is_spare = np.array([bool(_SPARE.search(step.subjects.names[each])) for each in found.tolist()])
        is_spare &= self._steps_with_one[found] == 0
        if len(spare := found[is_spare]):
            names, since = [step.subjects.names[each] for each in spare.tolist()], self._streaks.since(spare)
            message = f"{and_others(names)} got no gradient since step {since}, as is usual in fine-tuning."
            yield Finding(message, "grad", names[0], since, Phase.GRADIENT, advice=_IF_SPARE, severity="note")
        if len(found := found[~is_spare]):
            names, since = [step.subjects.names[each] for each in found.tolist()], self._streaks.since(found)
            use = "in use and trainable" if len(step.rows("activation")) > 1 else "each step had given one before"
            advice, local, reduced = None, step.rows("grad_local"), step.rows("grad")
            if (local.by_subject(local.peak, found) > 0).any() and not np.isin(found, reduced.subjects).any():
                use, advice = "backward computes this rank's own, which is never reduced", _IF_UNREDUCED
            elif not (len(reduced) or len(local) or len(step.rows("activation_grad"))):
                advice = _IF_NO_PASS
            message = f"{and_others(names)} got no gradient since step {since}, though {use}."
            evidence = listed("cut off", names)
            yield Finding(message, "grad", names[0], since, Phase.GRADIENT, 0, len(names), evidence, advice=advice)

    def _if_all_are_zero(self, step: Step) -> Iterator[Finding]:
        """A hinge that has been met rightly has no slope, and nor has a part of the model that is not yet used."""
        if self._flat_steps is None:
            return
        is_a_part = step.subjects.fact_of("trains_others") or step.rows("grad").are_shards.any()
        if is_a_part or step.scalars.get(GRAD_NORM):
            self._flat_steps = None
            return
        if GRAD_NORM in step.scalars and abs(step.scalars.get(LOSS, 0)) > 0:
            self._flat_steps.append(step.number)
        if len(self._flat_steps) == self.options.steps:
            flowing, since, self._flat_steps = step.rows("activation_grad"), self._flat_steps[0], None
            message = f"every gradient has been exactly 0 since step {since}, though the loss is not."
            if (row := flowing.first(flowing.peak == 0)) is not None:
                message += f" Backward brings only zeros to the output of {flowing.name(row)}."
            yield Finding(message, "scalar", GRAD_NORM, since, Phase.GRADIENT, advice=_IF_FLAT)

    def _if_nothing_trains(self, step: Step) -> Finding | None:
        """A rank of several may hold a frozen stage, and an optimizer may move weights without gradients."""
        norm = step.scalars.get(WEIGHT_NORM)
        since, first_norm = self._idle_from = self._idle_from or (step.number, norm)
        is_elsewhere = step.frame.portions or step.subjects.fact_of("trains_others")
        # As while a critic warms up.
        is_elsewhere = is_elsewhere or (self._has_had_gradients and "others_stepped" in step.signals)
        self._idle_steps += 1 if not is_elsewhere and norm == first_norm else -math.inf
        if self._idle_steps < self.options.steps:
            return None
        message = f"nothing is trained: no parameter of the optimizer has had a gradient since step {since}."
        advice = _IF_STOPPED if self._has_had_gradients else IF_FROZEN
        return Finding(message, "scalar", GRAD_NORM, since, Phase.SETUP, advice=advice)

    def _should_have_one(self, step: Step, trained: Indices, is_absent: Mask) -> Mask:
        """Its module has run. An expert that got no token has not."""
        if len(new := trained[self._owners[trained] < 0]):
            names, known = [owner_of(step.subjects.names[each]) for each in new.tolist()], set(step.subjects.names)
            # Each of several models is the `(root)` of its key.
            names = [root if (root := f"{each}.{ROOT}") in known else each for each in names]
            self._owners[new] = step.subjects.ids_of(names)
        owners, outputs = self._owners[trained].astype(np.intp), step.rows("activation")
        has_run = outputs.by_subject(outputs.moments.count, owners, 0) > 0
        flowing = step.rows("activation_grad")
        # Where a gradient does arrive, its being zero has some other cause, such as an input of zeros.
        has_run &= is_absent | ~(flowing.by_subject(flowing.peak, owners) >= 0)
        if len(outputs) > 1:
            should: Mask = has_run & (step.subjects.fact("evaluating", owners) == 0)
        else:
            # Without activations, only a parameter that has had a gradient at every step is known to be in use.
            should = is_absent & (self._has_had_gaps[trained] == 0) & (self._steps_seen > 5)
            if not (len(outputs) or step.subjects.fact_of("no_activations")):
                should &= self._has_run[owners] == 0  # it is judged in the steps that do measure its module
        return should
