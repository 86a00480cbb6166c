"""Several optimizers in one loop: in turns, at different paces, or one setting in late."""

import math

import pytest
import torch
from torch import nn

from tests import late_rows
from tests.harness import data, mlp, sgd, train


@pytest.mark.parametrize("closure", [None, lambda: None], ids=["plain", "Lightning's empty closure"])
@pytest.mark.parametrize("order", [1, -1])
def test_each_pass_is_a_step_where_one_optimizer_lets_two_add_up(record, order, closure):
    model = mlp()
    optimizers = [seldom := sgd(model[0], 0.01), always := sgd(model[2], 0.01)][::order]
    recording, losses = record(model, optimizers), []
    for step in range(8):
        (loss := model(data(step)).square().mean()).backward()
        losses.append(loss.item())
        for each in optimizers if step % 2 else [always]:
            each.step(closure)
        always.zero_grad()
        if step % 2:
            seldom.zero_grad()
    recorded = recording.scalar("overview/loss")
    assert [recorded[step] for step in range(2, 8)] == pytest.approx(losses[2:]) and max(recorded) == 7


def adversaries(record):
    models = {"maker": nn.Linear(6, 6), "critic": mlp()}
    optimizers = [torch.optim.Adam(models[name].parameters(), 1e-3) for name in ("critic", "maker")]
    return models["maker"], models["critic"], optimizers, record(models, optimizers)


def take_turn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(("cause", "kind"), [("loss", "grad"), ("optimizer", "weight"), ("checkpoint", "activation")])
@pytest.mark.parametrize("rows", ["at once", "late"])
def test_a_nan_of_the_first_turn_is_not_blamed_on_the_weights_that_the_second_meets(
    record, monkeypatch, cause, kind, rows
):
    if rows == "late":
        late_rows.pretend(monkeypatch)
    maker, critic, (first, second), recording = adversaries(record)
    for step in range(18):
        targets = torch.ones(5, 3)
        if step == 5 and cause == "loss":
            targets[0] = math.nan
        elif step == 5 and cause == "optimizer":
            first.state[critic[0].weight]["exp_avg_sq"].fill_(-1)
        elif step == 5:
            critic[0].weight.data[0] = math.nan
        take_turn(first, (critic(data(step)) - targets).square().mean())
        take_turn(second, critic(maker(data(step))).square().mean())
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.kind, verdict.name[:8]) == ("nonfinite", 5, kind, "critic.0")


def test_a_bad_checkpoint_of_the_second_model_is_not_put_down_to_the_first_turn(record):
    maker, critic, (first, second), recording = adversaries(record)
    maker.weight.data[0] = math.nan
    take_turn(first, critic(data(0)).square().mean())
    take_turn(second, critic(maker(data(0))).square().mean())
    assert "from its weight, which already held" in recording.run.diagnose().message


def test_a_turn_with_a_closure_stays_in_one_step_with_the_next(record):
    maker, critic, (first, second), recording = adversaries(record)
    for step in range(4):
        first.zero_grad()
        first.step(lambda step=step: (0 * critic(data(0)).sum() + 100 * step).backward())
        take_turn(second, 0 * maker(data(0)).sum() + step)
    assert recording.scalar("overview/loss") == {step: 101 * step for step in range(4)}


def test_an_empty_turn_does_not_shift_the_later_steps(record):
    maker, critic, (first, second), recording = adversaries(record)
    for step in range(8):
        first.step() if step == 3 else take_turn(first, 0 * critic(data(0)).sum() + 100 * step)
        take_turn(second, 0 * maker(data(0)).sum() + step)
    assert [loss for step, loss in recording.scalar("overview/loss").items() if step > 3] == [404, 505, 606, 707]


@pytest.mark.parametrize("every", [1, 10])
def test_a_head_that_starts_at_zero_hides_no_divergence(record, every):
    nn.init.zeros_((model := mlp())[2].weight)
    optimizers, start = [sgd(model[0], 1e-4), torch.optim.Adam(model[2].parameters(), 1e-4)], every - 1
    recording = record(model, optimizers, every=every)
    for step in range(start + 12):
        optimizers[1].param_groups[0]["lr"] = 3.0 if step >= start else 1e-4
        model.zero_grad()
        (model(data(step, 64, 6)) - 0.3).square().mean().backward()
        for each in optimizers:
            each.step()
    found = [(each.rule, each.since) for each in recording.run.alerts()]
    assert ("divergence", 0) in found if every == 1 else found == [("spike", 10), ("divergence", 10)]


def test_one_long_batch_hides_no_divergence(record):
    def loss_of(model, step):
        return (model(data(step, 256 if step == 40 else 64, 6)) - 1).square().mean() * (4 if step >= 40 else 1)

    recording = record(model := mlp(), optimizer := sgd(model, 1e-6))
    train(model, optimizer, 60, loss_of)
    assert "divergence" in [each.rule for each in recording.run.alerts()]


def test_a_discriminator_that_sets_in_late_is_no_divergence(record):
    maker, critic, (first, second), recording = adversaries(record)
    for step in range(70):
        batch = data(step, 64, 6)
        take_turn(second, 0.1 * (maker(batch) - batch).square().mean())
        take_turn(first, (step >= 40) * (2 - critic(batch)).relu().mean())
    assert [each.rule for each in recording.run.alerts() if each.name == "overview/loss"] == []


@pytest.mark.parametrize(("rows", "rules"), [(192, []), (64, ["spike", "divergence"])])
def test_a_summed_loss_may_grow_with_its_batch_and_not_without(record, rows, rules):
    def loss_of(model, step):
        errors = (model(data(step, 64 if step < 40 else rows, 6)) - 1).square()
        return errors.sum() * (1 if step < 40 else 192 / rows)

    recording = record(model := mlp(), optimizer := sgd(model, 1e-6))
    train(model, optimizer, 70, loss_of)
    assert [each.rule for each in recording.run.alerts()] == rules


@pytest.mark.parametrize(("steps", "rules"), [([44], ["spike"]), (range(44, 70), ["spike", "divergence"])])
def test_a_fault_just_after_the_batch_has_grown_is_found(record, steps, rules):
    def loss_of(model, step):
        return (model(data(step, 64 if step < 40 else 192, 6)) - 1).square().sum() * (5 if step in steps else 1)

    recording = record(model := mlp(), optimizer := sgd(model, 1e-6))
    train(model, optimizer, 70, loss_of)
    assert [each.rule for each in recording.run.alerts()] == rules and recording.run.diagnose().step >= 44


@pytest.mark.parametrize("has_begun_another", [False, True])
def test_what_a_generators_pass_leaves_on_the_critic_makes_no_further_step(record, has_begun_another):
    models = {"critic": nn.Linear(3, 1), "maker": mlp()}
    recording = record(models, optimizers := {name: sgd(each) for name, each in models.items()})
    for step in range(2):
        for optimizer in optimizers.values():
            optimizer.zero_grad()
            models["critic"](models["maker"](data(step))).square().mean().backward()
            optimizer.step()
    recording.mon.watch("sample", data(0))
    if has_begun_another:
        models["critic"](data(0, 5, 3)).sum().backward()
    assert recording.steps("grad") == [0, 1, 2][: 2 + has_begun_another]
