"""A script that skips every update ends no step, and may go on like that for days. It is told while it runs."""

import math
import signal

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, TrainingStopped, open_run
from monitor.probes import overdue
from monitor.recording import Recorder
from tests.harness import Function, assert_same_weights, background, data, mlp, script, sgd, train, wait_for
from tests.ranks import SAID, on_ranks

FAULTS = {"forward": lambda x: (-x.abs() - 1).log(), "backward": lambda x: x + (x * 0).sqrt(), "none": lambda x: x + 1}


class Script:
    def __init__(self):
        self.fault = "none"
        self.model = nn.Sequential(mlp(), Function(lambda _, x: FAULTS[self.fault](x)), nn.Linear(3, 1))
        self.optimizer = sgd(self.model, 1e-3)
        self._batches = 0

    def train(self, turns, fault="none", limit=1e9, micro_batches=1):
        self.fault = fault
        for _ in range(turns):
            self.optimizer.zero_grad()
            losses = [self.loss() for _ in range(micro_batches)]
            if not sum(losses).isfinite():
                continue
            for loss in losses:
                loss.backward()
            if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0) < limit:
                self.optimizer.step()

    def loss(self):
        self._batches += 1
        return self.model(data(self._batches)).square().mean()


def alerts_so_far(recording):
    recording.mon.flush()
    return open_run(recording.mon.output_dir).alerts()


@pytest.mark.parametrize("micro_batches", [1, 8])
@pytest.mark.parametrize(
    ("fault", "config", "place"),
    [
        ("forward", {}, ("activation", "1")),
        ("backward", {}, ("activation_grad", "1")),
        ("backward", {"preset": "light"}, ("grad", "0.2.bias")),
        ("backward", {"every": 7}, ("grad", "0.2.bias")),
    ],
)
def test_the_nan_behind_endless_skips_is_named_before_the_monitor_closes(record, fault, config, place, micro_batches):
    job = Script()
    recording = record(job.model, job.optimizer, **config)
    job.train(10, micro_batches=micro_batches)
    job.train(5, fault, micro_batches=micro_batches)
    assert alerts_so_far(recording) == []
    job.train(50, fault, micro_batches=micro_batches)
    first, *others = alerts_so_far(recording)
    assert (first.rule, first.severity, first.step, first.kind, first.name) == ("nonfinite", "error", 10, *place)
    assert [each.rule for each in others] == ["skipped_steps"] * (fault == "backward")
    if "every" not in config:
        assert [each.rule for each in recording.run.alerts()] == [each.rule for each in (first, *others)]


def test_a_nan_from_the_first_pass_on_is_named(record):
    job = Script()
    recording = record(job.model, job.optimizer)
    job.train(1001, "forward")
    assert [(each.rule, each.step, each.name) for each in alerts_so_far(recording)] == [("nonfinite", 0, "1")]


def test_skips_over_a_finite_gradient_are_a_warning(record):
    job = Script()
    recording = record(job.model, job.optimizer)
    job.train(10)
    job.train(60, limit=0)
    (alert,) = alerts_so_far(recording)
    assert (alert.rule, alert.severity, alert.step) == ("skipped_steps", "warning", 10)
    assert "skipped 49 updates in a row" in alert.message


def test_looking_changes_neither_training_nor_what_is_stored(record):
    jobs, rows = [], []
    for alerts in (True, False):
        jobs.append(job := Script())
        recording = record(job.model, job.optimizer, alerts=alerts)
        job.train(3)
        job.train(120, limit=0)
        job.train(3)
        rows.append(recording.rows())
        assert list(recording.scalar("overview/loss")) == list(range(6))
    assert_same_weights(jobs[0].model, jobs[1].model)
    assert rows[0].keys() == rows[1].keys()
    for key, row in rows[0].items():
        for name in ("count", "min", "max", "mean", "norm"):
            assert row[name] == pytest.approx(rows[1][key][name], rel=1e-9, abs=1e-12)


