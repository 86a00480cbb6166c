"""Sound training whose loss is not a steady positive mean, and faults that must still show in it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def network(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def on_policy(divergence_weight):
    """As in GRPO, the advantages add up to zero, and so does the loss but for its distance from the reference."""
    reference = copy.deepcopy(model := network(8, 32, 4)).requires_grad_(False)

    def loss_at(step):
        states, actions = torch.randn(16, 8), torch.randint(4, (16,))
        own, old = (-F.cross_entropy(each(states), actions, reduction="none") for each in (model, reference))
        rewards = (actions == 0).float() * (step % 7 == 0)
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
    ("later", "rules"),
    [([0.5, 0.74, 0.9, 0.59, 0.55, 0.86, 0.54, 0.67, 0.44, 0.7], []), ([0.9, 0.88, 0.89, 0.87] * 2, ["divergence"])],
)
def test_one_easy_batch_at_the_start_is_no_level_to_diverge_from(record, later, rules):
    recording = record(model := network(2, 2, 1), optimizer := torch.optim.SGD(model.parameters(), 1e-4))
    for step, loss in enumerate([0.2, *later * 4]):
        optimizer.zero_grad()
        model(torch.full((4, 2), 1 + step / 100)).mean().backward()
        optimizer.step()
        recording.mon.log(loss=loss)
    assert [each.rule for each in recording.run.alerts() if each.name == "overview/loss"] == rules
