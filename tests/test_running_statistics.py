"""The running statistics of batch norms."""

import json

import pytest
import torch
from torch import nn

from monitor.cli.main import main
from tests.harness import data, needs_torchscript, sgd, train
from tests.oracle import assert_row


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


@pytest.mark.parametrize("config", [{"preset": "full"}, {"weights": {"running": True}, "alerts": False}])
def test_they_are_written_on_request_under_their_own_names(record, said, config):
    models = {
        "whole": nn.BatchNorm1d(6),
        "parts": nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.BatchNorm1d(4, track_running_stats=False)),
        "unused": nn.LazyBatchNorm1d(affine=False),
    }
    recording = record(models, optimizer := sgd(whole := nn.ModuleDict(models)), **config)
    train(whole, optimizer, 1, lambda model, step: model.parts(model.whole(data(0))).square().mean())
    models["whole"].running_var = torch.full((6,), 7.0)
    train(whole, optimizer, 1, lambda model, step: model.parts(model.whole(data(1))).square().mean())
    rows = recording.rows("running", steps=1)
    expected = {name: each for name, each in whole.named_buffers() if "running" in name and "unused" not in name}
    assert [name for _, _, name in rows] == list(expected)
    for name, values in expected.items():
        assert_row(rows[1, "running", name], values)
    assert said() == []


@pytest.mark.parametrize("builds_graph", [True, False])
def test_a_skipped_batch_that_leaves_nan_in_them_is_the_verdict(record, builds_graph):
    recording = record(model := normed(), optimizer := sgd(model))

    def loss_of(model, step):
        with torch.set_grad_enabled(builds_graph):
            model(data(step) / (step != 5) * 0)
        return model(data(step)).square().mean()

    losses = train(model, optimizer, 9, loss_of)
    assert torch.tensor(losses).isfinite().all() and model.eval()(data(0)).isnan().all()
    for (alert,) in (recording.run.alerts(), recording.run.replay()):
        assert (alert.rule, alert.name, alert.step, alert.last_step) == ("nonfinite", "1.running_mean", 5, 8)
        assert ("the batch holds NaN" in str(alert.evidence)) == builds_graph
    assert recording.rows("running") == {}


def test_a_nan_that_is_overwritten_before_the_next_step_is_no_fault(record):
    recording = record(model := normed(), optimizer := sgd(model))
    train(
        model,
        optimizer,
        6,
        lambda model, step: (model[1].running_var.fill_(1 if step % 2 else torch.nan), model(data(step)))[1].mean(),
    )
    assert recording.run.alerts() == []


def test_they_are_an_effect_of_a_nan_that_a_scaler_skips(record):
    recording, scaler = record(model := normed(), optimizer := sgd(model)), torch.amp.GradScaler("cpu", 4.0)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(model(data(step) / (step != 3)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [(each.kind, each.step) for each in recording.run.alerts()] == [("input", 3), ("running", 4)]
    assert recording.run.diagnose().kind == "input"


def test_compare_finds_runs_that_differ_in_nothing_else(record, capsys):
    folders = []
    for momentum in (0.1, 0.2):
        (model := normed())[1].momentum = momentum
        recording = record(model, optimizer := sgd(model), weights={"running": True})
        train(model, optimizer)
        folders.append(str(recording.run.path))
    assert main(["compare", *folders, "--exact", "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["first_difference"]
    assert (first["step"], first["module"], "running_mean" in first["message"]) == (0, "1", True)


def test_running_statistics_that_are_deleted_are_passed_over(record):
    recording = record(model := nn.Sequential(nn.BatchNorm1d(6)), optimizer := sgd(model), weights={"running": True})
    train(model, optimizer, 1)
    del model[0].running_mean, model[0].running_var
    model[0].running_mean = model[0].running_var = None
    train(model, optimizer, 1)
    assert recording.steps("running") == [0]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("config", [{"preset": "full"}, {"weights": {"running": True}}])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_those_of_torchscript_are_read_too(record, config, how):
    model = torch.jit.script(normed()) if how == "script" else torch.jit.trace(normed(), data(0), check_trace=False)
    recording = record(model, optimizer := sgd(model), **config)
    train(model, optimizer, 1)
    rows = recording.rows("running", steps=0)
    assert_row(rows[0, "running", "1.running_var"], model.state_dict()["1.running_var"])
