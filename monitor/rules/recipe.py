"""Mistakes in a training loop. They rest on signals that say what happened, so none has options to tune."""

from __future__ import annotations

import math
from collections.abc import Iterator

from monitor.alerts import Phase, Severity
from monitor.records import WEIGHT_COUNT
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Options, Rule, and_others, figure, listed, rule
from monitor.rules.mishaps import NO_CLIPPING
from monitor.rules.overflow import FLOAT16_MAX
from monitor.rules.step import Step
from monitor.tags import APPLIED_NORM, GRAD_NORM, LOSS, LOSS_SCALE, WEIGHT_NORM

#: What follows from a mistake that only some ranks make.
_RANKS_DIFFER = frozenset({"loop_mismatch", "replica_drift", "rank_outlier"})
#: Scripts drop a bad batch now and then, and make the whole step again. In so many steps in a row it is a mistake.
SKIPS_IN_A_ROW = 3


@rule
class NotOptimized(Rule):
    advice = (
        "Build the optimizer after the last change to the model, or call optimizer.add_param_group. If it is meant "
        "to stay fixed, call requires_grad_(False) on it."
    )
    explains_at_once = _RANKS_DIFFER
    precedence = 1

    def check(self, step: Step) -> Iterator[Finding]:
        if names := list(filter(self.heeds, step.named_signals("not_optimized"))):
            verb = "gets a gradient but is" if len(names) == 1 else "get gradients but are"
            message = f"{and_others(names)} {verb} in no optimizer, and will not change while that is so."
            evidence = listed("left out", names)
            if orphans := step.signals.get("orphans"):
                evidence.append(f"the optimizer holds {orphans:.0f} parameters that the model no longer has")
            yield Finding(message, "weight", names[0], None, Phase.SETUP, 0, len(names), evidence)
        if names := list(filter(self.heeds, step.named_signals("unregistered"))):
            message = f"no optimizer has {and_others(names)}, as parameters() does not look into a plain list or dict."
            evidence = listed("with a gradient", names)
            advice = "Keep layers in an nn.ModuleList or nn.ModuleDict, and parameters in an nn.ParameterList."
            yield Finding(message, "weight", names[0], None, Phase.SETUP, 0, len(names), evidence, advice)
        if names := list(filter(self.heeds, waiting := step.named_signals("never_stepped"))):
            since = int(min(waiting[name] for name in names))
            yield Finding(
                f"the optimizer of {and_others(names)} has had gradients since step {since}, and has never stepped.",
                "weight",
                names[0],
                since,
                Phase.SETUP,
                findings=len(names),
                evidence=listed("unchanged", names),
                advice="Call its step(). If it is meant to start later, as after a warm-up, nothing is wrong.",
                severity="note",
            )


@rule
class StaleGradient(Rule):
    severity = "error"
    advice = "Call optimizer.zero_grad() once in each step: after optimizer.step(), or before the first backward pass."
    explains = NUMERICAL_FAULTS
    precedence = 1

    def check(self, step: Step) -> Iterator[Finding]:
        if step.signals.get("leftover"):
            message = "some or all of the last step's gradients were never cleared, so this step's were added to them."
            yield Finding(message, phase=Phase.SETUP)
        elif step.signals.get("uncleared_buffer"):
            message = "Megatron's gradient buffer was never cleared, so this step's gradients were added to the last's."
            advice = (
                "Call zero_grad_buffer() on each model chunk in each step. optimizer.zero_grad() leaves it as it is."
            )
            yield Finding(message, phase=Phase.SETUP, advice=advice)


def _has_flowed_everywhere(step: Step) -> bool:
    """Gradients that are cleared before clipping are read as zeros."""
    flowing = step.rows("activation_grad")
    return len(flowing) > 1 and bool((flowing.rms > 1e-12).all())


_IF_SKIPPED = (
    "If it skips updates whose gradient is too large, raise that limit or find why the norm has grown. Otherwise call "
    "optimizer.zero_grad() only after optimizer.step()."
)


