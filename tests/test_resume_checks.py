"""A resume's first steps, held against the batches and losses of the earlier job."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from monitor.rules import diagnose
from tests.harness import data, mlp, sgd, train


class Scaled(nn.Module):
    """Its buffer is left out of checkpoints, as rotary frequencies are."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.layers, self.noise = mlp(), noise
        self.register_buffer("scale", torch.ones(6), persistent=False)

    def forward(self, inputs):
        return self.layers(self.scale * inputs) + self.noise * torch.randn(())


def run_steps(record, model, steps, batch_of=lambda step: step):
    """Returns the recording, and the checkpoint from before step 60."""
    saved = {}

    def loss_of(model, at):
        if steps[at] == 60:
            saved.update(copy.deepcopy(model.state_dict()))
        return (model(inputs := data(batch_of(steps[at]), 256, 6)) - inputs[:, :3]).square().mean()

    with (recording := record(model, optimizer := sgd(model), output_dir="run", step=steps[0])).mon:
        train(model, optimizer, len(steps), loss_of)
    return recording, saved


def verdicts(recording):
    return {
        each and (each.rule, each.since)
        for each in (recording.run.diagnose(), diagnose(recording.run.replay()).verdict)
    }


@pytest.mark.parametrize("resumes", [1, 2])
def test_a_loader_that_starts_over_is_named(record, resumes):
    run_steps(record, model := Scaled(), range(65))
    for _ in range(resumes):
        recording, _ = run_steps(record, model, range(60, 64), lambda step: step - 60)
    assert verdicts(recording) == {("data_reset", 60)}


@pytest.mark.parametrize("back", [1, 2, 3, 20])
def test_an_epoch_that_starts_over_is_named_and_a_step_or_two_back_is_not(record, back):
    run_steps(record, model := Scaled(), range(65))
    recording, _ = run_steps(record, model, range(60, 64), lambda step: step - back)
    assert verdicts(recording) == {("data_reset", 60) if back > 2 else None}
    assert back <= 2 or f"from step {60 - back} on" in recording.run.diagnose().message


def test_an_epoch_that_starts_over_twice_is_named_twice(record):
    run_steps(record, model := Scaled(), range(65))
    run_steps(record, model, range(60, 75), lambda step: step - 20)
    recording, _ = run_steps(record, model, range(70, 74), lambda step: step - 30)
    assert [each.since for each in recording.run.alerts() if each.rule == "data_reset"] == [60, 70]


@pytest.mark.parametrize("offset", [-2, -1, 1, 3])
def test_a_resume_that_is_a_little_off_in_a_fixed_order_has_not_gone_back(record, offset):
    run_steps(record, model := Scaled(), range(65), lambda step: step % 25)
    recording, _ = run_steps(record, model, range(60, 64), lambda step: (step + offset) % 25)
    assert verdicts(recording) == {None}


def test_nor_has_a_second_resume_that_skips_a_batch_as_the_first_did(record):
    run_steps(record, model := Scaled(), range(65), lambda step: step % 25)
    run_steps(record, model, range(60, 75), lambda step: (step + 1) % 25)
    recording, _ = run_steps(record, model, range(70, 74), lambda step: (step + 2) % 25)
    assert verdicts(recording) == {None}


@pytest.mark.parametrize(("back", "words"), [(60, "with which the run began"), (10, "from step 50 on")])
@pytest.mark.parametrize("seed", range(3))
def test_fixed_batches_in_a_shuffled_order_are_seen_to_start_over(record, seed, back, words):
    """As with buckets of like length."""
    shuffler = random.Random(seed)
    order = [batch for _ in range(3) for batch in shuffler.sample(range(25), 25)]
    if seed and back == 60:
        order[60 + seed] = order[seed]  # as may happen by chance
    run_steps(record, model := Scaled(), range(65), order.__getitem__)
    recording, _ = run_steps(record, model, range(60, 64), lambda step: order[step - back])
    assert verdicts(recording) == {("data_reset", 60)} and words in recording.run.diagnose().message


@pytest.mark.parametrize(("epoch", "end"), [(20, 65), (1, 65), (60, 60), (60, 65), (1000, 65)])
def test_an_order_that_repeats_by_itself_has_not_started_over(record, epoch, end):
    run_steps(record, model := Scaled(), range(end), lambda step: step % epoch)
    for _ in range(2):
        recording, _ = run_steps(record, model, range(60, 64), lambda step: step % epoch)
        assert [each.rule for each in recording.run.alerts() if each.rule != "repeated_batch"] == []


