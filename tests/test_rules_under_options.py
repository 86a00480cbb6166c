"""What holds under the default config also holds with fewer modules, fewer steps, several models or a reload."""

import math
import threading

import pytest
import torch
from torch import nn

from monitor.config import load_config
from monitor.recording import Writer
from tests.harness import Function, data, mlp, sgd, train


def two_heads():
    return Function(lambda self, x, head: self.heads[head](x), heads=nn.ModuleList([mlp(), mlp(1)]))


def test_a_part_that_has_come_back_before_may_rest_for_long(record):
    recording = record(model := two_heads(), optimizer := sgd(model, 1e-3), preset="light")

    def loss_of(model, step):
        return sum(model(data(step), head).square().mean() for head in range(1 + (step != 10 and step < 20)))

    train(model, optimizer, 45, loss_of)
    assert recording.run.alerts() == []


def test_a_head_that_is_left_between_two_measurements_was_not_cut_off(record):
    recording = record(model := two_heads(), optimizer := sgd(model, 1e-3), activations={"every": 50})
    train(model, optimizer, 45, lambda model, step: model(data(step), int(step > 20)).square().mean())
    assert recording.run.alerts() == []


@pytest.mark.parametrize(
    ("config", "edit", "found_at"),
    [({"activations": {"every": 2}}, {}, 58), ({}, {"activations": False}, 44), ({"preset": "light"}, {}, 44)],
)
def test_a_cut_is_found_with_few_activations_and_after_a_batch_of_no_weight(record, config, edit, found_at):
    def forward(self, x, is_cut):
        return self.head(self.body(x).detach() if is_cut else self.body(x))

    model = Function(forward, body=nn.Linear(6, 6), head=mlp())
    recording = record(model, optimizer := sgd(model, 1e-3), **config)
    train(model, optimizer, 20, lambda model, step: model(data(step), False).square().mean() * (step != 10))
    recording.mon._change_config(load_config(recording.mon.config, **edit))
    train(model, optimizer, 40, lambda model, step: model(data(step), step >= 10).square().mean())
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("no_gradient", found_at)]


@pytest.mark.parametrize("steps_before", [40, 41])
def test_a_reload_does_not_judge_one_task_by_anothers_loss(record, steps_before):
    recording = record(model := two_heads(), optimizer := sgd(model, 1e-4))

    def loss_of(model, step):
        return model(data(step), task := recording.mon.step % 2).square().mean() + 5 * task

    train(model, optimizer, steps_before, loss_of)
    recording.mon._change_config(load_config(recording.mon.config, write_every=7))
    train(model, optimizer, 40, loss_of)
    assert recording.run.alerts() == []


def test_a_replay_misses_no_gradient_that_was_only_not_stored(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), exclude=["*.bias"])
    train(model, optimizer, 25)
    assert recording.run.replay() == []


def test_a_detached_parameter_of_one_of_several_models_is_found(record):
    model = Function(lambda self, x: self.fc(x + self.shift.detach()), fc=mlp())
    model.shift = nn.Parameter(torch.zeros(6))
    recording = record({"generator": model}, optimizer := sgd(model, 1e-3))
    train(model, optimizer, 20)
    assert [(each.rule, each.name) for each in recording.run.alerts()] == [("no_gradient", "generator.shift")]


def test_a_nan_from_a_module_that_is_left_out_is_not_put_down_to_its_parent_alone(record):
    model = nn.Sequential(nn.Linear(6, 6), Function(lambda _, x: x * math.nan), nn.Linear(6, 1))
    recording = record(model, optimizer := sgd(model), exclude=["1"])
    train(model, optimizer, 1)
    assert "leaves out" in recording.run.diagnose().message


def test_a_colon_in_a_name_is_pointed_out(record, said):
    record({"en:de": (model := mlp())}, sgd(model))
    assert ["has a colon" in each for each in said()] == [True]


@pytest.mark.parametrize("edit", [{"exclude": ["2"]}, {"stats": ["max"]}])
def test_a_divergence_soon_after_a_reload_is_found(record, edit):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 30)
    recording.mon._change_config(load_config(recording.mon.config, **edit))
    train(model, optimizer, 20, lambda model, step: model(data(step)).square().mean() + 100 * (step > 5))
    assert "divergence" in [each.rule for each in recording.run.alerts()]


def test_a_reload_that_lifts_max_overhead_is_not_undone_by_the_steps_in_the_queue(record, monkeypatch):
    is_reloaded, take = threading.Event(), Writer._take
    monkeypatch.setattr(Writer, "_take", lambda *args: is_reloaded.wait() and take(*args))
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), max_overhead=0.001, alerts=False)
    train(model, optimizer, 40)
    recording.mon._change_config(load_config(recording.mon.config, max_overhead=None))
    is_reloaded.set()
    recording.mon.flush()
    train(model, optimizer, 5)
    assert recording.steps("activation")[-5:] == list(range(40, 45))
