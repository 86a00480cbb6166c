"""DeepSpeed's optimizers: `monitor(engine, engine.optimizer)`. They have no hooks, so methods are wrapped."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from monitor import torch_private
from monitor.kernels import Value
from monitor.kernels.reference import wide_dtype
from monitor.loop import StepTracker
from monitor.loop.holdings import Holding, window_of
from monitor.loop.interception import guarded
from monitor.loop.managed import ManagedOptimizer, MasterHolding
from monitor.patching import wrapped_method
from monitor.shares import ELSEWHERE, WHOLE, Share, share_of_run
from monitor.torch_private import zero


def stand_in_for(optimizer: Any) -> ManagedOptimizer:
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        return ShardedZero(optimizer)
    return FlatZero(optimizer) if hasattr(optimizer, "real_dp_process_group") else Unpartitioned(optimizer)


class Zero(ManagedOptimizer):
    """It clips one group at a time and frees it. So gradients are read beforehand, and divided as they will be."""

    #: Or it unscales and clips all groups in place first, and they are read as the inner optimizer steps.
    _frees_gradients = True

    def inner_optimizers(self) -> list[Optimizer]:
        inner = self.original.optimizer, getattr(self.original, "backup_optimizer", None)
        return [each for each in inner if each is not None]

    def loss_scale(self) -> Value:
        return float(getattr(self.original, "loss_scale", 1.0))

    def skips_without_scaler(self) -> bool:
        is_float16 = any(each.parameter.dtype == torch.float16 for each in self.holdings.values())
        return not is_float16 and float(self.loss_scale()) == 1 and self._autocast_scaler() is None

    def _autocast_scaler(self) -> Any:
        return getattr(self.original, "torch_autocast_gradscaler", None)

    def _whole_scale(self) -> Value:
        """Under `torch_autocast` it clips what is still scaled. Its step waits for the device anyway."""
        scaler = self._autocast_scaler()
        return self.loss_scale() * (1.0 if scaler is None else float(scaler.get_scale()))

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        super().follow(steps, stack)
        self._steps = steps
        stack.enter_context(wrapped_method(self.original, "step", self._step))
        if not self._frees_gradients:
            stack.enter_context(wrapped_method(self.original.optimizer, "step", self._update))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = self._steps
        with self.stepping():
            guarded(steps, steps.start_managed_step, self)
            guarded(steps, zero.await_offloaded_gradients, self.original)
            guarded(steps, steps.after_reduction, True)
            guarded(steps, self._finalise_unless_clipped)
            result = step(*args, **kwargs)
        guarded(steps, steps.end_managed_step, self, float(getattr(self.original, "overflow", False)))
        return result

    def _finalise_unless_clipped(self) -> None:
        if self._frees_gradients and not self.original.clip_grad:
            self._steps.finalise_managed_gradients(self, self._whole_scale())

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # FusedLamb is left to unscale and clip by itself.
        guarded(self._steps, self._steps.finalise_managed_gradients, self, kwargs.get("scale", 1.0))
        return update(*args, **kwargs)

    def _before_clipping(self, norm: Value, norm_scale: float = 1.0) -> None:
        if limit := self.original.clip_grad:
            with torch_private.unobserved():
                total = torch.as_tensor(norm)
                unscaled = total.to(wide_dtype(total.device)) / norm_scale
                divisor = ((unscaled + 1e-6) / limit).clamp(min=1) * self._whole_scale()
            self._steps.finalise_managed_gradients(self, divisor)


class FlatZero(Zero):
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank an equal partition of that."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        is_bf16 = hasattr(original, "bf16_groups")
        self._groups, self._frees_gradients = original.bf16_groups if is_bf16 else original.bit16_groups, not is_bf16
        masters = original.fp32_groups_flat_partition if is_bf16 else original.single_partition_of_fp32_groups
        for number, (parameters, master) in enumerate(zip(self._groups, masters, strict=True)):
            rank = dist.get_rank(original.real_dp_process_group[number])
            dealt = zero.dealt_fragments(original, number, rank * len(master), len(master))
            positions = {key: position for position, key in enumerate(dealt or ())}
            for parameter in parameters:
                fragment = zero.fragment_of(parameter) if dealt is None else dealt.get(id(parameter))
                gradient = partial(zero.gradient_fragment, parameter)
                if id(parameter) in positions:
                    gradient = partial(zero.dealt_gradient, original, number, positions[id(parameter)])
                self.holdings[id(parameter)] = _flat_holding(parameter, master, rank, fragment, gradient)

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        return zip(self.original.optimizer.param_groups, self._groups, strict=False)

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        super().follow(steps, stack)
        if self._frees_gradients:
            stack.enter_context(wrapped_method(self.original, "scaled_global_norm", self._find_norm))
            stack.enter_context(wrapped_method(self.original, "reduce_gradients", self._reduce))

    def gradient_stores(self) -> list[Tensor]:
        """Stage 1 leaves them on the parameters until it reduces them. Stage 2 takes each pass's away."""
        if not self._frees_gradients or self.original.partition_gradients:
            return []
        found = (self.original.get_gradient_for_reduction(each) for group in self._groups for each in group)
        return list(islice((each for each in found if each is not None), 1))

    def _reduce(self, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.has_reduced = True
        return reduce(*args, **kwargs)

    def _find_norm(self, find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = find(*args, **kwargs)
        guarded(self._steps, lambda: self._before_clipping(norm, float(self.loss_scale())))
        return norm


def _flat_holding(
    parameter: nn.Parameter,
    master: Tensor,
    rank: int,
    fragment: tuple[slice, int] | None,
    gradient: Callable[[], Tensor | None],
) -> MasterHolding:
    if fragment is None:
        return MasterHolding(parameter, ELSEWHERE)
    window, skipped = fragment
    share = share_of_run(rank * len(master) + window.start - skipped, parameter.numel(), rank, len(master))

    def own_piece() -> Tensor | None:
        """With float32 accumulation, each rank keeps whole gradients."""
        found, length = gradient(), window.stop - window.start
        if found is None or found.numel() <= length:
            return found
        with torch_private.unobserved():
            return found.detach().view(-1)[skipped : skipped + length]

    return MasterHolding(parameter, share, master, window, own_piece, parameter, skipped)


class Unpartitioned(Zero):
    """Stage 0 in 16 bits has a whole master for each parameter, or one flat master for each group."""

    _frees_gradients = False

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        # DeepSpeed 0.20 calls neither way of scaling the loss, though it still divides the gradients by the scale.
        self._scales_loss = hasattr(original, "scale_if_loss")
        for number, parameters in enumerate(original.fp16_groups):
            start = 0
            for position, parameter in enumerate(parameters):
                if hasattr(original, "fp32_groups_flat"):
                    master, window = original.fp32_groups_flat[number], slice(start, start + parameter.numel())
                else:
                    master, window = original.fp32_groups[number][position], None
                gradient = partial(self._gradient, parameter, master, window)
                self.holdings[id(parameter)] = MasterHolding(parameter, WHOLE, master, window, gradient, parameter)
                start += parameter.numel()

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        return zip(self.original.optimizer.param_groups, self.original.fp16_groups, strict=True)

    def loss_scale(self) -> Value:
        return float(getattr(self.original, "loss_scale_config", self.original).cur_scale) if self._scales_loss else 1.0

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        super().follow(steps, stack)
        stack.enter_context(wrapped_method(self.original, "backward", self._backward))

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._scales_loss = True
        return backward(*args, **kwargs)

    @staticmethod
    def _gradient(parameter: nn.Parameter, master: Tensor, window: slice | None) -> Tensor | None:
        """The master has one only from just before clipping."""
        if master.grad is None:
            return parameter.grad
        return master.grad if window is None else window_of(master.grad, window)


class ShardedZero(Zero):
    """Stage 3 cuts each parameter by itself, and pads the last pieces."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        #: By the parameter's id: the hooks on those that it does not have, which may get a gradient all the same.
        self._other_hooks: dict[int, RemovableHandle] = {}
        for number, parameters in enumerate(original.fp16_groups):
            master, start = original.fp32_partitioned_groups_flat[number], 0
            for position, parameter in enumerate(parameters):
                share, length = _piece_of(parameter)
                window = slice(start, start + length)
                gradient = partial(self._gradient, number, position, window)
                held = (master, window, gradient, parameter.ds_tensor) if length else ()
                self.holdings[id(parameter)] = MasterHolding(parameter, share, *held)
                start += parameter.partition_numel()

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        parameters: list[list[nn.Parameter]] = [[] for _ in self.original.optimizer.param_groups]
        for number, members in enumerate(self.original.fp16_groups):
            parameters[self.original.sub_group_to_group_id[number]] += members
        return zip(self.original.optimizer.param_groups, parameters, strict=True)

    def holding_of(self, parameter: nn.Parameter) -> Holding | None:
        """A frozen parameter is cut too, and has no master."""
        if id(parameter) in self.holdings or (piece := getattr(parameter, "ds_tensor", None)) is None:
            return super().holding_of(parameter)
        share, length = _piece_of(parameter)
        holding = MasterHolding(parameter, share, piece if length else None, slice(length))
        if parameter.requires_grad:
            if (earlier := self._other_hooks.get(id(parameter))) is not None:
                earlier.remove()
            self._other_hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(holding.count_pass)
        return holding

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        super().follow(steps, stack)
        stack.enter_context(wrapped_method(self.original, zero.PREPARE_SUB_GROUP, self._prepare))
        stack.callback(self._remove_other_hooks)

    def _remove_other_hooks(self) -> None:
        while self._other_hooks:
            self._other_hooks.popitem()[1].remove()

    def _prepare(self, prepare: Callable[..., Any], number: int, *args: Any, **kwargs: Any) -> Any:
        if number == 0:
            guarded(self._steps, lambda: self._before_clipping(zero.gradient_norm(self.original)))
        return prepare(number, *args, **kwargs)

    def _gradient(self, number: int, position: int, window: slice) -> Tensor | None:
        if self.original.offload_optimizer:
            flat = self.original.fp32_partitioned_groups_flat[number].grad
            return None if flat is None or len(flat) < window.stop else window_of(flat, window)
        pieces = self.original.averaged_gradients.get(number)
        return None if pieces is None else window_of(pieces[position], slice(window.stop - window.start))


def _piece_of(parameter: Any) -> tuple[Share, int]:
    """This rank's share, and how many of its elements are not padding."""
    size, rank = parameter.partition_numel(), dist.get_rank(parameter.ds_process_group)
    length = max(0, min(size, parameter.ds_numel - rank * size))
    return Share(rank, -(-parameter.ds_numel // size), "flat") if length else ELSEWHERE, length
