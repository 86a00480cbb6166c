"""Faults that show only across ranks, and jobs that hang, on real processes over gloo."""

import json
import math
import os
import re
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks import healthy
from monitor import TrainerMon, open_run
from monitor.board.query import Query
from monitor.board.runs import FollowedRun
from monitor.board.summary import summary
from monitor.cli.main import main
from monitor.demo.faults import change_output, with_one_nan
from monitor.demo.recipe import Recipe
from monitor.demo.workloads import WORKLOADS
from monitor.heartbeat import Call, Heartbeat
from monitor.rules.causes import diagnose
from monitor.rules.hangs import LongPause
from tests.harness import SCRIPT_START, background, events_in, run_python, wait_for
from tests.ranks import on_ranks, script_on_ranks, statuses
from tests.test_alerts import webhook

pytestmark = pytest.mark.slow


def trained(rank, strategy, plant, at=6, steps=10, **config):
    recipe = healthy.RUNS[strategy].build(0, steps) if strategy in healthy.RUNS else Recipe(WORKLOADS["gpt"])
    if strategy not in healthy.RUNS:
        recipe.network = torch.nn.parallel.DistributedDataParallel(recipe.model)
    model = recipe.model if strategy == "inner" else recipe.network
    with TrainerMon(output_dir="run", strict=True, **config).monitor(model, recipe.optimizer):
        for step in range(steps):
            if step == at:
                plant(recipe)
            recipe.train_step()


def verdict():
    found = open_run("run").diagnose()
    return found and (found.rule, found.name, found.step, found.ranks)


def nan_on_rank_1(recipe):
    change_output(recipe, "blocks.1.mlp_norm", with_one_nan if recipe.rank == 1 else lambda same: same)


@pytest.mark.parametrize("strategy", ["fsdp2", "tensor_parallel"])
def test_a_nan_is_traced_to_its_rank_under_sharding(strategy):
    on_ranks(2, trained, strategy, nan_on_rank_1)
    assert verdict() == ("nonfinite", "blocks.1.mlp_norm", 6, (1,))


def broadcast_slowly(rank):
    recipe = Recipe(WORKLOADS["conv_net"])
    recipe.network = torch.nn.parallel.DistributedDataParallel(recipe.model)
    recipe.before_forward = lambda: time.sleep(0.2 * (rank == 0))
    with TrainerMon(output_dir="run", strict=True).monitor(recipe.network, recipe.optimizer):
        for _ in range(16):
            recipe.train_step()


def test_waiting_for_ddps_buffers_is_no_input_stall():
    on_ranks(2, broadcast_slowly)
    assert [alert.ranks for alert in open_run("run").alerts() if alert.rule == "input_stall"] == [(0,)]


def load_slowly_into_a_pipeline(rank):
    model = torch.nn.Linear(8, 8)
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cpu")), 2, torch.nn.functional.mse_loss)
    optimizer, config = (
        torch.optim.SGD(model.parameters(), 1e-3),
        {"every": 10, "alerts": {"input_stall": {"steps": 4}}},
    )
    with TrainerMon(config, output_dir="run", strict=True).monitor(model, optimizer):
        for _ in range(8):
            time.sleep(0.15 * (rank == 0))
            schedule.step(*[torch.randn(4, 8)] * (rank == 0), target=torch.randn(4, 8))
            optimizer.step()
            optimizer.zero_grad()


def test_waiting_for_an_earlier_stage_is_no_input_stall_in_steps_that_time_no_collectives():
    on_ranks(2, load_slowly_into_a_pipeline)
    assert [alert.ranks for alert in open_run("run").alerts() if alert.rule == "input_stall"] == [(0,)]


def flip_weights(recipe, names=("blocks.1.mlp_norm.weight",), amount=None):
    for name in names if recipe.rank == 1 else ():
        weight = recipe.model.get_parameter(name).data
        weight.view(torch.int32).view(-1)[3] ^= amount or 1


def flip_two_weights(recipe):
    flip_weights(recipe, ["blocks.0.up.weight", "head.weight"], 1 << 20)


def late(rank, *args):
    trained(rank, *args, at=103, steps=125)


def test_drift_in_a_step_without_rows_is_still_placed():
    on_ranks(2, late, "inner", flip_weights)
    assert verdict() == ("replica_drift", "blocks.1.mlp_norm.weight", 103, (0, 1))


def test_drift_of_a_replicated_norm_under_tensor_parallelism_is_found():
    on_ranks(2, trained, "tensor_parallel", flip_weights)
    assert verdict() == ("replica_drift", "blocks.1.mlp_norm.weight", 6, (0, 1))


