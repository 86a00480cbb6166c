"""`reload: true`"""

import json
import time
from pathlib import Path

import pytest
import torch

from monitor import TrainerMon, TrainingStopped, open_run, reloading
from monitor.store.files import replacing
from monitor.store.heartbeats import read_heartbeats
from tests.harness import Recording, assert_same_weights, data, events_in, mlp, sgd, train, wait_for
from tests.ranks import SAID, on_ranks
from tests.test_standstills import outline

FILE = Path("monitor.yaml")
START = "output_dir: run\nreload: true\nstrict: true\n"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.02)


def save(file, text):
    """In one move. A busy disk can leave a rewritten file empty for longer than these quick polls."""
    with replacing(file) as temporary:
        temporary.write_text(text)


def edit(mon, text, file=FILE):
    """Returns once the edit is waiting for a step to end."""
    save(file, text)
    wait_for(lambda: mon._attachment._edits)


@pytest.fixture
def training():
    FILE.write_text(START)
    optimizer = sgd(model := mlp(), momentum=0.9)
    with TrainerMon(FILE).monitor(model, optimizer) as mon:
        yield Recording(mon), lambda steps: train(model, optimizer, steps), model


def test_targets_intervals_probes_and_tags_change_at_the_next_edge(training, said):
    (recording, steps, model), twin = training, mlp()
    steps(1)
    edit(recording.mon, START + "targets: ['2']\nevery: 2\noptimizer: false\ninputs: true\nstats: [rms]")
    steps(6)
    edit(recording.mon, START)
    steps(3)
    assert recording.steps("grad") == [0, 1, 2, 4, 6, 8, 9]
    assert recording.steps("state") == [0, 1, 8, 9]
    assert recording.names("activation", steps=2) == ["2"]
    assert recording.names("activation", steps=8) == recording.names("activation", steps=1) == ["0", "1", "2", "(root)"]
    assert recording.names("input", steps=4) == ["(root)", "2"]
    assert {row["count"] for row in recording.rows("activation", name="2").values()} == {15}
    assert list(recording.scalar("overview/loss")) == list(recording.scalar("overview/step_seconds")) == list(range(10))
    tagged = [(value.tag, event.step) for event in events_in(Path("run/rank0")) for value in event.summary.value]
    for statistic, expected in {"rms": [2, 4, 6], "norm": [0, 1, 8, 9]}.items():
        assert [step for tag, step in tagged if tag == f"grad.{statistic}/2.bias"] == expected
    assert [note.partition(" on:")[0][-6:] for note in said()] == ["step 2", "step 8"]
    twins = sgd(twin, momentum=0.9)
    for count in (1, 6, 3):
        train(twin, twins, count)
    assert_same_weights(model, twin)
    assert FILE.read_text() == START
    assert not torch.nn.modules.module._global_forward_hooks


def test_rules_change_and_the_stored_config_with_them(training):
    recording, steps, _ = training
    edit(recording.mon, START + "alerts: {thresholds: {overview/loss: {above: 0}}}")
    steps(3)
    edit(recording.mon, START + "alerts: {spike: false}")
    steps(3)
    assert recording.mon.config.alerts.rules == {"spike": {"enabled": False}}
    assert [(alert.rule, alert.step, alert.last_step) for alert in recording.run.alerts()] == [("threshold", 1, 3)]
    stored = json.loads(Path("run/rank0/attempt0/attempt.json").read_text())
    assert stored["config"]["alerts"]["rules"] == {"spike": {"enabled": False}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((blank, "is empty") for blank in ("", "\ufeff\n# my monitor\n")),
        *((broken, "not valid YAML") for broken in ("targets: ['0", "every: !!bool x")),
        ("evry: 2", "every"),
        (None, "be read"),
    ],
)
def test_a_bad_file_leaves_the_old_config_with_one_message_and_a_good_one_still_works(training, said, text, cause):
    recording, steps, _ = training
    FILE.unlink() if text is None else save(FILE, text)
    wait_for(said)
    time.sleep(5 * reloading.POLL_SECONDS)
    steps(2)
    assert [cause in each and "old config stays" in each for each in said()] == [True]
    edit(recording.mon, START + "gradients: false")
    steps(2)
    assert recording.steps("grad") == [0, 1, 2]


