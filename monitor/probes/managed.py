"""Mistakes with an optimizer that keeps weights and gradients of its own, as DeepSpeed's and Megatron's do."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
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
    """Of one optimizer, since its last update."""

    #: Of its gradient stores, as the last pass or update left them.
    marks: list[Hashable] = field(default_factory=list)
    has_passes: bool = False
    #: Whether the stores had the last update's gradients as the first pass began, and have not been cleared since.
    leftovers: Tensor | None = None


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
        #: Likewise, its mark as the very first forward pass began.
        self._marks_before_forward: dict[int, Hashable] = {}
        target.events.pass_started.subscribe(self._before_forward)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.optimizer_started.subscribe(self._before_update)
        target.events.optimizer_ended.subscribe(self._after_update)

    def _before_forward(self) -> None:
        if not self._marks_before_forward:
            parameters = (each.parameter for each in self._target.holdings)
            self._marks_before_forward = {id(each): torch_private.write_mark(each) for each in parameters}

    def _before_backward(self) -> None:
        for optimizer in self._target.managed:
            own, stores = self._by_optimizer[id(optimizer)], optimizer.gradient_stores()
            if not stores and own.marks and own.has_passes and not optimizer.has_reduced:
                # The recipe's probe then sees gradients that are gone, and knows when that is meant.
                optimizer.forget_passes()
            if not (kept := [each for each in stores if torch_private.write_mark(each) in own.marks]):
                own.leftovers = None
            elif not own.has_passes:
                with torch_private.unobserved():
                    own.leftovers = torch.stack([each.any() for each in kept]).any()

    def _after_backward(self, backward: Backward) -> None:
        for optimizer in self._target.managed:
            if any(backward.reached[at] for at in self._target.positions_of(optimizer)):
                own = self._by_optimizer[id(optimizer)]
                own.has_passes, own.marks, optimizer.has_reduced = True, _marks_of(optimizer), False

    def _before_update(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, ManagedOptimizer):
            return
        own, rows = self._by_optimizer[id(optimizer)], self._recorder.rows
        if own.has_passes and own.leftovers is not None:
            rows.signal("uncleared_buffer", own.leftovers)
        if own.has_passes and optimizer.needs_finalizing and not optimizer.has_reduced:
            rows.signal("unreduced")
            rows.signal("unfinalized")
        holdings, positions = self._target.holdings, self._target.positions_of(optimizer)
        if written := [at for at in positions if self._is_newly_written(holdings[at])]:
            modules, named = self._target.named_modules(), self._target.named_parameters()
            exempt = {id(each.item.weight) for each in modules if _renormalises_in_forward(each.item)}
            stale = [at for at in written if id(holdings[at].parameter) not in exempt and _is_stale(holdings[at])]
            for position in stale[:MAX_NAMES]:
                rows.signal(f"stale_master/{named[position].name}")

    def _is_newly_written(self, holding: Holding) -> bool:
        """As by `load_state_dict`, or at any time before the first step. Not in every step, as by a clamp."""
        key, now = id(holding.parameter), torch_private.write_mark(holding.parameter)
        mark, was_written = self._written.get(key, (None, False))
        self._written[key] = now, now != mark
        is_by_forward = mark is None and self._marks_before_forward.get(key, now) != now
        return now != mark and not (was_written or is_by_forward)

    def _after_update(self, optimizer: Optimizer, skipped: Value) -> None:
        if isinstance(optimizer, ManagedOptimizer):
            self._by_optimizer[id(optimizer)] = _Accumulation(_marks_of(optimizer))


def _marks_of(optimizer: ManagedOptimizer) -> list[Hashable]:
    return list(map(torch_private.write_mark, optimizer.gradient_stores()))


def _renormalises_in_forward(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def _is_stale(holding: Holding) -> bool:
    """Whether the model's weight is more than a rounding of its master. This waits for the device, as the step will."""
    if not isinstance(holding, MasterHolding):
        return False
    with torch_private.unobserved():
        master, weight = _flat(holding.weight()), _flat(holding.working_copy)
        # A weight that has been swapped out to disk leaves one number in its place.
        if master is None or weight is None or len(weight) < max(holding.start + len(master), 2):
            return False
        spacing = max(torch.finfo(each.dtype).eps for each in (master, weight))
        master = master[:COMPARED_VALUES].cpu().double()
        weight = weight[holding.start :][: len(master)].cpu().double()
        return not torch.allclose(weight, master, rtol=spacing, atol=_UNDERFLOW, equal_nan=True)


def _flat(tensor: Tensor | None) -> Tensor | None:
    """None for one that is quantized, or whose memory has been freed."""
    values = None if tensor is None else computable(tensor)
    if values is None or not (values.is_floating_point() and values.untyped_storage().size()):
        return None
    return values.detach().flatten()