def test_drift_in_several_parameters_names_them_from_the_rows():
    on_ranks(3, trained, "plain", flip_two_weights)
    assert verdict() == ("replica_drift", "blocks.0.up.weight", 6, (1,))
    assert "head.weight" in open_run("run").diagnose().message


def bypass(recipe):
    recipe.network = recipe.model


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_bypassed_ddp_is_found_when_the_monitor_never_saw_the_wrapper(ranks):
    on_ranks(ranks, trained, "inner", bypass)
    assert verdict() == ("unsynced_gradients", "", 6, tuple(range(ranks)))


def corrupt_after_reduction(recipe):
    gradient, step = lambda: recipe.module("blocks.1.up").weight.grad, recipe.step
    if recipe.rank == 1:
        recipe.before_clipping = lambda: recipe.step == step and gradient().view(-1)[5].mul_(2.0**32)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_gradient_corrupted_after_the_reduction_names_its_rank_and_parameter(ranks):
    on_ranks(ranks, trained, "plain", corrupt_after_reduction)
    assert verdict() in [(rule, "blocks.1.up.weight", 6, (1,)) for rule in ("rank_outlier", "spike")]


def share_data(recipe):
    recipe.batches = recipe.workload.batches(5)


def test_shared_data_is_found_under_fsdp_and_watch_writes_it_to_tensorboard(capsys):
    on_ranks(2, trained, "fsdp2", share_data)
    assert verdict() == ("duplicate_data", "(root)", 8, (0, 1))
    assert main(["watch", "run"]) == 1
    assert "warning: duplicate_data at step 8" in capsys.readouterr().out
    tags = [value.tag for event in events_in(open_run("run").path / "merged") for value in event.summary.value]
    assert sum("duplicate_data" in tag for tag in tags) == 1


def cut_by_hand(rank):
    """As Megatron does: the same names and data on each rank, and different shards of the weights."""
    recipe = Recipe(WORKLOADS["gpt"], seed=rank)
    recipe.batches = recipe.workload.batches(0)
    with TrainerMon(output_dir="run", strict=True).monitor(recipe.model, recipe.optimizer):
        for _ in range(6):
            recipe.train_step()


def test_shards_that_the_script_has_cut_itself_are_not_drifting_replicas():
    on_ranks(2, cut_by_hand)
    assert open_run("run").alerts() == []


def nan_everywhere(rank, url):
    os.environ["no_proxy"] = "127.0.0.1"
    trained(
        rank, "plain", lambda recipe: change_output(recipe, "head", lambda y: y * math.nan), alerts={"webhook": url}
    )


def test_what_all_ranks_find_is_one_alert_and_one_post():
    with webhook() as (url, posts):
        on_ranks(3, nan_everywhere, url)
    assert verdict() == ("nonfinite", "head", 6, (0, 1, 2))
    assert len(posts) == len(open_run("run").alerts()) == 1


JOB = """
import signal, datetime, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={timeout}))
rank, batches = dist.get_rank(), gpt.batches(shape, dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(model)
patience = dict.fromkeys(["rank_lost", "collective_mismatch", "long_pause"], dict(seconds=4))
TrainerMon(output_dir="run", alerts=patience | {alerts}).monitor(model, optimizer)
def average_loss():
    dist.all_reduce(torch.ones(1))
def count_tokens():
    dist.all_reduce(torch.ones(1))
def save_checkpoint():
    time.sleep(600)
def evaluate():
    with torch.no_grad():
        while True:
            model.module(next(batches)[:, :-1])
for index in range(12):
    step()
    is_odd = index == 8 and rank == 1
{body}
"""


def write_job(body, timeout=600, alerts="{}"):
    with open("train.py", "w") as file:  # noqa: PTH123
        file.write(
            SCRIPT_START + JOB.format(timeout=timeout, alerts=alerts, body=textwrap.indent("\n".join(body), "    "))
        )


def job(port, *body, timeout=600):
    write_job(body, timeout)
    return script_on_ranks(2, "train.py", port)


def hang_alerts():
    def found():
        return os.path.exists("run/trainermon.json") and open_run("run").alerts()  # noqa: PTH110

    return wait_for(found, 120)