def test_a_file_is_not_read_while_it_grows(monkeypatch):
    """Its first lines are valid by themselves."""
    FILE.write_text(START)
    file, edits, lines = reloading.ConfigFile(FILE, {}, reloading.stamp_of(FILE)), [], [START, "every: 1", "0"]

    def wait(self, seconds):
        FILE.write_text("".join(lines[:polls])) if (polls := next(counter)) <= len(lines) else None
        return polls > 6

    counter = iter(range(1, 10))
    monkeypatch.setattr("threading.Thread.start", lambda self: None)
    watcher = reloading.ConfigWatcher(file, TrainerMon(FILE).config, None, edits)
    monkeypatch.setattr(type(watcher._stopping), "wait", wait)
    watcher._run()
    monkeypatch.undo()
    assert [config.every for config in edits] == [10]


def test_what_cannot_change_is_named_and_overrides_stay(said):
    FILE.write_text(START)
    with TrainerMon(FILE, every=2).monitor(model := mlp(), optimizer := sgd(model)) as mon:
        edit(mon, "output_dir: elsewhere\nreload: true\nstrict: true\nevery: 3\nweights: false")
        train(model, optimizer, 5)
    assert "output_dir: cannot change" in said()[0]
    assert (Recording(mon).steps("grad"), Recording(mon).steps("weight")) == ([0, 2, 4], [0])


def test_without_a_file_there_is_nothing_to_reload(record, said):
    record(model := mlp(), optimizer := sgd(model), reload=True)
    train(model, optimizer)
    assert "not given as a file" in said()[0]


def test_a_rank_that_a_reload_adds_has_a_heartbeat_before_its_next_pass():
    FILE.write_text(START + "ranks: [1]")
    with TrainerMon(FILE).monitor(model := mlp(), optimizer := sgd(model)) as mon:
        edit(mon, START)
        train(model, optimizer, 1)
        assert [beat.rank for beat in wait_for(lambda: read_heartbeats(Path("run"), None), 20)] == [0]


def change_ranks(rank):
    reloading.POLL_SECONDS = 0.02
    (file := Path(f"rank{rank}.yaml")).write_text(START + "ranks: [0]")
    optimizer = sgd(model := torch.nn.parallel.DistributedDataParallel(mlp()))
    with TrainerMon(file).monitor(model, optimizer) as mon:
        for ranks in ("[0, 1]", "[1]", "[0, 1]", None):
            if ranks:
                edit(mon, f"{START}ranks: {ranks}", file)
            train(model, optimizer, 2, lambda model, step: model(data(2 * mon.step + rank)).square().mean())
    return SAID


def change_a_setting(rank, before, after, drifts=False):
    reloading.POLL_SECONDS = 0.02
    (file := Path(f"rank{rank}.yaml")).write_text(START + before)
    optimizer = sgd(model := torch.nn.parallel.DistributedDataParallel(mlp()))
    with TrainerMon(file).monitor(model, optimizer) as mon:
        for step in range(8):
            if step == 1 + rank:
                edit(mon, START + after, file)
            model.module[0].bias.data[0] += drifts and step == 6 and rank == 1
            train(model, optimizer, 1, lambda model, _: model(data(2 * mon.step + rank)).square().mean())


@pytest.mark.slow
def test_a_rank_that_a_reload_adds_is_compared_with_the_others():
    on_ranks(2, change_a_setting, "ranks: [0]", "ranks: [0, 1]", True)
    assert (open_run("run").diagnose().rule, open_run("run").diagnose().step) == ("replica_drift", 6)


