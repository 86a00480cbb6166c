"""Layers in a plain list or dict, which `parameters()` does not find, and so no optimizer does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.loop.optimizers import parameters_of_all_optimizers
from monitor.probes.setup import MAX_NAMES
from monitor.recording import Recorder
from monitor.records import ROOT


class UnregisteredProbe:
    """A teacher or an average is often kept so on purpose, and gets no gradient."""

    def __init__(self, config: Config) -> None:
        self._is_enabled = config.alerts.enabled
        self._has_looked = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if self._is_enabled:
            self._target, self._recorder = target, recorder
            target.events.backward_ended.subscribe(self._look_once)

    def _look_once(self, backward: Backward) -> None:
        if self._has_looked:
            return
        self._has_looked, target = True, self._target
        known = {id(each.parameter) for each in target.holdings} | {id(each.item) for each in target.named_modules()}
        found = {
            id(parameter): each.name.removesuffix(ROOT) + "." * (not each.name.endswith(ROOT)) + name
            for each in target.named_modules()
            for name, parameter in _in_containers(each.item, known)
            if parameter.grad is not None and id(parameter) not in known
        }
        held = parameters_of_all_optimizers() if found else {}
        for name in [name for key, name in found.items() if key not in held][:MAX_NAMES]:
            self._recorder.rows.signal(f"unregistered/{name}")


def _in_containers(module: nn.Module, known: set[int]) -> Iterator[tuple[str, Tensor]]:
    for attribute, container in vars(module).items():
        if type(container) not in (list, tuple, dict) or attribute.startswith("_"):
            continue
        for key, item in container.items() if type(container) is dict else enumerate(container):
            if isinstance(item, nn.Parameter):
                yield f"{attribute}.{key}", item
            elif not isinstance(item, nn.Module):
                break  # it may be a vocabulary, and long
            elif id(item) not in known:
                yield from item.named_parameters(f"{attribute}.{key}")
