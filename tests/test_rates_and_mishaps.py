"""Learning rates that teach nothing, and what a divergence is put down to."""

import copy
import math

import pytest
import torch
from torch import nn

from monitor.cli.main import main
from tests.harness import Function, data, mlp, sgd, train

SCHEDULES = {
    "too short": (lambda step: max(1 - step / 10, 0), [(59, 10)]),
    "never stepped past its warm-up's start": (lambda step: 0, [(49, 0)]),
    "decays by steps, not epochs": (lambda step: 0.02**step, [(57, 8)]),
    "ends a long cosine": (lambda step: math.sin(math.pi / 2e6 * (70 - step)) ** 2 if step else 1, []),
    "runs past its end": (lambda step: 1 - step / 60, [(61, 61)]),
    "ends below zero by rounding": (lambda step: max(1 - step / 60, -1e-16), []),
    "rests now and then": (lambda step: float(step % 40 == 0), []),
    "climbs on purpose": (lambda step: -1, []),
}


def loss_of(model, step):
    return (model(inputs := data(step, 256, 6)) - 3 * inputs[:, :3]).square().mean()


@pytest.mark.parametrize("config", [{}, {"preset": "light"}, {"every": 10}], ids=str)
@pytest.mark.parametrize(("schedule", "alerts"), SCHEDULES.values(), ids=SCHEDULES)
def test_a_rate_of_zero_or_less(record, schedule, alerts, config):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-4), **config)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    train(model, optimizer, 70, loss_of)
    assert [(each.rule, each.step, each.since) for each in recording.run.alerts()] == [
        ("learning_rate", *each) for each in alerts
    ]


def test_a_finished_run_that_is_resumed_goes_on_below_zero(record):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer := sgd(model := mlp(), 1e-4), lambda step: 1 - step / 30)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    for step in (0, 30):
        with (recording := record(model, optimizer, output_dir="run", step=step)).mon:
            train(model, optimizer, 30, loss_of)
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("learning_rate", 31)]


@pytest.mark.parametrize("preset", ["default", "light"])
def test_an_optimizer_that_finds_its_own_rate_may_say_zero(record, preset):
    class Automatic(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.01 * parameter.grad)

    recording = record(model := mlp(), optimizer := Automatic(model.parameters(), 0), preset=preset)
    train(model, optimizer, 60, loss_of)
    assert recording.run.alerts() == []


def test_a_divergence_after_the_weights_were_overwritten_says_so(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 60, loss_of)
    model.load_state_dict({name: each * 3 for name, each in model.state_dict().items()})
    optimizer.param_groups[0]["lr"] = 1e-3
    train(model, optimizer, 20, loss_of)
    alerts = recording.run.alerts()
    assert [each.rule for each in alerts] == ["spike", "divergence"]
    assert all("other than the optimizer" in each.message and "EMA" in each.advice for each in alerts)


@pytest.mark.parametrize(("order", "name"), [(-1, "rate"), (1, "rate overview/lr/1")])
def test_a_divergence_names_the_group_whose_rate_has_leapt(record, order, name):
    model = mlp()
    first, last = {"params": model[0].parameters(), "lr": 1e-5}, {"params": model[2].parameters(), "lr": 0.01}
    recording = record(model, optimizer := torch.optim.Adam([first, last][::order]))
    train(model, optimizer, 27, loss_of)
    first["lr"] = 1e-3 if order < 0 else 1e-5  # a later group's leap that does no harm
    train(model, optimizer, 3, loss_of)
    last["lr"] = 50
    train(model, optimizer, 10, loss_of)
    assert f"the learning {name} leapt from 0.01 to 50 in step 30" in recording.run.diagnose().message


def test_a_model_that_has_grown_was_not_overwritten(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 60, loss_of)
    model.append(torch.nn.Linear(3, 3).requires_grad_(False))[-1].weight.mul_(20)
    optimizer.param_groups[0]["lr"] = 1e-7
    train(model, optimizer, 20, loss_of)
    messages = [each.message for each in recording.run.alerts()]
    assert messages
    assert not any("other than the optimizer" in each for each in messages)


