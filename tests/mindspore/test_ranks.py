"""Two workers under `msrun`, on loopback. One job makes all the runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore import Tensor

from monitor import open_run
from tests.harness import REPOSITORY, background
from tests.mindspore import worker
from tests.mindspore.harness import data, gradients, to_numpy
from tests.oracle import assert_row

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    scripts = Path(sys.executable).parent
    options = "--worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --join=True --cluster_time_out=120"
    command = [scripts / "msrun", *options.split(), f"--master_port={port}", worker.__file__]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    with background(command, cwd=folder, env=environment, stderr=subprocess.STDOUT) as process:
        output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output[-4000:]
    return folder


def rows_of(run, kind, rank):
    return {row["name"]: row for row in run.stats(kind, ranks=rank, steps=0).to_pylist()}


def given(rank, size):
    return worker.given(rank, size).astype(np.float64)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("function", "size", "source"), [("mint_sync", 3, 1), ("mint_async", 5, 0), ("ops_sync", 7, 1), ("ops_async", 9, 0)]
)
def test_all_reduce_and_broadcast_have_their_values(job, rank, function, size, source):
    run = open_run(job / "all")
    rows, site = rows_of(run, "comm", rank), f"worker.py:{function}"
    assert_row(rows[f"all_reduce/{site}/pre_0"], given(rank, size))
    assert_row(rows[f"all_reduce/{site}/post_0"], given(0, size) + given(1, size))
    assert_row(rows[f"broadcast/{site}/post_0"], given(source, size + 1))
    assert (f"broadcast/{site}/pre_0" in rows) == (rank == source)
    calls = [each for each in run.collectives(ranks=rank).to_pylist() if each["site"].endswith(function)]
    assert [(each["op"], each["seq"], each["bytes"], each["observed"], each["members"]) for each in calls] == [
        ("all_reduce", size - 3, 4 * size, True, "0-1"),
        ("broadcast", size - 2, 4 * size + 4, True, "0-1"),
    ]
    assert calls[1]["peer"] == source


def test_a_call_has_its_module_and_one_never_waited_for_is_not_read(job):
    run = open_run(job / "all")
    calls = {each["site"].rpartition(" ")[2]: each for each in run.collectives(ranks=0).to_pylist()}
    assert (calls["in_forward"]["module"], calls["in_forward"]["phase"]) == ("body.2", "forward")
    assert not calls["never_waited"]["observed"]
    assert "all_reduce/worker.py:never_waited/post_0" not in rows_of(run, "comm", 0)
    assert "wait() was never called" in run.notes()["message"][0].as_py()


def test_filters_log_only_and_ranks(job):
    assert list(rows_of(open_run(job / "filtered"), "comm", 0)) == [
        "all_reduce/worker.py:mint_sync/post_0",
        "broadcast/worker.py:mint_sync/post_0",
    ]
    listed = open_run(job / "listed")
    assert (len(listed.stats("comm")), len(listed.collectives(ranks=0))) == (0, 16)
    assert "broadcast is called at" in " ".join(listed.notes()["message"].to_pylist())
    assert open_run(job / "second").ranks() == [1]


@pytest.mark.parametrize("folder", ["monitor_output/*", "reducer"])
def test_gradients_before_and_after_their_reduction(job, folder):
    (path,) = job.glob(folder)
    run, (model, optimizer) = open_run(path), worker.build()
    own = [
        to_numpy(gradients(model, optimizer, rank, lambda model, seed: model(Tensor(data(seed))).square().mean())[1][0])
        for rank in range(2)
    ]
    for rank in range(2):
        assert_row(rows_of(run, "grad_local", rank)["up.weight"], own[rank])
        assert_row(rows_of(run, "grad", rank)["up.weight"], (own[0] + own[1]) / 2)
    assert run.alerts() == []


def test_a_planted_nan_is_placed(job):
    verdict = open_run(job / "nan").diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", worker.NAN_STEP, "body.2")
    assert list(verdict.ranks) == [worker.NAN_RANK]


def test_gradients_that_are_not_reduced_are_found(job):
    assert open_run(job / "unreduced").diagnose().rule == "unsynced_gradients"
