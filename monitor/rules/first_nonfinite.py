"""Which module, batch or tensor had a step's first NaN or Inf, and what to do about it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.alerts import Phase
from monitor.records import ROOT, is_within, owner_of
from monitor.rules.base import Finding
from monitor.rules.history import Mask, Memory
from monitor.rules.origins import (
    FORWARD_KINDS,
    PHASES,
    WHAT,
    ancestors,
    is_models_input,
    maker_in_backward,
)
from monitor.rules.stages import FROM_ANOTHER_RANK, HANDED_BACK, came_by_message
from monitor.rules.step import Rows, Step
from monitor.stats.moments import Indices
from monitor.tags import LOSS
from monitor.wording import optional

#: The signal that names the autograd node at which `detect_anomaly` has raised.
STOPPED_AT = "anomaly_detected"
_IN_FORWARD = (
    "Look in that module for a division by zero, a log or root of a negative number, or an exp that overflows, "
    "and at its weights if anything but the optimizer writes to them. "
    "If its output had been growing, lower the learning rate, or normalise or clamp its input."
)
IN_WEIGHTS = (
    "Look at what has filled or written to that tensor: a damaged checkpoint, a cast to float16, a model built on "
    "the meta device and not initialised after to_empty(), or code that changes weights outside the optimizer."
)
IN_FLOAT16 = "Run that module in bfloat16 or float32, or scale its output down."
_IN_BACKWARD = (
    "Look in that module for an operation with an infinite slope, such as a root, norm or log at 0, and add an "
    "epsilon inside it. torch.where does not shield the branch that it leaves out."
)
_IN_BATCH = "Find this step's batch, and check the data and its preprocessing, such as a division by a zero spread."
IN_LOSS = (
    "Check the targets and the loss function: a batch whose labels are all ignored, a log of 0, a masked logit "
    "that is the target, or under CTC a target that is too long for its input."
)
_IN_UPDATE = "Check the optimizer's eps and learning rate. In float16, eps=1e-8 is 0; keep the weights in float32."


def holds_nonfinite(rows: Rows) -> Mask:
    return rows.moments.nans + rows.moments.infs > 0


def reached_in_every_pass(step: Step) -> Mask:
    """For each `activation_grad` row, whether its module has had a gradient for all that it put out."""
    outputs, gradients = step.rows("activation"), step.rows("activation_grad")
    size = max(each.subjects.max(initial=0) for each in (outputs, gradients)) + 1
    made, got = (np.bincount(each.subjects, each.moments.count, size) for each in (outputs, gradients))
    is_reached: Mask = (got >= made)[gradients.subjects]
    return is_reached


def _word(rows: Rows, row: int) -> str:
    return "NaN" if rows.moments.nans[row] else "Inf"


def _share(rows: Rows, row: int) -> str:
    moments = rows.moments
    return (
        f"the {WHAT.get(rows.kind(row), rows.kind(row))} of {rows.name(row)} has {moments.nans[row]:,.0f} NaN and "
        f"{moments.infs[row]:,.0f} Inf in {moments.count[row]:,.0f} values"
    )


def _may_be_losses(step: Step, rows: Rows, bad: Indices) -> bool:
    is_scalar = bool((rows.moments.count[bad] <= step.passes).all())
    return is_scalar and not (math.isfinite(step.scalars.get(LOSS, 0.0)) and step.is_finished)


def _last_reached(rows: Rows, among: Indices) -> str:
    """A parent and its last child get the same gradient, and the child is the more exact. So do a sum's two terms."""
    last = int(among[rows.onsets[among].argmax()])
    same = among[(rows.moments.matrix[among] == rows.moments.matrix[last]).all(axis=1)]
    inside = (name for name in map(rows.subject, same.tolist()) if is_within(name, rows.subject(last)))
    return max(inside, key=lambda name: (not name.endswith(ROOT), len(name)))


def _has_trained_on_nan(step: Step) -> bool:
    """Whether a module that put out a NaN holds a trained weight, or lies in one that has such a weight of its own."""
    outputs = step.rows("activation")
    with_nans = np.flatnonzero(outputs.moments.nans).tolist()
    modules = {outputs.subject(row).removesuffix(f".{ROOT}") for row in with_nans}
    owners = {owner_of(step.subjects.names[each]) for each in step.subjects.having("trained").tolist()}
    return any(not owners.isdisjoint((each, *ancestors(each))) for each in modules) or any(
        not modules.isdisjoint(ancestors(each)) for each in owners
    )


class Origins:
    """Finds the first NaN or Inf of a step. Those that healthy steps have too, as masks do, are passed over."""

    def __init__(self) -> None:
        self._usual_nans, self._usual_infs = Memory(), Memory()
        self._has_seen_health = False

    def learn(self, step: Step, has_any: bool) -> None:
        self._has_seen_health = True
        if has_any:
            rows = step.rows(*FORWARD_KINDS)
            self._usual_nans[rows.ids[rows.moments.nans > 0]] = 1
            self._usual_infs[rows.ids[rows.moments.infs > 0]] = 1

    def has_news_in_forward(self, step: Step) -> bool:
        """Until a step has shown what is usual, an Inf may be a mask's."""
        may_tell = self._has_seen_health or step.rows(*FORWARD_KINDS).moments.nans.any()
        return bool(may_tell and self.in_forward(step))

    def has_news_in_batch(self, step: Step) -> bool:
        """A NaN that is not usual there, and that the model has not filled in before it met a weight."""
        if not (self._has_seen_health and _has_trained_on_nan(step)):
            return False
        rows = step.rows("input")
        is_new = (rows.moments.nans > 0) & (self._usual_nans[rows.ids] == 0)
        return any(is_models_input(rows, row) for row in np.flatnonzero(is_new).tolist())

    def in_forward(self, step: Step) -> Finding | None:
        rows = step.rows(*FORWARD_KINDS)
        has_infs = (rows.moments.infs > 0) & (self._usual_infs[rows.ids] == 0)
        is_new = (rows.moments.nans > 0) & (self._usual_nans[rows.ids] == 0)
        if not self._has_seen_health and (is_new | (has_infs & (rows.peak > 0))).any():
            has_infs &= rows.peak > 0  # a mask holds nothing else but zeros
        if (row := rows.first(is_new | has_infs)) is None:
            return None
        if not self._has_seen_health and (first_nan := rows.first(is_new)) is not None:
            # A NaN that was made from a finite input owes nothing to an earlier Inf, which may be a masked score.
            row = first_nan if step.signals.get(f"nonfinite_input/{rows.subject(first_nan)}") == 0 else row
        finding = self._describe_forward(step, rows, row)
        if not _was_received(step, rows.onsets[row]):
            return finding
        is_sent = came_by_message(step, holds_nonfinite(step.rows("comm")), rows.onsets[row])
        if not (is_sent or finding.phase == Phase.INPUT):
            return replace(finding, phase=Phase.RECEIVED)  # a reduction may hold this rank's own
        what = f"the input {rows.name(row)}" if finding.phase == Phase.INPUT else f"what reached {rows.subject(row)}"
        message = f"{what} already held {_word(rows, row)} when another rank sent it."
        return replace(finding, message=message, advice=FROM_ANOTHER_RANK, phase=Phase.RECEIVED)

    def _describe_forward(self, step: Step, rows: Rows, row: int) -> Finding:
        word, name, evidence = _word(rows, row), rows.subject(row), [_share(rows, row)]
        place: dict[str, Any] = {"position": int(rows.onsets[row]), "evidence": evidence}
        if is_models_input(rows, row):
            message = f"the batch holds {word}: the model's input {rows.name(row)} had it before any module ran."
            return Finding(message, "input", rows.name(row), phase=Phase.INPUT, advice=_IN_BATCH, **place)
        inputs = step.named_signals("nonfinite_input")
        if rows.kind(row) == "input" or (inputs.get(name) and not name.endswith(ROOT)):
            # It came from the code of an enclosing module, whose own input was still finite.
            maker = step.enclosing(name)
            while inputs.get(maker) and maker != step.enclosing(maker):
                maker = step.enclosing(maker)
            if not (row or len(step.rows("input")) or maker in inputs) and maker.endswith(ROOT):
                # As in a LightningModule whose training_step calls its parts.
                message = f"the batch, or the code before the first module, gave {name} the first {word}."
                advice = f"{_IN_BATCH} Then check what the script computes before it calls that module."
                return Finding(message, "activation", maker, phase=Phase.FORWARD, advice=advice, **place)
            if finding := _from_weights(step, maker, word, place):
                return finding
            message = f"{maker} produced the first {word} in its own code, before it called {name}."
            if step.subjects.fact_of("some_unmeasured"):
                message += " Or a module that `targets` or `exclude` leaves out did."
            return Finding(message, "activation", maker, phase=Phase.FORWARD, advice=_IN_FORWARD, **place)
        if finding := _from_weights(step, name, word, place):
            return finding
        # Some models return their loss beside their other outputs, as Hugging Face's do.
        bad = np.union1d(np.flatnonzero(rows.moments.nans), [row])
        if (is_loss := _may_be_losses(step, rows, bad)) and all(":" in each for each in rows.names(bad)):
            message = f"{name} produced the first {word} in its loss, {rows.name(row)}. No other output had one."
            return Finding(message, "activation", name, phase=Phase.FORWARD, advice=IN_LOSS, **place)
        growth = step.past.growth(int(rows.ids[row]))
        is_overflow = word == "Inf" and step.subjects.fact_of("float16", name)
        follows_finite = step.subjects.fact_of("takes_last_output", name) and not holds_nonfinite(rows)[row - 1]
        knows_input = inputs.get(name) == 0 or bool(follows_finite)
        details = ["its input was finite"] if knows_input else []
        if growth:
            details.append(f"its output had grown {growth}")
        if not knows_input and not len(step.rows("input").ids) > 1:
            evidence.append("its input was not measured; `inputs: true` tells a module from the code just before it")
        message = f"{name} {'overflowed float16 and ' if is_overflow else ''}produced the first {word}"
        message += f" ({'; '.join(details)})." if details else "."
        advice = IN_FLOAT16 if is_overflow else IN_LOSS if is_loss else _IN_FORWARD
        return Finding(message, "activation", name, phase=Phase.FORWARD, advice=advice, **place)

    def in_backward(self, step: Step) -> Finding | None:
        rows = step.rows("activation_grad")
        is_bad = holds_nonfinite(rows)
        if (row := rows.first(is_bad)) is None:
            return _where_torch_stopped(step, rows)
        word, evidence = _word(rows, row), [_share(rows, row)]
        # An Inf in a message may be a mask's, unless the stage has no loss and its first gradient is faulty.
        messages, is_at_the_start = step.rows("comm"), is_bad[0] and LOSS not in step.scalars
        is_faulty = holds_nonfinite(messages) if is_at_the_start else messages.moments.nans > 0
        is_unseen = is_at_the_start and not len(messages) and step.subjects.fact_of("may_be_stage")
        if is_unseen or came_by_message(step, is_faulty, rows.onsets[row]):
            message, name = f"the next stage sent back a gradient that held {word}.", rows.subject(row)
            return Finding(message, "activation_grad", name, None, HANDED_BACK, 0, 1, evidence, FROM_ANOTHER_RANK)
        gradients = step.rows("grad_local") if len(step.rows("grad_local")) else step.rows("grad")
        maker = maker_in_backward(step, is_bad, row, gradients.names(np.flatnonzero(holds_nonfinite(gradients))))
        traced_node, _, traced_module = next(iter(step.named_signals("backward_origin")), "").partition("/")
        if maker is not None:
            name = rows.subject(maker)
            node = traced_node if traced_module == name else ""
        elif traced_module:
            name, node = traced_module, traced_node
        elif len(earlier := np.flatnonzero(rows.onsets < rows.onsets[row])):
            name, node = _last_reached(rows, earlier), ""
            evidence.append("backward had got this far; another module with the same input may be the one")
        else:
            message = f"the backward of the loss gave {rows.subject(row)} the first {word} (the loss was finite)."
            return Finding(message, "scalar", LOSS, phase=Phase.BACKWARD, evidence=evidence, advice=IN_LOSS)
        node = f"one of {node}" if "," in node else node
        message = (
            f"the backward of {name} produced the first {word}{optional(', in ', node)} (the forward pass and "
            "the gradient of its output were finite)."
        )
        # A layer may reduce its input's gradient before the next row, also on the rank that has made the fault.
        is_received = maker is None and _was_received(step, rows.onsets[row])
        return Finding(
            message,
            "activation_grad",
            name,
            phase=Phase.GRADIENT if is_received else Phase.BACKWARD,
            position=int(rows.onsets[row]),
            evidence=evidence,
            advice=_IN_BACKWARD,
        )

    def in_parameters(self, step: Step) -> Finding | None:
        for kind in ("grad_local", "grad", "grad_applied", "state", "weight"):
            rows = step.rows(kind)
            is_bad = holds_nonfinite(rows)
            if kind == "weight" and (is_trained := step.subjects.fact("trained", rows.subjects) > 0)[is_bad].any():
                is_bad &= is_trained
            if not is_bad.any():
                continue
            # Backward reaches the last parameter first.
            row = int(np.flatnonzero(is_bad)[-1 if kind == "grad" else 0])
            word, name, advice = _word(rows, row), rows.name(row), _IN_BACKWARD
            if kind == "weight" and _may_have_lain_unread(step, rows, row):
                message = (
                    f"{name} has the first {word}. The optimizer wrote it, or it lay in values that were not read."
                )
                advice = f"{IN_WEIGHTS} If none has, check the optimizer's eps and learning rate."
            elif kind in ("state", "weight"):
                message, advice = f"the optimizer wrote the first {word}, into {name}.", _IN_UPDATE
            elif kind == "grad" and len(step.rows("grad_local")):
                message = f"the gradient of {name} got {word} in the reduction (this rank's own was finite)."
                advice = "It came from another rank, or the sum overflowed. `trainermon diagnose` compares the ranks."
            elif kind == "grad" and step.frame.portions:
                message = f"the gradient of {name} has the first {word}, from backward on this rank or on another."
                advice = f"`trainermon diagnose` compares the ranks. If none has an earlier one: {_IN_BACKWARD}"
            elif kind == "grad_applied":
                message = f"the gradient of {name} became {word} after backward, before the optimizer ran."
                advice = "Check what changes gradients before optimizer.step(), such as clipping by a norm of Inf."
            else:
                message = f"backward produced the first {word} in the gradient of {name}."
            return Finding(message, kind, name, phase=PHASES[kind], evidence=[_share(rows, row)], advice=advice)
        return None


