"""Mistakes with an optimizer that keeps weights and gradients of its own, as DeepSpeed's and Megatron's do."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import Config
from monitor.kernels import Value
from monitor.kernels.unpacking import computable
from monitor.loop import Backward, Target
from monitor.loop.holdings import Holding
from monitor.loop.managed import ManagedOptimizer, MasterHolding
from monitor.probes.setup import MAX_NAMES
from monitor.recording import Recorder

#: So many of a weight's values are held against its master's.
COMPARED_VALUES = 4096
#: Above the spacing of float16's smallest numbers.
_UNDERFLOW = 1e-7


@dataclass
class _Accumulation:
    """Of one optimizer."""

    #: Since its last update, or since they were last cleared.
    passes: int = 0
    #: Of its gradient stores, as the last pass or update left them.
    marks: list[Hashable] = field(default_factory=list)
    #: What the pass that is running has found. It counts if that turns out to train this optimizer's parameters.
    finding: tuple[str, Value] | None = None


class ManagedProbe:
    def __init__(self, config: Config) -> None:
        self._is_enabled = config.alerts.enabled

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._is_enabled and target.managed):
            return
        self._target, self._recorder = target, recorder
        self._by_optimizer = {id(each): _Accumulation() for each in target.managed}
        #: By the parameter's id: its mark at its last update, and whether something had written to it in that step.
        self._written: dict[int, tuple[Hashable, bool]] = {}
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.optimizer_started.subscribe(self._before_update)
        target.events.optimizer_ended.subscribe(self._after_update)

    def _before_backward(self) -> None:
        for optimizer in self._target.managed:
            own, stores = self._by_optimizer[id(optimizer)], optimizer.gradient_stores()
            own.finding = None
            if own.passes:
                if any(own.marks) and not stores and not optimizer.has_reduced:
                    own.finding = "discarded_passes", float(own.passes)
            elif kept := [each for each in stores if torch_private.write_mark(each) in own.marks]:
                with torch_private.unobserved():
                    own.finding = "uncleared_buffer", torch.stack([each.any() for each in kept]).any()

    def _after_backward(self, backward: Backward) -> None:
        for optimizer in self._target.managed:
            if any(backward.reached[at] for at in self._target.positions_of(optimizer)):
                own = self._by_optimizer[id(optimizer)]
                if own.finding is not None:
                    self._recorder.rows.signal(*own.finding)
                own.passes = own.passes + 1 if own.finding is None else 1
                own.marks, optimizer.has_reduced = _marks_of(optimizer), False

    def _before_update(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, ManagedOptimizer):
            return
        own = self._by_optimizer[id(optimizer)]
        if own.passes and optimizer.needs_finalizing and not optimizer.has_reduced:
            self._recorder.rows.signal("unreduced")
            self._recorder.rows.signal("unfinalized")
        holdings, positions = self._target.holdings, self._target.positions_of(optimizer)
        if stale := [at for at in positions if self._is_newly_written(holdings[at]) and _is_stale(holdings[at])]:
            named = self._target.named_parameters()
            for position in stale[:MAX_NAMES]:
                self._recorder.rows.signal(f"stale_master/{named[position].name}")

    def _is_newly_written(self, holding: Holding) -> bool:
        """As by `load_state_dict`, or at any time before the first step. One that is in every step is left alone."""
        mark, was_written = self._written.get(id(holding.parameter), (None, False))
        now = torch_private.write_mark(holding.parameter)
        self._written[id(holding.parameter)] = now, now != mark
        return now != mark and not was_written

    def _after_update(self, optimizer: Optimizer, skipped: Value) -> None:
        if isinstance(optimizer, ManagedOptimizer):
            self._by_optimizer[id(optimizer)] = _Accumulation(marks=_marks_of(optimizer))


def _marks_of(optimizer: ManagedOptimizer) -> list[Hashable]:
    return list(map(torch_private.write_mark, optimizer.gradient_stores()))


def _is_stale(holding: Holding) -> bool:
    """Whether the model's weight is more than a rounding of its master. This waits for the device, as the step will."""
    if not isinstance(holding, MasterHolding):
        return False
    with torch_private.unobserved():
        master, weight = _sample(holding.weight(), 0), _sample(holding.working_copy, holding.start)
        if master is None or weight is None or not (length := min(len(master), len(weight))):
            return False
        spacing = max(torch.finfo(each.dtype).eps for each in (master, weight))
        weight, master = (each[:length].cpu().double() for each in (weight, master))
        return not torch.allclose(weight, master, rtol=spacing, atol=_UNDERFLOW, equal_nan=True)


def _sample(tensor: Tensor | None, start: int) -> Tensor | None:
    """None for one that is quantized, or whose memory has been freed."""
    values = None if tensor is None else computable(tensor)
    if values is None or not (values.is_floating_point() and values.untyped_storage().size()):
        return None
    return values.detach().flatten()[start : start + COMPARED_VALUES]