@rule
class DiscardedGradient(Rule):
    advice = (
        "Call optimizer.zero_grad() only after optimizer.step(), or before a step's first backward pass. "
        "With several optimizers, check that each one's step() is called."
    )
    explains = frozenset({"no_gradient", "lost_update"})
    explains_at_once = _RANKS_DIFFER
    precedence = 1

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._is_first_step, self._steps_in_a_row, self._scale = True, 0, 1.0

    def check(self, step: Step) -> Iterator[Finding]:
        scalars = step.scalars
        passes = 0 if "went_on" in step.signals else step.signals.get("discarded_passes", 0)
        # A dummy pass before training makes the allocator take its memory.
        may_be_meant, self._is_first_step = self._is_first_step or "started_over" in step.signals, False
        # A scale that has fallen shows an overflow, which the script may have skipped by itself.
        scale, self._scale = self._scale, scalars.get(LOSS_SCALE, self._scale)
        may_be_meant |= self._scale < scale
        self._steps_in_a_row = self._steps_in_a_row + 1 if passes else 0
        # A script may well clear a NaN, and step all the same.
        norm = scalars.get(GRAD_NORM, 1)
        had_gradient = math.isfinite(norm) and (norm > 0 or _has_flowed_everywhere(step))
        # Clearing through `.data` leaves no trace but the norm. A norm that overflows clips to nothing too.
        is_zeroed = scalars.get(APPLIED_NORM) == 0 and norm < (
            FLOAT16_MAX if len(step.subjects.having("float16")) else 1e18
        )
        had_gradient &= not step.is_skipped
        if had_gradient and is_zeroed and step.signals.get("clipped_to") == 0:
            message = "the gradients were clipped to a limit of 0, so the step learnt nothing."
            yield Finding(message, phase=Phase.SETUP, advice=NO_CLIPPING)
        elif had_gradient and (step.signals.get("discarded_before_step") or is_zeroed):
            message = "the gradients were cleared between backward and optimizer.step(), so the step learnt nothing."
            yield Finding(message, phase=Phase.SETUP)
        elif self._steps_in_a_row >= (SKIPS_IN_A_ROW if may_be_meant else 1):
            lost = "one backward pass was" if passes == 1 else f"{passes:.0f} backward passes were"
            message = f"the gradients were cleared between micro-batches, so {lost} lost."
            advice = None
            if "started_over" in step.signals:
                message, advice = (
                    f"the script keeps dropping batches after backward; before this update, {lost} lost.",
                    _IF_SKIPPED,
                )
            first = step.number + 1 - self._steps_in_a_row
            yield Finding(message, phase=Phase.SETUP, advice=advice, step=first, last_step=step.number)


@rule
class ClipBeforeUnscale(Rule):
    severity = "error"
    advice = "Call scaler.unscale_(optimizer) before clipping, and scaler.step(optimizer) after it."
    explains = frozenset({"lost_update", "no_gradient", "discarded_gradient", "stale_moment", "vanishing_gradient"})
    precedence = 0
    #: Some recipes multiply the limit by the scale instead. It then falls only as the scale does.
    _unscaled_limit = math.nan

    def check(self, step: Step) -> Iterator[Finding]:
        limit, scale = step.signals.get("clipped_while_scaled"), step.scalars.get(LOSS_SCALE, 1)
        if limit is None or not scale > 1:
            return
        if limit >= 100:
            self._unscaled_limit = limit / scale
        if limit >= min(scale / 10, 100) or math.isclose(limit / scale, self._unscaled_limit, rel_tol=1e-5):
            return
        outcome = f"so the real limit is {figure(limit / scale)}"
        if "left_to_script" in step.signals:
            # Only the result tells whether the script has divided by the scale, and when.
            norm, applied = (step.scalars.get(tag, math.nan) for tag in (GRAD_NORM, APPLIED_NORM))
            if applied > 1.5 * norm and math.isclose(applied, min(limit, scale * norm), rel_tol=0.01):
                outcome = "and were never unscaled"
            elif not applied <= 1.01 * limit / scale < norm:
                return
        message = (
            f"gradients were clipped to {figure(limit)} while still multiplied by the loss scale of {figure(scale)}, "
            f"{outcome}."
        )
        yield Finding(message, phase=Phase.SETUP)