@pytest.mark.parametrize(("fault", "is_compiled"), [("forward", False), ("backward", False), ("backward", True)])
def test_stop_on_ends_the_skipping(record, fault, is_compiled):
    job = Script()
    recording = record(job.model, job.optimizer, alerts={"stop_on": "nonfinite"})
    job.model = torch.compile(job.model, backend="eager") if is_compiled else job.model
    job.train(10)
    job.train(50 + (fault == "forward"), fault)  # a forward pass is counted when the next begins
    recording.mon.flush()
    with pytest.raises(TrainingStopped, match="nonfinite at step 10"):
        job.train(1, fault)
    assert recording.run.diagnose().name == ("0.2.bias" if is_compiled else "1")


def test_a_sudden_long_accumulation_that_overflows_under_a_scaler_is_no_fault(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    for step, (micro_batches, weight) in enumerate([(1, 1.0), (1, 1.0), (64, 1e36), (1, 1.0)]):
        for part in range(micro_batches):
            scaler.scale(model(data(100 * step + part)).square().mean() * weight).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert recording.scalar("overview/skipped") == {0: 0, 1: 0, 2: 1, 3: 0}
    assert recording.run.alerts() == []


@pytest.mark.parametrize("clips", [False, True])
def test_a_script_that_skips_for_its_scaler_is_told_and_its_last_step_is_kept(record, clips):
    job, scaler = Script(), torch.amp.GradScaler("cpu")
    recording = record(job.model, job.optimizer)
    for turn in range(320):  # enough for the scale to fall to 0
        job.fault = "backward" if turn >= 5 else "none"
        job.optimizer.zero_grad()
        scaler.scale(job.loss()).backward()
        if clips:
            scaler.unscale_(job.optimizer)
            nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        if is_finite := all(each.grad.isfinite().all() for each in job.model.parameters()):
            scaler.step(job.optimizer)
        if is_finite or clips:
            scaler.update()
    assert (alerts_so_far(recording)[0].rule, recording.run.diagnose().name) == ("nonfinite", "1")
    assert (scaler.get_scale() == 0, len(recording.run.gaps()), recording.steps()[-1]) == (clips, 0, 5)


def test_an_overflow_that_the_script_skips_for_its_scaler_is_no_fault(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for turn in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(data(turn)).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            scaler.step(optimizer)
        scaler.update()
    assert 10 < recording.mon.step < 20 and recording.run.alerts() == []


@pytest.mark.parametrize(
    "work",
    [
        "a critic's warm-up",
        "another optimizer",
        "updates by hand",
        "in eval mode",
        "gradient norms",
        "Fisher",
        "accumulation",
    ],
)
def test_other_work_on_the_model_is_no_skipping(record, work):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 5)
    other = sgd(mlp() if "critic" in work else model, 1e-3)
    model.train(work != "in eval mode")
    for turn in range(120):
        if work != "accumulation":
            model.zero_grad()
        model(data(turn)).square().mean().backward()
        if work != "Fisher":
            nn.utils.clip_grad_norm_(model.parameters(), math.inf if work == "gradient norms" else 1.0)
        if work in ("another optimizer", "a critic's warm-up"):
            other.step()
        elif work == "updates by hand":
            model[0].bias.data -= 1e-3 * model[0].bias.grad
    assert alerts_so_far(recording) == []


@pytest.mark.parametrize("odd", ["some NaN batches", "a mask", "NaN inputs that are filled in"])
def test_a_long_rollout_or_validation_in_training_mode_is_no_error(record, odd):
    is_masked = False
    mask = Function(lambda _, x: x.masked_fill(is_masked & (torch.arange(3) == 0), -math.inf))
    model = Function(
        lambda self, x: self.mask(self.body(x.nan_to_num() if "filled" in odd else x)), body=mlp(), mask=mask
    )
    recording = record(model, optimizer := sgd(model, 1e-3))
    train(model, optimizer, 5)
    is_masked = odd == "a mask"
    for turn in range(120):
        model(data(turn) * (math.nan if "filled" in odd or ("some" in odd and turn % 3) else 1))
    assert alerts_so_far(recording) == []


def test_clipping_each_sample_of_a_large_first_batch_is_no_skipping(record):
    job = Script()
    recording = record(job.model, job.optimizer)
    job.train(1024, limit=0)
    assert alerts_so_far(recording) == []


def test_a_nan_that_stays_in_scaled_gradients_is_told_once_no_accumulation_is_that_long(record, monkeypatch):
    monkeypatch.setattr(overdue, "SUSPICIOUS_PASSES", 150)
    job, scaler = Script(), torch.amp.GradScaler("cpu")
    recording = record(job.model, job.optimizer)
    job.train(3)
    job.fault = "backward"
    for expected in ([], ["nonfinite"]):
        for _ in range(100):
            scaler.scale(job.loss()).backward()
        assert [each.rule for each in alerts_so_far(recording)] == expected


def test_a_nan_that_is_scrubbed_is_still_named_under_a_scaler_and_accumulation(record):
    job, scaler = Script(), torch.amp.GradScaler("cpu")
    for parameter in job.model.parameters():
        parameter.register_hook(torch.nan_to_num)
    recording, job.fault = record(job.model, job.optimizer), "backward"
    for _ in range(2):
        scaler.scale(job.loss()).backward()
    scaler.step(job.optimizer)
    assert [(each.rule, each.name) for each in recording.run.alerts()] == [("nonfinite", "1")]


def test_many_calls_in_each_measured_step_are_not_overdue(record, monkeypatch):
    monkeypatch.setattr(Recorder, "show_open_step", lambda *_: pytest.fail("a usual step was taken for overdue"))
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), every=10)
    train(model, optimizer, 21, lambda model, step: sum(model(data(step + at)).square().mean() for at in range(64)))
    assert recording.steps("activation") == [0, 10, 20]


