import math

import numpy as np
import pytest
import torch

from monitor import TrainerMon, open_run
from tests.harness import data, events_in, mlp, sgd, train, wait_for
from tests.oracle import assert_row


@pytest.mark.parametrize("config", [{}, {"preset": "light", "every": 2}])
@pytest.mark.parametrize("place", ["before_forward", "before_backward", "before_step", "after_step"])
def test_a_logged_value_lands_on_the_step_of_its_loop_iteration(record, place, config):
    recording = record(model := mlp(), optimizer := sgd(model), **config)

    def log(here, step):
        if here == place:
            recording.mon.log(x=step)

    for step in range(4):
        log("before_forward", step)
        loss = model(data(step)).sum()
        log("before_backward", step)
        loss.backward()
        log("before_step", step)
        optimizer.step()
        log("after_step", step)
    assert recording.scalar("overview/x") == {step: step for step in range(4)}
    events = [event for event in events_in(recording.mon.output_dir / "rank0") if len(event.summary.value) > 1]
    assert [event.step for event in events] == [0, 1, 2, 3]


@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_numbers_of_any_type_are_taken_as_they_were_when_logged(record, said, kernel):
    recording = record(model := mlp(), optimizer := sgd(model), kernel=kernel)
    train(model, optimizer, 1)
    running = torch.tensor(2.0, requires_grad=True) * 1
    given = {"a": 1, "b": True, "c": np.float32(0.5), "d": running, "e": torch.tensor([7]), "val/f": -math.inf}
    recording.mon.log(**given, self=torch.tensor(0.25, dtype=torch.bfloat16), absent=None)
    running += 1
    values = [recording.scalar(f"overview/{name}") for name in [*given, "self", "absent"]]
    assert values == [{0: 1}, {0: 1}, {0: 0.5}, {0: 2}, {0: 7}, {0: -math.inf}, {0: 0.25}, {}]
    assert said() == []


@pytest.mark.parametrize("when", ["before_step", "after_step", "after_flush"])
def test_a_logged_loss_overrides_the_inferred_one(record, when):
    recording = record(model := mlp(), optimizer := sgd(model))
    model(data(0)).sum().backward()
    if when == "before_step":
        recording.mon.log(loss=42)
    optimizer.step()
    if when == "after_flush":
        recording.mon.flush()
    if when != "before_step":
        recording.mon.log(loss=42)
    assert recording.run.scalars("overview/loss")["value"].to_pylist() == [42]


def test_what_cannot_be_logged_is_said_once_and_the_rest_is_kept(record, said):
    recording = record(model := mlp(), optimizer := sgd(model))
    for _ in range(2):
        train(model, optimizer, 1)
        recording.mon.log(text="high", many=torch.ones(3), fine=1)
        recording.mon.watch("number", 3)
    assert recording.scalar("overview/fine") == {0: 1, 1: 1}
    assert [message.split('"')[1] for message in said()] == ["text", "many", "number"]


def test_logging_before_monitor_is_said(said):
    TrainerMon().log(x=1)
    assert "before monitor(" in said()[0]


def test_watch_records_a_tensor_and_its_unscaled_gradient_over_micro_batches(record):
    recording, scaler = record(model := mlp(), optimizer := sgd(model), preset="light"), torch.amp.GradScaler("cpu")
    seen = []
    for micro_batch in range(2):
        logits = model(data(micro_batch, 2, 5, 6))
        seen.append(logits.detach().clone())
        recording.mon.watch("logits", logits)
        recording.mon.watch("batch", {"x": data(0), "y": data(1)})
        scaler.scale(logits.mul_(3).square().sum()).backward()
    scaler.step(optimizer)
    rows = recording.rows()
    assert_row(rows[0, "watched", "logits"], torch.cat(seen))
    assert_row(rows[0, "watched_grad", "logits"], 18 * torch.cat(seen))
    assert recording.names("watched") == ["logits", "batch:x", "batch:y"]


@pytest.mark.parametrize(("called_in", "steps", "notes"), [(0, [], 1), (2, [3, 6], 0)])
def test_a_watch_that_every_always_leaves_out_is_said(record, said, called_in, steps, notes):
    recording = record(model := mlp(), optimizer := sgd(model), every=3)
    for step in range(8):
        train(model, optimizer, 1)
        if step % 3 == called_in:
            recording.mon.watch("late", torch.ones(2))
    assert recording.steps("watched") == steps
    assert ["`every` leaves out" in each for each in said()] == [True] * notes


