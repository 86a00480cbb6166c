"""Mistakes that only one rank makes. The replicas then differ, and that is an effect."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from tests.harness import data, mlp
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

VERDICTS = {
    "left out": ("not_optimized", "2.weight", 0),
    "cleared": ("discarded_gradient", "", 3),
    "shrunk": ("rank_outlier", "", 3),
    "grown under tensor parallelism": ("rank_outlier", "3.weight", 3),
}


def train_each(rank):
    for fault in VERDICTS:
        inner, is_odd, is_parallel = mlp(), rank == 1, fault.endswith("parallelism")
        if is_parallel:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            model = parallelize_module(inner.append(torch.nn.LayerNorm(3)), init_device_mesh("cpu", (2,)), plan)
        else:
            model = DistributedDataParallel(inner)
        optimizer = torch.optim.SGD((inner[0] if is_odd and fault == "left out" else inner).parameters(), 0.01)
        with TrainerMon(output_dir=fault, strict=True).monitor(model, optimizer):
            for step in range(6):
                model.zero_grad()
                (model(data(step + 10 * rank * (not is_parallel))) - 1).square().mean().backward()
                if is_odd and step == 3:
                    if fault == "cleared":
                        optimizer.zero_grad()
                    elif fault == "shrunk":
                        inner[0].bias.grad.mul_(0.5)
                    elif is_parallel:
                        inner[3].weight.grad[0] *= 2**16
                optimizer.step()


def test_the_verdict_is_the_mistake_and_its_rank():
    on_ranks(2, train_each)
    for fault, expected in VERDICTS.items():
        verdict = open_run(fault).diagnose()
        assert (verdict.rule, verdict.name, verdict.step) == expected
        assert verdict.ranks == (1,) or fault == "shrunk"  # of two, either may be the one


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
