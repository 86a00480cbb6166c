"""Under each strategy, a job reads as the one process that it stands for, and trains to the same bits."""

import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from torch.profiler import profile

from monitor import IncompleteWarning, Run, TrainerMon, open_run
from monitor.probes.gradients import GradientProbe
from tests import strategies
from tests.oracle import Oracle, assert_row
from tests.ranks import SAID, on_ranks
from tests.strategies import MAX_NORM, STEPS, STRATEGIES, Net, global_batch, loss_of

pytestmark = pytest.mark.filterwarnings("error::monitor.IncompleteWarning")

OPS = {
    "c10d::allreduce_": "all_reduce",
    "c10d::broadcast_": "broadcast",
    "c10d::allgather_": "all_gather",
    "c10d::_allgather_base_": "all_gather_into_tensor",
    "c10d::_reduce_scatter_base_": "reduce_scatter_tensor",
    "c10d::send": "send",
    "c10d::recv_": "recv",
}


def train_twice(rank, name, folder):
    """The profiler counts on the run without the monitor, so it owes nothing to the monitor's kernels."""
    plain = STRATEGIES[name][1]()
    with profile() as profiler:
        plain.train()
    counts = Counter(OPS[event.name] for event in profiler.events() if event.name.startswith("c10d::"))
    expected_bits = plain.bits()

    setup = STRATEGIES[name][1]()
    config = {"strict": True, "output_dir": folder, "gradients": {"applied": True}, "collectives": {"pre": True}}
    with TrainerMon(config).monitor(setup.model, setup.optimizer):
        setup.train()
    return {"is_same": setup.bits() == expected_bits, "counts": counts, "said": SAID, "clips": bool(setup.clip)}


@dataclass
class Job:
    name: str
    run: Run
    results: list
    oracle: Oracle


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    @cache
    def job_of(name, backend="gloo"):
        folder = tmp_path_factory.mktemp(name)
        results = on_ranks(STRATEGIES[name][0], train_twice, name, folder, backend=backend)
        return Job(name, open_run(folder), results, one_process(results[0]["clips"]))

    return job_of


@pytest.fixture(
    params=[
        *(pytest.param([name], id=name) for name in STRATEGIES),
        *(pytest.param([name, "nccl"], id=f"{name}-nccl", marks=pytest.mark.gpu) for name in STRATEGIES),
    ]
)
def job(request, job_of):
    return job_of(*request.param)


def one_process(clips):
    oracle = Oracle(model := Net(), optimizer := torch.optim.SGD(model.parameters(), **strategies.SGD))
    oracle.losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(model(global_batch(step)))).backward()
        oracle.losses.append(loss.item())
        oracle.keep_gradients()
        if clips:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
        oracle.keep_gradients("grad_applied")
        oracle.take_step()
    return oracle


def by_key(table):
    rows = {(row["step"], row["kind"], row["name"]): row for row in table.to_pylist()}
    assert len(rows) == len(table)
    return rows


def test_training_is_bit_identical_and_the_monitor_has_nothing_to_say(job):
    assert [result["is_same"] for result in job.results] == [True] * len(job.results)
    assert [message for result in job.results for message in result["said"]] == []


def test_merged_statistics_equal_those_of_one_process(job):
    kinds = ["weight", "grad", "grad_applied", "update", "state"]
    job.oracle.assert_matches(by_key(job.run.stats(kinds, merged=True)), kinds)


def test_merged_norms_equal_those_of_one_process(job):
    merged = {(row["step"], row["name"]): row["value"] for row in job.run.scalars(merged=True).to_pylist()}
    for step in range(STEPS):
        norm = job.oracle.norm
        assert merged[step, "overview/grad_norm"] == pytest.approx(norm(step, "grad"))
        assert merged[step, "overview/grad_norm_applied"] == pytest.approx(norm(step, "grad_applied"))
        assert merged[step, "overview/weight_norm"] == pytest.approx(norm(step, "weight"))
        assert merged[step, "overview/update_ratio"] == pytest.approx(norm(step, "update") / norm(step, "weight"))
        # A pipeline starts backward from each micro-batch's whole loss, and divides the gradients afterwards.
        factor = strategies.MICRO_BATCHES if job.name in ("gpipe", "1f1b_and_fsdp2", "zero_bubble") else 1
        assert merged[step, "overview/loss"] == pytest.approx(factor * job.oracle.losses[step])


