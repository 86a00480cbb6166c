"""Searches the live objects for the optimizers of a training, and the models that they train."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Set
from typing import Any

from torch import nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.loop.managed import adapter_of
from monitor.loop.names import unwrap
from monitor.loop.optimizers import members, steppables


def find_training(
    called: nn.Module | None,
    known: Set[int] = frozenset(),
    retired: Set[int] = frozenset(),
    spent: Set[int] = frozenset(),
) -> tuple[dict[str, nn.Module], list[Any]]:
    """The outermost optimizers, newest first, and the fewest outermost modules that hold their parameters.

    The `retired` optimizers are left out, and so is a `spent` one whose model that of an unknown one succeeds.
    """
    gc.collect()
    alive = gc.get_objects()
    kinds = set(map(type, alive))
    stepping = {kind for kind in kinds if issubclass(kind, Optimizer) or adapter_of(kind)}
    # Accelerate's and Lightning's wrappers, and the monitor's own stand-ins, have no groups of their own.
    optimizers = [each for each in alive if type(each) in stepping and _is_real(each)]
    inner = {id(part) for each in optimizers for part in _inner_optimizers(each)}
    optimizers = [each for each in reversed(optimizers) if id(each) not in inner | retired]

    modules = [each for each in alive if issubclass(type(each), nn.Module) and torch_private.is_constructed(each)]
    children = {id(child) for each in modules for child in each.children()}
    roots = [each for each in modules if id(each) not in children]
    if spent:
        new = models_of([each for each in optimizers if id(each) not in known], roots, called)
        optimizers = [
            each
            for each in optimizers
            if id(each) not in spent or not _succeed(new, models_of([each], roots, called), called)
        ]
    models, names = {}, Counter[str]()
    # Megatron's chunks differ in size from rank to rank, and their names must not.
    for root in sorted(
        models_of(optimizers, roots, called), key=lambda each: vars(unwrap(each)[0]).get("vp_stage") or 0
    ):
        names[name := type(unwrap(root)[0]).__name__.lower()] += 1
        models[name + (str(names[name]) if names[name] > 1 else "")] = root
    return models, optimizers


def models_of(optimizers: list[Any], roots: list[nn.Module], called: nn.Module | None) -> list[nn.Module]:
    groups = [group for each in optimizers for group in steppables(each)[0].param_groups]
    wanted = {id(parameter) for group in groups for parameter in group["params"]}
    held, models = [(each, wanted & set(map(id, each.parameters()))) for each in roots], []
    for root, parameters in sorted(held, key=lambda pair: (-len(pair[1]), pair[0] is not called)):
        if parameters & wanted:
            wanted -= parameters
            models.append(root)
    return models


def _succeed(new: list[nn.Module], old: list[nn.Module], called: nn.Module | None) -> bool:
    """Whether each old model has a new one of its kind, as in a sweep or with another fold."""
    if any(each is called and each.training for each in old):
        return False
    return bool(old) and set(old).isdisjoint(new) and set(map(kind_of, old)) <= set(map(kind_of, new))


def kind_of(model: nn.Module) -> tuple[type, ...]:
    """The class says too little of torch's own containers, which may be a generator and its critic."""
    model = unwrap(model)[0]
    is_container = isinstance(model, nn.Sequential | nn.ModuleDict | nn.ModuleList)
    return tuple(map(type, model.modules() if is_container else [model]))


def _is_real(optimizer: Any) -> bool:
    return bool(adapter_of(type(optimizer))) or (
        "param_groups" in vars(optimizer) and members(optimizer)[0] is optimizer
    )


def _inner_optimizers(optimizer: Any) -> list[Any]:
    names = "optimizer", "optim", "backup_optimizer", "base_optimizer"
    return [*(vars(optimizer).get(name) for name in names), *vars(optimizer).get("chained_optimizers", ())]
