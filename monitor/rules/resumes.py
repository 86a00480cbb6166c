"""A resume that does not go on as the earlier job did, where that had run past its last checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator

from monitor.alerts import Phase
from monitor.records import CHECKED_STEPS, ROOT
from monitor.rules.base import Finding, Options, Rule, figure, rule
from monitor.rules.step import Step
from monitor.tags import LOSS

#: Of the loss. Rounding and another kernel change it by less.
LEAST_RISE = 0.05


class _OfStepsRunAgain(Rule):
    """Notes, as a script may have been changed on purpose."""

    severity = "note"
    needs = ("activations or inputs",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._resumed_at: int | None = None
        self._earlier: dict[str, float] = {}
        self._hits = 0

    def check(self, step: Step) -> Iterator[Finding]:
        if self._resumed_at is None:
            self._resumed_at, self._earlier = step.number, step.named_signals("earlier")
        at = step.number - self._resumed_at
        if f"same_step/batch/{at}" in self._earlier and "batch" in step.signals:
            self._hits += self._is_hit(step, at)
            if self._hits == CHECKED_STEPS:
                yield self._finding(step, at)

    def _is_hit(self, step: Step, at: int) -> bool:
        raise NotImplementedError

    def _finding(self, step: Step, at: int) -> Finding:
        raise NotImplementedError


@rule
class DataReset(_OfStepsRunAgain):
    advice = (
        "Save the loader's position and the sampler's seed with each checkpoint, or skip the batches that were used."
    )

    #: The earlier places in the data whose batches have come so far.
    _places: tuple[str, ...] = "first_batch", "old_batch", "same_step/batch"

    def _is_hit(self, step: Step, at: int) -> bool:
        self._places = tuple(
            each for each in self._places if self._earlier.get(f"{each}/{at}") == step.signals["batch"]
        )
        # Epochs that are not shuffled start over too, but then so did the earlier job.
        return bool(self._places) and (at < CHECKED_STEPS - 1 or "same_step/batch" not in self._places)

    def _finding(self, step: Step, at: int) -> Finding:
        message = "the resume has started the data over: it gets the batches with which the run began."
        if "first_batch" not in self._places:
            start = self._earlier["old_batch_step"]
            message = f"the resume has gone back in the data: it gets the batches from step {start:,.0f} on again."
        return Finding(message, "input", ROOT, self._resumed_at, Phase.INPUT)


@rule
class ResumeMismatch(_OfStepsRunAgain):
    advice = (
        "Unless you have changed the loss or the model, look for state that the checkpoint leaves out, such as a "
        "buffer of rotary frequencies. `trainermon compare` of the run and its earlier attempt's folder names the "
        "first module that differs."
    )

    def _is_hit(self, step: Step, at: int) -> bool:
        loss = self._earlier.get(f"same_step/loss/{at}", math.nan)
        # Dropout, or noise that the model draws, changes one batch's loss no more than it did from step to step.
        allowed = max(self._earlier.get("loss_change", math.inf), LEAST_RISE * abs(loss))
        is_same_batch = step.signals["batch"] == self._earlier[f"same_step/batch/{at}"]
        return is_same_batch and step.scalars.get(LOSS, math.nan) > loss + allowed

    def _finding(self, step: Step, at: int) -> Finding:
        now, then = step.scalars[LOSS], self._earlier[f"same_step/loss/{at}"]
        message = (
            f"since the resume, the same batches give a higher loss: {figure(now)} in this step, where the earlier "
            f"job had {figure(then)}."
        )
        return Finding(message, "scalar", LOSS, self._resumed_at, Phase.SETUP)
