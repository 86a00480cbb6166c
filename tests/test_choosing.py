"""What the config chooses to record, and that choosing nothing is never silent."""

import gc
import warnings

import pytest
import torch
from torch import nn

from monitor import TrainerMon
from monitor.demo import gpt
from tests.harness import TINY, Function, data, events_in, gpt_loss, mlp, sgd, train


def run_gpt(record, **config):
    model, optimizer = gpt.build(TINY)
    recording = record(model, optimizer, **config)
    train(model, optimizer, 2, gpt_loss)
    return recording


def run_mlp(record, steps, **config):
    recording = record(model := mlp(), optimizer := sgd(model), **config)
    train(model, optimizer, steps)
    return recording


def test_a_module_brings_its_children_and_parameters(record, said):
    recording = run_gpt(record, targets=["blocks.1"], exclude=["*.act", "*_norm", "*.bias"])
    inner = ["attn.qkv", "attn.out", "attn", "up", "down"]
    assert recording.names("activation") == [*(f"blocks.1.{name}" for name in inner), "blocks.1"]
    weights = [f"blocks.1.{name}.weight" for name in inner if name != "attn"]
    assert recording.names("grad") == recording.names("weight") == recording.names("update") == weights
    assert recording.names("state") == [f"{name}:{key}" for name in weights for key in ("exp_avg", "exp_avg_sq")]
    assert recording.names("input") == ["(root)"]
    assert said() == []


def test_a_probe_has_its_own_targets_and_interval(record):
    recording = run_gpt(record, targets="head", activations={"targets": "norm", "every": 2, "gradients": False})
    assert list(recording.rows("activation*")) == [(0, "activation", "norm")]
    assert list(recording.rows("grad")) == [(0, "grad", "head.weight"), (1, "grad", "head.weight")]


def test_the_light_preset_records_gradients_overview_and_system_only(record):
    recording = run_gpt(record, preset="light")
    assert {kind for _, kind, _ in recording.rows()} == {"grad"}
    for tag in ("overview/loss", "overview/grad_norm", "overview/forward_seconds", "system/rss_bytes"):
        assert list(recording.scalar(tag)) == [0, 1]


def test_every_counts_from_start_step_and_the_loss_is_kept_in_between(record):
    recording = run_mlp(record, 14, start_step=3, stop_step=11, every=4)
    assert recording.steps() == list(recording.scalar("overview/grad_norm")) == [3, 7]
    assert list(recording.scalar("overview/loss")) == list(range(3, 11))
    assert recording.rows()[7, "activation", "0"]["count"] == 80


def test_rows_are_written_for_the_first_hundred_steps_every_nth_and_the_last_ten(record):
    recording = run_mlp(record, 165, write_every=20)
    assert recording.steps() == [*range(100), 100, 120, 140, *range(155, 165)]
    assert list(recording.scalar("overview/grad_norm")) == list(range(165))
    events = events_in(recording.mon.output_dir / "rank0")
    charted = [event.step for event in events if any(value.tag == "grad.norm/0.bias" for value in event.summary.value)]
    assert charted == [*range(100), 100, 120, 140, *range(160, 165)]


