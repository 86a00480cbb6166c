"""Mistakes in a first script, which leave a model that runs and does not learn."""

import math

import pytest
import torch
from torch import nn

from monitor.demo import gpt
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


@pytest.mark.parametrize("preset", ["default", "light"])
@pytest.mark.parametrize("way", ["frozen", "bypassed"])
@pytest.mark.parametrize("pause", [10, 20])
def test_an_adapter_that_is_left_off_is_told_unless_it_comes_back_soon(record, way, pause, preset):
    def forward(self, x):
        return self.base(x) + (0 if is_off and way == "bypassed" else self.adapter(x))

    model, is_off = Function(forward, base=mlp().requires_grad_(False), adapter=nn.Linear(6, 3)), False
    recording = record(model, optimizer := sgd(model.adapter), preset=preset)
    for step in range(40):
        is_off = 15 <= step < 15 + pause
        model.adapter.requires_grad_(not (is_off and way == "frozen"))
        optimizer.zero_grad()
        model(data(step).requires_grad_()).square().mean().backward()
        optimizer.step()
    assert [(each.rule, each.since) for each in recording.run.alerts()] == [("no_gradient", 15)] * (pause > 15)


def test_a_model_that_rests_while_another_trains_is_left_alone(record):
    recording, critic = record(model := mlp(), optimizer := sgd(model, 0.01)), mlp(1)
    optimizers = optimizer, sgd(critic, 0.01)
    for step in range(30):
        model.requires_grad_(step < 5)
        for each in optimizers:
            each.zero_grad()
        (model(data(step)) + critic(data(step))).square().mean().backward()
        for each in optimizers:
            each.step()
    assert not recording.run.alerts()


def test_a_forgotten_backward_is_named(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    for step in range(16):
        model(data(step))
        optimizer.step()
    assert "Call loss.backward()" in recording.run.diagnose().advice


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_divergence_is_put_down_to_adams_moment_only_where_that_underflows(record, dtype):
    shape = gpt.Shape(layers=2, width=32, heads=2, context=16, batch=4)
    model, batches = gpt.build(shape)[0].to(dtype), gpt.batches(shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 if dtype == torch.float16 else 1, eps=1e-6)
    recording = record(model, optimizer)
    train(model, optimizer, 12, lambda model, _: gpt.loss_of(model, next(batches)))
    verdict = recording.run.diagnose()
    assert verdict.rule == "divergence"
    assert ("underflowed" in verdict.message) == ("float32" in verdict.advice) == (dtype == torch.float16)


def test_a_norm_that_overflows_float16_is_not_taken_for_zero_grad(record):
    recording = record(model := nn.Linear(64, 1, bias=False).half(), optimizer := sgd(model))
    model(torch.full((1, 64), 2e4).half()).float().sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1).isinf() and not model.weight.grad.any()
    optimizer.step()
    assert "discarded_gradient" not in [each.rule for each in recording.run.alerts()]
