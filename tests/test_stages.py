"""Training in stages: optimizers that start late or take over from each other, and heads that are replaced."""

import pytest
import torch
from torch import nn

from monitor.cli.main import main
from tests.harness import data, mlp, sgd, train
from tests.oracle import assert_row


@pytest.mark.parametrize("is_listed_first", [True, False])
@pytest.mark.parametrize("parts", [("", ""), ("2", ""), ("", "2")], ids=["same", "more", "fewer"])
def test_a_later_stages_optimizer_takes_over(record, parts, is_listed_first):
    model, norms = mlp(), {}
    stages = [torch.optim.Adam(model.get_submodule(part).parameters()) for part in parts]
    recording = record(model, stages[:: -1 if is_listed_first else 1])
    for step in range(36):
        optimizer = stages[step // 12 % 2]
        trained = optimizer.param_groups[0]["params"]
        for parameter in model.parameters():
            parameter.requires_grad_(any(parameter is each for each in trained))
        model.zero_grad()
        model(data(step, 64, 6)).square().mean().backward()
        norms[step] = torch.nn.utils.clip_grad_norm_(trained, 1e-3).item()
        before = model[2].bias.detach().double()
        optimizer.step()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms, rel=1e-5)
    assert recording.steps("update", name="2.bias") == list(range(36))
    assert_row(recording.rows("update")[35, "update", "2.bias"], model[2].bias.double() - before)
    assert_row(recording.rows("state")[35, "state", "2.bias:exp_avg"], optimizer.state[model[2].bias]["exp_avg"])
    assert recording.run.alerts() == []


def test_two_optimizers_of_the_same_parameters_that_always_take_turns_make_one_step(record):
    recording = record(model := mlp(), optimizers := [sgd(model, 1e-3, maximize=True), sgd(model, 1e-2)])
    for _ in range(15):
        for optimizer in optimizers:
            train(model, optimizer, 1)
    assert recording.steps("grad") == list(range(15))


@pytest.mark.parametrize(("starts_at", "alerts"), [(30, []), (99, [("not_optimized", "note", "actor.0.weight")])])
def test_an_optimizer_that_waits_is_not_said_to_have_no_gradients(record, starts_at, alerts):
    models = {"actor": mlp(), "critic": mlp(1)}
    recording = record(models, optimizers := [sgd(each, 1e-3) for each in models.values()])
    for step in range(60):
        for model in models.values():
            model.zero_grad()
        sum(model(data(step, 64, 6)).square().mean() for model in models.values()).backward()
        for optimizer in optimizers[step < starts_at :]:
            optimizer.step()
    assert [(each.rule, each.severity, each.name) for each in recording.run.alerts()] == alerts


def test_a_new_head_has_no_stale_moment_of_the_old_ones(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()))
    for _ in range(3):
        train(model, optimizer, 20, lambda model, step: (model(data(step, 64, 6)) - 1).square().mean())
        model[2] = nn.Linear(16, 3)
        optimizer.add_param_group({"params": model[2].parameters()})
    assert recording.run.alerts() == []


def test_diagnose_says_that_no_step_has_finished_if_another_optimizer_stepped(record, capsys):
    recording = record(model := mlp(), _unused := sgd(model))
    train(model, sgd(model))
    assert main(["diagnose", str(recording.run.path)]) == 0
    assert "no finished step" in capsys.readouterr().out
