"""Models, loops and the oracle of the MindSpore tests."""

from collections import defaultdict

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from tests.oracle import Oracle


def data(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or (5, 6)).astype(np.float32)


def to_numpy(tensor):
    wide = tensor.float() if tensor.dtype == ms.bfloat16 else tensor
    return wide.asnumpy().astype(np.float64).flatten()


def seeded(net):
    for seed, parameter in enumerate(net.trainable_params()):
        parameter.set_data(Tensor(0.4 * data(100 + seed, *parameter.shape), parameter.dtype))
    return net.set_train()


class Function(nn.Cell):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def construct(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Net(nn.Cell):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up = nn.Dense(6, 16)
        self.body = nn.SequentialCell(nn.LayerNorm((16,)), nn.Tanh(), nn.Dropout(p=dropout))
        self.down = nn.Dense(16, 3)

    def construct(self, x):
        hidden = self.up(x)
        return self.down(hidden + self.body(hidden))


def net(**options):
    return seeded(Net(**options))


def loss_of(model, step):
    return model(Tensor(data(step))).square().mean()


def gradients(model, optimizer, step, loss_of=loss_of):
    return ms.value_and_grad(lambda: loss_of(model, step), None, optimizer.parameters)()


def train(model, optimizer, steps=2, loss_of=loss_of):
    losses = []
    for step in range(steps):
        loss, grads = gradients(model, optimizer, step, loss_of)
        optimizer(grads)
        losses.append(float(loss))
    return losses


def bits(*cells):
    return [each.asnumpy().tobytes() for cell in cells for each in cell.get_parameters()]


def flatten(value, path=()):
    if isinstance(value, Tensor):
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, tuple | list) else []
    return [found for key, item in items for found in flatten(item, (*path, str(key)))]


class CellOracle(Oracle):
    """Copies every tensor of a model that no monitor is on, through MindSpore's own hooks and `asnumpy`."""

    def __init__(self, model, optimizer, state=()):
        self.model, self.optimizer, self.state = model, optimizer, state
        self.step, self.scale, self.values = 0, 1.0, defaultdict(list)
        self.names = {id(each): name for name, each in model.parameters_and_names()}
        model.register_forward_pre_hook(lambda cell, args: self._keep_all("input", "(root)", args, False))
        for name, cell in model.cells_and_names():
            cell.register_forward_hook(
                lambda cell, args, output, name=name: self._keep_all("activation", name or "(root)", output, True)
            )

    def keep(self, kind, name, tensor, scale=1.0):
        self.values[self.step, kind, name].append((to_numpy(tensor) if isinstance(tensor, Tensor) else tensor) / scale)

    def _keep_all(self, kind, name, value, gradients):
        for path, tensor in (found := flatten(value)):
            label = name if len(found) == 1 else f"{name}:{'.'.join(path)}"
            self.keep(kind, label, tensor)
            if gradients:
                tensor.register_hook(lambda grad, label=label: self._keep_gradient(kind, label, grad))

    def keep_gradients(self, grads, kind="grad", scale=1.0):
        for parameter, grad in zip(self.optimizer.parameters, grads, strict=True):
            self.keep(kind, self.names[id(parameter)], grad, scale)

    def take_step(self, grads):
        before = [to_numpy(each) for each in self.optimizer.parameters]
        self.optimizer(grads)
        for position, parameter in enumerate(self.optimizer.parameters):
            name = self.names[id(parameter)]
            self.keep("weight", name, parameter)
            self.keep("update", name, to_numpy(parameter) - before[position])
            for key in self.state:
                self.keep("state", f"{name}:{key}", getattr(self.optimizer, key)[position])
        self.step += 1

    def train(self, steps=2, loss_of=loss_of):
        for step in range(steps):
            grads = gradients(self.model, self.optimizer, step, loss_of)[1]
            self.keep_gradients(grads)
            self.take_step(grads)
        return self