@pytest.mark.parametrize("is_unscaled_by_hand", [True, False])
def test_a_step_without_the_scaler_applies_the_gradients_as_they_are(record, is_unscaled_by_hand):
    recording = record(model := mlp(), optimizer := sgd(model, 0.01))
    scaler, applied = torch.amp.GradScaler("cpu", 256.0), {}
    for step in range(12):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        gradients = [each.grad.div_(256 if is_unscaled_by_hand else 1).flatten() for each in model.parameters()]
        applied[step] = torch.cat(gradients).double().norm().item()
        optimizer.step()
    assert recording.scalar("overview/grad_norm_applied") == pytest.approx(applied)
    verdict = recording.run.diagnose()
    assert verdict is None if is_unscaled_by_hand else "scaler.step" in verdict.advice


def warm_then_decay(step):
    return min((step + 1) / 10, 1 - step / 100)


RESTORED, FORGOTTEN = ["scheduler", "optimizer state", "scheduler state"], ["optimizer state", "scheduler"]
RESUMES = {
    "a warm-up whose second rate is 0": (lambda step: min(1, max(0, step - 1) / 10), FORGOTTEN, True),
    "the same, about to end": (lambda step: max(0, min((step - 1) / 5, (31 - step) / 25)), RESTORED, False),
    "restored": (warm_then_decay, RESTORED, False),
    "made after the optimizer is loaded": (warm_then_decay, FORGOTTEN, True),
    "made before the optimizer is loaded": (warm_then_decay, FORGOTTEN[::-1], True),
    "constant": (lambda step: 1, FORGOTTEN, False),
    "barely begun to decay": (lambda step: 1 - step / 1000, FORGOTTEN, False),
    "level, and then decayed": (lambda step: 1 if step < 20 else 0.1, FORGOTTEN, True),
    "cycles that double": (lambda step: 1 - (step + 10) % (10 if step < 10 else 20) / 20, RESTORED, False),
    "ended at 0 and extended": (lambda step: min(step / 5, abs(30 - step) / 25), RESTORED, False),
    "drops to where its warm-up began": (lambda step: min((step + 1) / 10, 1) if step < 30 else 0.1, RESTORED, False),
    "warm restart": (lambda step: 1 - step % 30 / 30, RESTORED, False),
}


@pytest.mark.parametrize(("steps_lost", "config"), [(0, {}), (5, {}), (5, {"preset": "light", "every": 4})], ids=str)
@pytest.mark.parametrize("case", RESUMES)
def test_a_resume_that_forgets_the_scheduler(record, case, steps_lost, config):
    schedule, order, is_named = RESUMES[case]
    if case == "warm restart" and not steps_lost:
        is_named = True  # nothing stored tells it from a schedule that was forgotten

    def train_on_schedule(steps):
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            scheduler.step()

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer := sgd(model := mlp(), 1e-3), schedule)
    with record(model, optimizer, output_dir="run", **config).mon:
        train_on_schedule(30)
        saved = copy.deepcopy({"optimizer state": optimizer.state_dict(), "scheduler state": scheduler.state_dict()})
        train_on_schedule(steps_lost)
    optimizer = sgd(model, 1e-3)
    for part in order:
        if part == "scheduler":
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        else:
            (optimizer if part == "optimizer state" else scheduler).load_state_dict(saved[part])
    resumed = record(model, optimizer, output_dir="run", step=30, **config)
    train_on_schedule(5)
    expected = [("schedule_reset", 31)] * is_named
    for alerts in (resumed.run.alerts(), resumed.run.replay()):
        assert [(each.rule, each.step) for each in alerts] == expected


def test_a_rollback_is_judged_by_the_attempt_that_it_goes_back_to(record):
    def train_from(step, *rates):
        with (recording := record(model, optimizer := sgd(model), output_dir="run", step=step)).mon:
            for optimizer.param_groups[0]["lr"] in rates:
                train(model, optimizer, 1, lambda model, _: loss_of(model, recording.mon.step))
        return [each.rule for each in recording.run.alerts()]

    model = mlp()
    train_from(1, 1e-3, 1e-3, 1e-3, 1e-4)
    assert [train_from(5, 1e-3, 1e-3) for _ in range(2)] == [["schedule_reset"]] * 2
    assert train_from(3, 3e-3, 3e-3) == train_from(3, 1e-3, 1e-3) == []