def test_a_probe_whose_interval_does_not_divide_write_every_is_still_written(record):
    recording = run_mlp(record, 160, weights={"every": 7})
    assert [step for step in recording.steps("weight") if 100 <= step < 150] == [105, 112, 126, 133, 140]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"targets": ["block.*", "head"]}, 'targets: "block.*" matches no module. Did you mean "blocks.*"?'),
        ({"targets": ["qkv"]}, 'Did you mean "*.qkv", which matches "blocks.0.attn.qkv" and 2 more?'),
        ({"exclude": ["*.atc"]}, 'exclude: "*.atc" matches no module. Did you mean "*.act"?'),
        ({"targets": ["zzzzzzzzzzz"]}, 'The model has "tokens", "positions"'),
        ({"gradients": {"targets": ["*.act"]}}, 'gradients.targets: "*.act" matches no parameter.'),
        ({"exclude": ["*"]}, "leave no module to record"),
        ({"exclude": ["head"], "gradients": {"targets": ["head"]}}, "gradients.exclude leave no parameter"),
        ({"preset": "light", "targets": ["*.act"]}, "for the probes that are on"),
        ({"targets": ["blocks.0"], "histograms": {"targets": ["head"]}}, "histograms.exclude leave no module"),
        ({"histograms": {"targets": ["haed"]}}, 'histograms.targets: "haed" matches no module. Did you mean "head"?'),
        ({"alerts": {"spike": {"exclude": "block.*"}}}, 'spike.exclude: "block.*" matches no module. Did you mean "b'),
        ({"alerts": {"dead_layer": {"exclude": "act"}}}, 'Did you mean "*.act", which matches'),
        ({"every": 10, "step": 11, "alerts": False}, "no layer was measured since step 11"),
        ({"preset": "light", "gradients": {"every": 10}, "step": 18, "alerts": False}, "no layer was measured"),
        ({"histograms": {"kinds": ["grad", "input_grad"]}}, "no probe that is on measures input_grad."),
        ({"trace": {"stability": True}}, "no step was traced"),
        ({"trace": {"on_alert": True}, "alerts": False}, "alerts are off"),
        ({"alerts": {"threshold": False, "thresholds": {"overview/lr": {"above": 0}}}}, "guard nothing"),
        ({"ranks": [0, 3]}, "there is no rank 3; this job has only rank 0. The others are recorded."),
        ({"start_step": 50}, "before start_step (50)"),
        ({"stop_step": 5, "step": 5}, "not before stop_step (5)"),
        ({"trace": {"steps": [500]}}, "training ended before step 500"),
        ({"trace": {"steps": [1], "targets": "block.*"}}, 'trace.targets: "block.*" matches no module.'),
        ({"trace": {"steps": [1], "exclude": "gleu"}}, 'trace.exclude: "gleu" matches no operation. Did you mean'),
        ({"trace": {"steps": [1], "add": "nowhere.f"}}, 'trace.add: "nowhere.f" was not found'),
        ({"trace": {"steps": [0]}, "start_step": 1}, "step 0 is not traced, as it is outside start_step"),
    ],
)
def test_a_choice_that_records_less_than_it_seems_to_is_said_once(record, said, config, message):
    run_gpt(record, **config).mon.close()
    assert len(said()) == 1
    assert message in said()[0]


@pytest.mark.parametrize(
    "config",
    [
        {"alerts": {"spike": {"exclude": ["overview/loss", "logits", "head.*", "*:exp_avg", "blocks.*", "(root)"]}}},
        {"features": {"targets": ["*.weight"]}},
        {"targets": ["*.weight"], "features": {"exclude": ["head"]}, "activations": False},
        {"every": 10, "step": 19},
        {"every": 10, "step": 11, "start_step": 12},
        {"every": 10, "step": 11, "weights": {"every": 4}},
        {"preset": "light", "gradients": False, "step": 11},
    ],
)
def test_a_choice_that_records_what_it_seems_to_is_not_remarked_on(record, said, config):
    run_gpt(record, **{"alerts": False} | config).mon.close()
    assert said() == []


def test_histograms_can_be_narrowed_to_a_watched_tensor(record, said):
    mon = record(model := mlp(), optimizer := sgd(model), histograms={"targets": "logits"}).mon
    train(model, optimizer, 2, lambda model, step: (mon.watch("logits", out := model(data(step))), out.sum())[1])
    mon.close()
    values = [value for event in events_in(mon.output_dir / "rank0") for value in event.summary.value]
    assert {value.tag.partition("/")[2] for value in values if value.HasField("histo")} == {"logits"}
    assert said() == []


def test_a_replay_says_which_of_the_named_rules_the_run_has_no_evidence_for(record, said):
    run = run_gpt(record, preset="light").run
    assert run.replay({"dead_layer": {"steps": 1}, "spike": {"factor": 50}, "repeated_batch": False}) == []
    assert said() == ["trainermon: dead_layer can find nothing in this run, which was recorded without activations."]


@pytest.mark.parametrize("table", ["stats", "scalars", "collectives", "signals"])
def test_reading_a_rank_that_the_run_lacks_is_warned_of(record, table):
    read = getattr(run_mlp(record, 2).run, table)
    with pytest.warns(UserWarning, match="no such rank. Its ranks: 0") as caught:
        assert not len(read(ranks=5))
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not len(read(ranks=[0, 5], steps=99))


def test_a_request_for_a_trace_outside_the_recorded_steps_is_said_once(record, said):
    mon = record(model := mlp(), optimizer := sgd(model), stop_step=1).mon
    for _ in range(3):
        train(model, optimizer, 1)
        mon.trace_next()
    assert ["trace_next(): step 1 is not traced" in each for each in said()] == [True]


def test_excluding_the_root_of_several_models_is_said_to_match_nothing(record, said):
    record({"a": (model := mlp())}, sgd(model), exclude=["(root)"])
    assert ['Did you mean "*.(root)"' in each for each in said()] == [True]


