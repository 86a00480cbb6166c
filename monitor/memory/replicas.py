"""DDP and ZeRO 1, by formula. DDP's reducer reads values in C++, so it cannot run on fake tensors."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monitor import torch_private
from monitor.memory.ledger import Ledger
from monitor.patching import wrapped, wrapped_method
from monitor.sizes import COMMUNICATION

DDP_NOTE = "DDP's buckets are by formula: one more copy of the gradients."
ZERO_NOTE = "ZeRO 1 is by formula: ZeroRedundancyOptimizer's largest share of whole parameters, with DDP's buckets."


class Buckets:
    def __init__(self) -> None:
        self._by_parameter: dict[int, Tensor] = {}
        self._hooks = ExitStack()
        self.were_views = False

    def __bool__(self) -> bool:
        return bool(self._by_parameter)

    def add(self, model: nn.Module, are_views: bool = False) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad and id(parameter) not in self._by_parameter:
                bucket = torch.empty_like(parameter)
                self._by_parameter[id(parameter)] = torch_private.local_values(bucket)
                if are_views:
                    self.were_views, move = True, partial(_move_gradient, bucket)
                    self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(move))

    def clear(self) -> None:
        self._by_parameter.clear()
        self._hooks.close()

    def label(self, ledger: Ledger, owner_of: Callable[[int], tuple[str, str] | None]) -> None:
        for parameter, bucket in self._by_parameter.items():
            if owner := owner_of(parameter):
                ledger.label(bucket, COMMUNICATION, *owner)

    def stand_in_for_ddp(self, stack: ExitStack) -> None:
        """For a `build` that wraps the model itself."""

        def construct(ddp: Any, module: nn.Module, *args: Any, gradient_as_bucket_view: bool = False, **_: Any) -> None:
            nn.Module.__init__(ddp)
            ddp.module, ddp.require_backward_grad_sync, ddp.parameters_to_ignore = module, True, set()
            self.add(module, gradient_as_bucket_view)

        def forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
            return ddp.module(*args, **kwargs)

        stack.enter_context(wrapped(DistributedDataParallel, "__init__", lambda _: construct))
        stack.enter_context(wrapped(DistributedDataParallel, "forward", lambda _: forward))


def _move_gradient(bucket: Tensor, parameter: Tensor) -> None:
    parameter.grad = bucket


def largest_share(sizes: Iterable[tuple[Any, int]], ranks: int) -> list[Any]:
    """Deals out the largest first, each to the rank that has least."""
    shares: list[tuple[int, int, list[Any]]] = [(0, rank, []) for rank in range(ranks)]
    for item, size in sorted(sizes, key=lambda pair: -pair[1]):
        held, rank, items = shares[0]
        items.append(item)
        heapq.heapreplace(shares, (held + size, rank, items))
    return max(shares)[2]


def step_only(optimizer: Optimizer, share: Callable[[], set[int]], stack: ExitStack) -> None:
    """`share` gives the ids of the parameters to update. The others still get gradients, and have them cleared."""

    def step_share(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        whole, own = [group["params"] for group in optimizer.param_groups], share()
        for group in optimizer.param_groups:
            group["params"] = [each for each in group["params"] if id(each) in own]
        # Some, such as Adagrad, have made state for all when they were built.
        for parameter in [each for each in optimizer.state if isinstance(each, Tensor) and id(each) not in own]:
            del optimizer.state[parameter]
        try:
            return step(*args, **kwargs)
        finally:
            for group, parameters in zip(optimizer.param_groups, whole, strict=True):
                group["params"] = parameters

    stack.enter_context(wrapped_method(optimizer, "step", step_share))
