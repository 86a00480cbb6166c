"""Which probes serve MindSpore as they are, and the few that differ."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monitor.config import Config
from monitor.integrations.mindspore import private, settings
from monitor.integrations.mindspore.collectives import CellCollectiveProbe
from monitor.integrations.mindspore.steps import CellSteps
from monitor.integrations.mindspore.target import CellTarget
from monitor.kernels import Value
from monitor.loop import Backward, Target
from monitor.loop.holdings import Holding
from monitor.probes import PROBES
from monitor.probes.gradients import GradientProbe
from monitor.probes.manual import ManualProbe
from monitor.probes.overview import OverviewProbe
from monitor.probes.running import RunningStatisticsProbe
from monitor.probes.setup import SetupProbe
from monitor.probes.snapshot import SnapshotProbe
from monitor.probes.trace import TraceProbe
from monitor.recording import Recorder, Rows
from monitor.records import ROOT, Probe
from monitor.wording import some_of


class CellGradientProbe(GradientProbe):
    def _measure_unclipped(
        self, owner: Optimizer | None, reached: dict[int, Holding], scale: Value, marks: list[Hashable] | None = None
    ) -> None:
        """Only while they are shown. An event may be about another optimizer's."""
        if any(getattr(each, "shown", None) is not None for each in reached.values()):
            super()._measure_unclipped(owner, reached, scale, marks)


class CellLocalGradientProbe:
    """What backward returns. The sum over several passes is the script's own, and is not seen before it is reduced."""

    def __init__(self, config: Config) -> None:
        self._options = config.gradients
        self._pending: dict[int, Rows] = {}
        self._collectives_before = 0

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if self._options.enabled and self._options.local:
            self._target, self._recorder = target, recorder
            self._schedule = recorder.schedule(self._options, "grad_local")
            target.events.model_changed.subscribe(self._name_parameters)
            target.events.backward_started.subscribe(self._before_backward)
            target.events.backward_ended.subscribe(self._after_backward)
            target.events.gradients_final.subscribe(self._hand_over)
            target.events.step_ending.subscribe(self._before_step_ends)

    def _name_parameters(self) -> None:
        self._names = self._target.parameter_names(self._options)

    def _before_backward(self) -> None:
        self._collectives_before = self._recorder.traffic.backward_calls

    def _after_backward(self, backward: Backward) -> None:
        target, recorder = self._target, self._recorder
        for optimizer in target.managed if self._schedule.due and target.has_other_ranks() else ():
            if positions := [at for at in target.positions_of(optimizer) if backward.reached[at] and self._names[at]]:
                # A hook on a parameter may have reduced it already.
                is_local = (
                    id(optimizer) not in self._pending and recorder.traffic.backward_calls == self._collectives_before
                )
                rows = self._pending[id(optimizer)] = Rows(recorder)
                for at in reversed(positions) if is_local else ():
                    if (gradient := target.holdings[at].gradient()) is not None:
                        rows.measure(recorder.key("grad_local", str(self._names[at])), gradient, backward.scale)

    def _hand_over(self, optimizer: Optimizer) -> None:
        if rows := self._pending.pop(id(optimizer), None):
            self._recorder.rows.extend(rows)

    def _before_step_ends(self, is_finished: bool) -> None:
        for optimizer in () if is_finished else self._target.managed:
            self._hand_over(optimizer)


class CellRunningStatisticsProbe(RunningStatisticsProbe):
    names = "moving_mean", "moving_variance", *RunningStatisticsProbe.names
    _target: CellTarget

    def _buffers_of(self, module: Any) -> Mapping[str, Any]:
        return private.own_parameters(module.cell)

    def _viewed(self, buffer: Any) -> Tensor | None:
        return None if buffer is None or buffer.requires_grad else self._target.viewer.view(buffer)