def test_a_note_is_stored_with_the_step_in_which_it_was_said(record):
    model = torch.nn.Linear(2, 2)
    recording = record(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(40):  # quick steps, which the writer takes ten at a time
        model(torch.ones(2)).sum().backward()
        if step % 13 == 0:
            recording.mon.watch(f"text{step}", "not a tensor")
        optimizer.step()
        optimizer.zero_grad()
    assert recording.run.notes()["step"].to_pylist() == [0, 13, 26, 39]


def test_notes_are_kept_with_the_run(record, said):
    recording = run_gpt(record, targets=["head", "<b>\x1b[2J"])
    (note,) = recording.run.notes()["message"].to_pylist()
    assert said() == [f"trainermon: {note}"]
    assert "\x1b" not in note
    values = [value for event in events_in(recording.mon.output_dir / "rank0") for value in event.summary.value]
    assert [value.tensor.string_val for value in values if "notes" in value.tag] == [[f"    {note}".encode()]]


def test_a_target_that_never_runs_is_said(record, said):
    model = nn.MultiheadAttention(6, 2)
    record(model, optimizer := sgd(model), targets=["out_proj"])
    train(model, optimizer, 2, lambda model, step: model(*[data(step)] * 3)[0].sum())
    assert len(said()) == 1
    assert '"out_proj"' in said()[0]


@pytest.mark.parametrize("steps", [2, 20])
def test_a_target_that_never_runs_is_said_beside_one_that_does(record, said, steps):
    def forward(self, x):
        return self.late(self.layer(x)) if mon.step else self.layer(x)

    model = Function(forward, layer=nn.TransformerEncoderLayer(6, 2, 8), late=nn.Tanh())
    mon = record(model, optimizer := sgd(model, 1e-3), targets=["*.out_proj", "*.linear*", "late"]).mon
    train(model, optimizer, steps)
    assert len(said()) == (steps == 20)
    mon.close()
    assert ['no activations of "*.out_proj" are' in each for each in said()] == [True]


def test_a_target_is_not_called_idle_because_the_model_has_changed_since_it_was_measured(record, said):
    mon = record(model := mlp(), optimizer := sgd(model), targets=["0"], every=10).mon
    train(model, optimizer)
    model.append(nn.Tanh())
    train(model, optimizer)
    mon.close()
    assert said() == []


def test_rank_zero_in_one_process_is_recorded(record, said):
    assert run_mlp(record, 1, ranks=[0]).run.stats()["rank"].unique().to_pylist() == [0]
    assert said() == []


def test_a_rank_that_does_not_exist_is_said_and_nothing_is_written(record, said):
    mon = run_mlp(record, 2, ranks="1").mon
    mon.close()
    assert not mon.output_dir.exists()
    assert len(said()) == 1
    assert "Nothing is recorded" in said()[0]


def test_another_rank_installs_nothing(record, said, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    mon = record(model := mlp(), optimizer := sgd(model), ranks=[0]).mon
    assert not optimizer._optimizer_step_pre_hooks
    assert not torch.nn.modules.module._global_forward_hooks
    train(model, optimizer)
    mon.log(x=1)
    mon.flush()
    mon.close()
    assert not mon.output_dir.exists()
    assert said() == []


def test_a_monitor_made_before_the_process_group_records_under_its_rank(record):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    recording = record(model := mlp(), optimizer := sgd(model), ranks=[2])
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    try:
        train(model, optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert recording.run.ranks() == recording.run.stats()["rank"].unique().to_pylist() == [2]
    assert recording.steps() == [0, 1]


def test_the_wrong_optimizer_is_said(record, said):
    recording = record(model := mlp(), _unused := sgd(model))
    train(model, sgd(model))
    recording.mon.close()
    assert len(said()) == 1
    assert "never stepped" in said()[0]


def test_the_optimizer_is_not_blamed_for_a_first_pass_that_fails(record, said):
    recording = record(model := mlp(), _unused := sgd(model))
    with pytest.raises(RuntimeError):
        model(torch.ones(5, 7))
    recording.mon.close()
    assert said() == []


def test_a_replaced_optimizer_is_said(record, said):
    record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer)
    optimizer = sgd(model)
    gc.collect()
    train(model, optimizer)
    assert len(said()) == 1
    assert "has not made step 2" in said()[0]


def test_parameters_outside_the_model_are_said(record, said):
    model = mlp()
    record(model[0], _optimizer := sgd(model))
    assert "2 of the optimizer's parameters" in said()[0]


def test_wrong_arguments_fail_at_once():
    model = mlp()
    with pytest.raises(TypeError, match=r"model should be a torch Module.*not SGD"):
        TrainerMon().monitor(sgd(model), model)
    with pytest.raises(TypeError, match="not an empty list"):
        TrainerMon().monitor(model, [])
    with pytest.raises(ValueError, match="from 0 up"):
        TrainerMon().monitor(model, sgd(model), step=-1)
    with pytest.raises(TypeError, match="SummaryWriter"):
        TrainerMon().monitor(model, sgd(model), writer="runs")