def _where_torch_stopped(step: Step, rows: Rows) -> Finding | None:
    """Anomaly detection raises before any hook gets the NaN."""
    if (node := next(iter(step.named_signals(STOPPED_AT)), None)) is None:
        return None
    ending = f"produced the first NaN, in {node}, and torch's anomaly detection stopped there."
    if not len(reached := np.flatnonzero(reached_in_every_pass(step))):
        part, advice = (
            ("the backward of the loss", IN_LOSS) if len(step.rows("activation")) else ("backward", _IN_BACKWARD)
        )
        return Finding(f"{part} {ending}", "scalar", LOSS, phase=Phase.BACKWARD, advice=advice)
    name, evidence = (
        _last_reached(rows, reached),
        ["backward had got this far; the code before that module may be the one"],
    )
    return Finding(
        f"the backward of {name} {ending}",
        "activation_grad",
        name,
        phase=Phase.BACKWARD,
        evidence=evidence,
        advice=_IN_BACKWARD,
    )


def _from_weights(step: Step, name: str, word: str, place: dict[str, Any]) -> Finding | None:
    for owned, count in step.named_signals("nonfinite_weight").items():
        owner, _, attribute = owned.rpartition("/")
        if owner == name:
            parameter = f"{name}.{attribute}".replace(f"{ROOT}.", "")
            if found := _from_earlier_turn(step, parameter, word, place["position"]):
                return found
            place["evidence"].append(f"its {attribute} has {count:,.0f} NaN or Inf")
            message = f"{name} produced the first {word} from its {attribute}, which already held NaN or Inf."
            return Finding(message, "activation", name, phase=Phase.FORWARD, advice=IN_WEIGHTS, **place)
    # A GPU does not read the weights at that moment, but what an earlier turn has applied to them is known.
    applied = step.rows("grad_applied", "update")
    is_spoilt = holds_nonfinite(applied) & (applied.onsets < place["position"]) & (not step.is_skipped)
    own = (each for each in applied.names(np.flatnonzero(is_spoilt)) if is_within(each, name))
    return _from_earlier_turn(step, next(own, ""), word, place["position"])


