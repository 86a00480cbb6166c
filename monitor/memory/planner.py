"""Changes a job as its plan says: checkpointing, autocast, stages, shards and replicas."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from monitor import torch_private
from monitor.memory import replicas
from monitor.memory.errors import EstimateError
from monitor.memory.job import Job
from monitor.memory.layers import find_layers, modules_matching, needed_layers
from monitor.memory.pipeline import Cuts, Weight, even_cuts
from monitor.memory.plans import Plan
from monitor.records import owner_of
from monitor.torch_private import fakes


class Planner:
    def __init__(self, job: Job, plan: Plan, buckets: replicas.Buckets) -> None:
        self._job, self._plan, self._buckets = job, plan, buckets
        #: The bytes that are sent to each module at which a stage may begin, in the order in which they run.
        self._cut_sizes: dict[str, int] = {}
        self._given_cuts: list[str] = []
        self.notes: list[str] = []

    def apply(self, stack: ExitStack) -> None:
        plan = self._plan
        layers = find_layers(self._job.modules, plan.layers)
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
            _autocast(self._job.models.values(), plan.autocast)
        if plan.pipeline_parallel > 1:
            self._cut(layers)
        if plan.splits_weights:
            self._shard(layers, stack)
        if plan.data_parallel > 1 and not plan.is_sharded:
            for model in self._job.models.values():
                self._buckets.add(model)
        if plan.data_parallel > 1 and plan.zero == 1:
            for optimizer in self._job.optimizers:
                replicas.step_only(optimizer, cache(partial(self._share_of, optimizer)), stack)

    def cuts(self) -> Cuts:
        plan, weights = self._plan, {}
        for each in self._job.census.parameters.values():
            parameter, sizes = each.item.parameter, None
            if plan.is_sharded and (gathered := each.item.accumulator()) is not None:
                whole, trains = torch_private.local_values(gathered), parameter.requires_grad
                gradient = whole.numel() * (4 if plan.autocast else whole.itemsize)
                sizes = whole.nbytes, gradient * trains, torch_private.local_values(parameter).nbytes * trains
            weights[each.name] = Weight(list(map(owner_of, each.names)), sizes)
        return Cuts(self._cuts(), self._cut_sizes, weights)

    def _turn_off_caches(self, stack: ExitStack) -> None:
        """As Hugging Face does when it checkpoints. A cache would keep each layer's keys and values."""
        for module in self._job.modules.values():
            config: Any = vars(module).get("config")
            if hasattr(config, "model_type") and hasattr(config, "to_dict") and getattr(config, "use_cache", False):
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False

    def _fuse_optimizers(self) -> None:
        if not (groups := [group for each in self._job.optimizers for group in each.param_groups if "fused" in group]):
            raise EstimateError("fused_optimizer: this optimizer has no fused form.")
        for group in groups:
            group.update(fused=True, foreach=False)

    def _cut(self, layers: dict[str, nn.Module]) -> None:
        self._given_cuts = [
            next(iter(modules_matching(self._job.modules, glob))) for glob in self._plan.split_before or ()
        ]
        for name in self._given_cuts or needed_layers(layers, "for the stages"):
            self._job.modules[name].register_forward_pre_hook(partial(self._note_message, name), with_kwargs=True)

    def _cuts(self) -> list[str]:
        """Only once a forward pass has shown which layers run, as a vision tower's do not on text."""
        if self._plan.pipeline_parallel == 1:
            return []
        return list(self._given_cuts) or even_cuts(list(self._cut_sizes), self._plan.pipeline_parallel)

    def _note_message(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Masks and positions need no gradient, and each stage makes its own."""
        tensors = list(filter(torch.is_tensor, fakes.tree_leaves((args, kwargs))))
        sent = [each for each in tensors if each.requires_grad] or tensors[:1]
        self._cut_sizes[name] = sum(torch_private.local_values(each).nbytes for each in sent)

    def _shard(self, layers: Mapping[str, nn.Module], stack: ExitStack) -> None:
        from monitor.memory import sharding  # these parts of torch take a while to load

        plan = self._plan
        names = {id(each.item.parameter): each.name for each in self._job.census.parameters.values()}
        trained = [[names.get(id(each), each) for each in group["params"]] for group in self._groups()]
        mesh, had_buckets = sharding.make_mesh(plan), bool(self._buckets)
        self._buckets.clear()  # those of a DDP that `build` has made, for parameters that are now replaced
        if plan.tensor_parallel > 1:
            before = sharding.owners_of_parameters(self._job.modules)
            sharding.split_tensors(self._job.modules, plan, mesh)
            self.notes += sharding.what_stays_whole(before, self._job.modules)
            sharding.allow_mixed_weights(stack)
        for model in self._job.models.values() if plan.is_sharded else ():
            own = set(model.modules())
            sharding.shard(model, {name: each for name, each in layers.items() if each in own}, plan, mesh)
        tied = {each.name: each.names for each in self._job.census.parameters.values()}
        self._job.count()
        now = {name: each.item.parameter for each in self._job.census.parameters.values() for name in each.names}
        for group, members in zip(self._groups(), trained, strict=True):
            parts = (
                now[name] if isinstance(name, str) else name for each in members for name in tied.get(each, [each])
            )
            group["params"] = list({id(each): each for each in parts}.values())
        for optimizer in self._job.optimizers:
            _restart(optimizer)
        for model in self._job.models.values() if had_buckets and not plan.is_sharded else ():
            self._buckets.add(model, self._buckets.were_views)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._job.optimizers for group in optimizer.param_groups]

    def _share_of(self, optimizer: Optimizer) -> set[int]:
        """Each stage of a pipeline deals out its own."""
        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        stages: list[list[tuple[int, int]]] = [[]]
        waiting = self._cuts()
        for each in self._job.census.parameters.values():
            if waiting and each.name.startswith(f"{waiting[0]}."):
                waiting.pop(0)
                stages.append([])
            if id(parameter := each.item.parameter) in trained:
                stages[-1].append((id(parameter), torch_private.local_values(parameter).numel()))
        return {each for sizes in stages for each in replicas.largest_share(sizes, self._plan.data_parallel)}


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