def test_merged_activations_equal_those_of_one_process(job):
    # In its first step a pipeline also runs the model to learn the shapes.
    rows = by_key(job.run.stats("activation", ["stem", "blocks.*", "head"], steps=[1, 2], merged=True))
    expected = {key for key in job.oracle.values if key[0] and key[1] == "activation" and key[2] != "(root)"}
    assert set(rows) == expected
    for key in expected:
        assert_row(rows[key], np.concatenate(job.oracle.values[key]), key)


def test_the_count_of_collectives_equals_the_profilers(job):
    for rank, result in enumerate(job.results):
        assert result["counts"]
        assert Counter(job.run.collectives(ranks=rank)["op"].to_pylist()) == result["counts"]


def test_a_sequence_number_means_one_collective_on_all_ranks_of_its_group(job):
    calls = {}
    for row in job.run.collectives().to_pylist():
        assert "strategies.py[" in row["site"]
        if row["op"] not in ("send", "recv"):
            calls.setdefault((row["group"], row["members"], row["seq"]), []).append(row)
    for (_, members, _), rows in calls.items():
        assert len({(row["step"], row["op"], row["bytes"]) for row in rows}) == 1
        assert [str(rows[0]["rank"]), str(rows[-1]["rank"])] == [members[0], members[-1]]


@pytest.mark.parametrize(
    "name", ["ddp", "ddp_3_ranks", "by_hand", "fsdp1", "fsdp1_original_parameters", "fsdp2", "hsdp"]
)
def test_grad_local_is_each_ranks_own_gradient_over_its_micro_batches(job_of, name):
    ranks = STRATEGIES[name][0]
    for rank in range(ranks):
        loss_of((model := Net())(global_batch(0).chunk(ranks)[rank])).backward()
        rows = by_key(job_of(name).run.stats("grad_local", ranks=rank, steps=0))
        assert len(rows) == len(list(model.parameters()))
        for key, parameter in model.named_parameters():
            assert_row(rows[0, "grad_local", key], parameter.grad, key)


@pytest.mark.parametrize("name", ["fsdp1_with_replicas", "fsdp2_with_replicas"])
def test_grad_local_covers_every_micro_batch_when_fsdp_reduces_each(job_of, name):
    parts = []
    for micro_batch in global_batch(0).chunk(4)[2:]:
        (loss_of((model := Net())(micro_batch)) / 2).backward()
        parts.append(model.stem.weight.grad)
    (row,) = job_of(name).run.stats("grad_local", "stem.weight", ranks=1, steps=0).to_pylist()
    assert_row(row, torch.cat(parts))


def train_with_a_failing_probe(rank):
    setup = strategies.fsdp2(dp=2)
    if rank:
        GradientProbe._measure = lambda *args: 1 / 0
    with TrainerMon(output_dir="run").monitor(setup.model, setup.optimizer):
        setup.train()
        torch.distributed.reduce(torch.ones(1), dst=0)


def test_a_probe_that_fails_on_one_rank_leaves_its_norm_out_and_a_final_reduce_lacks_nothing():
    on_ranks(2, train_with_a_failing_probe)
    with pytest.warns(IncompleteWarning, match='not every shard.*"overview/grad_norm"'):
        found = open_run("run").scalars("overview/*_norm", merged=True)
    assert found["name"].to_pylist() == ["overview/weight_norm"] * STEPS
    assert open_run("run").stats("comm", "reduce/*", merged=True)["mean"].to_pylist() == [2]


