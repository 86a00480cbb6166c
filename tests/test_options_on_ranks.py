"""Options beyond the default config, and partly frozen or pipelined models, on two real ranks."""

import time

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from tests.harness import Function, data, mlp, sgd, train
from tests.ranks import SAID, on_ranks

pytestmark = pytest.mark.slow

ROUTER_HOOK = {"recording_l2_features": True, "l2_targets": {"moe_router_logit_hook": ["gate"]}}


def with_split_routers(rank):
    def mix(self, x):
        shares = self.gate(x).softmax(-1)
        shares = shares.full_tensor() if hasattr(shares, "full_tensor") else shares
        return sum(shares[:, [at]] * expert(x) for at, expert in enumerate(self.experts))

    mesh = init_device_mesh("cpu", (2,))
    styles = RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(use_local_output=False)
    for number, style in enumerate(styles):
        for name, config in (("features", {"features": True}), ("hook", ROUTER_HOOK)):
            model = Function(mix, gate=nn.Linear(6, 4), experts=nn.ModuleList(nn.Linear(6, 6) for _ in range(4)))
            parallelize_module(model, mesh, {"gate": style})
            with TrainerMon(config, output_dir=f"{name}{number}", strict=True).monitor(model, optimizer := sgd(model)):
                train(model, optimizer)
    return list(SAID)


def test_scores_that_are_in_flight_or_cut_are_not_computed_on():
    assert sum("gate gets no router figures" in each for each in on_ranks(2, with_split_routers)[0]) == 4
    assert not any(len(open_run(f"features{number}").stats("router_entropy")) for number in range(2))


def in_a_pipeline(rank):
    stage = pipelining.PipelineStage(model := nn.Linear(6, 6), rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    config = {"output_dir": "run", "strict": True, "trace": {"steps": 0, "level": "modules"}}
    with TrainerMon(config).monitor({f"stage{rank}": model}, optimizer := sgd(model)):
        for step in range(2):
            optimizer.zero_grad()
            schedule.step(target=data(step, 8, 6)) if rank else schedule.step(data(step, 8, 6))
            optimizer.step()


def test_a_pipelines_pass_for_its_shapes_is_no_training():
    on_ranks(2, in_a_pipeline)
    run = open_run("run")
    assert run.stats("activation")["count"].to_pylist() == [48] * 4
    assert run.trace(rank=1)["phase"].to_pylist().count("forward") == 2


def partly_frozen(rank):
    (layers := mlp())[0].requires_grad_(False)
    model = FullyShardedDataParallel(layers, use_orig_params=True, device_id=torch.device("cpu"))
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 2, lambda model, step: model(data(2 * step + rank)).square().mean())


def test_a_frozen_part_of_a_flat_parameter_has_no_gradient():
    on_ranks(2, partly_frozen)
    run = open_run("run")
    assert run.alerts() == [] and set(run.stats("grad_local")["name"].to_pylist()) == {"2.weight", "2.bias"}


def split_and_replicated(rank):
    mesh = init_device_mesh("cpu", (2,))
    for name, slow_rank in (("split", 0), ("split again", 1), ("replicated", None)):
        model = mlp()
        if slow_rank is None:
            model = nn.parallel.DistributedDataParallel(model)
        else:
            parallelize_module(model, mesh, {"0": ColwiseParallel(output_layouts=Replicate())})
        with TrainerMon(output_dir=name, trace={"steps": 1}, strict=True).monitor(model, optimizer := sgd(model)):
            for step in range(2):
                time.sleep(0.2 * (rank == slow_rank))
                batch = data(step, 8, 6) if slow_rank is not None else data(step, 8, 6).chunk(2)[rank]
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()


def test_neither_timing_nor_the_kind_of_parallelism_is_a_difference():
    on_ranks(2, split_and_replicated)
    assert [main(["compare", "split", other]) for other in ("split again", "replicated")] == [0, 0]


def overflowing_on_one_rank(rank):
    model = Function(
        lambda self, x: self.head(x + self.down(self.up(x).abs() + 1)),
        up=nn.Linear(6, 8),
        down=nn.Linear(8, 6),
        head=nn.Linear(6, 2),
    )
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    with TrainerMon(output_dir="run", trace={"steps": 1}, strict=True).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 1)
        model.down.weight.data.to_local().fill_(1e38 if rank else 0)
        train(model, optimizer, 1)


def test_what_adds_up_another_ranks_overflow_is_not_its_maker():
    on_ranks(2, overflowing_on_one_rank)
    assert "It was made by functional.linear" in open_run("run").diagnose().message
