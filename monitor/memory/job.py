"""The user's models and optimizers, with fake weights, as a plan changes them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from monitor import torch_private
from monitor.loop.names import Census
from monitor.loop.target import by_label, by_prefix
from monitor.memory import replicas
from monitor.memory.errors import EstimateError
from monitor.memory.evaluator import modules_matching
from monitor.memory.layers import find_layers, needed_layers
from monitor.memory.pipeline import Cuts, Weight, even_cuts
from monitor.memory.plans import Plan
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
        #: The bytes that are sent to each module at which a stage may begin, in the order in which they run.
        self._cut_sizes: dict[str, int] = {}
        self._given_cuts: list[str] = []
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

    def apply_plan(self, plan: Plan, stack: ExitStack) -> None:
        layers = find_layers(self.modules, plan.layers)
        if plan.zero and plan.data_parallel == 1:
            self.notes.append("zero shards nothing, as data_parallel is 1.")
        if plan.tensor_plan and plan.tensor_parallel == 1:
            self.notes.append("tensor_plan splits nothing, as tensor_parallel is 1.")
        if plan.checkpointing:
            for layer in needed_layers(layers, "to checkpoint").values():
                _checkpoint(layer)
            self._turn_off_caches(stack)
        if plan.fused_optimizer:
            self._fuse_optimizers()
        if plan.autocast and not plan.is_sharded:
            _autocast(self.models.values(), plan.autocast)
        if plan.pipeline_parallel > 1:
            self._cut(plan, layers)
        if plan.tensor_parallel > 1 or plan.is_sharded:
            self._shard(plan, layers, stack)
        if plan.data_parallel > 1 and not plan.is_sharded:
            for model in self.models.values():
                self._buckets.add(model)
        if plan.data_parallel > 1 and plan.zero == 1:
            for optimizer in self.optimizers:
                replicas.step_only(optimizer, cache(partial(self._share_of, optimizer, plan)), stack)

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

    def cuts(self, plan: Plan) -> Cuts:
        weights = {}
        for each in self.census.parameters.values():
            parameter, sizes = each.item.parameter, None
            if plan.is_sharded and (gathered := each.item.accumulator()) is not None:
                whole, trains = torch_private.local_values(gathered), parameter.requires_grad
                gradient = whole.numel() * (4 if plan.autocast else whole.itemsize)
                sizes = whole.nbytes, gradient * trains, torch_private.local_values(parameter).nbytes * trains
            weights[each.name] = Weight(list(map(owner_of, each.names)), sizes)
        return Cuts(self._cuts(plan), self._cut_sizes, weights)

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

    def _turn_off_caches(self, stack: ExitStack) -> None:
        """As Hugging Face does when it checkpoints. A cache would keep each layer's keys and values."""
        for module in self.modules.values():
            config: Any = vars(module).get("config")
            if hasattr(config, "model_type") and hasattr(config, "to_dict") and getattr(config, "use_cache", False):
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False

    def _fuse_optimizers(self) -> None:
        if not (groups := [group for each in self.optimizers for group in each.param_groups if "fused" in group]):
            raise EstimateError("fused_optimizer: this optimizer has no fused form.")
        for group in groups:
            group.update(fused=True, foreach=False)

    def _cut(self, plan: Plan, layers: dict[str, nn.Module]) -> None:
        self._given_cuts = [next(iter(modules_matching(self.modules, glob))) for glob in plan.split_before or ()]
        for name in self._given_cuts or needed_layers(layers, "for the stages"):
            self.modules[name].register_forward_pre_hook(partial(self._note_message, name), with_kwargs=True)

    def _cuts(self, plan: Plan) -> list[str]:
        """Only once a forward pass has shown which layers run, as a vision tower's do not on text."""
        if plan.pipeline_parallel == 1:
            return []
        return list(self._given_cuts) or even_cuts(list(self._cut_sizes), plan.pipeline_parallel)

    def _note_message(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Masks and positions need no gradient, and each stage makes its own."""
        tensors = list(filter(torch.is_tensor, fakes.tree_leaves((args, kwargs))))
        sent = [each for each in tensors if each.requires_grad] or tensors[:1]
        self._cut_sizes[name] = sum(torch_private.local_values(each).nbytes for each in sent)

    def _shard(self, plan: Plan, layers: Mapping[str, nn.Module], stack: ExitStack) -> None:
        from monitor.memory import sharding  # these parts of torch take a while to load

        names = {id(each.item.parameter): each.name for each in self.census.parameters.values()}
        trained = [[names.get(id(each), each) for each in group["params"]] for group in self._groups()]
        mesh, had_buckets = sharding.make_mesh(plan), bool(self._buckets)
        self._buckets.clear()  # those of a DDP that `build` has made, for parameters that are now replaced
        if plan.tensor_parallel > 1:
            before = sharding.owners_of_parameters(self.modules)
            sharding.split_tensors(self.modules, plan, mesh)
            self.notes += sharding.what_stays_whole(before, self.modules)
            sharding.allow_mixed_weights(stack)
        for model in self.models.values() if plan.is_sharded else ():
            own = set(model.modules())
            sharding.shard(model, {name: each for name, each in layers.items() if each in own}, plan, mesh)
        tied = {each.name: each.names for each in self.census.parameters.values()}
        self.count()
        now = {name: each.item.parameter for each in self.census.parameters.values() for name in each.names}
        for group, members in zip(self._groups(), trained, strict=True):
            parts = (
                now[name] if isinstance(name, str) else name for each in members for name in tied.get(each, [each])
            )
            group["params"] = list({id(each): each for each in parts}.values())
        for optimizer in self.optimizers:
            _restart(optimizer)
        for model in self.models.values() if had_buckets and not plan.is_sharded else ():
            self._buckets.add(model, self._buckets.were_views)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _share_of(self, optimizer: Optimizer, plan: Plan) -> set[int]:
        """Each stage of a pipeline deals out its own."""
        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        stages: list[list[tuple[int, int]]] = [[]]
        waiting = self._cuts(plan)
        for each in self.census.parameters.values():
            if waiting and each.name.startswith(f"{waiting[0]}."):
                waiting.pop(0)
                stages.append([])
            if id(parameter := each.item.parameter) in trained:
                stages[-1].append((id(parameter), torch_private.local_values(parameter).numel()))
        return {each for sizes in stages for each in replicas.largest_share(sizes, plan.data_parallel)}


def _fake_like(real: Tensor) -> Tensor:
    fake = torch.zeros_like(real, device="cpu") if real.numel() == 1 else torch.empty_like(real, device="cpu")
    return nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake


def _autocast(models: Iterable[nn.Module], dtype: torch.dtype) -> None:
    """A step may call a model's parts itself, as Lightning's does. Inside a call, the model may turn autocast off."""
    is_inside = False
    outermost: set[Callable[..., Any]] = set()

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if not is_inside and torch_private.graph_task_id() < 0:  # a checkpoint's second run does as its first did
            outermost.add(forward)
        if is_inside or forward not in outermost:
            return forward(*args, **kwargs)
        is_inside = True
        try:
            with torch.autocast("cpu", dtype):
                return forward(*args, **kwargs)
        finally:
            is_inside = False

    for module in {each: None for model in models for each in _outermost_callables(model)}:
        module.forward = wraps(module.forward)(partial(run, module.forward))


def _outermost_callables(model: nn.Module) -> list[nn.Module]:
    """The model and its children, with the members of a list or dict in its place."""
    found, waiting = [model], list(model.children())
    for each in waiting:
        if isinstance(each, nn.ModuleList | nn.ModuleDict):
            waiting += each.children()
        else:
            found.append(each)
    return found


def _checkpoint(layer: nn.Module) -> None:
    forward: Callable[..., Any] = layer.forward
    layer.forward = lambda *args, **kwargs: checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _restart(optimizer: Optimizer) -> None:
    """Some, such as Adagrad, make their state when they are built, for parameters that have now been replaced."""
    if optimizer.state:
        fresh = type(optimizer)([{**group} for group in optimizer.param_groups])  # type: ignore[call-arg]
        optimizer.state = fresh.state
