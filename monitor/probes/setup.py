"""How the model and its optimizers are set up: which parameters are trained, and how."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.loop.optimizers import (
    bit_of,
    has_masters_in_its_state,
    parameters_of,
    parameters_of_all_optimizers,
)
from monitor.loop.ranks import rank_and_size
from monitor.probes.state_resets import StateResets
from monitor.recording import Recorder

MAX_NAMES = 1000
#: An optimizer that has had gradients for so many steps, and has never stepped, may have been forgotten.
WAITING_STEPS = 50


class SetupProbe:
    def __init__(self, config: Config) -> None:
        self._is_enabled = config.alerts.enabled
        self._setup: object = None
        self._left_out: list[int] = []
        self._stated_at: int | None = None
        self._identities: dict[str, Hashable] = {}
        self._replacements: Counter[str] = Counter()

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._is_enabled:
            return
        self._target, self._recorder = target, recorder
        recorder.state("pid", "", os.getpid())
        target.events.model_changed.subscribe(self._after_model_changed)
        #: For each optimizer that has yet to step: the step of its first gradient.
        self._waiting: dict[int, int | None] = dict.fromkeys(map(id, target.optimizers.values()))
        target.events.took_over.subscribe(self._after_take_over)
        target.events.backward_ended.subscribe(self._find_left_out)
        target.events.backward_ended.subscribe(self._find_forgotten)
        target.events.optimizer_started.subscribe(self._before_update)
        StateResets(target, recorder, self._count_as_replaced).attach()

    def _after_model_changed(self) -> None:
        self._parameters = [holding.parameter for holding in self._target.holdings]
        self._setup, self._left_out = None, []
        # Pruning and parametrizations rename a parameter, while its module goes on running.
        now = {each.name: each.item.identity for each in self._target.named_parameters()}
        before, self._identities = self._identities, now
        for name in sorted(before.keys() - now.keys()):
            self._recorder.state("trained", name, False)
        self._count_as_replaced(name for name, identity in now.items() if before.get(name, identity) != identity)

    def _after_take_over(self, optimizer: Optimizer, positions: list[int]) -> None:
        self._setup, named = None, self._target.named_parameters()
        self._count_as_replaced(named[position].name for position in positions)

    def _count_as_replaced(self, names: Iterable[str]) -> None:
        for name in names:
            self._replacements[name] += 1
            self._recorder.state("replacements", name, self._replacements[name])

    def _find_forgotten(self, backward: Backward) -> None:
        target, step = self._target, self._recorder.step
        for optimizer in target.optimizers.values() if self._waiting else ():
            positions = target.positions_of(optimizer) if id(optimizer) in self._waiting else ()
            if not (reached := [at for at in positions if backward.reached[at]]):
                continue
            if (since := self._waiting[id(optimizer)]) is None:
                self._waiting[id(optimizer)] = step
            elif step >= since + WAITING_STEPS:
                del self._waiting[id(optimizer)]
                named = target.named_parameters()
                for position in reached[:MAX_NAMES]:
                    self._recorder.rows.signal(f"never_stepped/{named[position].name}", since)

    def _find_left_out(self, backward: Backward) -> None:
        target = self._target
        left_out = [position for position in target.positions_of(None) if backward.reached[position]]
        if set(left_out) <= set(self._left_out):
            return
        self._left_out = sorted({*left_out, *self._left_out})
        known = set(map(id, self._parameters))
        orphans = [each for one in target.optimizers.values() for each in parameters_of(one) if id(each) not in known]
        orphans = [each for each in orphans if not is_lazy(each)]
        elsewhere = parameters_of_all_optimizers()
        # An optimizer of master copies holds none of the model's own parameters, and has gradients copied over.
        shapes, taken = {self._parameters[at].shape for at in left_out}, known | set(map(id, orphans))
        rest = (each for key, each in elsewhere.items() if key not in taken and not is_lazy(each))
        alike = [each for each in rest if each.shape in shapes]
        is_split = any(each.shape in shapes for each in orphans)  # over this optimizer and others
        mastered = self._with_masters(left_out, orphans + alike if is_split else orphans)
        names = [each.name for each in target.named_parameters()]
        left_out = [at for at in left_out if id(self._parameters[at]) not in elsewhere and at not in mastered]
        for position in left_out[:MAX_NAMES]:
            self._recorder.rows.signal(f"not_optimized/{names[position]}")
        if left_out and orphans:
            self._recorder.rows.signal("orphans", len(orphans))

    def _with_masters(self, positions: list[int], orphans: list[Tensor]) -> set[int]:
        """The 16-bit ones, if the float32 orphans are large enough to be their masters, whole or in shards."""
        narrow = {at for at in positions if self._parameters[at].element_size() < 4}
        in_masters = sum(each.numel() for each in orphans if each.dtype == torch.float32) * rank_and_size()[1]
        return narrow if 2 * in_masters >= sum(self._parameters[at].numel() for at in narrow) else set()

    def _before_update(self, optimizer: Optimizer) -> None:
        self._waiting.pop(id(optimizer), None)
        # In backward, each parameter has an optimizer of its own, and the facts are about all of them.
        if not (self._target.is_in_backward and self._stated_at == self._recorder.step):
            self._stated_at = self._recorder.step
            self._state_facts()

    def _state_facts(self) -> None:
        target, state = self._target, self._recorder.state
        groups = [group for optimizer in target.optimizers.values() for group in optimizer.param_groups]
        settings = list(map(_settings_of, groups))
        first = [(each.dtype, each.device) for each in self._parameters[:1]]
        setup = list(map(attrgetter("requires_grad"), self._parameters)), settings, first
        if setup == self._setup:
            return
        self._setup = setup
        by_parameter = {id(each): its for group, its in zip(groups, settings, strict=True) for each in group["params"]}
        optimizers = list(target.optimizers.values())
        bits = {at: bit_of(index) for index, each in enumerate(optimizers) for at in target.positions_of(each)}
        mastered = {at for each in filter(has_masters_in_its_state, optimizers) for at in target.positions_of(each)}
        for position, named in enumerate(target.named_parameters()):
            parameter = named.item.parameter
            is_moving, beta2, eps = by_parameter.get(id(parameter), (False, 0.0, 0.0))
            weight = named.item.weight()
            state("trained", named.name, is_moving and parameter.requires_grad and weight is not None)
            state("narrow", named.name, weight is not None and weight.dtype in (torch.bfloat16, torch.float16))
            state("float16", named.name, weight is not None and weight.dtype == torch.float16)
            state("mastered", named.name, position in mastered)
            state("beta2", named.name, beta2)
            state("eps", named.name, eps)
            state("optimizer", named.name, bits.get(position, 0) if len(optimizers) > 1 else 0)
        state("obeys_rate", "", all(type(each).__module__.startswith("torch.optim") for each in optimizers))
        # On CUDA, phases are timed by the device itself.
        state("asynchronous", "", any(not (each.is_cpu or each.is_cuda) for each in self._parameters))


def _settings_of(group: dict[str, Any]) -> tuple[bool, float, float]:
    """Whether it has a learning rate, and Adam's beta2 and eps. A value on a device is not waited for."""
    rate, betas, eps = group.get("lr"), group.get("betas"), group.get("eps")
    beta2 = betas[1] if isinstance(betas, list | tuple) and len(betas) == 2 else None
    is_moving = not (isinstance(rate, int | float) and rate == 0)
    return is_moving, beta2 if isinstance(beta2, float) else 0.0, eps if isinstance(eps, float) else 0.0