@pytest.mark.parametrize(("scale", "verdict"), [(1, None), (0.75, ("resume_mismatch", 60))])
def test_a_buffer_that_was_not_restored_shows_in_the_loss_of_the_same_batch(record, scale, verdict):
    _, saved = run_steps(record, Scaled(), range(65))
    for _ in range(2):
        (model := Scaled()).load_state_dict(saved)
        model.scale *= scale
        assert verdicts(run_steps(record, model, range(60, 64))[0]) == {verdict}


def test_a_change_at_the_resume_does_not_stand_in_for_a_later_error(record):
    _, saved = run_steps(record, Scaled(), range(65))
    (model := Scaled()).load_state_dict(saved)
    model.scale *= 0.75
    model.layers[2].register_forward_hook(lambda _, args, output: output / (next(calls) != 10), prepend=True)
    calls = itertools.count()
    recording, _ = run_steps(record, model, range(60, 75))
    assert recording.run.alerts()[0].rule == "resume_mismatch" and verdicts(recording) == {("nonfinite", 70)}


@pytest.mark.parametrize("seed", range(12))
def test_noise_that_the_model_draws_is_no_lost_state(record, seed):
    model = Scaled(noise=0.5)
    torch.manual_seed(seed)
    _, saved = run_steps(record, model, range(65))
    model.load_state_dict(saved)
    recording, _ = run_steps(record, model, range(60, 64))
    assert "resume_mismatch" not in [each.rule for each in recording.run.alerts()]


@pytest.mark.parametrize("loaded", ["all", "nothing", "16 bits"])
def test_a_fine_tune_that_hardly_moves_the_weights_norm_can_lose_them_too(record, loaded):
    def loss_of(model, step):
        inputs = data(0, 256, 6) + 1e-3 * torch.randn(256, 6)
        return (model(inputs) - inputs[:, :3]).square().mean()

    (model := Scaled()).base = nn.Parameter(torch.randn(100, 100).bfloat16().float(), requires_grad=False)
    pretrained, optimizer = copy.deepcopy(model.state_dict()), sgd(model, 1e-3)
    with record(model, optimizer, output_dir="run").mon:
        train(model, optimizer, 60, loss_of)
    if loaded == "nothing":
        model.load_state_dict(pretrained)
    elif loaded == "16 bits":
        model.half().float()
    recording = record(model, optimizer, output_dir="run", step=60)
    train(model, optimizer, 3, loss_of)
    assert verdicts(recording) == {("weights_reset", 60) if loaded == "nothing" else None}


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Muon, lambda p: torch.optim.SGD(p, 0.01, 0.9)])
def test_state_that_was_made_to_load_into_is_judged_by_all_parameters(record, make, is_loaded, kernel):
    model = nn.Sequential(nn.Linear(6, 3, bias=False))
    model.unused = nn.Parameter(torch.ones(2, 2))
    old, new = make(model.parameters()), make(model.parameters())
    for optimizer in (old, new):
        get_optimizer_state_dict(model, optimizer)  # makes a step with gradients of zero
    train(model, old, 10)
    recording = record(model, optimizer := old if is_loaded else new, step=10, kernel=kernel)
    train(model, optimizer, 3)
    assert [each.rule for each in recording.run.alerts()] == ([] if is_loaded else ["optimizer_reset"])


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_head_that_has_never_had_a_gradient_has_no_momentum_to_lose(record, is_loaded):
    def loss_of(model, step):
        return 0 * model(data(step)).sum()

    train(model := mlp(), optimizer := torch.optim.SGD(model.parameters(), 0.1, 0.9), 10 * is_loaded, loss_of)
    recording = record(model, optimizer, step=10)
    train(model, optimizer, 3, loss_of)
    assert recording.run.alerts() == []


def test_a_lone_optimizer_whose_first_steps_are_skipped_is_no_latecomer(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()), step=50)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32)
    for step in range(25):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(data(step)).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    (alert,) = [each for each in recording.run.alerts() if each.rule == "optimizer_reset"]
    assert alert.severity == "warning" and alert.step >= 60
