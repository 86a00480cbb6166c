"""The repeated blocks of a model, which are what is sharded, checkpointed and dealt out to stages."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from monitor.loop.names import unwrap
from monitor.memory.errors import EstimateError
from monitor.memory.evaluator import modules_matching
from monitor.records import is_within

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
#: Of the model's parameters. Less is a head or a stem, and no stack of layers.
MIN_SHARE = 0.02


def find_layers(modules: Mapping[str, nn.Module], glob: str | None) -> dict[str, nn.Module]:
    """By name. Without a glob: the members of each outermost container that has several with parameters."""
    if glob is not None:
        return modules_matching(modules, glob)
    names = {id(each): name for name, each in modules.items()}
    whole = sum(each.numel() for module in modules.values() for each in module.parameters(recurse=False))
    layers: dict[str, nn.Module] = {}
    stacks: list[str] = []
    for name, each in modules.items():
        if isinstance(each, _CONTAINERS) and not any(is_within(name, stack) for stack in stacks):
            members = [unwrap(child)[0] for child in _members(each) if _size(child)]
            if len(members) > 1 and _size(each) >= MIN_SHARE * whole:
                stacks.append(name)
                layers.update((names[id(child)], child) for child in members)
    return layers


def needed_layers(layers: dict[str, nn.Module], purpose: str) -> dict[str, nn.Module]:
    if not layers:
        raise EstimateError(f'No repeated blocks were found {purpose}. Name them, as in layers="blocks.*".')
    return layers


def _members(container: nn.Module) -> list[nn.Module]:
    """A list cannot be called, so its own members stand in for it."""
    return [
        member
        for child in container.children()
        for member in (_members(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child])
    ]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