@pytest.mark.parametrize("is_late", [False, True])
def test_a_logged_count_of_skipped_batches_is_stored_and_is_no_skipped_step(record, is_late):
    model = mlp()
    recording = record(model, optimizer := sgd(model))
    for step in range(30):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        if not is_late:
            recording.mon.log(skipped=2)
        optimizer.step()
        if is_late:
            recording.mon.log(skipped=2)
    assert set(recording.scalar("overview/skipped").values()) == {2}
    assert recording.run.alerts() == recording.run.replay() == []


@pytest.mark.parametrize(("pauses", "alerted"), [([4], []), ([3, 4], [4])])
def test_after_one_pause_before_its_logging_the_rules_see_only_the_scripts_loss(record, pauses, alerted):
    """As where a script evaluates between the two. If it always does, the loss of backward is all that they get."""
    alerts = {"thresholds": {"overview/loss": {"above": 5}}}
    recording = record(model := mlp(), optimizer := sgd(model, 1e-6), alerts=alerts)
    recording.mon.flush()
    for step in range(6):
        train(model, optimizer, 1, lambda model, _: model(data(recording.mon.step)).mean() + 100)
        if step in pauses:
            wait_for(
                lambda: (
                    recording.mon.step - 1
                    in open_run(recording.mon.output_dir).scalars("overview/lr")["step"].to_pylist()
                )
            )
        recording.mon.log(loss=1.0)
    assert recording.run.scalars("overview/loss")["value"].to_pylist() == [1] * 6
    assert [each.step for each in recording.run.alerts() if each.last_step >= 4] == alerted


def test_a_threshold_waits_for_a_tensor_that_is_first_watched_late(record):
    model = mlp()
    recording = record(model, optimizer := sgd(model, 0.001), alerts={"thresholds": {"watched.max/v": {"above": 1}}})
    train(model, optimizer, 110)
    recording.mon.watch("v", torch.full((2,), 3.0))
    train(model, optimizer, 1)
    assert [(each.step, each.severity) for each in recording.run.alerts() if each.rule == "threshold"] == [
        (110, "warning")
    ]


def test_next_step_says_that_it_does_not_count_on_a_rank_that_is_left_out(monkeypatch, said):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = mlp()
    mon = TrainerMon(ranks=[1], output_dir="run").monitor(model, sgd(model), step=50)
    assert not said()
    assert mon.next_step == 0
    assert "next_step is always 0" in said()[0]


def test_steps_that_count_from_the_end_get_a_hint(record, said):
    model = mlp()
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 3)
    assert recording.steps(steps=slice(-2, 2)) == [0, 1]
    assert not said()
    assert recording.steps(steps=-1) == []
    assert "run.last_step()" in said()[0]


def test_rows_that_never_come_in_a_written_step_are_written_too(record):
    model = mlp()
    recording = record(model, optimizer := sgd(model, 1e-4), alerts=False)
    for step in range(260):
        recording.mon.watch("always", torch.ones(1))
        if step % 50 == 25:
            recording.mon.watch("rare", torch.ones(1))
        if step % 5 == 4:
            recording.mon.watch("often", torch.ones(1))
        train(model, optimizer, 1)
    assert recording.steps(name="rare") == list(range(25, 260, 50))
    assert recording.steps(name="often", steps=range(100, 250)) == list(range(124, 250, 30))
    assert len(recording.steps("weight", steps=range(100, 250))) == 15 + 3 + 5


@pytest.mark.parametrize("begin", [lambda mon, model: mon.watch("x", data(0)), lambda mon, model: model(data(0))])
def test_closing_in_an_unfinished_step_leaves_next_step_as_it_was(record, begin):
    mon = record(model := mlp(), optimizer := sgd(model)).mon
    train(model, optimizer, 5)
    begin(mon, model)
    mon.close()
    assert mon.next_step == 5


def test_a_rate_and_a_loss_scale_that_are_logged_before_backward_stand(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    loss = model(data(0)).sum()
    recording.mon.log(lr=7, loss_scale=8)
    loss.backward()
    optimizer.step()
    assert (recording.scalar("overview/lr"), recording.scalar("overview/loss_scale")) == ({0: 7}, {0: 8})


def test_a_value_whose_square_overflows_gives_no_warning_from_numpy(record, recwarn):
    recording = record(model := mlp(), optimizer := sgd(model))
    for _ in range(2):
        recording.mon.watch("huge", torch.tensor([1e200], dtype=torch.float64))
        train(model, optimizer, 1)
    assert recording.rows()[1, "watched", "huge"]["max"] == 1e200 and not recwarn.list