def test_a_skipped_collective_that_pairs_with_the_next_is_traced_back(free_port):
    with job(free_port, "if not is_odd: average_loss()", "count_tokens()", "dist.barrier()"):
        with background([sys.executable, "-m", "monitor", "watch", "run", "--wait", "--json"]) as watch:
            told = next(line["alert"] for line in map(json.loads, watch.stdout) if "alert" in line)
        result = run_python([sys.executable, "-m", "monitor", "diagnose", "run"], check=False)
    assert (told["rule"], told["ranks"]) == ("collective_mismatch", [1])
    assert told["name"].startswith("all_reduce at ") and told["name"].endswith("] average_loss")
    assert result.returncode == 1 and "count_tokens" in result.stdout and "the stack of rank 1" in result.stdout
    time.sleep(1)
    assert open_run("run").diagnose().rule == "collective_mismatch", "it is still there after the job is killed"


def test_a_mismatch_that_timed_out_is_read_afterwards(free_port):
    with job(free_port, "dist.broadcast(torch.ones(1), 0) if is_odd else average_loss()", timeout=5) as ranks:
        assert all(statuses(ranks))
    found = open_run("run").diagnose()
    assert (found.rule, found.ranks) == ("collective_mismatch", (1,))
    assert "broadcast" in found.message and "average_loss" in found.name


def test_a_long_checkpoint_is_a_note_that_says_who_waits_for_whom(free_port):
    with job(free_port, "if is_odd: save_checkpoint()", "dist.barrier()"):
        (note,) = hang_alerts()
        assert open_run("run").diagnose() is None
    assert (note.rule, note.severity, note.ranks) == ("long_pause", "note", (1,))
    assert "save_checkpoint" in note.message and "rank 0 waits in barrier" in note.message


def test_the_note_on_a_pause_awaits_a_rank_whose_heartbeat_is_a_little_behind():
    def said(saving, waiting):
        shared = {"world_size": 2, "job": 1, "host": "", "pid": 1, "process_started": 0, "step": 9}
        barrier = Call("barrier", "default", "0-1", 0, 0, -1, "train.py[9]", False)
        beats = [
            Heartbeat(rank=0, idle_seconds=waiting, calls=[barrier], is_communicating=True, **shared),
            Heartbeat(rank=1, idle_seconds=saving, **shared),
        ]
        return [each.message for each in LongPause(LongPause.Options()).check_heartbeats(beats)]

    assert said(saving=8.1, waiting=7.1) == said(saving=7.1, waiting=8.1) == []
    assert "rank 0 waits in barrier" in said(saving=9.1, waiting=8.1)[0]
    assert len(said(saving=8.1, waiting=0)) == len(said(saving=11, waiting=7)) == 1


def test_a_frozen_rank_is_lost_while_the_other_waits(free_port):
    with job(free_port, "if is_odd: os.kill(os.getpid(), signal.SIGSTOP)"):
        hang_alerts()
        found = wait_for(lambda: open_run("run").diagnose())
    assert (found.rule, found.ranks, found.step) == ("rank_lost", (1,), 9)
    assert "rank 0 waits in all_reduce" in found.message


def torchrun(port):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    return run_python([*launcher, "--local-addr=127.0.0.1", "train.py"], check=False).returncode


@pytest.mark.parametrize("work", ["evaluate", "save_checkpoint"])
def test_a_rank_that_outlasts_the_timeout_is_named_with_its_place_and_not_as_lost(free_port, work):
    write_job([f"if is_odd: {work}()", "dist.barrier()"], timeout=6)
    assert torchrun(free_port)
    (found,) = open_run("run").alerts()
    assert (found.rule, found.severity, found.ranks, found.step) == ("long_pause", "error", (1,), 9)
    assert re.match(r"rank 1 stayed busy at .* until, after [4-9] seconds, rank 0 failed in barrier", found.message)
    assert "Timed out" in found.evidence[0] and any(line.endswith(f"] {work}") for line in found.evidence)


def test_a_rank_that_is_killed_in_a_long_checkpoint_is_lost_and_is_still_told_of_after_a_restart(free_port, capsys):
    killed = "if is_odd and not os.path.exists('killed'): time.sleep(6), open('killed', 'w'), os.kill(os.getpid(), 9)"
    for _ in range(2):
        with job(free_port, killed, "dist.barrier()") as ranks:
            ended = statuses(ranks)
    assert ended == [0, 0] and open_run("run").alerts() == []
    (told,) = [note for note in summary(FollowedRun(Path("run")), Query(run="run"))["notes"] if "earlier job" in note]
    assert told.startswith('The earlier job "rank0/attempt0" stopped at step 9, rank 1')
    ((folder, found),) = open_run("run").earlier_stops().items()
    assert (found.rule, found.ranks, found.step) == ("rank_lost", (1,), 9)
    assert open_run(folder).diagnose() == found and open_run(folder).earlier_stops() == {}
    assert main(["diagnose", "run"]) == 0
    assert re.search(r'earlier job ".*attempt0" stopped at step 9, rank 1: .* was killed', capsys.readouterr().out)
    with webhook() as (url, posts):
        assert [main(["watch", "run", "--once", "--webhook", url]) for _ in range(2)] == [0, 0]
    assert [(each["alert"]["rule"], "in an earlier job" in each["text"]) for each in posts] == [("rank_lost", True)]


