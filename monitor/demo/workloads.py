"""Small models of several kinds, each with data that it can learn, for planting faults in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from monitor.demo import gpt

Batch = tuple[Tensor, Tensor]
SHAPE = gpt.Shape(layers=3, width=48, heads=2, context=32, batch=8)
CLASSES = 10


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    #: Inputs and targets, from a seed.
    batches: Callable[[int], Iterator[Batch]]
    rate: float = 2e-3
    #: Names of a projection in the middle, of the activation after it, of a side branch and of the last layer.
    layer: str = ""
    activation: str = ""
    branch: str = ""
    head: str = ""
    #: The attention module and its projection of queries and keys, or the router.
    attention: tuple[str, str] = ("", "")
    router: str = ""


def text(seed: int) -> Iterator[Batch]:
    return ((batch[:, :-1], batch[:, 1:]) for batch in gpt.batches(SHAPE, seed))


def patterns(*shape: int, noise: float = 4.0) -> Callable[[int], Iterator[Batch]]:
    """Each class is a fixed pattern under noise."""

    def batches(seed: int) -> Iterator[Batch]:
        classes = torch.randn(CLASSES, *shape, generator=torch.Generator().manual_seed(0))
        generator = torch.Generator().manual_seed(seed + 1)
        while True:
            labels = torch.randint(CLASSES, (32,), generator=generator)
            yield (classes[labels] + noise * torch.randn(32, *shape, generator=generator)) / noise, labels

    return batches


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


def conv_net() -> nn.Module:
    stem = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(inplace=True))
    return nn.Sequential(stem, Residual(12), Residual(12), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(192, CLASSES))


class Perceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Dropout(0.1), nn.Linear(96, 96), nn.ReLU())
        self.shortcut = nn.Linear(64, 96)
        self.classifier = nn.Linear(96, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.body(x) + self.shortcut(x))


def deep_stack(layer: Callable[[], nn.Module], activation: type[nn.Module], depth: int, width: int) -> nn.Module:
    layers = [each for _ in range(depth) for each in (layer(), activation())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, CLASSES))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(gpt.VOCAB, 32)
        self.lstm = nn.LSTM(32, 64, num_layers=2, batch_first=True)
        self.decode = nn.Linear(64, gpt.VOCAB)

    def forward(self, ids: Tensor) -> Tensor:
        return self.decode(self.lstm(self.embed(ids))[0])


def encoder() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(16, 2, 64, 0.1, batch_first=True, norm_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(16, 16), *layers, nn.Flatten(), nn.Linear(128, CLASSES))


class Mixture(nn.Module):
    """Sends each token to its best experts. Its gradient gets a load-balancing term."""

    def __init__(self, width: int, out: int, experts: int, chosen: int) -> None:
        super().__init__()
        self.chosen, self.out = chosen, out
        self.switch = nn.Linear(width, experts)
        self.members = nn.ModuleList(nn.Sequential(nn.Linear(width, out), nn.GELU()) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        probabilities = self.switch(tokens).softmax(-1)
        weights, choices = probabilities.topk(self.chosen)
        output = tokens.new_zeros(len(tokens), self.out)
        for index, expert in enumerate(self.members):
            rows, places = (choices == index).nonzero(as_tuple=True)
            if len(rows):
                output = output.index_add(0, rows, expert(tokens[rows]) * weights[rows, places, None])
        if probabilities.requires_grad:
            load = F.one_hot(choices, len(self.members)).float().mean((0, 1))
            probabilities.register_hook(lambda gradient: gradient + 0.2 * len(load) * load / len(tokens))
        return output.unflatten(0, x.shape[:-1])


def mixture_gpt() -> nn.Module:
    model = gpt.GPT(SHAPE)
    for block in model.blocks:
        block.up = Mixture(SHAPE.width, 4 * SHAPE.width, experts=4, chosen=2)
    return model


def sparse_mixture() -> nn.Module:
    """With 32 tokens for 16 experts, some get none in most steps."""
    return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), Mixture(32, 32, 16, 1), nn.Linear(32, CLASSES))


_IMAGES, _VECTORS = patterns(3, 8, 8), patterns(64, noise=2.5)
WORKLOADS = {
    "gpt": Workload(
        partial(gpt.GPT, SHAPE), text, 2e-3, "blocks.1.up", "blocks.1.act", "blocks.1.attn", "head",
        ("blocks.1.attn", "blocks.1.attn.qkv.weight"),
    ),
    "conv_net": Workload(conv_net, _IMAGES, 2e-3, "1.conv2", "0.2", "2.norm2", "5"),
    "perceptron": Workload(Perceptron, _VECTORS, 2e-3, "body.3", "body.4", "shortcut", "classifier"),
    "lstm": Workload(Recurrent, text, 5e-3, head="decode"),
    "encoder": Workload(encoder, patterns(8, 16, noise=3), attention=("2.self_attn", "2.self_attn.in_proj_weight")),
    "mixture_gpt": Workload(mixture_gpt, text, router="blocks.1.up.switch"),
    "sparse_mixture": Workload(sparse_mixture, _VECTORS, router="2.switch"),
    "sigmoid_stack": Workload(partial(deep_stack, partial(nn.Linear, 64, 64), nn.Sigmoid, 10, 64), _VECTORS, layer="0"),
    "tanh_convolutions": Workload(
        partial(deep_stack, partial(nn.Conv2d, 3, 3, 3, padding=1), nn.Tanh, 24, 192), _IMAGES, 1e-4, layer="0"
    ),
}  # fmt: skip
