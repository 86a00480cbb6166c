"""Mistakes that only one rank makes. The replicas then differ, and that is an effect."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from tests.harness import data, mlp
from tests.ranks import on_ranks, reduce_flat

pytestmark = pytest.mark.slow

VERDICTS = {
    "left out": ("not_optimized", "2.weight", 0),
    "cleared": ("discarded_gradient", "", 3),
    "shrunk": ("rank_outlier", "", 3),
    "lost": ("rank_outlier", "", 3),
    "raised to the second largest": ("rank_outlier", "", 3),
    "halved after a sum": ("rank_outlier", "", 3),
    "skipped": ("loop_mismatch", "", 3),
    "not copied back": ("loop_mismatch", "", 3),
    "grown under tensor parallelism": ("rank_outlier", "3.weight", 3),
}


def train_each(rank):
    for fault in VERDICTS:
        inner, is_odd, is_parallel = mlp(), rank == 1, fault.endswith("parallelism")
        if is_parallel:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            model = parallelize_module(inner.append(torch.nn.LayerNorm(3)), init_device_mesh("cpu", (2,)), plan)
        else:
            model = inner if fault in ("not copied back", "halved after a sum") else DistributedDataParallel(inner)
        optimizer = torch.optim.SGD((inner[0] if is_odd and fault == "left out" else inner).parameters(), 0.01)
        with TrainerMon(output_dir=fault, strict=True).monitor(model, optimizer):
            for step in range(6):
                model.zero_grad()
                (model(data(step + 10 * rank * (not is_parallel))) - 1).square().mean().backward()
                if fault == "not copied back":
                    reduce_flat(inner.parameters(), copies_back=not (is_odd and step == 3))
                for parameter in inner.parameters() if fault == "halved after a sum" else ():
                    torch.distributed.all_reduce(parameter.grad)
                    parameter.grad /= 2 if is_odd and step == 3 else 1
                if is_odd and step == 3:
                    if fault == "skipped":
                        continue
                    if fault == "cleared":
                        optimizer.zero_grad()
                    elif fault == "shrunk":
                        inner[0].bias.grad.mul_(0.5)
                    elif fault == "lost":
                        max((each.grad for each in inner.parameters()), key=torch.norm).zero_()
                    elif fault.startswith("raised"):
                        least, *_, most = sorted((each.grad for each in inner.parameters()), key=torch.norm)
                        least.mul_(0.95 * most.norm() / least.norm())
                    elif is_parallel:
                        inner[3].weight.grad[0] *= 2**16
                optimizer.step()


def test_the_verdict_is_the_mistake_and_its_rank():
    on_ranks(2, train_each)
    for fault, expected in VERDICTS.items():
        verdict = open_run(fault).diagnose()
        assert (verdict.rule, verdict.name, verdict.step) == expected
        assert verdict.ranks == ((0, 1) if expected[:2] == ("rank_outlier", "") else (1,))  # either may be the one


def accumulate_unevenly(rank):
    model = DistributedDataParallel(mlp())
    with TrainerMon(output_dir="run", strict=True).monitor(
        model, optimizer := torch.optim.SGD(model.parameters(), 0.01)
    ):
        for step in range(6):
            model.zero_grad()
            with model.no_sync():
                for _ in range(rank):
                    model(data(step + 20)).square().mean().backward()
            model(data(step + 10 * rank)).square().mean().backward()
            model.module[2].weight.grad[0] *= 1 + 1000 * ((rank, step) == (0, 3))
            optimizer.step()


def test_a_rank_that_always_makes_more_passes_has_skipped_nothing():
    on_ranks(2, accumulate_unevenly)
    assert (open_run("run").diagnose().rule, open_run("run").diagnose().ranks) == ("rank_outlier", (0,))


def stop_averaging(rank):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
    with TrainerMon(output_dir="run", strict=True, targets=["2.weight"]).monitor(model, optimizer):
        for step in range(6):
            model.zero_grad()
            model(data(step + 10 * rank)).square().mean().backward()
            for parameter in model.parameters() if step < 3 else ():
                torch.distributed.all_reduce(parameter.grad)
            optimizer.step()


def test_narrow_targets_do_not_make_an_outlier_of_gradients_that_were_not_averaged():
    on_ranks(2, stop_averaging)
    assert (open_run("run").diagnose().rule, open_run("run").diagnose().step) == ("unsynced_gradients", 3)
