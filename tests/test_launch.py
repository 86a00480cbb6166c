"""How the ranks of a job come to write one run."""

import itertools
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from monitor import TrainerMon, launch, open_run
from tests.harness import REPOSITORY, mlp, run_python, sgd, train
from tests.ranks import SAID, on_ranks

# The second rank starts late, so its clock alone would name another folder.
SCRIPT = """
import os, time, torch, torch.distributed as dist
from monitor import TrainerMon
time.sleep(1.5 * int(os.environ["RANK"]))
mon = TrainerMon(strict=True)
with open(f"folder{os.environ['RANK']}", "w") as file:
    print(mon.output_dir, os.readlink("/proc/self/ns/net"), file=file)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters())
mon.monitor(model, optimizer)
for step in range(3):
    model(torch.ones(4) * dist.get_rank()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""


def the_one_run():
    (folder,) = Path("monitor_output").iterdir()
    jobs = {json.loads(path.read_text())["job"] for path in folder.glob("rank*/attempt0/attempt.json")}
    assert len(jobs) == 1
    assert jobs != {0}
    return open_run(folder)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_makes_one_run_also_from_nodes_in_separate_network_namespaces(nodes, free_port, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    if nodes == 1:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port}"]
    else:
        command = ["unshare", "--map-root-user", "--net", sys.executable, REPOSITORY / "tests/two_nodes.py"]
    assert "trainermon" not in run_python([*command, "train.py"]).stderr
    run = the_one_run()
    folders, networks = zip(*(Path(f"folder{rank}").read_text().split() for rank in range(2)), strict=True)
    assert (set(folders), len(set(networks))) == ({str(run.path)}, nodes)
    assert run.stats("grad", "weight", merged=True)["mean"].to_pylist() == [0.5] * 3
    assert run.stats("grad_local", "weight", steps=0)["mean"].to_pylist() == [0, 1]
    assert len(run.collectives("all_reduce")) == 6


def start_late(rank, join, order):
    model = mlp()
    optimizer = sgd(model)
    join() if order == "group first" else None
    time.sleep(1.2 * rank)
    mon = TrainerMon(strict=True).monitor(model, optimizer)
    join() if order == "monitor first" else None
    with mon:
        dist.all_reduce(model[0].bias.detach().clone())
        train(model, optimizer)
    return mon.output_dir, SAID


@pytest.mark.parametrize("order", ["group first", "monitor first"])
def test_ranks_agree_on_the_default_folder_without_a_collective(order):
    results = on_ranks(2, start_late, order, joins=False)
    run = the_one_run()
    assert results == [(run.path, [])] * 2
    assert [(row["rank"], row["seq"]) for row in run.collectives().to_pylist()] == [(0, 0), (1, 0)]
    assert run.scalars("overview/loss")["rank"].to_pylist() == [0, 1] * 2


def test_ranks_with_no_way_to_agree_say_so(monkeypatch, said):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with TrainerMon().monitor(model := mlp(), optimizer := sgd(model)) as mon:
        train(model, optimizer)
    assert open_run(mon.output_dir).ranks() == [1]
    assert ["Set output_dir" in message for message in said()] == [True]


def restart_on_two_nodes(rank):
    os.environ.update(GROUP_WORLD_SIZE="2", TORCHELASTIC_RESTART_COUNT=str(rank))
    with TrainerMon(strict=True).monitor(model := mlp(), optimizer := sgd(model)):
        train(model, optimizer)


def test_nodes_that_have_counted_their_restarts_differently_are_still_one_job():
    on_ranks(2, restart_on_two_nodes)
    assert the_one_run().scalars("overview/loss")["rank"].to_pylist() == [0, 1] * 2


def train_from(rank, first, end):
    with TrainerMon(output_dir="run", strict=True).monitor(model := mlp(), optimizer := sgd(model), step=first):
        train(model, optimizer, end - first)


def test_a_job_resumed_on_fewer_ranks_hides_the_later_steps_of_those_it_lacks():
    on_ranks(3, train_from, 0, 4)
    on_ranks(2, train_from, 2, 3)
    losses = open_run("run").scalars("overview/loss").to_pylist()
    assert [(row["step"], row["rank"]) for row in losses] == [(s, r) for s in range(3) for r in range(3 - s // 2)]


def test_scripts_that_start_in_one_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr(launch, "DEFAULT_NAME", "now")
    monitors = []
    for _ in range(3):
        monkeypatch.setattr(launch, "_folders_in_use", set())  # as in another process
        monitors.append(TrainerMon())
    for each in monitors:
        with each.monitor(model := torch.nn.Linear(1, 1), optimizer := torch.optim.SGD(model.parameters())):
            optimizer.step()
    assert [each.output_dir.name for each in monitors] == ["now", "now_2", "now_3"]


def test_a_job_that_goes_back_to_an_earlier_checkpoint_under_one_store_is_the_later_job(monkeypatch):
    """As on several nodes, where torchrun keeps its store and no count of restarts is common to all."""
    store, clock = dist.HashStore(), itertools.count(10**9, -1000)  # each rank's clock is behind the one before
    monkeypatch.setattr(launch, "_store", lambda: store)
    monkeypatch.setattr(launch, "time", SimpleNamespace(time_ns=clock.__next__))

    def number_in_a_new_process(rank, ranks, first_step):
        monkeypatch.setattr(launch, "_times_agreed", Counter())
        monkeypatch.setattr(launch, "rank_and_size", lambda: (rank, ranks))
        return launch.job_number(Path("run"), first_step)

    jobs = []
    for ranks, first_step in [(2, 0), (2, 10), (2, 20), (2, 10), (4, 10), (2, 10), (2, 20), (2, 10)]:
        (agreed,) = {number_in_a_new_process(rank, ranks, first_step) for rank in range(ranks)}
        jobs.append(agreed)
    assert jobs == sorted(set(jobs))


def record_one_rank_and_then_all(rank):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    for step, ranks in [(0, [0]), (2, None)]:
        with TrainerMon(output_dir="run", ranks=ranks).monitor(model, optimizer := sgd(model), step=step):
            train(model, optimizer, 2)


def test_ranks_agree_on_a_job_though_one_has_had_no_part_in_the_last():
    on_ranks(2, record_one_rank_and_then_all)
    assert open_run("run").scalars("overview/loss")["rank"].to_pylist() == [0, 0, 0, 1, 0, 1]
