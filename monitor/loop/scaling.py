"""Knows what a GradScaler has multiplied the loss by, and which gradients still carry that factor."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from monitor.kernels import Kernels, Value


class _Announcement:
    scale: Value | None = None
    #: The scaled losses that no pass has started from yet.
    waiting = 0


class _AnnouncementOfThread(_Announcement, threading.local):
    """Counts only if that thread goes on to run a pass over our model."""


class LossScaling:
    def __init__(self, kernels: Kernels) -> None:
        #: The factor on the running backward pass, or on the last one.
        self.scale: Value = 1.0
        self._kernels = kernels
        #: Since the last backward pass.
        self.has_stepped = False
        self._announced, self._announced_elsewhere = _Announcement(), _AnnouncementOfThread()
        #: By the optimizer's id: the factor on the last pass that reached its parameters.
        self._factors: dict[int, Value] = {}
        self._unscaled: set[int] = set()

    def announce(self, scale: Value, losses: int = 1, is_elsewhere: bool = False) -> None:
        """A scaler has scaled some losses, which may turn out to be another model's.

        `is_elsewhere` if that was on another thread than the forward pass.
        """
        announced = self._announced_elsewhere if is_elsewhere else self._announced
        announced.scale, announced.waiting = self._copy(scale), announced.waiting + losses

    def start_backward(self, losses: int = 1) -> Value:
        """Returns the scale to go back to if the pass is not ours."""
        previous = self.scale
        announced = self._announced if self._announced_elsewhere.scale is None else self._announced_elsewhere
        if announced.scale is not None:
            self.scale, announced.scale = announced.scale, None
        elif self.has_stepped and not announced.waiting:
            self.scale = 1.0  # the next optimizer goes without a scaler
        announced.waiting, self.has_stepped = max(announced.waiting - losses, 0), False
        return previous

    def mark_unscaled(self, optimizer: Optimizer, rivals: Iterable[int] = ()) -> None:
        """`rivals` are the ids of the optimizers that some of its gradients are still recorded with."""
        self._unscaled.update((id(optimizer), *rivals))

    def mark_scaled(self, optimizer: Optimizer | None, is_fixed: bool = True, rivals: Iterable[int] = ()) -> None:
        """A pass has reached its parameters. A framework's own optimizer may yet change the factor."""
        for each in (id(optimizer), *rivals):
            self._unscaled.discard(each)
            if is_fixed:
                self._factors[each] = self.scale

    def is_scaled(self, optimizer: Optimizer) -> bool:
        return not (isinstance(scale := self.on_gradients_of(optimizer), float) and scale == 1)

    def on_gradients_of(self, optimizer: Optimizer | None) -> Value:
        return 1.0 if id(optimizer) in self._unscaled else self._factors.get(id(optimizer), self.scale)

    @contextmanager
    def replaced(self, scale: Value) -> Iterator[None]:
        previous, self.scale, self._factors = (self.scale, self._factors), self._copy(scale), {}
        try:
            yield
        finally:
            self.scale, self._factors = previous

    def _copy(self, scale: Value) -> Value:
        return self._kernels.value(scale) if isinstance(scale, Tensor) else scale

    def end_step(self) -> None:
        self.scale, self._announced.waiting = 1.0, 0
        self._unscaled.clear()
        self._factors.clear()
