"""A small MindSpore model under the monitor. Needs `pip install ".[mindspore]"`."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from monitor import TrainerMon

ms.set_seed(0)
model = nn.SequentialCell(nn.Dense(8, 64), nn.LayerNorm((64,)), nn.GELU(), nn.Dense(64, 1)).set_train()
optimizer = nn.Adam(model.trainable_params(), learning_rate=3e-3)
differentiate = ms.value_and_grad(lambda x, y: ops.mse_loss(model(x), y), None, optimizer.parameters)
random = np.random.default_rng(0)

with TrainerMon(output_dir="runs/mindspore").monitor(model, optimizer):
    for _ in range(40):
        x = ms.Tensor(random.standard_normal((64, 8)), ms.float32)
        loss, gradients = differentiate(x, x.sum(1, keepdims=True))
        optimizer(ops.clip_by_global_norm(gradients, 1.0))
