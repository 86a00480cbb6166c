"""Knows what a GradScaler has multiplied the loss by, and which gradients still carry that factor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from monitor.kernels import Kernels, Value


class LossScaling:
    def __init__(self, kernels: Kernels) -> None:
        #: The factor on the running backward pass, or on the last one.
        self.scale: Value = 1.0
        self._kernels = kernels
        self._announced: Value | None = None
        self._unscaled: set[int] = set()

    def announce(self, scale: Value) -> None:
        """A scaler has scaled some loss, which may turn out to be another model's."""
        self._announced = self._copy(scale)

    def start_backward(self) -> Value:
        """Returns the scale to go back to if the pass is not ours."""
        previous = self.scale
        if self._announced is not None:
            self.scale, self._announced = self._announced, None
        return previous

    def mark_unscaled(self, optimizer: Optimizer) -> None:
        self._unscaled.add(id(optimizer))

    def mark_scaled(self) -> None:
        self._unscaled.clear()

    def is_scaled(self, optimizer: Optimizer) -> bool:
        return id(optimizer) not in self._unscaled and not (isinstance(self.scale, float) and self.scale == 1)

    def on_gradients_of(self, optimizer: Optimizer | None) -> Value:
        return 1.0 if id(optimizer) in self._unscaled else self.scale

    @contextmanager
    def replaced(self, scale: Value) -> Iterator[None]:
        previous, self.scale = self.scale, self._copy(scale)
        try:
            yield
        finally:
            self.scale = previous

    def _copy(self, scale: Value) -> Value:
        return self._kernels.value(scale) if isinstance(scale, Tensor) else scale

    def end_step(self) -> None:
        self.scale = 1.0
        self._unscaled.clear()
