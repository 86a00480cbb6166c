"""A slow rank under NCCL, whose waits the host does not see. Real ranks run over gloo, with those waits hidden."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from monitor.recording import frames
from tests.harness import data, mlp, sgd
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

DELAY = 0.1


def train(rank, strategy, slow_in, averages_loss=False, every=1, needed=12):
    job_signals = frames.job_signals
    frames.job_signals = lambda frame: job_signals(frame) | {"blocked_seconds": 0.0, "blocked_between_passes": 0.0}

    def dawdle(place):
        time.sleep(DELAY * (rank == 1 and place == slow_in))

    model = mlp()
    model[0].register_forward_pre_hook(lambda *_: dawdle("forward"))
    if strategy == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif strategy in ("ddp", "counts tokens"):
        model = DistributedDataParallel(model)
    optimizer = sgd(model, 0.01)
    optimizer.register_step_pre_hook(lambda *_: dawdle("optimizer"))
    pair = dist.new_group([0, 1]) if strategy == "shared batch" else None
    alerts = {"straggler": {"steps": needed}}
    with TrainerMon(output_dir="run", strict=True, every=every, alerts=alerts).monitor(model, optimizer):
        for step in range(16):
            dawdle("data")
            batch = data(100 * rank + step)
            if pair and rank < 2:
                dist.broadcast(batch, 1, pair)
            if strategy == "counts tokens":  # as Hugging Face's Trainer does
                dist.all_reduce(torch.tensor(len(batch)))
            optimizer.zero_grad()
            output = model(batch)
            output.register_hook(lambda _: dawdle("backward"))
            (loss := output.square().mean()).backward()
            for parameter in model.parameters() if strategy in ("by hand", "shared batch") else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            if averages_loss:
                dist.all_reduce(torch.tensor(loss.item()))


def stragglers():
    return [alert for alert in open_run("run").alerts() if alert.rule == "straggler"]


@pytest.mark.parametrize(
    ("strategy", "slow_in", "averages_loss", "words"),
    [
        ("ddp", "data", True, "waiting for its data"),
        ("ddp", "forward", False, "its forward pass"),
        ("ddp", "optimizer", True, "its optimizer"),
        ("counts tokens", "data", False, "waiting for its data"),
        ("fsdp2", "data", True, "waiting for its data"),
        ("by hand", "backward", False, "its backward pass"),
    ],
)
def test_the_slow_rank_and_its_phase_are_named(strategy, slow_in, averages_loss, words):
    # A pause of either rank costs up to two of the 16 steps, and four in a row are left after two pauses.
    on_ranks(2, train, strategy, slow_in, averages_loss, 1, 4)
    (found,) = stragglers()
    assert found.ranks == (1,) and found.message.endswith(f"Most of that goes into {words}.")
    stalled = [alert.ranks for alert in open_run("run").alerts() if alert.rule == "input_stall"]
    assert set(stalled) <= {(1,)}


@pytest.mark.parametrize(
    ("ranks", "strategy", "slow_in", "averages_loss"),
    [
        (2, "fsdp2", "optimizer", False),
        (2, "fsdp2", "backward", False),
        (2, "by hand", "optimizer", True),
        (3, "by hand", "optimizer", True),
        (3, "shared batch", "data", False),
    ],
)
def test_a_rank_that_only_waits_is_never_blamed(ranks, strategy, slow_in, averages_loss):
    on_ranks(ranks, train, strategy, slow_in, averages_loss)
    assert {alert.ranks for alert in stragglers()} <= {(1,)}


def test_steps_that_are_not_measured_neither_hide_a_slow_rank_nor_blame_the_others_loader():
    on_ranks(2, train, "ddp", "optimizer", True, 2, 3)
    assert [(alert.rule, alert.ranks) for alert in open_run("run").alerts()] == [("straggler", (1,))]
