"""The names of a model's modules and parameters, as they would be without wrappers."""

from __future__ import annotations

import gc
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monitor import torch_private
from monitor.loop.holdings import Holding, managed_by
from monitor.loop.managed import ManagedOptimizer, lineage
from monitor.records import ROOT
from monitor.shares import OUTSIDE_DDP
from monitor.torch_private import fsdp, stacks

Item = TypeVar("Item")


@dataclass(eq=False)
class Named(Generic[Item]):
    """A tied weight or a shared module has several names. It is recorded under the first."""

    item: Item
    root: nn.Module
    names: list[str] = field(default_factory=list)
    #: The wrappers around a module, outermost first.
    wrappers: list[nn.Module] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def ddp_wrappers(self) -> list[DistributedDataParallel]:
        return [each for each in self.wrappers if isinstance(each, DistributedDataParallel)]

    @property
    def is_compiled(self: Named[nn.Module]) -> bool:
        layers = (*self.wrappers, self.item)
        return any(
            hasattr(each, torch_private.COMPILED_CHILD) or torch_private.is_compiled_in_place(each) for each in layers
        )


_WRAPPERS = {
    ("torch", "DataParallel"),
    ("torch", "DistributedDataParallel"),
    ("deepspeed", "DeepSpeedEngine"),
    ("megatron", "_BaseDataParallel"),
    ("megatron", "Float16Module"),
    ("megatron", "MegatronFSDP"),
}


@lru_cache(maxsize=1024)
def _wraps_a_module(kind: type) -> bool:
    return not _WRAPPERS.isdisjoint(lineage(kind))


def _key_in_whole_model(key: str, child: nn.Module) -> str:
    """Megatron's pipeline stages each count their layers from 0. A layer knows its place among all, from 1."""
    if key.isdecimal() and type(child).__module__.startswith("megatron.") and "layer_number" in vars(child):
        return str(vars(child)["layer_number"] - 1)
    return key


def _wrapped_child(module: nn.Module) -> nn.Module | None:
    children = torch_private.own_children(module)
    kind: type = type(module)
    if _wraps_a_module(kind):
        return children["module"]
    return next((children[name] for name in torch_private.WRAPPED_CHILDREN if name in children), None)


def _is_encoded(owner: nn.Module, key: str, parameter: nn.Parameter) -> bool:
    """For FSDP's sake, bitsandbytes can pack its 4-bit codes into a floating type, where some read as NaN."""
    if isinstance(parameter, nn.Parameter) and not (parameter.is_floating_point() or parameter.is_complex()):
        return True
    return key == "weight" and vars(owner).get("quant_state") is not None


def _left_out_by_ddp(wrappers: list[nn.Module]) -> set[int]:
    return {
        id(parameter)
        for wrapper in wrappers
        if isinstance(wrapper, DistributedDataParallel) and wrapper.parameters_to_ignore
        for name, parameter in wrapper.module.named_parameters()
        if name in wrapper.parameters_to_ignore
    }


def unwrap(module: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    wrappers = []
    while (child := _wrapped_child(module)) is not None:
        wrappers.append(module)
        module = child
    return module, wrappers


class Census:
    """Every module and parameter once, in the order of `named_modules`.

    Args:
        models: Each model by the prefix of its names, such as `""` or `"critic."`.
        managed: The optimizers that say themselves how parameters are held.
    """

    def __init__(self, models: Mapping[str, nn.Module], managed: Sequence[ManagedOptimizer] = ()) -> None:
        self._managed = managed
        self.modules: dict[int, Named[nn.Module]] = {}
        self.parameters: dict[int, Named[Holding]] = {}
        #: FSDP swaps and removes these in their modules as it runs, so they are taken from FSDP itself.
        self._sharded: dict[int, dict[str, Holding]] = {}
        self._slots: list[Any] = []
        self._places: list[tuple[Mapping[str, Any], str]] = []
        self._outside_ddp: set[int] = set()
        for prefix, model in models.items():
            self._visit(model, prefix + ROOT, prefix, unwrap(model)[0], ())
        self._filled_slots = list(filter(None, self._slots))
        self._contents = self._list_contents()

    def is_current(self) -> bool:
        contents = self._list_contents()
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def has_stand_ins(self, is_in_forward: bool) -> bool:
        """Whether other tensors have taken the parameters' place for a while, as torch.func's and tensordict's do."""
        if is_in_forward and stacks.is_in_functional_call():
            return True
        # Only where a parameter was. Weight dropout keeps a tensor of its own among them for good.
        held = (parameters.get(key) for parameters, key in self._places)
        return any(type(each) is Tensor and (is_in_forward or not each.is_leaf) for each in held)

    def _list_contents(self) -> list[object]:
        """The collector lists the dicts' values in one call, where a loop would make an iterator for each.

        It leaves out their keys, and a new key is all that shows of `prune.remove`.
        """
        return [*gc.get_referents(*self._slots), *chain.from_iterable(self._filled_slots)]

    def _visit(self, module: nn.Module, name: str, prefix: str, root: nn.Module, above: tuple[int, ...]) -> None:
        module, wrappers = unwrap(module)
        if id(module) in above:
            return
        children, parameters = torch_private.own_children(module), torch_private.own_parameters(module)
        if id(module) not in self.modules:
            self.modules[id(module)] = Named(module, root, wrappers=wrappers)
            for holding, places in chain.from_iterable(map(managed_by, [*wrappers, module])):
                for owner, key in places:
                    self._sharded.setdefault(id(owner), {}).setdefault(key, holding)
            self._outside_ddp |= _left_out_by_ddp(wrappers)
            # A plain dict stays live. A scripted module's are copies, and it cannot change.
            if isinstance(children, dict):
                is_swapped = id(module) in self._sharded or any(map(fsdp.is_flat_unit, wrappers))
                self._slots += [children] if is_swapped else [children, parameters]
                own = () if is_swapped else parameters.items()
                self._places += [(parameters, key) for key, each in own if isinstance(each, nn.Parameter)]
        self.modules[id(module)].names.append(name)
        sharded = self._sharded.get(id(module), {})
        for key, held in {**dict(parameters.items()), **sharded}.items():
            is_derived = type(held) is Tensor and not held.is_leaf
            if held is not None and key != torch_private.FLAT_PARAMETER and not is_derived:
                holding = held if isinstance(held, Holding) else self._holding_of(held)
                holding.is_encoded = _is_encoded(module, key, holding.parameter)
                self.parameters.setdefault(id(held), Named(holding, root)).names.append(prefix + key)
        for key, child in children.items():
            if child is not None:
                name = prefix + _key_in_whole_model(key, child)
                self._visit(child, name, f"{name}.", root, (*above, id(module)))

    def _holding_of(self, parameter: nn.Parameter) -> Holding:
        owners = [each for each in self._managed if id(parameter) in each.holdings] or self._managed
        return (owners[0].holding_of(parameter) if owners else None) or self._plain_holding(parameter)

    def _plain_holding(self, parameter: nn.Parameter) -> Holding:
        holding = Holding(parameter)
        if id(parameter) in self._outside_ddp and not torch_private.as_distributed(parameter):
            holding.share = OUTSIDE_DDP
        return holding