def test_ddps_bucket_is_measured_after_its_reduction(job_of):
    job = job_of("ddp")
    for row in job.run.stats("comm", "all_reduce/*/post_0").to_pylist():
        assert row["name"] == "all_reduce/strategies.py:backward/post_0"
        gradients = [parts[0] for key, parts in job.oracle.values.items() if key[:2] == (row["step"], "grad")]
        assert_row(row, np.concatenate(gradients))
    calls = job.run.collectives("all_reduce").to_pylist()
    assert [(row["module"], row["phase"], row["observed"]) for row in calls] == [("(root)", "backward", True)] * 6


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1_original_parameters", "fsdp2", "tensor_parallel"])
def test_collectives_belong_to_the_module_that_made_them(job_of, name):
    found = Counter(
        (row["module"], row["phase"], row["op"])
        for row in job_of(name).run.collectives(ranks=1, steps=1).to_pylist()
        if row["observed"]
    )
    for block in (f"blocks.{index}" for index in range(4)):
        if name == "tensor_parallel":
            assert (
                found[f"{block}.down", "forward", "all_reduce"] == found[f"{block}.up", "backward", "all_reduce"] == 2
            )
        else:
            assert found[block, "forward", "all_gather_into_tensor" if name == "fsdp2" else "all_gather"] >= 1
            assert found[block, "backward", "reduce_scatter_tensor"] == 1


def test_a_result_that_is_still_on_its_way_is_measured_when_training_has_waited_for_it(job_of):
    job = job_of("tensor_parallel")
    rows = by_key(job.run.stats(["activation", "activation_grad"], ["*.down", "*.norm"], ranks=1))
    assert len(rows) == STEPS * 4 * 4
    for key, row in rows.items():
        assert_row(row, np.concatenate(job.oracle.values[key]), key)


@pytest.mark.parametrize(
    ("name", "ranks", "whole"),
    [
        ("fsdp2", [0, 1, 3], set()),
        ("hsdp", [1, 2], None),
        ("ddp", [1], None),
        ("fsdp2_with_replicas", [0], {"head.weight", "head.bias"}),
    ],
)
def test_without_some_ranks_only_whole_rows_are_given_and_that_is_said(job_of, name, ranks, whole):
    job = job_of(name)
    with pytest.warns(IncompleteWarning, match=r"ranks? [0-3, ]+ (is|are) missing from steps 0, 1, 2") as caught:
        rows = by_key(job.run.stats(["weight", "activation"], ranks=ranks, merged=True))
    assert caught[0].filename == __file__
    assert {key[1:] for key in rows} == {
        ("weight", each) for each in (dict(Net().named_parameters()) if whole is None else whole)
    }
    for key, row in rows.items():
        assert_row(row, job.oracle.values[key][0], key)
    with pytest.warns(IncompleteWarning, match="overview/grad_norm"):
        assert not job.run.scalars("overview/grad_norm", ranks=ranks, merged=True)


def train_stages_with_the_same_names(rank):
    torch.manual_seed(rank)
    model = torch.nn.Linear(2, 2)
    with TrainerMon(output_dir="run").monitor(model, optimizer := torch.optim.SGD(model.parameters())):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_replicas_that_differ_are_said():
    on_ranks(2, train_stages_with_the_same_names)
    with pytest.warns(IncompleteWarning, match='replicas differ in "weight/weight"'):
        open_run("run").stats("weight", merged=True)
    with pytest.warns(IncompleteWarning, match='replicas differ in "overview/weight_norm"'):
        assert not open_run("run").scalars("overview/weight_norm", merged=True)


def watch_each_placement(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, model = torch.distributed.device_mesh.init_device_mesh("cpu", (2,)), torch.nn.Linear(2, 2)
    with TrainerMon(output_dir="run", strict=True).monitor(model, torch.optim.SGD(model.parameters())) as mon:
        for name, placement in [("shard", Shard(0)), ("replica", Replicate()), ("partial", Partial())]:
            mon.watch(name, DTensor.from_local(torch.ones(3), mesh, [placement]))
            mon.log(**{name: DTensor.from_local(torch.ones(1), mesh, [placement if name != "shard" else Replicate()])})
    return SAID


def test_a_partial_tensor_is_never_given_as_the_sum():
    said = on_ranks(2, watch_each_placement)[0]
    run = open_run("run")
    assert "not yet reduced" in said[0]
    assert set(run.scalars()["name"].to_pylist()) == {"overview/shard", "overview/replica"}
    assert len(run.collectives()) == 0
    with pytest.warns(IncompleteWarning, match='Partial DTensor.*"watched/partial"'):
        assert [(row["name"], row["count"]) for row in run.stats(merged=True).to_pylist()] == [
            ("shard", 6),
            ("replica", 3),
        ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run.stats(name="partial")["count"].to_pylist() == [3, 3]
