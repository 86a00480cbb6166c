"""A long run has a past. The verdict is the fault that did the harm, and not a harmless event before it."""

import copy
import math

import pytest
import torch
from torch import nn

from monitor import Alert
from monitor.rules import diagnose, divergence, judge
from tests.harness import Function, data, mlp, sgd, train

RATE = 0.01


class Training:
    """An event or a fault is a method, called before its step."""

    def __init__(self, record, **config):
        torch.manual_seed(0)
        gate = Function(lambda _, x: x * self.gain)
        self.model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), gate, nn.Dropout(0.05), nn.Linear(16, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)
        self.scaler = torch.amp.GradScaler("cpu", 1.0, enabled=config.pop("has_scaler", False))
        self.gain, self._start = 1.0, lambda step: record(self.model, self.optimizer, step=step, **config)
        self.noise, self.recording = 0.5, self._start(0)

    def run(self, steps, plan):
        for self.step in range(steps):
            self.inputs = data(self.step, 64, 6)
            self.labels, self.overflows = self.inputs[:, :3] + data(-1 - self.step, 64, 3) * self.noise, False
            for event in plan.get(self.step, "").split():
                getattr(self, event)()
            output = self.model(self.inputs)
            if self.overflows:
                output.register_hook(lambda gradient: gradient * math.inf)
            self.scaler.scale((output - self.labels).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        verdict = self.recording.run.diagnose()
        return verdict and (verdict.rule, verdict.since, verdict.name)

    def odd_batch(self):
        self.labels += 3

    def shift(self):
        self.noise = 5

    def unshift(self):
        self.noise = 0.5

    def no_more_skipping(self):
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def nan_batch(self):
        self.inputs[0, 0] = math.nan

    def nan_label(self):
        self.labels[0, 0] = math.nan

    def nan_weight(self):
        self.model[4].weight.data[0, 0] = math.nan

    def detach(self):
        self.model[0].register_forward_hook(lambda _, inputs, output: output.detach())

    def overflow(self):
        self.overflows = True

    def eval_mode(self):
        self.model.eval()

    def huge_output(self):
        self.gain = 1000.0

    def low_rate(self):
        self.optimizer.param_groups[0]["lr"] = RATE / 100

    def restart(self):
        self.optimizer.param_groups[0]["lr"] = RATE

    def huge_rate(self):
        self.optimizer.param_groups[0]["lr"] = 300 * RATE

    def resume(self):
        self.recording.mon.close()
        self.recording = self._start(self.step)


LOSS = "overview/loss"
SCALED, RESUMED = {"has_scaler": True}, {"output_dir": "run"}


@pytest.mark.parametrize(
    ("plan", "config", "verdict"),
    [
        ({30: "odd_batch"}, {}, ("spike", 30, LOSS)),
        ({30: "odd_batch", 90: "huge_rate"}, {}, ("divergence", 90, LOSS)),
        ({30: "eval_mode", 90: "nan_label"}, {}, ("nonfinite", 90, LOSS)),
        ({80: "eval_mode", 90: "nan_batch"}, {}, ("nonfinite", 90, "(root)")),
        ({30: "nan_batch"}, SCALED, ("nonfinite", 30, "(root)")),
        ({30: "nan_batch", 90: "huge_rate"}, SCALED, ("divergence", 90, LOSS)),
        ({78: "overflow", 79: "overflow", 80: "nan_weight"}, SCALED, ("nonfinite", 80, "4")),
        ({30: "nan_batch", 95: "nan_batch", 90: "huge_rate"}, SCALED, ("divergence", 90, LOSS)),
        ({30: "eval_mode", 90: "odd_batch", 93: "nan_label"}, {}, ("spike", 90, LOSS)),
        ({20: "shift", 40: "unshift", 90: "nan_weight"}, {}, ("nonfinite", 90, "4")),
        ({20: "shift", 90: "nan_weight"}, {}, ("spike", 21, LOSS)),
        ({20: "shift", 30: "unshift", 90: "huge_rate"}, {}, ("divergence", 90, LOSS)),
        ({30: "nan_label", 90: "nan_weight"}, SCALED | {"preset": "light"}, ("nonfinite", 90, LOSS)),
        ({30: "nan_label", 90: "nan_weight"}, SCALED | {"every": 7}, ("nonfinite", 90, "4")),
        ({30: "nan_label", 104: "no_more_skipping nan_label"}, SCALED, ("nonfinite", 104, LOSS)),
        ({20: "nan_label", 60: "detach"}, SCALED, ("no_gradient", 60, "0.weight")),
        ({20: "low_rate", 90: "restart"}, {}, None),
        ({20: "low_rate", 90: "restart", 92: "nan_weight"}, {}, ("nonfinite", 92, "4")),
        ({20: "low_rate", 90: "restart", 92: "huge_output"}, {}, ("spike", 92, "2")),
        ({20: "low_rate", 90: "restart", 92: "huge_rate"}, {}, ("divergence", 92, LOSS)),
        ({90: "resume"}, RESUMED, None),
        ({90: "resume odd_batch"}, RESUMED, ("spike", 90, LOSS)),
        ({90: "resume huge_output"}, RESUMED | {"preset": "light"}, ("spike", 90, LOSS)),
    ],
    ids=str,
)
def test_the_verdict(record, plan, config, verdict):
    assert Training(record, **config).run(105, plan) == verdict


@pytest.mark.parametrize("config", [{}, {"preset": "light"}, {"every": 7}], ids=str)
@pytest.mark.parametrize("limit", [1, 50])
def test_a_nan_that_reaches_the_weights_is_announced_after_any_that_did_not(record, monkeypatch, config, limit):
    monkeypatch.setattr(judge, "MAX_ALERTS_OF_A_RULE", limit)
    told = []
    training = Training(record, alerts={"callback": told.append}, **SCALED, **config)
    verdict = training.run(105, {30: "nan_label", 60: "nan_label", 90: "no_more_skipping nan_label"})
    assert verdict == ("nonfinite", 90, LOSS)
    assert [each.step for each in told] == [30, 90]


@pytest.mark.parametrize(("is_fatal", "steps"), [(False, [30]), (True, [30, 90])])
def test_between_measured_steps_the_next_ones_tell_whether_a_nan_was_fatal(record, is_fatal, steps):
    def loss_of(model, step):
        if is_fatal and step == 90:
            model[2].bias.data[0] = math.nan
        return model(data(step)).square().mean() + (math.nan if step in (30, 45, 60) else 0)

    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), every=7)
    train(model, optimizer, 100, loss_of)
    alerts = recording.run.alerts()
    assert [each.step for each in alerts] == steps


