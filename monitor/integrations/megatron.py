"""Megatron-Core's optimizers: `monitor(model_chunks, optimizer)`. They have no hooks, so methods are wrapped."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import schedules
from torch import Tensor, is_grad_enabled, nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.kernels import Value
from monitor.loop import StepTracker
from monitor.loop.holdings import Holding
from monitor.loop.interception import guarded, run_as_backward
from monitor.loop.managed import ManagedOptimizer, MasterHolding
from monitor.patching import SharedPatch, wrapped, wrapped_method
from monitor.shares import ELSEWHERE, WHOLE, Share, share_of_run

MAX_MICRO_BATCHES = 100_000
#: A parameter of the model, the tensor that the inner optimizer has for it, its share among data-parallel ranks, and
#: the element at which that share begins.
_Pair = tuple[nn.Parameter, Tensor, Share, int]


class Megatron(ManagedOptimizer):
    """Each kind of optimizer moves `main_grad` to its masters' gradients and unscales it there, and then clips."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._parts = [each for each in _unchained(original) if not each.is_stub_optimizer]
        parameters = {}
        for parameter, master, share, start in (pair for part in self._parts for pair in _pairs_of(part)):
            parameters[id(master)] = parameter
            self.holdings[id(parameter)] = _holding(parameter, master, share, start)
        self._members = [[parameters[id(each)] for each in group["params"]] for group in self._inner_groups()]
        for parameter in (each for part in self._parts for each in _buffered_parameters(part)):
            if id(parameter) not in self.holdings:
                self.holdings[id(parameter)] = MasterHolding(parameter, ELSEWHERE)
                self._members[0].append(parameter)
        # Its FSDP has no lasting buffers, and reduces in backward.
        is_sharded = any(
            torch_private.as_distributed(each) for group in self._inner_groups() for each in group["params"]
        )
        buffered = [] if is_sharded else [each for each in parameters.values() if hasattr(each, "main_grad")]
        self._witnesses = buffered[:1] + buffered[-1:]
        self.needs_finalizing = bool(buffered) and _has_copies_elsewhere(buffered)

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        return zip(self._inner_groups(), self._members, strict=False)

    def inner_optimizers(self) -> list[Optimizer]:
        return [part.optimizer for part in self._parts]

    def gradient_stores(self) -> list[Tensor]:
        return [store for each in self._witnesses if (store := each.main_grad).untyped_storage().size()]

    def loss_scale(self) -> Value:
        scale: Tensor = self.original.get_loss_scale()
        return scale

    def ranks_with_the_same_data(self) -> list[int]:
        return dist.get_process_group_ranks(parallel_state.get_tensor_model_parallel_group())

    def holding_of(self, parameter: nn.Parameter) -> Holding | None:
        """A frozen parameter is its own master."""
        parameter = _as_computed_with(parameter)
        return self.holdings.get(id(parameter)) or _holding(parameter, parameter, WHOLE)

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        super().follow(steps, stack)
        self._steps = steps
        stack.enter_context(_PIPELINES.joined(self))
        stack.enter_context(_REDUCTIONS.joined(self))
        stack.enter_context(_TOKEN_COUNTS.joined(steps))
        stack.enter_context(wrapped_method(self.original, "step", self._step))
        stack.enter_context(wrapped_method(self.original, "prepare_grads", self._prepare))
        stack.enter_context(wrapped_method(self.original, "step_with_ready_grads", self._update))

    def _inner_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.inner_optimizers() for group in each.param_groups]

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.stepping():
            guarded(self._steps, self._steps.start_managed_step, self)
            result = step(*args, **kwargs)
        guarded(self._steps, self._steps.end_managed_step, self, float(not result[0]))
        return result

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        has_found_inf = prepare(*args, **kwargs)
        guarded(self._steps, self._steps.after_unscale, self)
        guarded(self._steps, self._steps.after_reduction, True)
        return has_found_inf

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guarded(self._steps, self._steps.finalise_managed_gradients, self, 1.0)
        return update(*args, **kwargs)


stand_in_for = Megatron


