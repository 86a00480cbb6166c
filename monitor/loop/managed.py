"""Optimizers that keep pieces of master weights, and reduce, unscale and clip by themselves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from monitor.kernels import Value
from monitor.loop.holdings import Holding, window_of
from monitor.shares import Share

if TYPE_CHECKING:
    from monitor.loop.steps import StepTracker

#: The module that serves each class, which is known by its package and name so that neither need be imported.
_ADAPTERS = {
    ("deepspeed", "ZeROOptimizer"): "monitor.integrations.deepspeed",
    ("deepspeed", "FP16_Optimizer"): "monitor.integrations.deepspeed",
    ("deepspeed", "FP16_UnfusedOptimizer"): "monitor.integrations.deepspeed",
    ("megatron", "MegatronOptimizer"): "monitor.integrations.megatron",
}


def lineage(kind: type) -> set[tuple[str, str]]:
    """The package and name of a class and of its bases."""
    return {(str(each.__module__).partition(".")[0], each.__name__) for each in kind.__mro__}


def adapter_of(kind: type) -> str | None:
    return next((_ADAPTERS[each] for each in lineage(kind) if each in _ADAPTERS), None)


class MasterHolding(Holding):
    """This rank's piece of a parameter is `window` of `master`, or all of that without a window."""

    def __init__(
        self,
        parameter: nn.Parameter,
        share: Share,
        master: Tensor | None = None,
        window: slice | None = None,
        gradient: Callable[[], Tensor | None] = lambda: None,
        working_copy: Tensor | None = None,
        start: int = 0,
    ) -> None:
        super().__init__(parameter)
        self.share, self.master = share, master
        #: What the model computes with, which each update overwrites from its element `start` on.
        self.working_copy, self.start = working_copy, start
        self._window, self._gradient = window, gradient
        #: Gradients are whole and reduced only while the optimizer steps.
        self.is_stepping = False
        #: The backward passes that have reached it in this step. Its own `grad` is gone by the end of each.
        self.passes = 0

    def weight(self) -> Tensor | None:
        return None if self.master is None else self.state(self.master)

    def gradient(self) -> Tensor | None:
        return self._gradient() if self.is_stepping else None

    def state(self, tensor: Tensor) -> Tensor | None:
        if self._window is None:
            return tensor
        # What has been swapped out to disk is empty.
        return window_of(tensor, self._window) if tensor.dim() == 1 and len(tensor) >= self._window.stop else None

    def accumulator(self) -> Tensor | None:
        return None

    def mark(self) -> Hashable:
        return self.passes or None

    def count_pass(self, parameter: Tensor) -> None:
        self.passes += 1


class ManagedOptimizer(Optimizer):
    """Stands in for such an optimizer, and shows it to probes as if it held the model's own parameters."""

    #: The script has to have the gradients reduced before each step.
    needs_finalizing = False

    def __init__(self, original: Any) -> None:
        self.original = original
        #: Since the last backward pass. Followed only where there are `gradient_stores`.
        self.has_reduced = False
        #: By the parameter's id.
        self.holdings: dict[int, MasterHolding] = {}

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        """Each group of the inner optimizers, with the model's parameters that it trains."""
        raise NotImplementedError

    def inner_optimizers(self) -> list[Optimizer]:
        """Those of torch that it steps."""
        return []

    def gradient_stores(self) -> list[Tensor]:
        """A few of the tensors in which passes add up, where it is up to the script when they are cleared."""
        return []

    def loss_scale(self) -> Value:
        raise NotImplementedError

    def skips_without_scaler(self) -> bool:
        """A step that it skips then has a real NaN, and not a scale that is too high."""
        return False

    def follow(self, steps: StepTracker, stack: ExitStack) -> None:
        """Tells `steps` of each step, within `stepping`."""
        for holding in self.holdings.values():
            if holding.parameter.requires_grad:
                stack.enter_context(holding.parameter.register_post_accumulate_grad_hook(holding.count_pass))

    def ranks_with_the_same_data(self) -> list[int]:
        """Those of this rank's tensor-parallel group, if it has one."""
        return []

    def holding_of(self, parameter: nn.Parameter) -> Holding | None:
        return self.holdings.get(id(parameter))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [{**group, "params": parameters} for group, parameters in self.groups()]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        """A parameter has the state of its whole master, which its holding cuts."""
        states = {id(master): state for each in self.inner_optimizers() for master, state in each.state.items()}
        return {each.parameter: states[id(each.master)] for each in self.holdings.values() if id(each.master) in states}

    @contextmanager
    def stepping(self) -> Iterator[None]:
        for holding in self.holdings.values():
            holding.is_stepping = True
        try:
            yield
        finally:
            for holding in self.holdings.values():
                holding.is_stepping = False
            self.forget_passes()

    def forget_passes(self) -> None:
        for holding in self.holdings.values():
            holding.passes = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.original).__name__})"