def test_a_nan_weight_that_is_measured_only_now_and_then_is_announced_once(record):
    model = Function(lambda self, x: self.inner(x), inner=mlp(), spare=nn.Parameter(torch.tensor(math.nan)))
    recording = record(model, optimizer := sgd(model, 1e-3), weights={"every": 5})
    train(model, optimizer, 30)
    assert [each.step for each in recording.run.alerts() if each.rule == "nonfinite"] == [0]


def test_pairs_of_harmless_nans_are_one_alert(record):
    def loss_of(model, step):
        return model(data(step)).square().mean() + (math.nan if step % 10 in (3, 4) else 0)

    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), every=10)
    train(model, optimizer, 60, loss_of)
    assert [(each.step, each.last_step) for each in recording.run.alerts()] == [(3, 54)]


def test_a_script_that_always_rolls_back_still_hears_of_the_nan_that_it_does_not(record):
    training = Training(record, preset="light")
    saved = copy.deepcopy(training.model.state_dict())
    training.roll_back = lambda: (training.model.load_state_dict(saved), training.optimizer.state.clear())
    plan = {step + late: ("nan_label", "roll_back")[late] for step in range(3, 90, 3) for late in (0, 1)}
    training.run(105, plan | {95: "nan_label"})
    steps = [each.step for each in training.recording.run.alerts() if each.rule == "nonfinite"]
    assert steps == [*range(3, 33, 3), 95]


def test_a_loss_that_rises_steadily_is_one_divergence(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-9), preset="light")
    train(model, optimizer, 400, lambda model, step: model(data(0)).square().mean() * 1.012**step)
    assert [each.rule for each in recording.run.alerts()].count("divergence") == 1


def test_a_loss_that_stays_up_does_not_explain_a_much_later_nan(record, monkeypatch):
    monkeypatch.setattr(divergence, "UNHEALED_STEPS", 10)
    assert Training(record).run(105, {20: "shift", 90: "nan_weight"}) == ("nonfinite", 90, "4")


