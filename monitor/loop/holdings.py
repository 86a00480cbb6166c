"""How this rank holds each parameter: whole, or as FSDP has cut it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.shares import ELSEWHERE, Share, share_of_run
from monitor.torch_private import fsdp, write_mark
from monitor.torch_private.fsdp import FlatPart, FullyShardedPart


class Holding:
    """A plain parameter, or a DTensor, which says itself how it is cut."""

    #: None where the tensors say it, or are whole.
    share: Share | None = None
    #: It holds the codes of a quantized weight, which are not its values.
    is_encoded = False

    def __init__(self, parameter: nn.Parameter) -> None:
        #: What the optimizer has.
        self.parameter = parameter
        #: The same for this parameter after the model has been counted again.
        self.identity: Hashable = id(parameter)

    @property
    def device(self) -> torch.device:
        """Where it is used, which offloading makes another place than where it is kept."""
        return self.parameter.device

    def weight(self) -> Tensor | None:
        """None if this rank holds none of it."""
        return self.parameter

    def gradient(self) -> Tensor | None:
        return self.parameter.grad

    def state(self, tensor: Tensor) -> Tensor | None:
        """This parameter's part of a tensor that the optimizer keeps for `parameter`."""
        return tensor

    def accumulator(self) -> Tensor | None:
        """The leaf that backward adds this rank's own gradient to."""
        return self.parameter

    def local_gradient(self) -> Tensor | None:
        """Valid just after backward has added to `accumulator`."""
        return self.parameter.grad

    def is_local_gradient_spent(self) -> bool:
        """After backward: whether a reduction has taken it, so that the next one starts from nothing."""
        return False

    def mark(self) -> Hashable:
        """Changes when a gradient is replaced or written to. None without one."""
        return write_mark(self.parameter.grad)

    def has_replaced(self, mark: Any) -> bool:
        """Whether the gradient is another tensor than the one that had this `mark`."""
        return torch_private.is_replaced(mark, self.mark())

    def tensor_parallel_dimensions(self) -> list[int]:
        """The dimensions of the parameter's mesh along which ranks may share their data."""
        distributed = torch_private.as_distributed(self.parameter)
        return [] if distributed is None else list(range(distributed[1].ndim))


class FullyShardedHolding(Holding):
    """FSDP2 swaps a gathered parameter into the module, which collects the gradient until it is reduced."""

    def __init__(self, part: FullyShardedPart) -> None:
        super().__init__(part.sharded)
        self._part = part

    @property
    def device(self) -> torch.device:
        return self._part.device

    def accumulator(self) -> Tensor | None:
        return self._part.gathered

    def local_gradient(self) -> Tensor | None:
        latest, earlier = self._part.unreduced_gradients()
        if latest is None or earlier is None:
            return latest
        # With a wider type for the reduction, FSDP adds the two only after this hook.
        return earlier + latest.detach()

    def is_local_gradient_spent(self) -> bool:
        return all(each is None for each in self._part.unreduced_gradients())

    def mark(self) -> Hashable:
        gradients = [self.parameter.grad, *self._part.unreduced_gradients()]
        if self.parameter.requires_grad:
            gradients.append(self._part.partly_reduced_gradients())
        marks = [write_mark(torch_private.local_values(each)) for each in gradients if each is not None]
        return (write_mark(self.parameter.grad), *marks) if marks else None

    def has_replaced(self, mark: Any) -> bool:
        return torch_private.is_replaced(mark and mark[0], write_mark(self.parameter.grad))

    def tensor_parallel_dimensions(self) -> list[int]:
        return super().tensor_parallel_dimensions()[self._part.data_parallel_dimensions :]


class FlatHolding(Holding):
    """FSDP1 lays parameters end to end, and cuts that into equal shards wherever the cuts fall."""

    def __init__(self, part: FlatPart) -> None:
        super().__init__(part.flat if part.original is None else part.original)
        self.identity = id(part.flat), part.in_whole.start
        self._part = part
        if part.in_shard is None:
            self.share = ELSEWHERE
        elif part.is_sharded:
            start, stop = part.in_whole.start, part.in_whole.stop
            self.share = share_of_run(start, stop - start, part.shard_index, part.shard_size)

    @property
    def device(self) -> torch.device:
        return self._part.device

    def weight(self) -> Tensor | None:
        return self.state(self.parameter)

    def gradient(self) -> Tensor | None:
        # Under `no_sync` it is still whole and unreduced, and not what `grad` means.
        gradient, part = self.parameter.grad, self._part
        if gradient is None or part.in_shard is None:
            return None
        size = part.shard_size if part.original is None else part.in_shard.stop - part.in_shard.start
        return self.state(gradient) if gradient.numel() == size else None

    def state(self, tensor: Tensor) -> Tensor | None:
        part = self._part
        if part.in_shard is None:
            return None
        return window_of(tensor, part.in_shard) if part.original is None and tensor.dim() == 1 else tensor

    def accumulator(self) -> Tensor | None:
        """A frozen parameter may lie beside trained ones."""
        return self._part.flat if self.parameter.requires_grad else None

    def local_gradient(self) -> Tensor | None:
        gradient = self._part.flat.grad
        return None if gradient is None else window_of(gradient, self._part.in_whole)

    def is_local_gradient_spent(self) -> bool:
        gradient = self._part.flat.grad
        return self._part.is_sharded and (gradient is None or gradient.numel() == self._part.shard_size)

    def mark(self) -> Hashable:
        gradient = self._part.flat.grad if self.parameter.requires_grad else None
        return None if gradient is None else (write_mark(gradient), write_mark(self.parameter.grad))


#: Between passes, only the script replaces their gradients. FSDP1 and DeepSpeed move theirs about.
STEADY_HOLDINGS = Holding, FullyShardedHolding


def window_of(flat: Tensor, window: slice) -> Tensor:
    with torch_private.unobserved():
        return flat.detach()[window]


def managed_by(module: nn.Module) -> Iterator[tuple[Holding, list[tuple[nn.Module, str]]]]:
    """What the module shards, if it is an FSDP unit, with the modules and attributes that each stands for."""
    for flat_part in fsdp.flat_parts(module):
        yield FlatHolding(flat_part), flat_part.places
    for part in fsdp.fully_sharded_parts(module):
        yield FullyShardedHolding(part), part.places