@pytest.mark.parametrize(("period", "every", "alerts"), [(None, 1, [("lost_update", 0)]), (16, 1, []), (4, 2, [])])
def test_an_optimizer_that_never_moves_the_weights(record, period, every, alerts):
    class Gathering(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if period and self.calls % period == 0:
                super().step()

    optimizer = Gathering((model := mlp()).parameters(), 0.01)
    recording = record(model, optimizer, every=every, alerts={"lost_update": {"steps": 2}})
    train(model, optimizer, 44, loss_of)
    assert [(each.rule, each.since) for each in recording.run.alerts()] == alerts


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_resume_that_forgets_a_warm_up_which_multiplies_the_rate(record, is_restored):
    def start(step):
        optimizer, schedulers = sgd(model, 1e-3), torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer, 0.01, total_iters=10), schedulers.CosineAnnealingLR(optimizer, 100)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [10])
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer, scheduler, record(model, optimizer, output_dir="run", step=step)

    model = mlp()
    optimizer, scheduler, recording = start(0)
    with recording.mon:
        train(model, optimizer, 30, loss_of)
        saved = copy.deepcopy([optimizer.state_dict(), scheduler.state_dict()])
        train(model, optimizer, 5, loss_of)
    optimizer, scheduler, recording = start(30)
    optimizer.load_state_dict(saved[0])
    if is_restored:
        scheduler.load_state_dict(saved[1])
    train(model, optimizer, 3, loss_of)
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("schedule_reset", 31)] * (not is_restored)


@pytest.mark.parametrize("is_warming_up", [True, False])
def test_a_jump_of_the_loss_in_a_warm_up_mentions_the_rate(record, is_warming_up):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step / 10 * is_warming_up)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    train(model, optimizer, 22, lambda model, step: loss_of(model, step) + 100 * (step == 20))
    verdict = recording.run.diagnose()
    assert (verdict.rule, "has just climbed to 0.0029" in verdict.advice) == ("spike", is_warming_up)


@pytest.mark.parametrize("moves_weights", [False, True])
def test_an_optimizer_on_a_frozen_copy_trains_nothing(record, moves_weights):
    model = mlp()
    frozen = copy.deepcopy(model).requires_grad_(False)
    optimizer = sgd(frozen)

    def evolve(*_):
        frozen[0].weight.mul_(1.001)

    if moves_weights:
        optimizer.register_step_pre_hook(evolve)
    recording = record(frozen, optimizer)
    train(model, optimizer, 20, loss_of)
    assert [(each.rule, each.since) for each in recording.run.alerts()] == [("no_gradient", 0)] * (not moves_weights)


def test_a_frozen_model_whose_input_is_learnt_is_no_fault(record):
    model, prompt = mlp().requires_grad_(False), torch.nn.Parameter(data(0))
    recording = record(model, optimizer := torch.optim.SGD([prompt], 0.1), alerts={"repeated_batch": False})
    train(model, optimizer, 20, lambda model, _: model(prompt).square().mean())
    assert recording.run.alerts() == []


def test_a_schedule_that_is_extended_near_its_end_was_not_forgotten(record):
    model = mlp()
    for first, stop, total in ((0, 39, 40), (36, 40, 100)):
        with (recording := record(model, optimizer := sgd(model), output_dir="run", step=first)).mon:
            for step in range(first, stop):
                optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / total)
                train(model, optimizer, 1, lambda model, _, step=step: loss_of(model, step))
    assert recording.run.alerts() == []


