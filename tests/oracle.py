"""What the monitor should record, worked out in float64 NumPy with none of its code."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch

TOLERANCE = 1e-5


def to_numpy(tensor):
    return tensor.detach().to("cpu", torch.float64).numpy().flatten()


def statistics(values, eps=1e-8):
    values = to_numpy(values) if isinstance(values, torch.Tensor) else values
    finite = values[np.isfinite(values)]
    expected = {
        "count": values.size,
        "nans": np.isnan(values).sum(),
        "infs": np.isinf(values).sum(),
        "zeros": (np.abs(values) < eps).mean() if values.size else math.nan,
    }
    if not finite.size:
        return expected | dict.fromkeys(["min", "max", "mean", "std", "rms"], math.nan) | {"norm": 0.0}
    # A power of two changes no digit, and keeps the squares of extreme float64 values in range.
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)
    scaled = finite / unit
    return expected | {
        "min": finite.min(),
        "max": finite.max(),
        "mean": float(scaled.mean()) * unit,
        "std": float((scaled - scaled[0]).std()) * unit,
        "norm": float(np.linalg.norm(scaled)) * unit,
        "rms": math.sqrt(np.square(scaled).mean()) * unit,
    }


def assert_row(row, values, label="", eps=1e-8):
    expected = statistics(values, eps)
    for name, value in expected.items():
        if name in ("count", "nans", "infs"):
            assert row[name] == value, (label, name)
        else:
            slack = TOLERANCE * expected["rms"] if name == "mean" and not math.isnan(value) else 0
            assert row[name] == pytest.approx(value, rel=TOLERANCE, abs=slack, nan_ok=True), (label, name)


def flatten(value, path=()):
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, tuple | list) else []
    return [found for key, item in items for found in flatten(item, (*path, str(key)))]


class Oracle:
    """Keeps a full copy of every tensor of a model that no monitor is on."""

    def __init__(self, model, optimizer, inputs=False):
        self.model, self.optimizer = model, optimizer
        self.step = 0
        self.scale = 1.0
        self.is_on = True
        self.values = defaultdict(list)
        for name, module in model.named_modules():
            module.register_forward_hook(self._output_hook(name or "(root)"))
            if inputs or module is model:
                module.register_forward_pre_hook(self._input_hook(name or "(root)", inputs), with_kwargs=True)

    def keep(self, kind, name, tensor, scale=1.0):
        self.values[self.step, kind, name].append(to_numpy(tensor) / scale)

    def _keep_all(self, kind, name, value, gradients):
        found = flatten(value) if self.is_on else []
        for path, tensor in found:
            label = name if len(found) == 1 else f"{name}:{'.'.join(path)}"
            self.keep(kind, label, tensor)
            if gradients and tensor.requires_grad:
                tensor.register_hook(lambda grad, label=label: self._keep_gradient(kind, label, grad))

    def _keep_gradient(self, kind, label, grad):
        if grad is not None:
            self.keep(f"{kind}_grad", label, grad, self.scale)

    def _output_hook(self, name):
        def hook(module, args, output):
            self._keep_all("activation", name, output, gradients=True)
            # The copy takes any in-place operation that follows, so the plain tensor hook above is right.
            return output.clone() if isinstance(output, torch.Tensor) and output._is_view() else None

        return hook

    def _input_hook(self, name, gradients):
        return lambda module, args, kwargs: self._keep_all("input", name, dict(enumerate(args)) | kwargs, gradients)

    def keep_gradients(self, kind="grad", scale=1.0):
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                self.keep(kind, name, parameter.grad, scale)

    def take_step(self, step=None):
        before = {name: parameter.detach().double().clone() for name, parameter in self.model.named_parameters()}
        (step or self.optimizer.step)()
        for name, parameter in self.model.named_parameters():
            self.keep("weight", name, parameter)
            if parameter.requires_grad:
                self.keep("update", name, parameter.double() - before[name])
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if key != "step" and isinstance(value, torch.Tensor):
                    self.keep("state", f"{name}:{key}", value)
        self.step += 1

    def train(self, steps, loss_of):
        for step in range(steps):
            self.optimizer.zero_grad()
            loss_of(self.model, step).backward()
            self.keep_gradients()
            self.take_step()
        return self

    def norm(self, step, kind):
        parts = [part for key, parts in self.values.items() if key[:2] == (step, kind) for part in parts]
        return np.linalg.norm(np.concatenate(parts))

    def assert_matches(self, rows, kinds=None):
        """The same keys, no more and no fewer, and the same values."""
        expected = {key: parts for key, parts in self.values.items() if kinds is None or key[1] in kinds}
        assert expected
        assert {key for key in rows if kinds is None or key[1] in kinds} == set(expected)
        for key, parts in expected.items():
            assert_row(rows[key], np.concatenate(parts), key)
