"""The monitored models and optimizers, as probes see them."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import filterfalse
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import TargetedOptions
from monitor.loop.calls import ModuleCalls
from monitor.loop.events import Clipping, Events
from monitor.loop.globs import GlobCheck
from monitor.loop.gradient_hooks import GradientHooks
from monitor.loop.holdings import Holding
from monitor.loop.managed import ManagedOptimizer
from monitor.loop.names import Census, Named
from monitor.loop.optimizers import steppables
from monitor.loop.ownership import NOBODY, Holders, Ownership
from monitor.loop.ranks import has_other_ranks
from monitor.loop.scaling import LossScaling
from monitor.loop.selection import Selection
from monitor.recording import Recorder
from monitor.recording.pieces import lowest_rank_along
from monitor.shares import OWN, PARAMETER_KINDS, Share
from monitor.torch_private import graphs, storages
from monitor.wording import quoted

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


def by_label(
    given: Any, kind: type | tuple[type, ...], argument: str, call: str = "monitor(model, optimizer)"
) -> dict[str, Any]:
    """One object has no label. Several are labelled by key, or by position."""
    if isinstance(given, Mapping) and not isinstance(given, kind):
        labelled = {str(index if isinstance(key, Tensor) else key): given[key] for index, key in enumerate(given)}
    elif isinstance(given, list | tuple):
        labelled = {str(index) if len(given) > 1 else "": value for index, value in enumerate(given)}
    else:
        labelled = {"": given}
    if kind is Optimizer:
        inner = {label: steppables(value) for label, value in labelled.items()}
        labelled = {
            f"{label}.{index}".lstrip(".") if len(several) > 1 else label: each
            for label, several in inner.items()
            for index, each in enumerate(several)
        }
    wrong = [value for value in labelled.values() if not isinstance(value, kind)]
    if wrong or not labelled:
        found = type(wrong[0]).__name__ if wrong else f"an empty {type(given).__name__}"
        held = getattr(wrong[0], "__dict__", {}) if wrong else {}
        if attributes := [f".{name}" for name, value in held.items() if isinstance(value, kind)]:
            found += f". To record what it holds, pass its {' or '.join(attributes)}"
        first = kind[0] if isinstance(kind, tuple) else kind
        wanted = f"{first.__module__.partition('.')[0]} {first.__name__}"
        raise TypeError(f"{call}: {argument} should be a {wanted}, or a list or dict of them, not {found}.")
    return labelled


def by_prefix(models: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    return {f"{label}." if label else "": model for label, model in models.items()}


def _present(
    tensors: list[Tensor | None], positions: Sequence[int], key_ids: list[int]
) -> tuple[list[int], list[Tensor]]:
    found = [each for each in tensors if each is not None]
    if len(found) < len(tensors):
        positions = [position for position, each in zip(positions, tensors, strict=True) if each is not None]
    return [key_ids[position] for position in positions], found


class Target:
    """Holds optimizers weakly: once they are gone no step can follow, and the models are let go too."""

    #: Another framework's adapter has its own.
    gradient_hooks_class, calls_class, has_other_ranks = GradientHooks, ModuleCalls, staticmethod(has_other_ranks)
    starts_in_eval_mode = False

    def __init__(
        self, models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer], recorder: Recorder
    ) -> None:
        self.events = Events(recorder)
        self.scaling = LossScaling(recorder.kernels)
        self.gradients = self.gradient_hooks_class(recorder, self.scaling)
        self.calls = self.calls_class(recorder, self.events, self.gradients)
        #: Every parameter of the models, once, as this rank holds it.
        self.holdings: list[Holding] = []
        #: Whether no wrapper or framework reduces gradients for the script.
        self.is_unwrapped = False
        #: An optimizer that steps meanwhile does so from a parameter's hook.
        self.is_in_backward = False
        #: Whether a part of training has been captured in one, so that passes may run unseen.
        self.has_cuda_graphs = False
        #: Whether torch.compile has traced a clipping of gradients, which then runs unseen.
        self.has_compiled_clipping = False
        #: Whether the forward pass ran on stand-ins for the parameters, so that the model has yet to be looked at.
        self.is_refresh_due = False
        #: The last in which the script has called torch.autograd.grad.
        self.step_of_unmeasured_pass = -1
        #: Those of a framework that runs the loop, for the setup.
        self.trainer_settings: dict[str, Any] = {}
        #: Called before a collective that training waits for at once. What it returns is called after that wait.
        self.before_blocking_call: Callable[[], Callable[[], None] | None] = lambda: None

        self._recorder = recorder
        self._models = by_prefix(models)
        self._optimizers = {label: weakref.ref(optimizer) for label, optimizer in optimizers.items()}
        #: The stand-ins among the optimizers, which nothing else would keep alive.
        self.managed = [each for each in optimizers.values() if isinstance(each, ManagedOptimizer)]
        self._census = Census({})
        self._is_counted = False
        self.ownership = Ownership({}, 0)
        self._group_sizes: list[int] = []
        #: The parameters, unless FSDP has a hand in any. Reading them directly takes a third of the time.
        self._plain: list[nn.Parameter] = []
        #: The models. A weak reference to a parameter would make torch refuse to swap it, as `to` does with a DTensor.
        self._released: list[weakref.ref[nn.Module]] = []
        self._roots: list[nn.Module] = []
        #: The ids of the optimizers' parameters that are in the models, or were, as those of a replaced head.
        self._once_known: set[int] = set()

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By label, which is empty if there is only one."""
        return {label: found for label, ref in self._optimizers.items() if (found := ref()) is not None}

    @property
    def models(self) -> list[nn.Module]:
        """As they were given, with their wrappers."""
        return list(self._models.values())

    @property
    def cuda_device(self) -> int | None:
        """The index of the first CUDA device that a parameter is used on."""
        devices = (holding.device for holding in self.holdings) if torch.cuda.is_initialized() else ()
        return next((device.index for device in devices if device.type == "cuda"), None)

    @property
    def is_on_another_thread(self) -> bool:
        """Whether this thread is not the one that last ran the model."""
        return get_ident() != self.calls.thread

    def modules(self, options: TargetedOptions | None = None) -> list[tuple[str, nn.Module]]:
        """The name and module of each that the config, or `options` in its place, chooses."""
        selection = self.selection(options)
        return [(each.name, each.item) for each in self._census.modules.values() if selection.includes(each.names)]

    def parameter_names(self, options: TargetedOptions | None = None) -> list[str | None]:
        """The name of each of `holdings`, or None for one that is not chosen."""
        selection = self.selection(options)
        return [each.name if selection.includes(each.names) else None for each in self.named_parameters()]

    def parameter_keys(self, kind: str, options: TargetedOptions, is_listed: bool = True) -> list[int]:
        """A key for each of `holdings`. One that is not chosen still counts towards whole-model figures."""
        selection = self.selection(options)
        return [
            self.key_for(each.item, kind, each.name, is_listed and selection.includes(each.names))
            for each in self.named_parameters()
        ]

    def key_for(self, holding: Holding, kind: str, name: str, is_listed: bool = True) -> int:
        """A key for a tensor that is cut as the parameter is."""
        key_id = self._recorder.key(kind, name, is_listed)
        if holding.share is not None and kind in PARAMETER_KINDS:
            self._recorder.key_table.shares[key_id] = holding.share
        return key_id

    def named_modules(self) -> list[Named[nn.Module]]:
        return list(self._census.modules.values())

    def ddp_wrappers(self) -> list[DistributedDataParallel]:
        return [wrapper for each in self._census.modules.values() for wrapper in each.ddp_wrappers]

    def named_parameters(self) -> list[Named[Holding]]:
        return list(self._census.parameters.values())

    def selection(self, options: TargetedOptions | None = None) -> Selection:
        return Selection(self._recorder.config, options or TargetedOptions())

    def glob_check(self) -> GlobCheck:
        modules = [name for each in self.named_modules() for name in each.names]
        parameters = [name for each in self.named_parameters() for name in each.names]
        return GlobCheck(self._recorder.config, modules, parameters, self._recorder.notes)

    def positions_of(self, optimizer: Optimizer | None) -> list[int]:
        """Where in `holdings` the optimizer's are. For None, those that no optimizer has."""
        return self.ownership.owned.get(id(optimizer), [])

    def rivals_of(self, optimizer: Optimizer | None) -> Holders:
        """The ids of the optimizers that it shares parameters with, as a later stage's does."""
        return self.ownership.rivals.get(id(optimizer), NOBODY)

    def refresh(self, is_in_forward: bool = False) -> None:
        """Follows a replaced head, an added adapter or a new parameter group."""
        sizes = [len(group["params"]) for each in self.optimizers.values() for group in each.param_groups]
        is_current = self._is_counted and sizes == self._group_sizes and self._census.is_current()
        self.is_refresh_due = self._is_counted and not is_current and self._census.has_stand_ins(is_in_forward)
        if is_current or self.is_refresh_due:
            return
        is_first, self._is_counted, self._group_sizes = not self._is_counted, True, sizes
        self._census = Census(self._models, self.managed)
        self.holdings = [each.item for each in self.named_parameters()]
        is_plain = all(type(each) is Holding for each in self.holdings)
        self._plain = [each.parameter for each in self.holdings if is_plain]
        is_whole = is_plain and not any(map(torch_private.as_distributed, self._plain))
        self.is_unwrapped = is_whole and not (self.managed or self.ddp_wrappers())
        self._roots = [each.item for each in self.named_modules() if each.item is each.root]
        self._assign_owners()
        self._find_ranks_with_the_same_data()
        self.calls.watch(self.named_modules())
        if is_first:
            (globs := self.glob_check()).check()
            if odd := next((name for name in globs.names if ":" in name), None):
                self._recorder.notes.say(
                    f"the name {quoted(odd)} has a colon, which elsewhere begins an output's or a state's key. It is "
                    "recorded, but alerts cut it short there, and some rules pass it over. Rename it."
                )
        self.events.model_changed.emit()

    def recount(self) -> None:
        """For probes that are new, and have yet to hear of the model."""
        self._is_counted = False
        self.refresh()

    def release(self) -> None:
        """Drops every strong reference to the user's objects, in the probes too."""
        self._released = [weakref.ref(each) for each in self._roots]
        self._models, self._optimizers, self.managed = {}, {}, []
        self._census = Census({})
        self._group_sizes = [-1]
        self.refresh()
        self._recorder.pieces.forget()

    def claims_pass(self, roots: Sequence[Any]) -> bool:
        """False for another thread's pass over another model. Reading our gradients from there can crash torch."""
        if self.is_on_another_thread and roots:
            if not graphs.reaches(roots, {id(each.accumulator()) for each in self.holdings}):
                return False
            self.calls.thread = get_ident()
        return True

    def traits_of_pass(self) -> frozenset[str]:
        """What may mark the pass as an attack or a saliency map, which trains nothing."""
        is_in_eval = not any(root.training for root in self._roots)
        return frozenset((["eval"] if is_in_eval else []) + (["input"] if self.calls.has_input_gradient else []))

    def claims_clipping(self, clipping: Clipping) -> bool:
        return not self.is_on_another_thread or any(each.parameter is clipping.parameter for each in self.holdings)

    def clips_nothing(self, clipping: Clipping) -> bool:
        """ZeRO and Megatron take the gradients off the parameters."""
        if not self.managed or (clipping.parameter is not None and clipping.parameter.grad is not None):
            return False
        return all(each.parameter.grad is None for each in self.holdings)

    def gradient_marks(self) -> list[Hashable]:
        """A token for each of `holdings` that changes with its gradient. After `release`, for those still alive."""
        if self._plain:
            return torch_private.gradient_write_marks(self._plain)
        if self.holdings:
            return [holding.mark() for holding in self.holdings]
        alive = (model for ref in self._released if (model := ref()) is not None)
        return [torch_private.write_mark(parameter.grad) for model in alive for parameter in model.parameters()]

    def gradients_at(self, positions: Sequence[int], key_ids: list[int]) -> tuple[list[int], list[Tensor]]:
        """The keys and gradients of those of `holdings` that have one."""
        if plain := self._plain:
            return _present([plain[i].grad for i in positions], positions, key_ids)
        return _present([self.holdings[i].gradient() for i in positions], positions, key_ids)

    def weights_at(self, positions: Sequence[int], key_ids: list[int]) -> tuple[list[int], list[Tensor]]:
        """The keys and weights of those of `holdings` that this rank has a part of."""
        if plain := self._plain:
            return [key_ids[i] for i in positions], [plain[i] for i in positions]
        return _present([self.holdings[i].weight() for i in positions], positions, key_ids)

    def _find_ranks_with_the_same_data(self) -> None:
        """Under tensor parallelism, an output that is a plain tensor may still be a replica."""
        for optimizer in self.managed:
            if len(ranks := optimizer.ranks_with_the_same_data()) > 1:
                self._recorder.key_table.shares[None] = Share(min(ranks), OWN.shards)
        for holding in self.holdings:
            if dimensions := holding.tensor_parallel_dimensions():
                mesh = getattr(holding.parameter, "device_mesh", None)
                if mesh is not None and mesh.get_coordinate() is not None:
                    self._recorder.key_table.shares[None] = Share(lowest_rank_along(mesh, dimensions), OWN.shards)
                    return

    def _assign_owners(self) -> None:
        # A flat parameter of FSDP1 has several positions.
        known: dict[int, list[int]] = defaultdict(list)
        for position, holding in enumerate(self.holdings):
            known[id(holding.parameter)].append(position)
        once_known, self._once_known = self._once_known.union(known), set()
        held: dict[int, list[int]] = {}
        trains_others = False
        for optimizer in self.optimizers.values():
            own: list[Tensor] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            held[id(optimizer)] = [position for parameter in own for position in known.get(id(parameter), ())]
            self._once_known |= once_known.intersection(map(id, own))
            unknown = [parameter for parameter in own if id(parameter) not in once_known]
            if len(foreign := list(filterfalse(storages.is_sharded_tensor, unknown))) < len(unknown):
                trains_others = True
                self._recorder.notes.say(
                    "the optimizer holds ShardedTensors, as for TorchRec's fused tables. Those have weight rows, but "
                    "their gradients, updates and state are not recorded, and are no part of overview/grad_norm."
                )
            if foreign:
                shape = "" if is_lazy(foreign[0]) else f"The first has the shape {tuple(foreign[0].shape)}. "
                self._recorder.notes.say(
                    f"{len(foreign)} of the optimizer's parameters are not in the monitored model and are not "
                    f"recorded. {shape}"
                    'If another module holds them, pass both: monitor({"model": model, "other": other}, optimizer). '
                    "Bare parameters can go in an nn.ParameterDict, and any tensor to watch().",
                    topic="foreign parameters",
                )
            trains_others |= any(parameter.requires_grad for parameter in foreign)
        self._recorder.state("trains_others", "", trains_others)
        self.ownership = Ownership(held, len(self.holdings))
