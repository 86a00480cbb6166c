"""The reference workloads, ported to MindSpore. Run as a module, it is an arm of their benchmark."""

import sys
from collections.abc import Iterator

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from benchmarks import arm
from monitor.demo import gpt
from monitor.demo.gpt import VOCAB, Shape

SHAPES = gpt.SHAPES


class Attention(nn.Cell):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.qkv = nn.Dense(shape.width, 3 * shape.width)
        self.out = nn.Dense(shape.width, shape.width)
        self.mask = Tensor(np.triu(np.full((shape.context, shape.context), -1e9, np.float32), 1))

    def construct(self, x: Tensor) -> Tensor:
        q, k, v = ops.unstack(self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4))
        scores = ops.bmm(q * q.shape[-1] ** -0.5, k.swapaxes(-1, -2)) + self.mask
        return self.out(ops.bmm(ops.softmax(scores), v).swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm((shape.width,))
        self.attn = Attention(shape)
        self.mlp_norm = nn.LayerNorm((shape.width,))
        self.up = nn.Dense(shape.width, 4 * shape.width)
        self.act = nn.GELU()
        self.down = nn.Dense(4 * shape.width, shape.width)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.down(self.act(self.up(self.mlp_norm(x))))


class GPT(nn.Cell):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.SequentialCell([Block(shape) for _ in range(shape.layers)])
        self.norm = nn.LayerNorm((shape.width,))
        self.head = nn.Dense(shape.width, VOCAB, has_bias=False)

    def construct(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(ops.arange(ids.shape[1])))))


def batches(shape: Shape) -> Iterator[np.ndarray]:
    return (batch.numpy().astype(np.int32) for batch in gpt.batches(shape))


def build(shape: Shape) -> tuple[GPT, nn.Adam]:
    ms.set_seed(0)
    model = GPT(shape).set_train()
    return model, nn.Adam(model.trainable_params(), 1e-3, beta2=0.95)


def train_step(model: GPT, optimizer: nn.Adam, batch: np.ndarray) -> None:
    def loss_of() -> Tensor:
        return ops.cross_entropy(model(Tensor(batch[:, :-1])).reshape(-1, VOCAB), Tensor(batch[:, 1:].flatten()))

    optimizer(ms.value_and_grad(loss_of, None, optimizer.parameters)()[1])
    model.head.weight.asnumpy()  # or the queued operators would run in another arm's turn


if __name__ == "__main__":
    arm.serve(*sys.argv[1:], models="benchmarks.mindspore_gpt")