def test_a_divergence_that_never_healed_does_not_swallow_a_later_one(record):
    (training := Training(record)).run(105, {20: "shift", 90: "huge_rate"})
    assert [each.since for each in training.recording.run.alerts() if each.rule == "divergence"] == [21, 90]


def alert(rule, kind, since, last_step, severity="warning", rank=0):
    return Alert(rule, severity, since, (rank,), kind, "name", "", "", since, last_step)


@pytest.mark.parametrize(("kind", "verdict"), [("activation", "spike"), ("scalar", "nonfinite")])
def test_only_a_layers_spikes_explain_a_nan_by_recurring_up_to_it(kind, verdict):
    alerts = [alert("spike", kind, 30, 200), alert("nonfinite", "activation", 200, 210, "error")]
    assert diagnose(alerts).verdict.rule == verdict


@pytest.mark.parametrize(("rank", "verdict"), [(0, "rank_outlier"), (1, "nonfinite")])
def test_a_ranks_old_outliers_explain_only_its_own_nan(rank, verdict):
    alerts = [alert("rank_outlier", "grad_local", 30, 190), alert("nonfinite", "activation", 200, 210, "error", rank)]
    assert diagnose(alerts).verdict.rule == verdict


@pytest.mark.parametrize(("last_nan", "verdict"), [(190, "rank_lost"), (200, "nonfinite")])
def test_skipped_batches_explain_a_crash_only_if_it_follows_at_once(last_nan, verdict):
    alerts = [alert("nonfinite", "input", 30, last_nan, "error"), alert("rank_lost", "", 200, 200, "error", 1)]
    assert diagnose(alerts).verdict.rule == verdict


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_a_groups_first_leap_is_no_warm_restart_and_missing_values_do_not_hide_it(record, has_missing_values):
    model = Function(lambda self, x: self.inner(self.fill(x)), fill=Function(lambda _, x: x.nan_to_num()), inner=mlp())
    model.spare = nn.Linear(1, 1)
    groups = [{"params": model.spare.parameters()}, {"params": model.inner.parameters(), "lr": 1e-6}]
    recording = record(model, optimizer := torch.optim.Adam(groups, RATE))

    def loss_of(model, step):
        optimizer.param_groups[1]["lr"] = RATE if step >= 40 else 1e-6
        inputs = data(step, 64, 6)
        inputs[0, 0] = math.nan if has_missing_values else 0
        return (model(inputs) - 1).square().mean() * (math.nan if step > 40 else 1)

    train(model, optimizer, 45, loss_of)
    assert "overview/lr/1 leapt" in recording.run.diagnose().message


@pytest.mark.parametrize(
    ("old", "new", "is_old_the_verdict"),
    [
        (alert("replica_drift", "weight", 10, 99, "error"), alert("nonfinite", "input", 4000, 4000, "error"), False),
        (alert("replica_drift", "weight", 10, 99, "error"), alert("nonfinite", "input", 400, 400, "error"), True),
        (alert("not_optimized", "weight", 0, 0, "error"), alert("nonfinite", "input", 4000, 4000, "error"), True),
        (alert("threshold", "scalar", 10, 10, "error"), alert("nonfinite", "input", 400, 400, "error"), False),
        (alert("spike", "scalar", 10, 10), alert("dead_layer", "activation", 4000, 4100), False),
        (alert("spike", "scalar", 10, 10), alert("input_stall", "scalar", 4000, 4100), True),
        (alert("nonfinite", "running", 50, 200, "error"), alert("dead_layer", "activation", 250, 290), True),
        (alert("nonfinite", "input", 50, 50, "error"), alert("threshold", "scalar", 250, 250), True),
        (alert("nonfinite", "input", 10, 4100, "error"), alert("dead_layer", "activation", 4000, 4101), True),
    ],
)
def test_what_ended_long_ago_gives_way_to_a_fault_as_grave(old, new, is_old_the_verdict):
    assert (diagnose([old, new]).verdict is old) == is_old_the_verdict


def test_a_nan_straight_after_a_skipped_one_of_another_cause_has_its_own_step(record):
    (training := Training(record, **SCALED)).run(50, {39: "nan_label", 40: "nan_weight"})
    assert [(each.step, each.name) for each in training.recording.run.alerts()] == [(39, LOSS), (40, "4")]
