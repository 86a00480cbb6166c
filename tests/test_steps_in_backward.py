"""Each parameter has an optimizer of its own, which steps from that parameter's hook."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

from tests.harness import Function, assert_same_weights, build, data, mlp
from tests.oracle import Oracle


def step_in_backward(model, set_to_none=True):
    optimizers = {each: torch.optim.AdamW([each], lr=1e-3) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad(set_to_none)

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    return optimizers


def train(model, steps, loss_of=lambda model, step: model(data(step)).square().mean()):
    losses = []
    for step in range(steps):
        (loss := loss_of(model, step)).backward()
        losses.append(loss.item())
    return dict(enumerate(losses))


def by_torch(model):
    _apply_optimizer_in_backward(torch.optim.AdamW, model.parameters(), {"lr": 1e-3})
    return [each._in_backward_optimizers[0] for each in model.parameters()]


def by_hugging_face(model):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    return LayerWiseDummyOptimizer(step_in_backward(model))


@pytest.mark.parametrize(
    "install", [step_in_backward, lambda model: step_in_backward(model, False), by_torch, by_hugging_face]
)
def test_all_is_recorded_as_with_one_optimizer_after_backward(record, said, install):
    twin, optimizer, loss_of = build("gpt")
    oracle = Oracle(twin, optimizer).train(4, loss_of)
    model = build("gpt")[0]
    recording = record(model, _optimizers := install(model), weights={"sample": 10**9})
    losses = train(model, 4, loss_of)

    assert_same_weights(model, twin)
    oracle.assert_matches(recording.rows())
    assert recording.scalar("overview/loss") == pytest.approx(losses)
    assert recording.scalar("overview/grad_norm")[3] == pytest.approx(oracle.norm(3, "grad"))
    assert recording.scalar("overview/lr/1") == dict.fromkeys(range(4), 1e-3)
    phases = [recording.scalar(f"overview/{name}_seconds")[2] for name in ("data_wait", "forward", "backward")]
    phases.append(recording.scalar("overview/optimizer_seconds")[2])
    assert sum(phases) == pytest.approx(recording.scalar("overview/step_seconds")[2])
    assert said() == []


def test_a_parameter_that_is_never_used_leaves_each_loss_in_its_step(record):
    model = Function(lambda self, x: self.used(x), used=mlp(), spare=nn.Linear(2, 2))
    recording = record(model, _optimizers := step_in_backward(model))
    assert train(model, 4) == pytest.approx(recording.scalar("overview/loss"))
    assert recording.steps("activation_grad") == recording.steps("grad") == [0, 1, 2, 3]


def test_a_nan_in_backward_is_placed(record):
    root = Function(lambda self, x: (x * self.factor).abs().sqrt(), factor=1.0)
    model = nn.Sequential(mlp(), root, nn.Linear(3, 3))
    recording = record(model, _optimizers := step_in_backward(model))
    train(model, 3)
    root.factor = 0.0
    assert math.isfinite(train(model, 1)[0])
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", 3, "1")


def test_the_work_of_a_step_grows_no_faster_than_the_optimizers(record):
    def lines_in_a_step(count):
        model = nn.ParameterList([torch.ones(2) for _ in range(count + 1)])
        record(model, _optimizers := step_in_backward(model))
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        train(model, 2, loss_of := lambda model, step: sum(each.sum() for each in list(model)[:-1]))
        sys.settrace(trace)
        try:
            train(model, 1, loss_of)
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_in_a_step(1100) < 11 * lines_in_a_step(100)


@pytest.mark.parametrize(
    ("clear", "is_stale"),
    [
        (lambda parameter: None, True),
        (lambda parameter: parameter.grad.zero_() if parameter.dim() == 2 else None, True),
        (lambda parameter: parameter.grad.data.zero_(), False),
    ],
)
def test_a_hook_that_never_clears_its_gradient_is_named(record, clear, is_stale):
    def step(parameter):
        optimizers[parameter].step()
        clear(parameter)

    model = mlp()
    optimizers = {each: torch.optim.AdamW([each]) for each in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    recording = record(model, optimizers)
    train(model, 4)
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("stale_gradient", 1)] * is_stale