def crash_in_the_first_step(rank, alerts):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    failure = KeyError("label") if rank else RuntimeError("[gloo] Connection closed by peer")
    with pytest.raises(type(failure)), TrainerMon(output_dir="run", alerts=alerts).monitor(model, optimizer):
        raise failure


@pytest.mark.parametrize(("alerts", "severities"), [({}, ["error"]), ({"rank_lost": "note"}, ["note"]), (False, [])])
def test_the_options_of_the_rules_for_hangs_hold_before_any_step_is_recorded(alerts, severities):
    on_ranks(2, crash_in_the_first_step, alerts)
    assert [each.severity for each in open_run("run").alerts()] == severities


@pytest.mark.parametrize(
    ("ending", "words", "other"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed", "pass"),
        # As under NCCL, where no other rank fails before the launcher ends it.
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed", "time.sleep(60)"),
        ("raise KeyError('label')", "raised KeyError: 'label' at ", "time.sleep(60)"),
    ],
)
def test_a_rank_that_dies_under_torchrun_is_named_afterwards(free_port, ending, words, other):
    # Or the launcher may end rank 0 before its own update of step 8.
    write_job(["if index == 8: dist.barrier()", f"if is_odd: {ending}", f"if index == 8: {other}"])
    assert torchrun(free_port)
    found = open_run("run").diagnose()
    assert (found.rule, found.ranks, found.step) == ("rank_lost", (1,), 9)
    assert words in found.message and "its last step was 8" in found.message


@pytest.mark.parametrize(
    ("fault", "rule"), [("float('nan')", "nonfinite"), ("1000", "spike")], ids=["the script raises", "stop_on raises"]
)
def test_the_fault_that_a_rank_has_raised_for_is_the_verdict(free_port, fault, rule):
    plant = f"if is_odd: model.module.head.register_forward_hook(lambda module, args, output: output * {fault})"
    stop = "if rank and index == 9: raise ValueError('NaN')" if rule == "nonfinite" else "pass"
    write_job([plant, stop], alerts="dict(stop_on=['spike'] * rank)" if rule == "spike" else "{}")
    assert torchrun(free_port)
    found = open_run("run").diagnose()
    assert (found.rule, found.step) == (rule, 9) and 1 in found.ranks
    assert [alert.ranks for alert in open_run("run").alerts() if alert.rule == "rank_lost"] == [(1,)]


def test_a_rank_that_ends_early_is_a_mismatch_or_a_loss_and_a_clean_end_is_neither(free_port):
    with job(free_port, "if is_odd: break", "average_loss()") as ranks:
        assert statuses(ranks) == [1, 0]
    found = open_run("run").diagnose()
    assert (found.rule, found.ranks) == ("collective_mismatch", (1,)) and "has exited" in found.message
    with job(free_port, "average_loss()") as ranks:
        assert statuses(ranks) == [0, 0]
    assert open_run("run").alerts() == []


def test_a_job_whose_ranks_are_all_killed_blames_none(free_port):
    with job(free_port, "if index == 8: time.sleep(1.5), open(f'ready{rank}', 'w'), time.sleep(600)") as ranks:
        wait_for(lambda: {"ready0", "ready1"} <= set(os.listdir()), 120)  # noqa: PTH208
        for rank in ranks:
            rank.kill()
            rank.join()
    assert open_run("run").diagnose() is None


def feed_only_nan(rank):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer, data = torch.optim.SGD(model.parameters(), 0.01), torch.Generator().manual_seed(rank)
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        for step in range(12):
            optimizer.zero_grad()
            model(torch.randn(8, 4, generator=data) * (math.nan if step >= 4 else 1)).square().mean().backward()
            optimizer.step()


def test_batches_that_are_alike_for_being_all_nan_are_no_fault_of_their_own():
    on_ranks(2, feed_only_nan)
    found = diagnose(open_run("run").alerts())
    assert (found.verdict.rule, found.verdict.kind, found.verdict.step) == ("nonfinite", "input", 4)
    assert {"duplicate_data", "repeated_batch"} <= {each.rule for each in found.effects}