@pytest.mark.slow
@pytest.mark.parametrize("change", [("preset: light", ""), ("", "preset: light"), ("", "ranks: [0]")])
def test_ranks_that_switch_at_different_steps_are_not_behind_each_other_in_a_later_pause(change):
    on_ranks(2, change_a_setting, *change)
    paused = {"has_closed": False, "idle_seconds": 60, "age_seconds": 0.5, "is_process_alive": True}
    beats = [
        beat if beat.has_retired else beat.model_copy(update=paused | {"is_communicating": beat.rank == 1})
        for beat in read_heartbeats(Path("run"), None)
    ]
    assert outline(beats) == [("long_pause", "note", (0,))]


@pytest.mark.slow
def test_ranks_start_and_stop_recording():
    said = on_ranks(2, change_ranks)
    run = open_run("run")
    steps = [run.stats("grad", "0.bias", ranks=rank)["step"].to_pylist() for rank in (0, 1)]
    assert steps == [[0, 1, 2, 5, 6, 7], [1, 2, 3, 4, 5, 6, 7]]
    calls = [run.collectives("all_reduce", ranks=rank, steps=7)["seq"].to_pylist() for rank in (0, 1)]
    assert calls[0] == calls[1] != []
    assert not run.alerts()
    assert [each for each in said[0] + said[1] if "the config has changed" not in each] == []


def test_stop_on_that_is_added_later_stops_once_for_a_fault_that_goes_on(training):
    recording, steps, model = training
    model[0].weight.data.fill_(torch.nan)
    steps(3)
    recording.mon.flush()
    edit(recording.mon, START + "alerts: {stop_on: nonfinite}")
    with pytest.raises(TrainingStopped, match="nonfinite at step 0"):
        steps(4)
    steps(4)


def test_a_value_past_a_new_limit_is_a_new_alert(training):
    recording, steps, _ = training
    for limit, value in [(2, 2.1), (10, 50)]:
        edit(recording.mon, START + f"alerts: {{thresholds: {{overview/val_loss: {{above: {limit}}}}}}}")
        steps(2)
        recording.mon.log(val_loss=value)
        steps(2)
    assert [each.message for each in recording.run.alerts() if each.rule == "threshold"] == [
        "overview/val_loss is 2.1, above the limit of 2.",
        "overview/val_loss is 50, above the limit of 10.",
    ]


def test_a_trace_that_is_asked_for_too_late_says_so(training, said):
    recording, steps, _ = training
    steps(5)
    for traced in ("[3, 7]", "[3, 7, 20]"):
        edit(recording.mon, START + f"trace: {{steps: {traced}}}")
        steps(4)
    assert ["step 3 is not traced" in each for each in said() if "not traced" in each] == [True]
    assert recording.run.traced_steps() == [7]


def test_steps_that_an_earlier_config_left_out_are_not_taken_for_lost_files():
    FILE.write_text(START + "stop_step: 4999")
    with TrainerMon(FILE).monitor(model := mlp(), optimizer := sgd(model), step=4998) as mon:
        train(model, optimizer, 3)
        edit(mon, START)
        train(model, optimizer, 3)
    ((gap, _),) = open_run("run").find_gaps()
    assert gap[:2] == (4999, 5001) and "left them out" in gap.cause


def corrupt_before_a_rank_joins(rank):
    reloading.POLL_SECONDS = 0.02
    (file := Path(f"rank{rank}.yaml")).write_text(START + "ranks: [0, 1]")
    optimizer = sgd(model := torch.nn.parallel.DistributedDataParallel(mlp()), 1e-6)
    with TrainerMon(file).monitor(model, optimizer) as mon:
        model.module[0].bias.register_hook(lambda gradient: gradient * (1e5 if (rank, mon.step) == (1, 1) else 1))
        for step in range(6):
            step == 3 and edit(mon, START, file)
            train(model, optimizer, 1, lambda model, _: model(data(3 * mon.step + rank)).square().mean())


@pytest.mark.slow
def test_a_rank_that_joins_leaves_the_earlier_alerts_across_ranks_alone():
    on_ranks(3, corrupt_before_a_rank_joins)
    assert [(alert.rule, alert.step, alert.ranks) for alert in open_run("run").alerts()] == [("rank_outlier", 1, (1,))]