def _unchained(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [part for each in chained for part in _unchained(each)]


def _buffered_parameters(part: Any) -> list[nn.Parameter]:
    """A distributed optimizer knows only its own pieces, and its buffers know the rest."""
    return [parameter for buffer in getattr(part, "buffers", ()) for parameter in buffer.param_index_map]


def _pairs_of(part: Any) -> Iterator[_Pair]:
    groups = part.optimizer.param_groups
    if not hasattr(part, "gbuf_ranges"):
        narrow = (parameter for group in getattr(part, "float16_groups", ()) for parameter in group)
        owners = {id(parameter.main_param): parameter for parameter in narrow}
        for master in (each for group in groups for each in group["params"]):
            yield owners.get(id(master), _as_computed_with(master)), master, WHOLE, 0
        return
    for buffer in part.buffers:
        rank, ranks = buffer.data_parallel_group.rank(), buffer.data_parallel_group.size()
        for parameter, (start, end, number) in buffer.param_index_map.items():
            if (place := part.model_param_group_index_map.get(parameter)) is not None:
                bucket = buffer.buckets[number]
                first, size = start - bucket.offset, bucket.grad_data.numel() // ranks
                share = share_of_run(first, end - start, rank, size)
                yield parameter, groups[place[0]]["params"][place[1]], share, max(rank * size - first, 0)


def _has_copies_elsewhere(parameters: list[nn.Parameter]) -> bool:
    is_tied = any(getattr(each, "shared_embedding", False) for each in parameters)
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    return bool(parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1 or (is_tied and stages > 1))


def _as_computed_with(parameter: nn.Parameter) -> nn.Parameter:
    """Megatron's FSDP swaps a module's parameters between the optimizer's DTensors and those that it gathers into."""
    return getattr(parameter, "orig_param", parameter)


def _holding(parameter: nn.Parameter, master: Tensor, share: Share, start: int = 0) -> MasterHolding:
    # The last stage's copy of a tied embedding. Megatron leaves it out of its norm, too.
    if getattr(parameter, "shared", False):
        return MasterHolding(parameter, ELSEWHERE)
    cuts, is_split = [], getattr(parameter, "tensor_model_parallel", False)
    if not getattr(parameter, "allreduce", True):
        cuts.append(("expert", parallel_state.get_expert_model_parallel_group()))
        if is_split:
            cuts.append(("tensor", parallel_state.get_expert_tensor_parallel_group()))
    elif is_split:
        cuts.append(("tensor", parallel_state.get_tensor_model_parallel_group()))
    for name, group in cuts:
        if (size := group.size()) > 1:
            share = Share(group.rank() * share.shards + share.shard, size * share.shards, f"{name} {share.cut}")
    working_copy = None if torch_private.as_distributed(master) else parameter
    return MasterHolding(parameter, share, master, None, partial(_gradient_of, master), working_copy, start)


def _gradient_of(master: Tensor) -> Tensor | None:
    """A precision-aware optimizer keeps it apart, as it may have another dtype."""
    gradient: Tensor | None = getattr(master, "decoupled_grad", master.grad)
    # Its FSDP gives none to a piece that is empty, which is then as good as its own gradient.
    return master if gradient is None and not torch_private.local_values(master).numel() else gradient


def _follow_pipelines(stack: ExitStack) -> None:
    """They free each output before its backward pass, even a loss, and then call autograd's engine directly."""
    freed_losses: deque[Tensor] = deque(maxlen=MAX_MICRO_BATCHES)

    def wrap_freeing(free: Callable[..., None]) -> Callable[..., None]:
        def free_monitored(out: Any, deallocate_pipeline_outputs: bool = False) -> None:
            if deallocate_pipeline_outputs and isinstance(out, Tensor) and out.requires_grad and not out.dim():
                freed_losses.append(out.detach())
            free(out, deallocate_pipeline_outputs)

        return free_monitored

    def wrap_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
        def backward_monitored(output: Tensor, grad_output: Tensor | None) -> Any:
            losses = [output] if grad_output is None else []
            if losses and freed_losses and _PIPELINES.members:
                losses = [freed_losses.popleft() * _PIPELINES.members[0].loss_scale()]
            return run_as_backward(losses, partial(backward, output, grad_output))

        return backward_monitored

    stack.enter_context(wrapped(schedules, "deallocate_output_tensor", wrap_freeing))
    stack.enter_context(wrapped(schedules, "custom_backward", wrap_backward))


def _follow_token_counts(stack: ExitStack) -> None:
    """Under `calculate_per_token_loss`, backward starts from a sum, which would follow the number of tokens."""

    def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
        position = list(inspect.signature(forward).parameters).index("config")

        def forward_monitored(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            config = args[position] if position < len(args) else kwargs["config"]
            for steps in _TOKEN_COUNTS.members if config.calculate_per_token_loss and is_grad_enabled() else ():
                guarded(steps, steps.count_loss_terms, result[1])
            return result

        return forward_monitored

    stack.enter_context(wrapped(schedules, "forward_step", wrap))


def _follow_reductions(stack: ExitStack) -> None:
    """`finalize_model_grads` finishes each chunk's. Unless it overlaps with backward, to start one is to finish it."""

    def wrap(reduce: Callable[..., Any]) -> Callable[..., Any]:
        def reduce_monitored(*args: Any, **kwargs: Any) -> Any:
            for optimizer in _REDUCTIONS.members:
                optimizer.has_reduced = True
            return reduce(*args, **kwargs)

        return reduce_monitored

    for name in ("start_grad_sync", "finish_grad_sync"):
        stack.enter_context(wrapped(DistributedDataParallel, name, wrap))


_REDUCTIONS: SharedPatch[Megatron] = SharedPatch(_follow_reductions)
_PIPELINES: SharedPatch[Megatron] = SharedPatch(_follow_pipelines)
_TOKEN_COUNTS: SharedPatch[StepTracker] = SharedPatch(_follow_token_counts)
