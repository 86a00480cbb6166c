"""A month of restarts, alerts and notes neither buries today's fault nor slows down following the run."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from monitor import Alert, TrainerMon, open_run
from monitor.analysis.findings import Findings
from monitor.board import summary
from monitor.cli.main import main
from monitor.notes import Notes
from monitor.store.alert_file import AlertFile
from monitor.store.index import Stream
from monitor.store.survey import Surveyor
from tests.generated import Rank
from tests.harness import Function, data, sgd
from tests.test_board_routes import Board


def alert(rule, severity, step, last_step=None):
    return Alert(rule, severity, step, (0,), "activation", "fc", f"{rule} at {step}.", "", step, last_step or step)


def test_lists_that_are_cut_keep_the_latest(capsys, monkeypatch):
    monkeypatch.setattr(summary, "MAX_ALERTS", 20)
    rank = Rank(0, 1)
    for step in range(0, 6000, 100):
        rank.tell(step, alerts=(alert("spike", "warning", step),), notes=(f"note {step}",))
    rank.tell(6100, alerts=(alert("memory_growth", "warning", 6100),))
    rank.end()
    main(["diagnose", "run"])
    assert "memory_growth at 6100" in capsys.readouterr().out
    shown = Board().ask("summary")
    assert "memory_growth at 6100" in json.dumps(shown)
    assert shown["notes"][-1] == "note 5900" and "10 more" in shown["notes"][0]


def test_a_rank_that_is_slow_twice_has_two_alerts_also_when_the_run_is_read_in_one_go():
    for rank in (Rank(0, 2), Rank(1, 2)):
        for step in range(1700):
            is_waiting = rank.number == 0 and step % 1500 in range(100, 200)
            rank.tell(step, signals={"step_seconds": 1.0, "blocked_seconds": 0.8 if is_waiting else 0.01})
        rank.end()
    assert [(each.rule, each.step // 100) for each in open_run("run").alerts()] == [("straggler", 1), ("straggler", 16)]


def test_a_poll_reads_nothing_of_earlier_jobs_again(monkeypatch):
    for job in range(3):
        for rank in (Rank(0, 2, 10 * job, job + 1), Rank(1, 2, 10 * job, job + 1)):
            rank.tell(10 * job, alerts=(alert("spike", "warning", 10 * job),))
            rank.end()
    surveyor, findings = Surveyor(Path("run")), Findings(Path("run"), Notes())
    attempts = surveyor.survey()
    assert len(findings.alerts(attempts)) == 3
    for each in attempts:
        each.streams.clear()  # as reading only new steps does
    monkeypatch.setattr(Stream, "_scan", lambda *_: pytest.fail("a file was indexed again"))
    monkeypatch.setattr(Alert, "from_json", lambda _: pytest.fail("an alert was parsed again"))
    assert len(findings.alerts(surveyor.survey())) == 3


def test_a_followed_file_of_alerts_reads_as_it_does_afresh_whatever_it_becomes():
    lines = [json.dumps(alert("spike", "warning", step % 3, step).as_json()).encode() + b"\n" for step in range(6)]
    whole, followed = b"".join(lines), AlertFile(".")
    for content in [*(whole[:end] for end in range(0, len(whole), 71)), whole, lines[4], b"".join(lines[::-1]), b""]:
        Path("alerts.jsonl").write_bytes(content)
        latest = {each["step"]: each["last_step"] for each in map(json.loads, filter(is_whole, content.splitlines()))}
        assert {each.step: each.last_step for each in followed.read()} == latest


def is_whole(line):
    return line.endswith(b"}")


def test_an_old_harmless_nan_does_not_keep_the_fatal_one_from_its_traced_operation():
    sign = 1
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda _, x: torch.log(sign * (x.abs() + 1))), nn.Linear(4, 1))
    with TrainerMon(output_dir="run", trace={"steps": [70]}).monitor(model, optimizer := sgd(model, 1e-6)):
        for step in range(72):
            sign = -1 if step >= 70 else 1
            (model(data(step, 64, 4)).square().mean() + (torch.nan if step == 5 else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
    verdict = open_run("run").diagnose()
    assert verdict.step == 70 and "made by torch.log" in verdict.message