def test_endless_passes_without_backward_get_a_note(record, said, monkeypatch):
    monkeypatch.setattr(overdue, "SUSPICIOUS_CALLS", 100)
    record(model := mlp(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 2)
    for turn in range(200):
        model(data(turn))
    assert ["called 100 times in step 2" in each for each in said()] == [True]


def skipping_on_ranks(rank, strategy):
    job = Script()
    if strategy == "DDP":
        job.model = DistributedDataParallel(job.model)
    else:
        fully_shard(job.model, mesh=init_device_mesh("cpu", (2,)))
    job.optimizer = sgd(job.model, 1e-3)
    mon = TrainerMon(output_dir="run", strict=True).monitor(job.model, job.optimizer)
    job.train(5)
    job.train(55, "backward" if rank == 1 else "none")
    mon.flush()
    return SAID


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["DDP", "FSDP2"])
def test_the_rank_is_named_whose_nan_has_all_ranks_skip(strategy):
    healthy, _ = on_ranks(2, skipping_on_ranks, strategy)
    assert "from backward on this rank or on another" in healthy[0]
    verdict = open_run("run").diagnose()
    assert (verdict.rule, verdict.step, verdict.ranks, verdict.name) == ("nonfinite", 5, (1,), "1")


@pytest.mark.slow
def test_the_alert_outlives_a_kill(tmp_path):
    code = """
    mon = TrainerMon(output_dir="run").monitor(model, optimizer)
    step()
    model.blocks[1].up.bias.data[0] = float("nan")
    while True:
        if (loss := gpt.loss_of(model, next(batches))).isfinite():
            loss.backward()
    """
    with background(script(code)) as process:
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.rglob("alerts.jsonl")))
        process.send_signal(signal.SIGKILL)
    verdict = open_run(tmp_path / "run").diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", 1, "blocks.1.up")
    assert open_run("run").replay({"spike": False}) == [verdict]
    assert open_run("run").replay({"nonfinite": False}) == []