@rule
class EvalMode(Rule):
    advice = "Call model.train() after each validation, and after loading a pretrained model."
    explains = frozenset({"spike", "divergence", "nonfinite", "stale_moment"})
    explains_at_once = _RANKS_DIFFER
    precedence = 2

    def check(self, step: Step) -> Iterator[Finding]:
        for signal in ("left_in_eval", "always_in_eval"):
            if names := list(filter(self.heeds, step.named_signals(signal))):
                are = f"{and_others(names)} {'is' if len(names) == 1 else 'are'}"
                # A script that never calls train() may want it so. One that did, and stopped, does not.
                was_left = signal == "left_in_eval"
                before = ", and was in training mode before" if was_left else ""
                message = (
                    f"{are} being trained in eval mode{before}. Dropout is "
                    "off, and batch norms keep their old statistics."
                )
                severity: Severity = "warning" if was_left else "note"
                evidence = listed("in eval mode", names)
                yield Finding(message, "module", names[0], None, Phase.SETUP, evidence=evidence, severity=severity)


@rule
class OptimizerReset(Rule):
    advice = (
        "Save optimizer.state_dict() with each checkpoint, and load it before the first step. Under Hugging Face's "
        "Trainer, save_only_model leaves it out. If the state is gone, warm the learning rate up again."
    )
    explains = NUMERICAL_FAULTS | {"schedule_reset"}
    precedence = 1

    def check(self, step: Step) -> Iterator[Finding]:
        if names := step.reset_optimizers:
            message = (
                f"the optimizer ({names[0]}) has lost its state: it began this step as if training had just begun."
            )
            if step.follows_undone_trial:
                message = "the weights and the optimizer are back where they began, as after a warm-up of kernels."
                advice = "If that is meant, call monitor() after it, so that step numbers agree with the script's."
                yield Finding(message, phase=Phase.SETUP, severity="note", advice=advice)
            elif "late_first_turn" in step.signals:
                message += " Or it has never stepped before, as a late discriminator's, and nothing is wrong."
                yield Finding(message, phase=Phase.SETUP, severity="note")
            else:
                yield Finding(message, phase=Phase.SETUP)


_IF_LOADED_LATE = (
    "Load weights before deepspeed.initialize, or before Megatron's optimizer is built. Or call "
    "optimizer.refresh_fp32_params() after loading under DeepSpeed, and optimizer.reload_model_params() under Megatron."
)


@rule
class WeightsReset(Rule):
    needs = ("weights",)
    advice = (
        "Load the model's state_dict before the first step, with strict=True, so that a prefix such as `module.` "
        "cannot skip it in silence. Check that the checkpoint is that of the step given to monitor()."
    )
    explains = NUMERICAL_FAULTS | {"optimizer_reset", "schedule_reset", "resume_mismatch"}
    precedence = 0

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._earlier: dict[str, float] | None = None
        self._first_loss = math.nan

    def check(self, step: Step) -> Iterator[Finding]:
        if names := list(filter(self.heeds, step.named_signals("stale_master"))):
            message = (
                f"{and_others(names)} changed after the optimizer had made its master weights, so the update has put "
                "the old values back."
            )
            evidence = listed("overwritten", names)
            yield Finding(message, "weight", names[0], None, Phase.SETUP, 0, len(names), evidence, _IF_LOADED_LATE)
        yield from self._after_resume(step)

    def _after_resume(self, step: Step) -> Iterator[Finding]:
        if self._earlier is None:
            self._earlier, self._first_loss = step.named_signals("earlier"), step.scalars.get(LOSS, math.nan)
        if "weight_norm" not in self._earlier or (norm := step.scalars.get(WEIGHT_NORM)) is None:
            return
        earlier, loss, self._earlier = self._earlier, self._first_loss, {}
        if step.signals.get(WEIGHT_COUNT) != earlier[WEIGHT_COUNT]:
            return  # as with a new adapter or teacher
        change = abs(norm - earlier["weight_norm"])
        if change <= 3 * earlier["pace"] * (step.number - earlier["step"]) or not loss > earlier["loss"]:
            return
        # A cast, or a schedule-free optimizer's way of saving, changes the norm a little. So does all of a fine-tune.
        is_far = change > 1e-3 * norm and loss > earlier["loss"] + abs(earlier["loss"]) / 10
        is_back = abs(norm - earlier.get("first_weight_norm", math.inf)) < change / 4
        if is_far or is_back:
            where = " on this rank" if step.frame.portions else ""
            way = (
                f"from {figure(earlier['weight_norm'])} to {figure(norm)}" if is_far else "back to where the run began"
            )
            yield Finding(
                f"the resume has not restored the weights: since step {earlier['step']:.0f} their norm{where} has "
                f"gone {way}, and the loss from at most {figure(earlier['loss'])} to {figure(loss)}.",
                phase=Phase.SETUP,
            )
