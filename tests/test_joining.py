"""Joining ranks from their files: `merged=True`, the `merged` TensorBoard run, and `watch`."""

import json
import shutil
import signal
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monitor import IncompleteWarning, TrainerMon, open_run
from monitor.analysis import merged_run
from monitor.analysis.merged_run import MergedRun
from monitor.cli import watch
from monitor.cli.main import main
from monitor.notes import Notes
from monitor.records import Gap
from monitor.shares import OWN, Share
from tests import strategies
from tests.generated import Rank
from tests.harness import background, get_json, mlp, sgd, train, wait_for
from tests.oracle import assert_row
from tests.ranks import on_ranks
from tests.test_sharding import one_process
from tests.test_standstills import CUT_OFF, beat


@settings(max_examples=60)
@given(
    st.integers(1, 3), st.integers(1, 3), st.integers(0, 9), st.sets(st.integers(0, 8), max_size=4), st.integers(0, 99)
)
def test_a_merged_row_is_the_whole_tensors_or_is_left_out(shards, replicas, size, absent, seed):
    random, ranks = np.random.default_rng(seed), shards * replicas
    weight, batch = random.normal(1e3, 1, size), random.normal(size=(ranks, 4))
    present = [rank for rank in range(ranks) if rank not in absent] or [0]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rank in present:
            piece = np.array_split(weight, shards)[rank % shards]
            rows = [("activation", "a", OWN, batch[rank]), ("weight", "w", Share(rank % shards, shards), piece)]
            Rank(rank, ranks, folder=folder).write(0, rows)
        found = {row["name"]: row for row in open_run(folder).stats(merged=True).to_pylist()}
    expected = {"a": batch.flatten()} if len(present) == ranks else {}
    expected |= {"w": weight} if len({rank % shards for rank in present}) == shards else {}
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert_row(found[name], values)
    assert len(caught) == (len(present) < ranks)


def write(rank, steps, offset=0, **scalars):
    for step in steps:
        rank.write(step, [("weight", "w", Share(rank.number, 2), [3.0 + offset])], loss=step + offset, **scalars)