class CellOverviewProbe(OverviewProbe):
    """Nothing shows that gradients were dropped. Those of eval mode are taken to be, if training follows."""

    def _find_traits(self) -> frozenset[str]:
        return self._target.traits_of_pass() & {"eval"}

    def _were_cleared(self, marks: Sequence[Hashable]) -> bool:
        return marks is self._side_marks or super()._were_cleared(marks)


class CellSetupProbe(SetupProbe):
    def _find_left_out(self, backward: Backward) -> None:
        """A script asks for each gradient, so one that no monitored optimizer takes is another optimizer's."""


class CellSnapshotProbe(SnapshotProbe):
    settings_of, autocast_of = staticmethod(settings.of_training), staticmethod(settings.autocast_dtype)


class CellCoverageProbe:
    """Says once if no chosen cell was seen to run, unless compilation has been given as the reason."""

    def __init__(self, config: Config) -> None:
        self._options = config.activations if config.activations.enabled else config.inputs
        self._is_checked = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder, self._schedule = target, recorder, recorder.schedule(self._options)
        target.events.step_ending.subscribe(self._check)

    def _check(self, is_finished: bool) -> None:
        if self._is_checked or not (is_finished and self._schedule.due):
            return
        self._is_checked, chosen = True, dict(self._target.modules(self._options))
        # A root may run, and call copies of its children.
        chosen = {name: each for name, each in chosen.items() if not name.endswith(ROOT)} or chosen
        if chosen and all(self._target.calls[each].last_step < self._recorder.step for each in chosen.values()):
            self._recorder.notes.say(
                f"no activations of {some_of(chosen)} were recorded in step {self._recorder.step}, as none was seen to "
                "run under value_and_grad or grad. Call it inside the function that is differentiated, and call the "
                "cell itself, not its `construct`. The amp level O1 may run copies of cells, which O2 does not.",
                topic="compiled",
            )


class CellManualProbe(ManualProbe):
    def __init__(self, target: CellTarget, recorder: Recorder, steps: CellSteps) -> None:
        super().__init__(target, recorder, steps)
        self._viewer, self._calls = target.viewer, target.calls

    def log(self, given: Mapping[str, Any]) -> None:
        views = {name: self._viewer.view(each) for name, each in given.items() if isinstance(each, private.AnyTensor)}
        super().log({**given, **views})

    def watch(self, name: str, value: Any) -> None:
        super().watch(name, self._viewer.within(value) if self._schedule.due else None)

    def _is_recomputed(self) -> bool:
        return self._calls.is_in_backward


class CellTraceProbe(TraceProbe):
    def attach(self, stack: ExitStack) -> None:
        pass

    def say_what_was_missed(self) -> None:
        """A note has said that nothing is traced."""

    def trace_next(self, steps: int) -> None:
        self._recorder.notes.say("trace_next() does nothing, as MindSpore's steps cannot be traced. Use watch().")


_AS_THEY_ARE = {
    "CostProbe", "HistogramProbe", "InputProbe", "ActivationProbe", "WeightProbe", "StateProbe", "ModeProbe",
    "ReplicaProbe", "OverdueProbe", "SystemProbe", "TimingProbe",
}  # fmt: skip
_IN_PLACE_OF: dict[str, Callable[[Config], Probe]] = {
    "CoverageProbe": CellCoverageProbe,
    "LocalGradientProbe": CellLocalGradientProbe,
    "GradientProbe": CellGradientProbe,
    "CollectiveProbe": CellCollectiveProbe,
    "RunningStatisticsProbe": CellRunningStatisticsProbe,
    "OverviewProbe": CellOverviewProbe,
    "SetupProbe": CellSetupProbe,
    "SnapshotProbe": CellSnapshotProbe,
}


def probe_builders() -> list[tuple[str, Callable[[Config], Probe]]]:
    """In the usual order. The user's own probes see the stand-ins."""
    return [
        (name, _IN_PLACE_OF.get(name, PROBES[name]))
        for name in PROBES
        if name in _IN_PLACE_OF or name in _AS_THEY_ARE or not PROBES[name].__module__.startswith("monitor.")
    ]
