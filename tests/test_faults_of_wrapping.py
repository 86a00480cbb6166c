"""Mistakes in how a job's model is wrapped, seeded or scheduled. No one rank is to blame for them."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from tests.harness import data, mlp, train
from tests.ranks import SAID, on_ranks

pytestmark = pytest.mark.slow

NORM = ["3.weight", "3.bias"]
#: The verdict's rule and step, a word of its advice, and the parameters that it lists.
VERDICTS = {
    "the root is not sharded": ("unsynced_gradients", 0, "fully_shard", NORM),
    "a layer is unfrozen under DDP": ("unsynced_gradients", 3, "unfreezing", NORM),
    "a layer is unfrozen under DDP, with clipping": ("unsynced_gradients", 3, "unfreezing", NORM),
    "tensor-parallel ranks get other batches": ("unsynced_gradients", 0, "same batch", ["2.bias", *NORM]),
    "HSDP's ranks are seeded apart": ("replica_drift", 0, "seed", ["0.weight", "0.bias", "2.weight", "2.bias"]),
    "one shard's scheduler is not stepped": ("learning_rate", 3, "every rank", []),
}


def wrapped(fault, rank):
    model = mlp(rank * ("seeded" in fault)).append(nn.LayerNorm(3))
    mesh = (
        init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b")) if "HSDP" in fault else init_device_mesh("cpu", (2,))
    )
    if "root" in fault:
        for layer in model[0], model[2]:
            fully_shard(layer, mesh=mesh)
        return model
    if "DDP" in fault:
        model[3].requires_grad_(False)
        return DistributedDataParallel(model)
    if "tensor" in fault:
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh)


def train_each(rank):
    for fault in VERDICTS:
        model = wrapped(fault, rank)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with TrainerMon(output_dir=fault, strict=True).monitor(model, optimizer) as mon:
            for step in range(6):
                if step == 3:
                    model.requires_grad_()
                model.zero_grad()
                # Not one shift for all three, which the norm would take out of earlier gradients, but for rounding.
                (model(data(step + 10 * rank)) - torch.randn(3) - rank * torch.arange(3)).square().mean().backward()
                if "clipping" in fault:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                mon.log(lr=0.5 + rank * ("scheduler" not in fault))
                optimizer.step()
                optimizer.param_groups[0]["lr"] *= 0.9 if "scheduler" in fault and rank == 0 else 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    on_ranks(2, train_each, cwd=(folder := tmp_path_factory.mktemp("wrapping")))
    return folder


@pytest.mark.parametrize("fault", VERDICTS)
def test_the_verdict_names_the_mistake_and_only_the_parameters_that_it_touches(folder, fault):
    rule, step, word, names = VERDICTS[fault]
    verdict = open_run(folder / fault).diagnose()
    assert (verdict.rule, verdict.step, verdict.ranks, word in verdict.advice) == (rule, step, (0, 1), True)
    everyone = [f"{layer}.{part}" for layer in "023" for part in ("weight", "bias")]
    assert [each for each in everyone if each in " ".join([verdict.message, *verdict.evidence])] == names
    assert {each.rule for each in open_run(folder / fault).alerts()} <= {rule, "replica_drift"}


@pytest.mark.parametrize("fault", list(VERDICTS)[:2])
def test_the_drift_that_follows_lists_no_shard(folder, fault):
    (drift,) = [each for each in open_run(folder / fault).alerts() if each.rule == "replica_drift"]
    assert (drift.step, drift.name) == (VERDICTS[fault][1] + 1, "3.weight")


def sit_out(rank):
    optimizer = torch.optim.SGD((model := DistributedDataParallel(mlp())).parameters(), 0.01)
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        for epoch in range(2):
            with model.join():
                for step in range(4 if rank else 1):
                    time.sleep(0.5 * (step > 0 and not epoch))
                    optimizer.zero_grad()
                    model(data(step + 10 * rank)).square().mean().backward()
                    optimizer.step()


def test_the_time_that_a_rank_sits_out_is_no_part_of_its_next_step():
    on_ranks(2, sit_out)
    seconds = open_run("run").scalars("overview/step_seconds", 0).to_pydict()
    assert seconds["step"] == [0, 4] and seconds["value"][1] < 1.5


class Reducing(torch.optim.Adam):
    is_sound = True

    def step(self):
        for parameter in self.param_groups[0]["params"] if self.is_sound else ():
            torch.distributed.all_reduce(parameter.grad)
        super().step()


def reduce_inside_the_step(rank):
    optimizer = Reducing((model := mlp()).parameters(), 1e-3)
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        for step in range(14):
            optimizer.is_sound = step < 12
            model.zero_grad()
            model(data(2 * step + rank)).square().mean().backward()
            optimizer.step()
    return SAID


def test_an_optimizer_that_reduces_by_itself_is_no_fault_until_it_stops():
    said, _ = on_ranks(2, reduce_inside_the_step)
    assert "reduces over the ranks inside step()" in said[0]
    assert min((each.step, each.rule) for each in open_run("run").alerts()) == (12, "unsynced_gradients")


class SharingUpdates(torch.optim.SGD):
    """As the first distributed Muon: each rank works out some of the updates, from gradients that DDP has averaged."""

    @torch.no_grad()
    def step(self):
        for at, parameter in enumerate(self.param_groups[0]["params"]):
            torch.distributed.all_reduce(update := parameter.grad * (at % 2 == torch.distributed.get_rank()))
            parameter -= 0.01 * update


def share_updates_past_ddp(rank):
    optimizer = SharingUpdates((model := DistributedDataParallel(mlp())).parameters())
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        for step in range(4):
            model.zero_grad()
            (model if step < 2 else model.module)(data(2 * step + rank)).square().mean().backward()
            optimizer.step()


def test_an_optimizer_that_shares_its_updates_does_not_stand_in_for_ddp():
    on_ranks(2, share_updates_past_ddp)
    assert {(each.step, each.rule) for each in open_run("run").alerts()} == {(2, "unsynced_gradients")}


def reduce_a_temporary_where_a_gradient_will_lie(rank):
    optimizer = torch.optim.SGD((model := nn.Linear(6, 3)).parameters(), 0.1)
    # Two storages at one address, as a caching allocator hands out a block again.
    model.bias.grad = torch.from_numpy(block := np.zeros(3, np.float32))
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        (output := model(data(0, 4, 6))).register_hook(lambda _: torch.distributed.all_reduce(torch.from_numpy(block)))
        output.sum().backward()
        model.bias.grad.mul_(0.01)
        optimizer.step()


def test_a_freed_temporary_is_not_taken_for_the_gradient_that_got_its_memory():
    on_ranks(2, reduce_a_temporary_where_a_gradient_will_lie)
    assert open_run("run").stats("grad", "bias", ranks=0)["max"].to_pylist() == [4]


class ReducingFlat(torch.optim.SGD):
    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"]]
        torch.distributed.all_reduce(flat := torch.cat([each.flatten() for each in gradients]) / 2)
        for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
        super().step()


def leave_the_reduction_to_the_optimizer(rank):
    optimizer = ReducingFlat((model := DistributedDataParallel(mlp())).parameters(), 0.01)
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer), model.no_sync():
        train(model, optimizer, 4, lambda model, step: model(data(2 * step + rank)).square().mean())


def test_ddp_may_be_told_to_leave_the_reduction_to_the_optimizer():
    on_ranks(2, leave_the_reduction_to_the_optimizer)
    assert open_run("run").alerts() == []


class Sharded(torch.optim.SGD):
    """Each rank updates half of each parameter."""

    def __init__(self, parameters, way):
        super().__init__(parameters, 0.01)
        self.way, self.halves = way, {}
        for parameter in self.param_groups[0]["params"] if way == "hooks" else ():
            parameter.register_post_accumulate_grad_hook(self.scatter)

    def scatter(self, parameter):
        if self.way == "all_to_all":
            torch.distributed.all_to_all_single(terms := torch.empty_like(parameter.grad), parameter.grad)
            self.halves[parameter] = sum(terms.chunk(2))
        else:
            self.halves[parameter] = torch.empty_like(parameter.grad.chunk(2)[0])
            torch.distributed.reduce_scatter_tensor(self.halves[parameter], parameter.grad)

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter not in self.halves:
                self.scatter(parameter)
            own = parameter.chunk(2)[torch.distributed.get_rank()] - 0.01 * self.halves.pop(parameter)
            torch.distributed.all_gather_into_tensor(parameter, own)


def shard_by_hand(rank):
    def loss_of(model, step):
        output = model(data(2 * step + rank))
        return (all_reduce(output.mean(0)) if way == "shared loss" else output).square().mean()

    for way in ("hooks", "all_to_all", "shared loss"):
        optimizer = Sharded((model := nn.Linear(6, 4)).parameters(), way)
        model.spare = nn.LazyLinear(2, bias=False)
        optimizer.add_param_group({"params": [model.spare.weight]})
        with TrainerMon(output_dir=way, strict=True).monitor(model, optimizer):
            train(model, optimizer, 4, loss_of)


def test_a_sharded_optimizer_may_reduce_in_any_way_and_beside_other_calls():
    on_ranks(2, shard_by_hand)
    assert [open_run(way).alerts() for way in ("hooks", "all_to_all", "shared loss")] == [[], [], []]


def reduce_a_few(rank):
    norms = {}
    for way in ("matrix", "vector", "wrapped"):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
        net = DistributedDataParallel(model) if way == "wrapped" else model
        model[0].spare = nn.LazyLinear(3) if way == "matrix" else None
        with TrainerMon(output_dir=way, strict=True).monitor(net, optimizer):
            net(data(rank)).square().mean().backward()
            torch.distributed.all_reduce((model[0].bias if way == "vector" else model[0].weight).grad)
            norms[way] = model[0 if way == "matrix" else 2].weight.grad.double().norm().item()
            if way != "matrix":
                model[2].weight.grad.mul_(0.01)
            optimizer.step()
    return norms


def test_gradients_are_read_again_where_all_but_experts_are_reduced_and_not_after_clipping_for_a_few():
    norms = on_ranks(2, reduce_a_few)
    for way, name in {"matrix": "0.weight", "vector": "2.weight", "wrapped": "2.weight"}.items():
        assert open_run(way).stats("grad", name)["norm"].to_pylist() == pytest.approx([each[way] for each in norms])


def share_updates_of_gradients_reduced_by_hand(rank):
    optimizer = SharingUpdates((model := mlp()).parameters())
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        all_reduce(model(data(rank)).mean(0)).square().mean().backward()
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()
    return SAID


def test_updates_that_are_shared_after_a_reduction_by_hand_are_not_taken_for_gradients():
    assert on_ranks(2, share_updates_of_gradients_reduced_by_hand) == [[], []]