def curve(tag):
    """As TensorBoard's own loader shows it, which heeds what a resumed run drops."""
    events = EventAccumulator("run/merged", size_guidance={"scalars": 0}).Reload()
    return (
        [(each.step, round(each.value, 3)) for each in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []
    )


@pytest.fixture
def merged():
    with closing(MergedRun(Path("run"), Notes())) as merged:
        yield merged


def test_a_step_is_joined_once_every_rank_has_written_it(merged, said):
    first, second = Rank(0, 2), Rank(1, 2)
    write(first, range(3), step_seconds=1)
    assert merged.update().step == -1
    write(second, range(2), offset=1, step_seconds=2)
    assert (merged.update().step, merged.update().has_ended) == (1, False)
    assert curve("weight.norm/w") == [(0, 5), (1, 5)]
    assert curve("overview/loss") == [(0, 0.5), (1, 1.5)]
    assert curve("overview/step_seconds") == [(0, 2), (1, 2)]
    assert EventAccumulator("run/merged").Reload().Scalars("weight.max/w")[1].wall_time == 1001
    assert said() == []


def test_late_values_and_rows_wait_for_all_ranks_and_are_written_once(merged, said):
    ranks = [Rank(0, 2), Rank(1, 2)]
    for rank in ranks:
        rank.write(0, loss=1)
    for value, rank in enumerate(ranks):
        merged.update()
        rank.write(0, val_loss=value)
        rank.write(0, only_here=7) if value else None
    for rank in ranks:
        rank.write(1, loss=1)
    for offset, rank in enumerate(ranks):
        merged.update()
        rank.write(1, [("weight", "w", Share(offset, 2), [3.0 + offset])])
        rank.end()
    assert merged.update().has_ended
    assert [curve(f"overview/{tag}") for tag in ("loss", "val_loss", "only_here")] == [
        [(0, 1), (1, 1)],
        [(0, 0.5)],
        [(0, 7)],
    ]
    assert (curve("weight.norm/w"), said()) == ([(1, 5)], [])


def test_a_rank_that_stops_holds_the_others_up_only_for_a_while(merged, said, monkeypatch):
    write(Rank(0, 2), range(3))
    write(Rank(1, 2), range(1), offset=1)
    assert merged.update().step == 0
    monkeypatch.setattr(merged_run, "PATIENCE_SECONDS", 0)
    assert merged.update().step == 2
    assert (curve("weight.norm/w"), len(curve("overview/loss"))) == ([(0, 5)], 3)
    assert len(said()) == 1
    assert "rank 1 is missing from steps 1, 2" in said()[0]
    assert '"weight/w"' in said()[0]


@pytest.mark.parametrize(("alive", "has_ended"), [(False, True), (None, False), (True, False)])
def test_a_job_that_was_killed_has_ended_once_it_is_quiet(merged, monkeypatch, alive, has_ended):
    write(Rank(0, 2), range(3))
    write(Rank(1, 2), range(3))
    beats = [SimpleNamespace(rank=0, is_process_alive=False), SimpleNamespace(rank=1, is_process_alive=alive)]
    monkeypatch.setattr(merged_run, "read_heartbeats", lambda run: beats)
    assert not merged.update().has_ended
    monkeypatch.setattr(merged_run, "PATIENCE_SECONDS", 0)
    assert merged.update().has_ended == has_ended


def test_a_rank_without_a_folder_is_named(capsys):
    write(Rank(0, 3), range(3))
    write(Rank(2, 3), range(3))
    for command in (["diagnose", "run"], ["compare", "run", "run"]):
        assert main(command) == 0 and "There is nothing from rank 1 of the last job." in capsys.readouterr().out


def test_a_reader_whose_clock_is_ahead_still_waits_for_all_ranks(merged, monkeypatch):
    ranks, now = [Rank(0, 2), Rank(1, 2)], time.time
    for offset, rank in enumerate(ranks):
        write(rank, range(2), offset)
    monkeypatch.setattr(time, "time", lambda: now() + 100)
    merged.update()
    time.sleep(0.02)  # files' times are coarse
    for offset, rank in enumerate(ranks):
        write(rank, range(2, 5), offset)
        merged.update()
    assert curve("overview/loss") == [(step, step + 0.5) for step in range(5)]


def test_a_restart_loses_and_repeats_nothing_and_only_one_process_writes(merged):
    ranks = [Rank(0, 2), Rank(1, 2)]
    for steps in (range(3), range(3, 5), range(5, 6)):
        for offset, rank in enumerate(ranks):
            write(rank, steps, offset)
        with closing(MergedRun(Path("run"), Notes())) as restarted:
            restarted.update()
            assert merged.update().is_taken
    assert not merged.update().is_taken
    assert curve("weight.norm/w") == [(step, 5) for step in range(6)]
    assert curve("overview/loss") == [(step, step + 0.5) for step in range(6)]


def test_a_job_resumed_on_fewer_ranks_supersedes_all_the_old_ones(merged):
    for rank in range(3):
        writer = Rank(rank, 3)
        for step in range(5):
            writer.write(step, [("weight", "w", Share(rank, 3), [1.0])], loss=9)
    merged.update()
    write(Rank(0, 2, first_step=2, job=2), [2, 3])
    merged.update()
    with pytest.warns(IncompleteWarning, match="rank 1 is missing from steps 2, 3"):
        assert open_run("run").stats(merged=True)["step"].to_pylist() == [0, 1]
    write(Rank(1, 2, first_step=2, job=2), [2, 3], offset=1)
    merged.update()
    assert curve("weight.norm/w") == [(0, 1.732), (1, 1.732), (2, 5), (3, 5)]
    assert curve("overview/loss") == [(0, 9), (1, 9), (2, 2.5), (3, 3.5)]
    assert open_run("run").scalars(ranks=2)["step"].to_pylist() == [0, 1]


def test_the_last_rows_wait_for_a_rank_that_is_slow_to_close(merged, said, monkeypatch):
    monkeypatch.setattr(merged_run, "PATIENCE_SECONDS", 0)
    ranks = [Rank(0, 2), Rank(1, 2)]
    for rank in ranks:
        rank.write(0, loss=1)
    for offset, rank in enumerate(ranks):
        rank.write(0, [("weight", "w", Share(offset, 2), [3.0 + offset])])
        rank.end()
        merged.update()
    assert (curve("weight.norm/w"), said()) == ([(0, 5)], [])


@pytest.mark.parametrize("job", [0, 1])
def test_a_restart_under_the_same_job_number_is_joined_afresh(merged, job):
    for start, steps in [(10, range(3)), (0, range(2))]:
        for offset in range(2):
            write(Rank(offset, 2, job=job), steps, start + offset)
        merged.update()
    assert curve("overview/loss") == [(0, 0.5), (1, 1.5)]


def test_a_failed_write_is_made_up_for(merged, monkeypatch):
    for offset in range(2):
        write(Rank(offset, 2), range(2), offset)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("monitor.summaries.event_file.append_whole", lambda *_: Path("/dev/full").write_text("x"))
        merged.update()
    merged.update()
    assert curve("weight.norm/w") == [(0, 5), (1, 5)]


def test_watch_says_what_it_finds_and_refuses_what_is_no_run(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(watch, "GRACE_SECONDS", 0.3)
    assert main(["watch", "run"]) == 2
    assert "does not exist" in capsys.readouterr().err
    write(Rank(0, 2), range(2))
    assert main(["watch", "run", "--once", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "world_size": 2,
        "ranks": 1,
        "step": -1,
        "has_ended": False,
        "is_taken": False,
    }
    (alone := Rank(0, 1, folder="alone")).write(4, loss=1)
    alone.end()
    assert main(["watch", "alone"]) == 0
    assert "nothing to join" in capsys.readouterr().out
    assert not (tmp_path / "alone/merged").exists()


def publish(rank, job, **ending):
    heartbeat = beat(rank, 0, 0, 0, world_size=2, **ending).model_copy(update={"job": job, "step": 2})
    Path(f"run/rank{rank}/heartbeat.json").write_text(heartbeat.model_dump_json())


def test_watch_stays_through_restarts_and_tells_each_crash_of_a_job_that_finishes_no_step(capsys, monkeypatch):
    def run(job, steps):
        for number in range(2):
            write(rank := Rank(number, 2, steps.start, job), steps)
            rank.end()

    def crash(job):
        publish(0, job, error=CUT_OFF)
        beat = json.loads(Path("run/rank0/heartbeat.json").read_text())
        failed = beat | {"rank": 1, "error": "ValueError: bad shard", "is_communicating": False}
        Path("run/rank1/heartbeat.json").write_text(json.dumps(failed))

    def finish():
        run(3, range(2, 4))
        for rank in range(2):
            publish(rank, 3, has_closed=True)

    run(1, range(2))
    crash(1)
    # One happens between each two polls.
    events = iter([lambda: [publish(rank, 2) for rank in range(2)], lambda: crash(2), finish])
    stopping = SimpleNamespace(wait=lambda _: next(events)() and False, is_set=bool)
    monkeypatch.setattr(watch, "threading", SimpleNamespace(Event=lambda: stopping))
    assert main(["watch", "run", "--json"]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [each["alert"]["rule"] for each in lines if "alert" in each] == ["rank_lost"] * 2
    assert (lines[-1]["step"], lines[-1]["has_ended"]) == (3, True)


def test_a_job_has_not_ended_while_a_rank_that_a_reload_has_retired_trains_on(merged, monkeypatch):
    for number in range(2):
        write(rank := Rank(number, 2), range(3))
        rank.end()
    publish(0, 1, has_closed=True, has_retired=True)
    assert not merged.update().has_ended
    monkeypatch.setattr("monitor.store.heartbeats._is_alive", lambda beat: True)
    monkeypatch.setattr("socket.gethostname", lambda: "")
    monkeypatch.setattr(merged_run, "PATIENCE_SECONDS", 0)
    assert merged.update().has_ended


@pytest.mark.parametrize(("ending", "has_ended"), [({}, False), ({"was_terminated": True}, True)])
def test_a_job_that_has_recorded_no_step_ends_with_its_heartbeats(merged, monkeypatch, ending, has_ended):
    for rank in range(2):
        Path(f"run/rank{rank}").mkdir(parents=True)
        publish(rank, 1, **ending)
    assert not merged.update().has_ended
    monkeypatch.setattr(merged_run, "PATIENCE_SECONDS", 0)
    assert merged.update().has_ended == has_ended


def test_watch_names_the_exception_that_ended_a_lone_process(said):
    with (
        pytest.raises(OSError, match="shard"),
        TrainerMon(output_dir="run").monitor(model := mlp(), optimizer := sgd(model)),
    ):
        train(model, optimizer)
        raise OSError("no such shard")
    assert main(["watch", "run"]) == 0
    assert "raised OSError: no such shard" in said()[0] and "--wait" in said()[1]


def test_only_one_process_joins_a_run_that_was_deleted_and_made_again(merged):
    with closing(MergedRun(Path("run"), Notes())) as other:
        for job, first, second in ((1, merged, other), (2, other, merged)):
            shutil.rmtree("run", ignore_errors=True)
            for number in range(2):
                write(Rank(number, 2, job=job), range(2), job)
            assert (first.update().is_taken, second.update().is_taken) == (False, True)
            assert curve("overview/loss") == [(0, job), (1, job + 1)]


@pytest.mark.parametrize(("flags", "is_made_again", "status"), [([], False, 2), ([], True, 0), (["--wait"], False, 0)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_watch_gives_up_on_a_run_that_stays_deleted(capsys, monkeypatch, ranks, flags, is_made_again, status):
    def make():
        for number in range(ranks):
            write(Rank(number, ranks), range(2))

    def pass_time():
        clock.now += watch.GONE_SECONDS * 0.6

    def poll(_):
        """One event happens between each two polls, and then the command is told to stop."""
        return not events or events.pop(0)()

    make()
    events = [lambda: shutil.rmtree("run"), pass_time, make if is_made_again else lambda: None, pass_time]
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watch, "time", clock)
    monkeypatch.setattr(watch, "threading", SimpleNamespace(Event=lambda: SimpleNamespace(wait=poll, is_set=bool)))
    assert main(["watch", "run", *flags]) == status
    assert ("was deleted or moved" in capsys.readouterr().err) == (status == 2)
    assert Path("run").exists() == is_made_again


def train_until_told(rank):
    setup = strategies.fsdp2(dp=2)
    with TrainerMon(output_dir="run", strict=True).monitor(setup.model, setup.optimizer):
        setup.train()
        wait_for(Path("seen").exists) if Path("pause").exists() else None


def test_a_merged_export_can_be_queried_from_duckdb(capsys):
    on_ranks(2, train_until_told)
    oracle = one_process(clips=True)
    for name, options in {"ranks": [], "merged": ["--merged"], "calls": ["--table", "collectives"]}.items():
        assert main(["export", "run", "-o", f"{name}.parquet", *options]) == 0
    for name in ("ranks", "merged"):
        query = f"select sqrt(sum(norm * norm)) from '{name}.parquet' where kind = 'grad' group by step order by step"
        assert [norm for (norm,) in duckdb.sql(query).fetchall()] == pytest.approx(
            [oracle.norm(step, "grad") for step in range(3)]
        )
    query = "select count(*) from 'calls.parquet' where op = 'reduce_scatter_tensor' and rank = 1 and observed"
    assert duckdb.sql(query).fetchall() == [(3 * 5,)]
    assert capsys.readouterr().err == ""
    assert main(["export", "run", "-o", "part.csv", "--merged", "--ranks", "0", "--kind", "grad"]) == 2
    assert "rank 1 is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_watch_joins_a_job_while_it_runs_and_ends_with_it():
    Path("pause").touch()
    with (
        background([sys.executable, "-m", "monitor", "watch", "run", "--wait"]) as staying,
        ThreadPoolExecutor() as pool,
    ):
        job = pool.submit(on_ranks, 2, train_until_told)
        try:
            wait_for(lambda: Path("run/merged").exists() and len(curve("grad.norm/head.weight")) == 3)
        finally:
            Path("seen").touch()
        job.result()
        staying.send_signal(signal.SIGTERM)
        assert staying.wait(60) == 0
        assert "Joined up to step 2, from 2 of 2 ranks." in staying.stdout.read()
    assert main(["watch", "run"]) == 0
    oracle = one_process(clips=True)
    assert curve("overview/grad_norm") == [(step, round(oracle.norm(step, "grad"), 3)) for step in range(3)]


@pytest.mark.slow
def test_serve_joins_each_run_under_its_folder():
    for offset in range(2):
        write(Rank(offset, 2, folder="runs/a/b"), range(3), offset)
    with background([sys.executable, "-m", "monitor", "serve", "runs", "--port=0", "--json"]) as server:
        url = json.loads(server.stdout.readline())["url"]
        points = wait_for(lambda: get_json(url, "data/plugin/scalars/scalars", run="a/b/merged", tag="weight.norm/w"))
        assert points[0][1:] == [0, 5]


@pytest.mark.slow
def test_the_demo_on_two_ranks_shows_its_collectives_and_a_merged_run(capsys, said):
    assert main(["demo", "--ranks", "2", "--steps", "12", "--no-serve", "-o", "run"]) == 0
    assert "- reduce_scatter_tensor" in capsys.readouterr().out
    assert len(curve("overview/grad_norm")) == len(curve("weight.norm/head.weight")) == 12
    assert (len(open_run("run").notes()), said()) == (0, [])


def test_a_rank_that_a_reload_adds_brings_back_no_superseded_step():
    for rank, first, stop, job in [*((rank, 0, 30, 1) for rank in range(3)), (0, 10, 25, 2), (1, 20, 25, 2)]:
        writer = Rank(rank, 3, first, job)
        for step in range(first, stop):
            writer.write(step, loss=float(job))
    assert open_run("run").scalars(steps=15).select(["rank", "value"]).to_pylist() == [{"rank": 0, "value": 2}]


def test_retention_does_not_excuse_a_step_that_a_rank_has_lost():
    for rank in range(2):
        writer = Rank(rank, 2, retention="20GiB")
        writer.writer.note_gap(Gap(1, 1, "writing could not keep up")) if rank else None
        for step in (0, 2) if rank else range(3):
            writer.write(step, [("weight", "w", Share(0, 1), [1.0])], loss=1.0)
    with pytest.warns(IncompleteWarning, match="rank 1 is missing from step 1"):
        assert open_run("run").stats(merged=True)["step"].to_pylist() == [0, 1, 2]


def log_the_norm(rank):
    with TrainerMon(output_dir="run", every=5, strict=True).monitor(model := mlp(), optimizer := sgd(model)) as mon:
        for step in range(4):
            train(model, optimizer, 1)
            if step == 3:
                mon.flush()
            if step:
                mon.log(grad_norm=7.0)


def test_a_norm_that_is_logged_on_steps_without_a_measurement_is_joined_as_it_is():
    on_ranks(2, log_the_norm)
    joined = open_run("run").scalars("overview/grad_norm", steps=range(1, 4), merged=True)
    assert joined["value"].to_pylist() == [7.0] * 3


def watch_in_odd_steps(rank):
    """DDP broadcasts the batch norm's buffers, and is no pipeline for that."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3)))
    with TrainerMon(output_dir="run", gradients=False, strict=True).monitor(model, optimizer := sgd(model, 0)) as mon:
        for step in range(160):
            for name in ["often", "odd"][: 1 + step % 2]:
                mon.watch(name, torch.ones(1))
            mon.log(grad_norm=7.0 if step else float("nan"))
            train(model, optimizer, 1)


def test_a_rare_row_is_written_under_ddp_and_a_logged_norm_stands_without_gradients():
    on_ranks(2, watch_in_odd_steps)
    assert len(open_run("run").stats("watched", "odd", steps=range(101, 145))) > 0
    joined = open_run("run").scalars("overview/grad_norm", steps=range(2), merged=True)
    assert str(joined["value"].to_pylist()) == "[nan, 7.0]"


def test_an_earlier_job_has_only_its_own_ranks():
    for rank, ranks, job in [(0, 1, 1), (0, 2, 2), (1, 2, 2)]:
        Rank(rank, ranks, job=job).write(0, loss=1.0)
    assert (open_run("run").ranks(), open_run("run/rank0/attempt0").ranks()) == ([0, 1], [0])


@pytest.mark.parametrize("limit", [None, 0.02])
def test_a_step_that_only_some_ranks_measured_is_put_down_to_max_overhead_if_that_was_set(limit):
    for number in range(2):
        rank = Rank(number, 2, max_overhead=limit)
        for step in range(3):
            rank.write(step, [("grad", "w", Share(number, 2), [1.0])] * (step % (number + 1) == 0), loss=1.0)
        rank.end()
    with pytest.warns(IncompleteWarning, match="grad/w") as caught:
        assert open_run("run").stats(merged=True)["step"].to_pylist() == [0, 2]
    assert ("max_overhead" in str(caught[0].message)) == bool(limit)
