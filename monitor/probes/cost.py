"""What the monitor adds to a step, and keeping that within `max_overhead`."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.recording import Recorder
from monitor.recording.accounts import FIXED
from monitor.recording.budget import REMEMBERED, Budget, Plan, StepCost
from monitor.recording.measurements import Measurements
from monitor.tags import STEP_SECONDS

#: The writer's work on any step, in rows that would cost it as much.
STEP_ROWS = 500
#: torch's own way to the three hooks of a module call and back, which no hook can time. docs/performance.md has it.
CALL_SECONDS = 12e-6
#: Costs drift, and a month of plans would crowd out every other note.
MAX_PLANS_TOLD = 10


class CostProbe:
    """While a GPU has work queued, the host's time is free and the kernels' time is the cost."""

    def __init__(self, config: Config) -> None:
        self._config, self._limit = config, config.max_overhead
        self._budget: Budget | None = None
        self._is_device_behind = self._may_be_behind = False
        self._writer_seconds = 0.0
        self._told: set[str] = set()
        #: The writer's seconds and rows in the last steps.
        self._writing: deque[tuple[float, int]] = deque(maxlen=REMEMBERED)

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder = target, recorder
        self._writer_seconds = recorder.writer_seconds
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.backward_ended.subscribe(self._charge_calls)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _before_backward(self) -> None:
        """With other ranks, backward ends in a reduction that is pending however slow the host is."""
        self._may_be_behind = not self._target.has_other_ranks() or self._has_work_queued()

    def _after_backward(self, backward: Backward) -> None:
        self._is_device_behind = self._may_be_behind and self._has_work_queued()

    def _has_work_queued(self) -> bool:
        """Asked before any other listener launches something. This does not wait."""
        device = self._target.cuda_device
        return device is not None and not torch.cuda.current_stream(device).query()

    def _charge_calls(self, backward: Backward) -> None:
        self._recorder.accounts["activations"].seconds += CALL_SECONDS * len(self._target.calls.spans)

    def _before_step_ends(self, is_finished: bool) -> None:
        if is_finished:
            self._recorder.settle_accounts(partial(self._settle, self._is_device_behind))

    def _settle(
        self, is_device_behind: bool, on_host: Mapping[str, float], due: Collection[str], measured: Measurements
    ) -> dict[str, float]:
        """Runs on the writer thread."""
        if (seconds := measured.sums.get(STEP_SECONDS)) is None:
            return {}
        total = self._recorder.writer_seconds
        writing, self._writer_seconds = total - self._writer_seconds, total
        self._writing.append((writing, STEP_ROWS + len(measured.key_ids)))
        spent = sum((measured.device_seconds if is_device_behind else on_host).values())
        if seconds <= spent:
            return {}
        added = spent if is_device_behind else spent + writing
        figures = {"overview/monitor_overhead": added / (seconds - spent)}
        if self._limit is not None:
            costs = self._on_device(measured) if is_device_behind else self._with_writing(on_host, measured)
            sections = {name: costs.pop(name, 0.0) for name in due if name != FIXED}
            self._budget = self._budget or Budget(self._limit, self._recorder.every_by_section())
            plan = self._budget.observe(StepCost(seconds - spent, sum(costs.values()), sections))
            every, accounts = self._recorder.every_by_section(), self._recorder.accounts
            figures |= {f"system/every/{name}": every[name] * accounts[name].spacing for name in sections}
            # This step may have waited in the queue through a reload.
            if plan and self._recorder.config is self._config:
                self._follow(plan, self._limit)
                # At once, as a probe may not measure again for a thousand steps.
                changed = {*plan.spacings, *(name for name, account in accounts.items() if account.spacing > 1)}
                figures |= {f"system/every/{name}": every[name] * plan.spacings.get(name, 1) for name in changed}
        return figures

    def _on_device(self, measured: Measurements) -> dict[str, float]:
        section_of = {kind: name for name, account in self._recorder.accounts.items() for kind in account.kinds}
        costs = dict.fromkeys(self._recorder.accounts, 0.0)
        for key_id, seconds in measured.device_seconds.items():
            costs[section_of.get(self._recorder.key_table.keys[key_id].kind, FIXED)] += seconds
        return costs

    def _with_writing(self, on_host: Mapping[str, float], measured: Measurements) -> dict[str, float]:
        """The writer's time is shared out by rows."""
        table, (seconds, rows) = self._recorder.key_table, np.sum(self._writing, axis=0)
        codes = table.kind_codes(measured.key_ids)
        costs = dict(on_host)
        for name, account in self._recorder.accounts.items():
            own = sum(int((codes == table.code_of(kind)).sum()) for kind in account.kinds)
            costs[name] = costs.get(name, 0.0) + seconds / rows * (own + STEP_ROWS if name == FIXED else own)
        return costs

    def _follow(self, plan: Plan, limit: float) -> None:
        recorder, every = self._recorder, self._recorder.every_by_section()
        recorder.planned_spacings = plan.spacings
        spaced = ", ".join(f"{name} every {every[name] * spacing} steps" for name, spacing in plan.spacings.items())
        if spaced in self._told or len(self._told) == MAX_PLANS_TOLD:
            return
        self._told.add(spaced)
        outcome = (
            f"it now measures {spaced}, which adds about {plan.overhead:.1%}" if spaced else "nothing is spaced out"
        )
        if plan.overhead > limit:
            outcome += f". The limit cannot be met, as following each step adds {plan.fixed:.1%} by itself"
        if len(self._told) == MAX_PLANS_TOLD:
            outcome += ". Later plans show only in system/every"
        recorder.notes.say(
            f"max_overhead is {limit:.1%}, and measuring as configured adds {plan.unspaced:.1%}, so {outcome}.",
            topic=("max_overhead", spaced),
        )
