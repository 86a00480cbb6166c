"""Scripts guard themselves against NaN: they exit, drop the batch or skip the update. Its cause is still named."""

import math
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

from tests.harness import Function, data, mlp, sgd, train


def with_two_heads():
    """Its last output is sound when the other head fails."""

    def forward(self, x):
        hidden = self.body(x)
        return self.boxes(hidden), self.classes(hidden)

    return Function(forward, body=nn.Linear(6, 8), boxes=nn.Linear(8, 4), classes=nn.Linear(8, 3))


def guarded_training(record, guard, bad_batches=(), micro_batches=1, bad_value=None):
    """With `bad_value`, a bias gets it before the last micro-batch of the 21st turn."""
    model = with_two_heads()
    recording = record(model, optimizer := sgd(model, 1e-3))
    with suppress(FloatingPointError):
        for turn in range(30):
            for part in range(micro_batches):
                if bad_value and (turn, part) == (20, micro_batches - 1):
                    model.boxes.bias.data[0] = bad_value
                outputs = model(data(turn) * (math.nan if turn in bad_batches else 1))
                loss = sum(each.square().mean() for each in outputs)
                if is_finite := loss.isfinite():
                    loss.backward()
                elif guard == "raises":
                    raise FloatingPointError
            if is_finite or guard == "steps":
                optimizer.step()
                optimizer.zero_grad()
    return recording.run


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("guard", "micro_batches"), [("raises", 1), ("raises", 2), ("continues", 1), ("steps", 1)])
def test_a_script_that_checks_its_loss_before_backward_is_told_what_ruined_it(record, guard, micro_batches, value):
    verdict = guarded_training(record, guard, (), micro_batches, value).diagnose()
    assert (verdict.rule, verdict.severity, verdict.step, verdict.name) == ("nonfinite", "error", 20, "boxes")
    assert "from its bias" in verdict.message or (guard, value) == ("steps", math.inf)


@pytest.mark.parametrize("guard", ["continues", "steps"])
@pytest.mark.parametrize("bad_batches", [(0,), (5,), (5, 6), (5, 7)])
def test_dropped_batches_are_a_warning_and_do_not_make_nan_the_usual(record, guard, bad_batches):
    *dropped, fatal = guarded_training(record, guard, bad_batches, bad_value=math.nan).alerts()[
        : 1 + bool(bad_batches[0])
    ]
    assert [(each.severity, each.step, each.kind) for each in dropped] == [("warning", 5, "input")] * bool(
        bad_batches[0]
    )
    assert (fatal.severity, fatal.name) == ("error", "boxes")


@pytest.mark.parametrize(("filling", "steps"), [(math.nan, 5), (-math.inf, 5), (-math.inf, 0)])
def test_a_masked_output_is_no_fault_in_a_last_pass_without_backward(record, filling, steps):
    model = nn.Sequential(mlp(), Function(lambda _, x: x.masked_fill(torch.arange(len(x))[:, None] == 0, filling)))
    recording = record(model, optimizer := sgd(model, 1e-3))
    train(model, optimizer, steps, lambda model, step: model(data(step))[1:].square().mean())
    model(data(5))
    assert recording.run.alerts() == []


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_module_is_named_at_which_anomaly_detection_stops_backward(record, micro_batches):
    is_faulty = False
    model = nn.Sequential(nn.Linear(6, 6), Function(lambda _, x: x + (x * 0 + (not is_faulty)).sqrt()), mlp())
    recording = record(model, optimizer := sgd(model, 1e-3))
    with (
        pytest.raises(RuntimeError, match="returned nan"),
        pytest.warns(UserWarning),
        torch.autograd.set_detect_anomaly(True),
    ):
        for step in range(5):
            for part in range(micro_batches):
                is_faulty = (step, part) == (3, micro_batches - 1)
                model(data(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    verdict = recording.run.diagnose()
    assert (verdict.step, verdict.kind, verdict.name) == (
        3,
        "activation_grad",
        "1",
    ) and "MulBackward0" in verdict.message


@pytest.mark.parametrize(("skips", "words"), [(range(30, 90), None), (range(30, 90, 2), "keeps dropping batches")])
def test_skipped_updates_are_no_spike_of_the_loss_and_are_told_if_they_recur(record, skips, words):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    for turn in range(90):
        model(data(turn)).square().mean().backward()
        if turn not in skips:
            optimizer.step()
        optimizer.zero_grad()
    assert [words in each.message for each in recording.run.alerts()] == [True] * bool(words)


def test_padding_with_nan_in_some_batches_is_no_dropped_batch(record):
    is_padded = False
    pad = Function(lambda _, x: torch.cat([x, torch.full_like(x[:1], math.nan if is_padded else 0)]))
    recording = record(model := nn.Sequential(mlp(), pad), optimizer := sgd(model, 1e-3))
    for step in range(9):
        is_padded = step % 3 == 2
        model(data(step))[:-1].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    model(data(9))
    assert recording.run.alerts() == []


def train_with_a_nan_batch_under_a_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(data(step) * (math.nan if step == 3 else 1)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def test_a_nan_in_the_batch_is_named_though_the_loss_is_finite_and_a_scaler_skips_it(record):
    model = torch.nn.Sequential(torch.nn.Linear(6, 3), Function(lambda _, x: x.nan_to_num()))
    recording = record(model, optimizer := sgd(model))
    train_with_a_nan_batch_under_a_scaler(model, optimizer)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.kind) == ("nonfinite", 3, "input")


@pytest.mark.parametrize("first", [torch.clone, nn.Flatten(), nn.Dropout(0.1)])
def test_a_nan_that_the_model_fills_in_is_not_blamed_for_an_overflow(record, first):
    model = Function(lambda self, x: self.layer(self.first(x).nan_to_num()), layer=nn.Linear(6, 3))
    model.first = first
    recording, scaler = record(model, optimizer := sgd(model)), torch.amp.GradScaler("cpu")
    for step in range(5):
        optimizer.zero_grad()
        output = model(data(step) * (math.nan if step == 3 else 1))
        output.register_hook(lambda gradient, step=step: gradient * (math.inf if step == 3 else 1))
        scaler.scale(output.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert recording.scalar("overview/skipped")[3] == 1 and not recording.run.alerts()


def test_a_nan_in_the_batch_that_meets_a_weight_of_the_model_itself_is_named(record):
    model = Function(lambda self, x: self.head(self.squash(x @ self.own).nan_to_num()), squash=nn.Tanh(), head=mlp())
    model.own = nn.Parameter(torch.eye(6))
    recording = record(model, optimizer := sgd(model))
    train_with_a_nan_batch_under_a_scaler(model, optimizer)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.kind) == ("nonfinite", 3, "input")


def test_naming_a_nan_that_crosses_frozen_layers_takes_work_in_step_with_the_layers(record):
    def calls_in_the_writer_thread(count):
        frozen, trained = (nn.Sequential(*(nn.Linear(6, 6) for _ in range(count))) for _ in range(2))
        model = nn.Sequential(frozen.requires_grad_(False), trained, Function(lambda _, x: x.nan_to_num()))
        calls = []
        threading.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            recording = record(model, optimizer := sgd(trained))
            train_with_a_nan_batch_under_a_scaler(model, optimizer)
            assert [(each.rule, each.step, each.kind) for each in recording.run.alerts()] == [("nonfinite", 3, "input")]
        finally:
            threading.setprofile(None)
        return len(calls)

    calls_in_the_writer_thread(1)  # the first run imports what the thread needs
    assert calls_in_the_writer_thread(400) < 11 * calls_in_the_writer_thread(40)
