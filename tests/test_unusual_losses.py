"""Sound training whose loss is not a steady positive mean, and faults that must still show in it."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.harness import Function, data, sgd, train


def network(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def on_policy(divergence_weight, first_reward=0):
    """As in GRPO, the advantages add up to zero, and so does the loss but for its distance from the reference."""
    reference = copy.deepcopy(model := network(8, 32, 4)).requires_grad_(False)
    if first_reward:
        reference[2].weight += 1e-6 * torch.randn(4, 32)  # as rounding sets two copies of a model apart

    def loss_at(step):
        states, actions = torch.randn(16, 8), torch.randint(4, (16,))
        own, old = (-F.cross_entropy(each(states), actions, reduction="none") for each in (model, reference))
        rewards = (actions == 0).float() * (step % 7 == 0 and step >= first_reward)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        distance = (old - own).exp() - (old - own) - 1
        return (divergence_weight * distance - (own - own.detach()).exp() * advantages).mean()

    return model, loss_at


def hinge():
    model, centres = network(16, 64, 8), torch.randn(20, 16)

    def loss_at(step):
        same = torch.randint(20, (16,))
        classes = same, same, (same + torch.randint(1, 20, (16,))) % 20
        embeddings = (F.normalize(model(centres[each] + 0.4 * torch.randn(16, 16))) for each in classes)
        return F.triplet_margin_loss(*embeddings, margin=0.2)

    return model, loss_at


def two_tasks():
    model = nn.ModuleDict({"trunk": network(8, 32, 32), "classes": nn.Linear(32, 4), "amount": nn.Linear(32, 1)})

    def loss_at(step):
        features = model.trunk(inputs := torch.randn(64, 8))
        if step % 13 == 12:
            return F.mse_loss(model.amount(features)[:, 0], 5 * inputs[:, 5])
        return F.cross_entropy(model.classes(features), inputs[:, :4].argmax(1))

    return model, loss_at


def short_last_batch():
    model = network(8, 64, 4)

    def loss_at(step):
        inputs = torch.randn(1 if step % 13 == 12 else 256, 8)
        return F.cross_entropy(model(inputs), (inputs[:, :4] + 0.3 * torch.randn(len(inputs), 4)).argmax(1))

    return model, loss_at


def unlabelled_at_first():
    model = network(8, 64, 40)

    def loss_at(step):
        inputs = torch.randn(64, 8)
        return F.cross_entropy(model(inputs), inputs.argmax(1)) * (step > 1)

    return model, loss_at


RECIPES = {
    "first batches without labels": unlabelled_at_first,
    "on-policy": lambda: on_policy(0),
    "on-policy, with a reference": lambda: on_policy(0.04),
    "on-policy, with no reward at first": lambda: on_policy(0.04, 14),
    "hinge": hinge,
    "two tasks": two_tasks,
    "short last batch": short_last_batch,
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("seed", range(2))
def test_it_raises_nothing_until_the_loss_really_jumps(record, name, seed):
    torch.manual_seed(seed)
    model, loss_at = RECIPES[name]()
    recording = record(model, optimizer := torch.optim.Adam(model.parameters(), 3e-3))
    for step in range(121):
        optimizer.zero_grad()
        (loss_at(step) + 8 * (step == 120)).backward()
        optimizer.step()
    found = [(each.rule, each.name, each.step) for each in recording.run.alerts() if each.rule != "input_stall"]
    assert found == [("spike", "overview/loss", 120)]


@pytest.mark.parametrize(
    ("first", "later", "rules"),
    [
        (0.2, [0.5, 0.74, 0.9, 0.59, 0.55, 0.86, 0.54, 0.67, 0.44, 0.7], []),
        (0.2, [0.9, 0.88, 0.89, 0.87] * 2, ["divergence"]),
        (0.038, [0.142, 0.139, 0.084, 0.079, 0.083, 0.091, 0.084, 0.064, 0.16], []),
        (0.038, [*np.linspace(0.08, 0.16, 8)], ["divergence"]),
        (1e-4, [4.9, 4.8, 5.0, 4.7, 4.6, 4.5, 4.6, 4.4], ["note"]),
        (1e-4, [*np.geomspace(0.5, 50, 8)], ["divergence"]),
    ],
)
def test_one_easy_batch_at_the_start_is_no_level_to_diverge_from(record, first, later, rules):
    optimizer = torch.optim.SGD((model := network(2, 2, 1)).parameters(), 1e-4)
    recording = record(model, optimizer, weights={"updates": False})  # which would not fit these losses
    for step, loss in enumerate([first, *later * 4]):
        optimizer.zero_grad()
        model(torch.full((4, 2), 1 + step / 100)).mean().backward()
        recording.mon.log(loss=loss)
        optimizer.step()
    alerts = [each for each in recording.run.alerts() if each.name == "overview/loss"]
    assert ["note" if each.severity == "note" else each.rule for each in alerts] == rules


def wavering(level, spread, steps):
    return [level + spread * math.sin(2.4 * step) for step in range(steps)]


def learning(start, level, spread):
    return [*np.geomspace(start, level, 40), *wavering(level, spread, 60)]


CURVES = {
    "a language model gets random tokens": ([*learning(10.8, 2.4, 0.05), 11], None, ["spike"]),
    "a language model loses much of what it knew": ([*learning(10.8, 2.4, 0.05), 6], None, ["spike"]),
    "a small one gets random tokens": ([*learning(3.5, 0.7, 0.2), 5.2], None, ["spike"]),
    "batches have a rare class or none": (
        [*([0.6] * 4 + [1.8] * 2 + [0.6] * 4) * 4, *[1.8, 1.8, 1.8, 0.6, 0.6] * 4],
        None,
        [],
    ),
    "a hard source comes back": ([*[3.8, 1.5, 1.4, 1.6] * 5, *wavering(1.5, 0.05, 30), 3.7], None, []),
    "a harder one comes": ([*[3.8, 1.5, 1.4, 1.6] * 5, *wavering(1.5, 0.05, 30), 6], None, ["spike"]),
    "a confident classifier errs": ([*learning(0.7, 0.01, 0.005), 1.2], None, []),
    "a likelihood meets an outlier": ([*np.linspace(1, -1.5, 40), *wavering(-1.5, 0.1, 60), -0.2], None, []),
    "a critic comes back to zero": ([*np.linspace(0.1, -3, 40), *np.linspace(-3, 0.2, 60), *[0.2] * 20], None, []),
    "a hundredfold rate undoes learning": ([*learning(1.6, 0.15, 0.08), *wavering(0.7, 0.2, 20)], 1e-3, ["divergence"]),
    "a warm restart undoes some": ([*learning(1.6, 0.15, 0.08), *wavering(0.7, 0.2, 20)], 0.1, []),
}


@pytest.mark.parametrize(("losses", "first_rate", "rules"), CURVES.values(), ids=CURVES)
def test_what_a_loss_does_after_the_model_has_learnt(record, losses, first_rate, rules):
    """With a first rate, the rate is 0.001 from step 10, and 0.1 from step 100."""
    torch.manual_seed(0)
    recording = record(model := nn.Linear(8, 8), optimizer := torch.optim.Adam(model.parameters()))
    for step, loss in enumerate(losses):
        if first_rate:
            optimizer.param_groups[0]["lr"] = first_rate if step < 10 else 1e-3 if step < 100 else 0.1
        optimizer.zero_grad()
        (model(torch.randn(4, 8) + 3) * (-1) ** (step // 50)).mean().backward()
        recording.mon.log(loss=loss)
        optimizer.step()
    assert [each.rule for each in recording.run.alerts() if each.name == "overview/loss"] == rules


@pytest.mark.parametrize(("later", "rules"), [(0.9, ["divergence"]), (0.03, [])])
def test_a_rate_that_climbs_a_hundredfold_is_a_fault_if_the_loss_follows(record, later, rules):
    torch.manual_seed(0)
    recording = record(model := nn.Linear(8, 8), optimizer := torch.optim.Adam(model.parameters()))
    for step, loss in enumerate([*learning(1.8, 0.04, 0.01), *np.geomspace(0.04, later, 40)]):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 + 3.3 * min(max(step - 100, 0), 30))
        optimizer.zero_grad()
        (model(torch.randn(4, 8) + 3) * (-1) ** (step // 50)).mean().backward()
        recording.mon.log(loss=loss)
        optimizer.step()
    assert [each.rule for each in recording.run.alerts() if each.name == "overview/loss"] == rules


def test_a_warm_up_is_no_climb(record):
    torch.manual_seed(0)
    recording = record(model := nn.Linear(8, 8), optimizer := torch.optim.Adam(model.parameters()))
    for step, loss in enumerate([*np.geomspace(1.3, 0.3, 20), *[0.3, 0.31] * 8, *[0.5, 0.51] * 6, *[0.2, 0.21] * 6]):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + min(step, 50))
        optimizer.zero_grad()
        model(torch.randn(4, 8) + 3).mean().mul((-1) ** (step // 15)).backward()
        recording.mon.log(loss=loss)
        optimizer.step()
    assert [each.rule for each in recording.run.alerts() if each.name == "overview/loss"] == []


@pytest.mark.parametrize("last", [2, 3])
def test_batch_norm_on_a_very_short_last_batch(record, last):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32))
    recording = record(model.append(nn.Linear(32, 4)), optimizer := torch.optim.SGD(model.parameters(), 0.01, 0.9))
    for step in range(150):
        optimizer.zero_grad()
        inputs = torch.randn(last if step % 9 == 8 else 16, 8)
        F.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
    assert [each.rule for each in recording.run.alerts() if each.rule != "input_stall"] == []


def test_a_replay_of_thinned_steps_is_as_silent_on_turns_as_the_live_run(record):
    torch.manual_seed(0)
    model, loss_at = two_tasks()
    extra = network(8, 8, 8)
    optimizers = [torch.optim.Adam(each.parameters(), 3e-3) for each in (model, extra)]
    recording = record({"model": model, "extra": extra}, optimizers, write_every=5)
    for step in range(200):
        optimizers[0].zero_grad()
        output = extra(torch.randn(4, 8))
        loss_at(step).backward()
        optimizers[0].step()
        if step % 5 == 4:
            optimizers[1].zero_grad()
            output.square().mean().backward()
            optimizers[1].step()
    assert [each.rule for each in recording.run.replay() if each.rule != "input_stall"] == []


@pytest.mark.parametrize("name", ["_DecoderOutputGradientBackProp", "_ChunkedLossWithParamGrads"])
@pytest.mark.parametrize("trains_head", [True, False])
def test_torchtitans_loss_in_chunks_counts_once(record, name, trains_head):
    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, gradient, total):
            context.gradient = gradient
            return total.clone()

        @staticmethod
        def backward(context, _):
            return context.gradient, None, None

    model = Function(lambda self, x: self.body(x), body=nn.Linear(6, 6), head=nn.Linear(6, 3))
    model.head.requires_grad_(trains_head)
    recording = record(model, optimizer := sgd(model))
    totals = []
    for step in range(2):  # a pipeline's forward passes all come first
        cut = (hidden := model(data(step))).detach().requires_grad_()
        losses = [model.head(chunk).square().sum() for chunk in cut.chunk(2)]
        for loss in losses:
            loss.backward()
        totals.append(type(name, (Bridge,), {}).apply(hidden, cut.grad, sum(losses).detach()))
    for total in totals:
        total.backward()
    optimizer.step()
    assert recording.scalar("overview/loss") == {0: pytest.approx(sum(totals).item())}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("batch", [1, 2])
def test_a_regression_on_tiny_batches_diverges_only_once_its_targets_go_wrong(record, batch, seed):
    torch.manual_seed(seed)
    recording = record(model := network(8, 32, 1), optimizer := torch.optim.Adam(model.parameters()), preset="light")
    for step in range(150):
        optimizer.zero_grad()
        inputs = torch.randn(batch, 8)
        F.mse_loss(model(inputs), inputs[:, :1] + 0.3 * torch.randn(batch, 1) + 4 * (step >= 80)).backward()
        optimizer.step()
    (step,) = [each.step for each in recording.run.alerts() if each.rule == "divergence"]
    assert step >= 80


def test_a_policy_that_gets_its_first_reward_late_is_neither_dead_nor_stale(record):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.LogSoftmax(-1))
    recording = record(model, optimizer := torch.optim.Adam(model.parameters()))
    for step in range(40):
        optimizer.zero_grad()
        (-float(step >= 20) * model(torch.randn(4, 8))[:, 0].mean()).backward()
        optimizer.step()
    assert recording.run.alerts() == []


def test_a_relu_in_the_loss_that_passes_nothing_is_dead(record):
    recording = record(model := network(8, 8, 2), optimizer := torch.optim.Adam(model.parameters()))
    nn.init.constant_(model[2].bias, -10)
    for step in range(12):
        optimizer.zero_grad()
        (model(data(step, 4, 8)).relu() - 1).square().mean().backward()
        optimizer.step()
    assert (recording.run.diagnose().rule, recording.run.diagnose().name) == ("dead_layer", "2")


@pytest.mark.parametrize("is_a_module", [False, True])
def test_a_transcript_that_is_too_long_for_its_audio_is_put_down_to_the_targets(record, is_a_module):
    class Recognizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.ctc = network(8, 16, 5), nn.CTCLoss() if is_a_module else F.ctc_loss

        def forward(self, audio, length):
            scores = self.net(audio).log_softmax(-1)
            return {"loss": self.ctc(scores, (torch.arange(length) % 4 + 1)[None], [6], [length]), "scores": scores}

    recording = record(model := Recognizer(), optimizer := torch.optim.Adam(model.parameters()))
    for length in (3, 3, 3, 7):
        optimizer.zero_grad()
        model(torch.randn(6, 1, 8), length)["loss"].backward()
        optimizer.step()
    verdict = recording.run.diagnose()
    assert (verdict.step, verdict.name) == (3, "ctc" if is_a_module else "(root)") and "CTC" in verdict.advice


def test_a_models_own_loss_of_a_batch_without_labels_is_only_a_warning(record):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}

    recording = record(model := Function(forward, net=network(6, 8, 3)), optimizer := sgd(model))
    for step in range(6):
        optimizer.zero_grad()
        model(data(step), torch.full((5,), -100) if step == 3 else torch.arange(5) % 3)["loss"].backward()
        optimizer.step()
    (alert,) = recording.run.alerts()
    assert (alert.rule, alert.severity, alert.step, "unharmed" in alert.message) == ("nonfinite", "warning", 3, True)


def test_an_empty_first_batch_excuses_no_later_leap_of_the_gradients(record):
    model, loss_at = unlabelled_at_first()
    recording = record(model, optimizer := torch.optim.Adam(model.parameters(), 3e-3))
    for step in range(41):
        optimizer.zero_grad()
        loss_at(step).backward(torch.tensor(1e4 if step == 40 else 1.0))
        optimizer.step()
    assert ("spike", 40) in [(each.rule, each.step) for each in recording.run.alerts()]


@pytest.mark.parametrize("seed", range(3))
def test_mocos_loss_rises_as_its_queue_fills_and_has_not_diverged(record, seed):
    torch.manual_seed(seed)
    keys, queue = copy.deepcopy(model := network(16, 32, 128)).requires_grad_(False), torch.randn(2048, 128)

    def loss_of(model, step):
        nonlocal queue
        batch = torch.randn(64, 16)
        query, key = (F.normalize(each(batch + 0.2 * torch.randn(64, 16))) for each in (model, keys))
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ F.normalize(queue).T], 1) / 0.07
        queue = torch.cat([key, queue])[:2048]
        return F.cross_entropy(logits, torch.zeros(64, dtype=torch.long))

    recording = record(model, optimizer := sgd(model, 0.03, momentum=0.9))
    losses = train(model, optimizer, 50, loss_of)
    assert min(losses[1:]) > 10 * losses[0] and recording.run.alerts() == []


def test_a_fitted_model_that_its_first_updates_ruin_has_diverged(record):
    torch.manual_seed(0)
    teacher = copy.deepcopy(model := network(6, 64, 3)).requires_grad_(False)

    def loss_of(model, step):
        return (model(inputs := data(step, 256, 6)) - teacher(inputs) - 0.01 * data(step + 99, 256, 3)).abs().mean()

    recording = record(model, optimizer := torch.optim.Adam(model.parameters(), 0.002, maximize=True))
    train(model, optimizer, 20, loss_of)
    assert recording.run.diagnose().rule == "divergence"


@pytest.mark.parametrize("harm", ["weights", "targets"])
def test_nor_is_one_excused_that_something_else_ruins_after_its_first_step(record, harm):
    torch.manual_seed(0)
    teacher = copy.deepcopy(model := network(6, 64, 3)).requires_grad_(False)

    def loss_of(model, step):
        model[2].weight.data *= 0.8 if step and harm == "weights" else 1
        targets = teacher(inputs := data(step, 256, 6)) + 0.01 * data(step + 99, 256, 3)
        return (model(inputs) - targets - (step > 0) * float(harm == "targets")).square().mean()

    recording = record(model, optimizer := sgd(model, 1e-4))
    train(model, optimizer, 20, loss_of)
    assert "divergence" in [each.rule for each in recording.run.alerts()]