def _from_earlier_turn(step: Step, parameter: str, word: str, position: int) -> Finding | None:
    """As in a GAN. The later pass has spoilt the loss and the outputs' rows, but not the first turn's gradients."""
    gradients = step.rows("grad")
    # A gradient's row takes its place in the order when its optimizer steps.
    earlier = np.flatnonzero(gradients.onsets < position)
    is_bad = dict(zip(gradients.names(earlier), holds_nonfinite(gradients)[earlier], strict=True))
    if parameter not in is_bad or step.passes == 1:
        return None
    if not is_bad[parameter]:
        message = f"the optimizer wrote the first {word}, into {parameter}."
        return Finding(message, "weight", parameter, phase=PHASES["weight"], advice=_IN_UPDATE)
    message = (
        f"the loss or the backward pass of the step's first turn put {word} into the gradient of {parameter}, and its "
        "optimizer applied that."
    )
    advice = f"{IN_LOSS} If that loss was finite, look for an infinite slope, such as that of a root or a norm at 0."
    return Finding(message, "grad", parameter, phase=Phase.BACKWARD, advice=advice)


def _may_have_lain_unread(step: Step, weights: Rows, row: int) -> bool:
    """As in an embedding's unused rows. In 16 bits, an eps that rounds to 0 is the likelier cause there."""
    fact_of, name = step.subjects.fact_of, weights.subject(row)
    return bool(weights.moments.finite[row] and (fact_of("mastered", name) or not fact_of("narrow", name)))


def _was_received(step: Step, onset: int) -> bool:
    rows = step.rows("comm")
    return bool((holds_nonfinite(rows) & (rows.onsets < onset)).any())
