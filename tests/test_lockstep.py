"""Ranks that run the loop differently: the verdict says how, and does not blame the hardware."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from tests.harness import data, mlp, sgd
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

AT, PASSES = 6, 3
#: The rule, severity and ranks of the verdict at that step, and words of its message.
VERDICTS = {
    "DDP, one skips an update": ("loop_mismatch", "error", (1,), "from 3 to 6, as when an update is skipped"),
    "DDP, one skips a pass": ("loop_mismatch", "error", (1,), "from 3 to 2."),
    "DDP, one halves its scale": ("loop_mismatch", "error", (0, 1), "512 on rank 1, and 1,024 on rank 0"),
    "DDP, one halves its gradients": ("loop_mismatch", "error", (0, 1), "0.5 on rank 1, and 1 on rank 0"),
    "FSDP, one skips an update": ("loop_mismatch", "warning", (1,), "from 3 to 6"),
    "FSDP, one halves its scale": ("loop_mismatch", "warning", (0, 1), "loss scales"),
    "FSDP, one halves its gradients": ("loop_mismatch", "warning", (0, 1), "different factors"),
    "TP, one halves its gradients": ("loop_mismatch", "error", (0, 1), "different factors"),
    "TP, one stays in eval mode": ("eval_mode", "warning", (1,), "eval mode"),
    "DDP, all skip an update": None,
    "FSDP, all skip an update": None,
    "FSDP, all halve their scale": None,
    "FSDP, all halve their gradients": None,
}


def wrapped(strategy):
    model, mesh = mlp().extend([nn.Dropout(0.2), nn.Linear(3, 4)]), init_device_mesh("cpu", (2,))
    if strategy == "TP":
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return DistributedDataParallel(model) if strategy == "DDP" else fully_shard(model, mesh=mesh)


def train_with(job, rank):
    strategy, mistake = job.split(", ")
    optimizer = sgd(model := wrapped(strategy), 0.01)
    scaler = torch.amp.GradScaler("cpu", 1024, enabled="scale" in job)
    is_making_it, batches = rank == 1 or mistake.startswith("all"), iter(range(rank * (strategy != "TP"), 999, 2))
    with TrainerMon(output_dir=job, strict=True).monitor(model, optimizer):
        for step in range(AT + 4):
            now = mistake if is_making_it and step == AT else ""
            optimizer.zero_grad()
            model.train("eval" not in now)
            # It makes up for the pass at the end, so that the collectives match.
            passes = PASSES + ("a pass" in mistake and is_making_it) * ((step == AT + 3) - (step == AT))
            for _ in range(passes):
                scaler.scale((model(data(next(batches), 32, 6)) - 1).square().mean()).backward()
            for gradient in (each.grad for each in model.parameters() if "gradients" in now):
                (gradient.to_local() if isinstance(gradient, DTensor) else gradient).mul_(0.5)
            if "an update" not in now:
                scaler.step(optimizer)
                scaler.update(512.0 if is_making_it and step == AT - 1 else None)


def train_each(rank):
    for job in VERDICTS:
        train_with(job, rank)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    on_ranks(2, train_each, cwd=(folder := tmp_path_factory.mktemp("lockstep")))
    return folder


@pytest.mark.parametrize("job", VERDICTS)
def test_the_verdict_says_what_the_ranks_do_differently(folder, job):
    verdict = open_run(folder / job).diagnose()
    if VERDICTS[job] is None:
        assert verdict is None
    else:
        assert (verdict.rule, verdict.severity, verdict.ranks, verdict.step) == (*VERDICTS[job][:3], AT)
        assert VERDICTS[job][3] in verdict.message


def resume_on_the_first_alone(rank):
    for first in (0, 5):
        if not first or rank:
            optimizer = torch.optim.AdamW((inner := mlp()).parameters(), 0.01)
        model = DistributedDataParallel(inner, init_sync=False)
        with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer, step=first):
            for step in range(first, first + 5):
                optimizer.zero_grad()
                model(data(2 * step + rank)).square().mean().backward()
                optimizer.step()
        del model


def test_weights_that_differ_from_a_resume_on_are_no_effect_of_a_lost_optimizer():
    on_ranks(2, resume_on_the_first_alone)
    assert "optimizer_reset" in [each.rule for each in open_run("run").alerts()]
    assert (open_run("run").diagnose().rule, open_run("run").diagnose().step) == ("replica_drift", 5)


def train_on_wrong_targets(rank):
    model = DistributedDataParallel(mlp())
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model, 1e-4)):
        for step in range(25):
            optimizer.zero_grad()
            (model(data(2 * step + rank, 64, 6)) - 1 - 2 * rank * (step >= 10)).square().mean().backward()
            optimizer.step()


def test_a_loss_that_rises_on_one_rank_points_to_its_data():
    on_ranks(2, train_on_wrong_targets)
    (alert,) = [each for each in open_run("run").alerts() if each.rule == "divergence"]
    assert alert.ranks == (1,) and "this rank's data" in alert.advice


def corrupt_before_clipping(rank):
    model = DistributedDataParallel(mlp())
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model, 0.01)):
        for step in range(5):
            optimizer.zero_grad()
            (model(data(2 * step + rank)) - 1).square().mean().backward()
            model.module[2].weight.grad.data[0, 0] *= 1 + 0.2 * ((rank, step) == (1, 3))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()


def test_a_corrupt_gradient_is_not_put_down_to_the_clipping_that_it_changes():
    on_ranks(2, corrupt_before_clipping)
    assert (open_run("run").diagnose().rule, open_run("run").diagnose().step) == ("rank_outlier", 3)


def train_soundly_but_unalike(rank):
    """Islands of one rank that clip by their own norms, and a shard that cuts a batch in two."""
    island = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("islands", "own"))["own"])
    uneven = {name: fully_shard(mlp(), reshard_after_forward=False) for name in ("uneven", "uneven, then wrong")}
    for name, model in {"islands": island, **uneven}.items():
        with TrainerMon(output_dir=name, strict=True).monitor(model, optimizer := sgd(model, 0.01)):
            for step in range(8):
                optimizer.zero_grad()
                for is_last in (False, True)[not (name in uneven and (rank, step) == (1, 6)) :]:
                    model.set_requires_gradient_sync(is_last)
                    model.set_reshard_after_backward(is_last)
                    (model(data(2 * step + rank)) - 1 - rank).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                for each in model.parameters() if "wrong" in name and (rank, step) == (1, 7) else ():
                    each.grad.to_local().mul_(0.5)
                optimizer.step()


def test_ranks_that_rightly_differ_are_left_alone():
    on_ranks(2, train_soundly_but_unalike)
    assert "loop_mismatch" not in [each.rule for name in ("islands", "uneven") for each in open_run(name).alerts()]
    assert [each.step for each in open_run("uneven, then wrong").alerts() if each.rule == "loop_mismatch"] == [7]
