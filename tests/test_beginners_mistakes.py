"""Mistakes in a first script, which leave a model that runs and does not learn."""

import math

import pytest
import torch
from torch import nn

from tests.harness import Function, data, mlp, sgd, train


@pytest.mark.parametrize(
    ("container", "name"),
    [(lambda layer: [None, (layer, torch.relu)], "hidden.1.0.weight"), (lambda layer: {"a": layer}, "hidden.a.weight")],
)
@pytest.mark.parametrize(
    "use", ["forgotten", "as a teacher", "frozen after training", "in eval mode", "with another optimizer"]
)
def test_a_layer_in_a_plain_container_is_named_if_nothing_trains_it(record, container, name, use):
    def forward(self, x):
        with torch.set_grad_enabled(use != "as a teacher"):
            x = layer(x)
        return self.head(x)

    layer = nn.Linear(6, 6).train(use != "in eval mode")
    if use == "frozen after training":
        layer(data(0)).sum().backward()
        layer.requires_grad_(False)
    model = nn.Sequential(Function(forward, hidden=container(layer), head=mlp(), words=["a", "b"]))
    _other = sgd(layer) if use == "with another optimizer" else None
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    found = [(each.rule, each.step, each.name, "nn.ModuleList" in each.advice) for each in recording.run.alerts()]
    assert found == [("not_optimized", 0, f"0.{name}", True)] * (use == "forgotten")


@pytest.mark.parametrize(
    ("loss_of", "is_found"),
    [
        (lambda output: (output.round() - 0.5).square().mean(), True),
        (lambda output: output[:, :1].softmax(1).mean(), True),
        (lambda output: (output - 100).relu().mean(), False),
        (lambda output: -(100 * output).clamp(max=-1).mean(), False),
    ],
    ids=["round", "softmax of one", "a hinge that is met", "one that comes to rest at 1"],
)
@pytest.mark.parametrize("preset", ["default", "light"])
def test_a_loss_without_a_slope_is_named(record, loss_of, is_found, preset):
    recording = record(model := mlp(), optimizer := sgd(model), preset=preset)
    train(model, optimizer, 40, lambda model, step: loss_of(model(data(step))))
    found = [(each.rule, each.step, each.since, "output of 2" in each.message) for each in recording.run.alerts()]
    assert found == [("no_gradient", 14, 0, preset == "default")] * is_found


def test_a_nan_in_an_embeddings_unused_rows_is_not_put_down_to_the_optimizer_alone(record):
    model = nn.Sequential(nn.Embedding(8, 6), mlp())
    model[0].weight.data[6:] = math.nan
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: model(torch.arange(6)).square().mean())
    verdict = recording.run.diagnose()
    assert verdict.name == "0.weight" and "were not read" in verdict.message and "checkpoint" in verdict.advice


def test_a_block_in_a_plain_list_is_named_though_it_shares_an_activation(record):
    blocks = [nn.Sequential(nn.Linear(6, 6), act := nn.Tanh())]
    model = Function(lambda self, x: self.head(self.blocks[0](x)), act=act, blocks=blocks, head=mlp())
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 3)
    assert recording.run.diagnose().name == "blocks.0.0.weight"
