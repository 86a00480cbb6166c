"""The user's models and optimizers, with fake weights, and which memory is whose."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.loop.names import Census
from monitor.loop.target import by_label, by_prefix
from monitor.memory import replicas
from monitor.memory.tracer import Tracer
from monitor.records import ROOT, owner_of
from monitor.sizes import GRADIENTS, OPTIMIZER_STATE, WEIGHTS
from monitor.torch_private import fakes
from monitor.torch_private.fakes import FakeTensor


class Job:
    def __init__(self, built: Any, tracer: Tracer, buckets: replicas.Buckets) -> None:
        if not isinstance(built, tuple | list) or len(built) != 2:
            raise TypeError(f"build() should return a model and an optimizer, not {type(built).__name__}.")
        self._tracer, self._buckets = tracer, buckets
        self._unpack(*built)
        if real := [each for each in self._tensors() if type(torch_private.local_values(each)) is not FakeTensor]:
            # Loaded from a file, or made before build() ran. Backward must not leave fake gradients on these.
            self._unpack(*copy.deepcopy(tuple(built), {id(each): _fake_like(each) for each in real}))
        self.count()
        self.notes: list[str] = []

    @property
    def is_compiled(self) -> bool:
        return any(each.is_compiled for each in self.census.modules.values())

    def count(self) -> None:
        self.census = Census(self.models)
        self.modules = {each.name: each.item for each in self.census.modules.values()}
        self._owners: dict[int, tuple[str, str]] = {}
        for each in self.census.parameters.values():
            self._owners[id(each.item.parameter)] = owner_of(each.name), each.name
        self._tracer.locator.watch(self.census.modules.values())
        self._tracer.owner_of = self._owner_of

    def label_weights(self) -> None:
        ledger = self._tracer.ledger
        for named in self.census.modules.values():
            for buffer in named.item.buffers(recurse=False):
                ledger.label(buffer, WEIGHTS, named.name)
        for each in self.census.parameters.values():
            for tensor in {each.item.parameter, each.item.accumulator()}:
                if tensor is not None:
                    ledger.label(tensor, WEIGHTS, owner_of(each.name), each.name)
        self._buckets.label(ledger, self._owners.get)

    def label_gradients(self) -> None:
        for each in self.census.parameters.values():
            if (gradient := each.item.parameter.grad) is not None:
                self._tracer.ledger.label(gradient, GRADIENTS, owner_of(each.name), each.name)

    def label_state(self, optimizer: Optimizer) -> int:
        """Returns its bytes."""
        blocks = set()
        for parameter, state in optimizer.state.items():
            for tensor in filter(torch.is_tensor, fakes.tree_leaves(state)):
                owner = self._owners.get(id(parameter), (ROOT, ""))
                blocks.update(self._tracer.ledger.label(tensor, OPTIMIZER_STATE, *owner))
        return sum(each.size for each in blocks)

    def _unpack(self, model: Any, optimizer: Any) -> None:
        #: As `train_step` takes them.
        self.model, self.optimizer = model, optimizer
        self.models = by_prefix(by_label(model, nn.Module, "model", "build()"))
        self.optimizers: list[Optimizer] = (
            [] if optimizer is None else list(by_label(optimizer, Optimizer, "optimizer", "build()").values())
        )

    def _tensors(self) -> list[Tensor]:
        states = [each for optimizer in self.optimizers for each in fakes.tree_leaves(list(optimizer.state.values()))]
        held = [each for model in self.models.values() for each in (*model.parameters(), *model.buffers())]
        return [*held, *filter(torch.is_tensor, states)]

    def _owner_of(self, leaf: Tensor) -> tuple[str, str] | None:
        if id(leaf) not in self._owners:  # FSDP2 makes its gathered parameters in the first forward pass
            for each in self.census.parameters.values():
                self._owners.setdefault(id(each.item.accumulator()), (owner_of(each.name), each.name))
        return self._owners.get(id(leaf))


def _fake_like(real: Tensor) -> Tensor:
    fake = torch.zeros_like(real, device="cpu") if real.numel() == 1 else torch.empty_like(real, device="cpu")
    return nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake
