"""Pipeline schedules that take a stage's input gradients first, and those of its weights later."""

import math
import time

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional as F

from monitor import TrainerMon, open_run
from tests.harness import Function, data, sgd
from tests.oracle import assert_row
from tests.ranks import SAID, on_ranks

pytestmark = pytest.mark.slow

MICRO_BATCHES, STEPS = 4, 3
#: Each rank's stages.
SCHEDULES = {"ScheduleInterleavedZeroBubble": [(0, 2), (1, 3)]}
# In 2.11, a rank with two neighbouring stages sends to itself, which gloo refuses.
if torch.__version__ >= "2.13":
    SCHEDULES |= {name: [(0, 3), (1, 2)] for name in ("ScheduleZBVZeroBubble", "ScheduleDualPipeV")}


def layers(faulty=None):
    torch.manual_seed(0)
    ends = [Function(lambda _, x: x + (x * 0).sqrt()) if at == faulty else nn.Tanh() for at in range(4)]
    return [nn.Sequential(nn.Linear(6, 6), end) for end in ends]


def train_under(name, own, folder):
    stages = [pipelining.PipelineStage(module, at, 4, torch.device("cpu")) for at, module in own.items()]
    schedule = getattr(pipelining, name)(stages, MICRO_BATCHES, loss_fn=F.mse_loss)
    optimizer = sgd(nn.ModuleList(own.values()), 0.1)
    with TrainerMon(output_dir=folder, strict=True).monitor(own, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            schedule.step(*[data(step, 8, 6)] * (0 in own), target=data(9, 8, 6) if 3 in own else None)
            optimizer.step()


def train_stages(rank):
    for name, faulty in ((name, faulty) for name in SCHEDULES for faulty in (None, 2)):
        train_under(name, {at: layers(faulty)[at] for at in SCHEDULES[name][rank]}, f"{name}{faulty}")
        assert faulty or not SAID
        SAID.clear()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    on_ranks(2, train_stages, cwd=(folder := tmp_path_factory.mktemp("schedules")))
    return folder


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_micro_batch_counts_in_the_loss_and_the_gradients(folder, name):
    run, optimizer = open_run(folder / f"{name}None"), sgd(model := nn.Sequential(*layers()), 0.1)
    for step in range(STEPS):
        outputs = [data(step, 8, 6)]
        for layer in model:
            outputs.append(layer(outputs[-1]))
            outputs[-1].retain_grad()
        optimizer.zero_grad()
        (loss := F.mse_loss(outputs[-1], data(9, 8, 6))).backward()
        (stored,) = run.scalars("overview/loss", steps=step)["value"].to_pylist()
        assert math.isclose(stored, MICRO_BATCHES * loss.item(), rel_tol=1e-5)
        for at, layer in enumerate(model):
            (flowing,) = run.stats("activation_grad", f"{at}.1", steps=step).to_pylist()
            assert_row(flowing, MICRO_BATCHES * outputs[at + 1].grad, at)
            assert_row(run.stats("grad", f"{at}.0.weight", steps=step).to_pylist()[0], layer[0].weight.grad, at)
        optimizer.step()
    assert run.alerts() == []


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_nan_in_backward_is_placed(folder, name):
    verdict = open_run(folder / f"{name}2").diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", 0, "2.1")


def train_slow_weights(rank):
    own = {at: layers()[at] for at in (rank, rank + 2)}
    for module in own.values():
        # Only the weights' pass runs the node of this copy.
        def forward(x, layer=module[0]):
            weight = layer.weight.clone()
            if weight.requires_grad:
                weight.register_hook(lambda _: time.sleep(0.02))
            return F.linear(x, weight, layer.bias)

        module[0].forward = forward
    train_under("ScheduleInterleavedZeroBubble", own, "run")


def test_the_time_of_the_weights_gradients_is_backward_time():
    on_ranks(2, train_slow_weights)
    seconds = open_run("run").scalars("overview/backward_seconds", steps=1)["value"].to_pylist()
    assert len(seconds) == 2 and min(seconds) >= 2 * MICRO_BATCHES * 0.02