@pytest.mark.parametrize(
    ("clip", "limit", "rule"),
    [
        ("clip_grad_norm_", 0, "discarded_gradient"),
        ("clip_grad_value_", 0, "discarded_gradient"),
        ("clip_grad_norm_", -1, "divergence"),
    ],
)
def test_a_limit_that_was_meant_to_turn_clipping_off_is_named(record, clip, limit, rule):
    recording = record(model := mlp(), optimizer := sgd(model))
    for step in range(60):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        getattr(nn.utils, clip)(model.parameters(), limit)
        optimizer.step()
    verdict = recording.run.diagnose()
    assert verdict.rule == rule and f"a limit of {limit}" in verdict.message and "turn clipping off" in verdict.advice


@pytest.mark.parametrize("factor", [1, 100])
def test_a_warm_up_by_epochs_makes_no_spike_of_a_layer_that_began_at_zero(record, factor):
    def forward(self, x, factor):
        return self.head((hidden := self.stem(x) * factor) + self.gate(self.branch(hidden)))

    torch.manual_seed(0)
    layers = {name: nn.Linear(6, 6) for name in ("stem", "branch", "gate")}
    for parameter in layers["gate"].parameters():
        nn.init.zeros_(parameter)
    recording = record(model := Function(forward, **layers, head=nn.Linear(6, 3)), optimizer := sgd(model, 1e-7))
    optimizer.register_step_post_hook(
        lambda *_: optimizer.param_groups[0].update(lr=1e-7 if recording.mon.step < 30 else 1e-3)
    )
    train(model, optimizer, 40, lambda model, step: loss_of(lambda x: model(x, factor ** (step == 33)), step))
    verdict = recording.run.diagnose()
    assert (verdict and (verdict.step, verdict.name)) == ((33, "branch") if factor > 1 else None)


@pytest.mark.parametrize(("place", "rate"), [("batch", 1e-2), ("weight", 1e-2), ("batch", 0.1)])
def test_a_nan_just_after_layers_are_unfrozen_is_not_put_down_to_their_update(record, place, rate):
    model = mlp()
    model[0].requires_grad_(False)
    recording = record(model, optimizer := torch.optim.AdamW(model[2].parameters(), 1e-4))

    def faulty_loss(model, step):
        if step == 20:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": rate})
        inputs = data(step, 256, 6)
        if step == 22:
            (inputs if place == "batch" else model[0].weight.data)[0, 0] = math.nan
        return (model(inputs) - 3 * inputs[:, :3]).square().mean()

    train(model, optimizer, 30, faulty_loss)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", 22, "(root)" if place == "batch" else "0")


@pytest.mark.parametrize(
    ("later", "steps", "is_told"),
    [
        (lambda step: 0, 100, True),
        (lambda step: 0, 60, False),
        (lambda step: 0.5, 100, False),
        (lambda step: 100 * (step > 95), 100, False),
    ],
)
def test_diagnose_tells_of_a_loss_that_has_come_back(record, capsys, later, steps, is_told):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(
        model,
        optimizer,
        steps,
        lambda model, step: loss_of(model, step) + (100 * (step >= 30) if step < 45 else later(step)),
    )
    assert "divergence" in [each.rule for each in recording.run.alerts()]
    assert main(["diagnose", str(recording.run.path)]) == 1
    assert ("The loss has come back since" in capsys.readouterr().out) == is_told


def test_it_has_come_back_to_a_noisy_plateau_too(record, capsys):
    def noisy_loss(model, step):
        return (model(data(step, 512, 6)) - data(step + 999, 512, 3)).square().mean() + 100 * (40 <= step < 55)

    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 110, noisy_loss)
    assert main(["diagnose", str(recording.run.path)]) == 1
    assert "The loss has come back since" in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "rules"), [(1.05, ["divergence"]), (1.15, [])])
def test_a_factor_close_to_one_counts_as_it_is_given(record, factor, rules):
    alerts = {"divergence": {"factor": factor}, "spike": False}
    recording = record(model := mlp(), optimizer := sgd(model, 1e-6), alerts=alerts)
    for step in range(50):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        recording.mon.log(loss=(3.3 if step >= 30 else 3) + 0.01 * math.sin(step))
        optimizer.step()
    assert [each.rule for each in recording.run.alerts()] == rules
