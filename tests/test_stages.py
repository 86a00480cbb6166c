"""Training in stages: optimizers that start late or take over from each other, and heads that are replaced."""

import copy

import pytest
import torch
from torch import nn

from monitor.cli.main import main
from monitor.rules import diagnose
from tests.harness import build, data, mlp, sgd, train
from tests.oracle import assert_row

PARTS = {
    "same": ((0, 1, 2, 3),) * 2,
    "more": ((3,), (0, 1, 2, 3)),
    "fewer": ((0, 1, 2, 3), (3,)),
    "other": ((0, 3), (1, 3)),
}


@pytest.mark.parametrize("is_scaled", [True, False])
@pytest.mark.parametrize("is_listed_first", [True, False])
@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_a_later_stages_optimizer_takes_over(record, parts, is_listed_first, is_scaled):
    model, norms, rates, scaler = mlp(), {}, {}, torch.amp.GradScaler("cpu", enabled=is_scaled)
    parameters = list(model.parameters())
    stages = [
        torch.optim.Adam([parameters[at] for at in part], rate) for part, rate in zip(parts, (1e-3, 1e-4), strict=True)
    ]
    recording = record(model, stages[:: -1 if is_listed_first else 1])
    for step in range(36):
        optimizer = stages[3 <= step < 20]
        trained = optimizer.param_groups[0]["params"]
        for parameter in model.parameters():
            parameter.requires_grad_(any(parameter is each for each in trained))
        model.zero_grad()
        scaler.scale(model(data(step, 64, 6)).square().mean()).backward()
        scaler.unscale_(optimizer)
        norms[step], rates[step] = torch.nn.utils.clip_grad_norm_(parameters, 1e-3).item(), optimizer.defaults["lr"]
        before = model[2].bias.detach().double()
        scaler.step(optimizer)
        scaler.update()
    assert recording.scalar("overview/lr") == rates
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms, rel=1e-5)
    assert recording.steps("update", name="2.bias") == list(range(36))
    assert_row(recording.rows("update")[35, "update", "2.bias"], model[2].bias.double() - before)
    assert_row(recording.rows("state")[35, "state", "2.bias:exp_avg"], optimizer.state[model[2].bias]["exp_avg"])
    assert recording.run.alerts() == []


@pytest.mark.parametrize(("first", "every"), [(0, 16), (20, 16), (20, 1)])
def test_an_optimizer_that_joins_another_has_not_replaced_it(record, first, every):
    recording = record(model := mlp(), optimizers := [sgd(model, 1e-4), sgd(model, 1e-5)])
    losses = dict.fromkeys(range(140), 0.0)
    for step in losses:
        for optimizer in optimizers[: 1 + (step >= first and (step - first) % every == 0)]:
            model.zero_grad()
            (loss := model(data(step, 64, 6)).mean() / 10 + 50 ** (step == 134)).backward()
            optimizer.step()
            # Its first turn looks like a new stage's, and so counts for the next step.
            losses[step + (step == first > 0 and optimizer is optimizers[1])] += loss.item()
    assert recording.scalar("overview/loss") == pytest.approx(losses)
    assert recording.scalar("overview/lr") == dict.fromkeys(losses, 1e-4)
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("spike", 134)]


def test_a_head_is_recorded_with_the_optimizer_that_has_its_gradient(record):
    model = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 1), nn.Linear(6, 1)])
    recording = record(model, optimizers := [torch.optim.Adam(model.parameters()) for _ in range(2)])
    for step in range(30):
        for head, optimizer in zip(model[1:], optimizers, strict=True):
            optimizer.zero_grad()
            head(model[0](data(step, 64, 6))).square().mean().backward()
            before = head.weight.detach().double()
            optimizer.step()
    assert_row(recording.rows("grad")[29, "grad", "2.weight"], head.weight.grad)
    assert_row(recording.rows("update")[29, "update", "2.weight"], head.weight.double() - before)
    assert_row(recording.rows("state")[29, "state", "2.weight:exp_avg"], optimizer.state[head.weight]["exp_avg"])
    assert recording.run.stats("grad", "0.weight")["count"].to_pylist() == [36] * 30
    assert recording.run.alerts() == []


@pytest.mark.parametrize(("clipped", "alerts"), [(2, []), (3, ["clip_before_unscale"])])
def test_optimizers_that_share_only_a_frozen_trunk_are_unscaled_apart(record, clipped, alerts):
    model = nn.ModuleList([nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 1), nn.Linear(6, 1)])
    optimizers = [torch.optim.Adam([*model[0].parameters(), *head.parameters()], fused=True) for head in model[1:]]
    recording, scaler = record(model, optimizers), torch.amp.GradScaler("cpu")
    scaler.scale(model[1](model[0](data(0))).square().mean()).backward()
    scaler.unscale_(optimizers[0])
    scaler.scale(model[2](model[0](data(0))).square().mean()).backward()
    scales = [1, 1, *[scaler.get_scale()] * 2]
    gradients = [each.grad.flatten() / scale for each, scale in zip(model[1:].parameters(), scales, strict=True)]
    norm = torch.cat(gradients).norm().item()
    nn.utils.clip_grad_norm_(model[:clipped].parameters(), 50)
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert [each.rule for each in recording.run.alerts()] == alerts
    assert alerts or recording.scalar("overview/grad_norm_applied") == pytest.approx({0: norm})


def test_an_optimizer_that_first_steps_long_after_a_resume_may_have_lost_its_state_or_had_none(record):
    models = [mlp(), mlp(1)]
    recording = record(models, optimizers := [torch.optim.Adam(each.parameters()) for each in models], step=50)
    train(other := mlp(), used := torch.optim.Adam(other.parameters()), 10)
    optimizers[0].load_state_dict(used.state_dict())
    for model, optimizer, steps in zip(models, optimizers, (20, 1), strict=True):
        train(model, optimizer, steps, lambda model, step: model(data(step, 64, 6)).square().mean())
    (alert,) = recording.run.alerts()
    assert (alert.rule, alert.step, alert.severity) == ("optimizer_reset", 69, "note") and "never" in alert.message


def test_a_bad_batch_in_a_new_stages_first_step_is_found(record):
    recording = record(model := mlp(), stages := [sgd(model, 1e-5), sgd(model, 1e-5)])
    for step in range(25):
        model.zero_grad()
        model(data(step, 64, 6) * 1000 ** (step == 20)).abs().mean().backward()
        stages[step >= 20].step()
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("spike", 20)]


def test_tasks_that_share_a_trunk_in_any_order_have_all_their_gradients_before_clipping(record):
    model = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 1), nn.Linear(6, 1)])
    optimizers = [sgd(nn.Sequential(model[0], head), 1e-3) for head in model[1:]]
    recording, norms = record(model, optimizers), []
    for turn, task in enumerate([0, 0, 1, 1, 1, 0, 0, 1, 1, 0]):
        model.zero_grad()
        model[1 + task](model[0](data(turn))).square().mean().backward()
        norms.append(model[0].weight.grad.norm().item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizers[task].step()
    first_turns = [0, 1, 2, 3, 4, 6, 8]
    assert recording.run.stats("grad", "0.weight")["norm"].to_pylist() == pytest.approx([norms[i] for i in first_turns])


@pytest.mark.parametrize(("factor", "alerts"), [(1, []), (30, [("spike", 45)])])
def test_a_later_stages_loss_is_judged_at_once_and_by_its_own_level(record, factor, alerts):
    recording = record(model := mlp(), stages := [sgd(model, 1e-4), sgd(model, 1e-4)])
    for step in range(60):
        level = 1 if step < 30 else 5 * factor ** (step == 45)
        model.zero_grad()
        (model(data(step, 64, 6)).mean() / 10 + level).backward()
        stages[step >= 30].step()
    assert [(each.rule, each.step) for each in recording.run.alerts()] == alerts


def test_a_loss_that_gains_a_critics_term_for_good_has_not_diverged(record):
    models = {"maker": mlp(), "critic": mlp(1)}
    recording = record(models, optimizers := [sgd(each, 1e-5) for each in models.values()])
    for step in range(170):
        for level, model, optimizer in zip([1, 4][: 1 + (step >= 30)], models.values(), optimizers, strict=False):
            optimizer.zero_grad()
            (model(data(step, 64, 6)).mean() / 10 + level).backward()
            optimizer.step()
    assert recording.run.alerts() == []


def test_a_later_stages_optimizer_has_lost_no_state_in_a_resume(record):
    stages = [torch.optim.Adam((model := mlp()).parameters()), torch.optim.Adam(model.parameters())]
    train(model, stages[0], 10)
    recording = record(model, stages, step=10)
    for optimizer in stages:
        train(model, optimizer, 12, lambda model, step: model(data(step, 64, 6)).square().mean())
    assert recording.run.alerts() == []


def test_two_optimizers_of_the_same_parameters_that_always_take_turns_make_one_step(record):
    recording = record(model := mlp(), optimizers := [sgd(model, 1e-3, maximize=True), sgd(model, 1e-2)])
    for _ in range(15):
        for optimizer in optimizers:
            train(model, optimizer, 1)
    assert recording.steps("grad") == list(range(15))


@pytest.mark.parametrize(("starts_at", "alerts"), [(30, []), (99, [("not_optimized", "note", "actor.0.weight")])])
def test_an_optimizer_that_waits_is_not_said_to_have_no_gradients(record, starts_at, alerts):
    models = {"actor": mlp(), "critic": mlp(1)}
    recording = record(models, optimizers := [sgd(each, 1e-3) for each in models.values()])
    for step in range(60):
        for model in models.values():
            model.zero_grad()
        sum(model(data(step, 64, 6)).square().mean() for model in models.values()).backward()
        for optimizer in optimizers[step < starts_at :]:
            optimizer.step()
    assert [(each.rule, each.severity, each.name) for each in recording.run.alerts()] == alerts


def test_a_new_head_has_no_stale_moment_of_the_old_ones(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()))
    for _ in range(3):
        train(model, optimizer, 20, lambda model, step: (model(data(step, 64, 6)) - 1).square().mean())
        model[2] = nn.Linear(16, 3)
        optimizer.add_param_group({"params": model[2].parameters()})
    assert recording.run.alerts() == []


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("change", ["rolled back", "loaded in place", "dropped", "emptied", "zeroed"])
def test_adams_own_count_of_steps_says_whether_its_moment_is_stale(record, said, change, kernel):
    """With torch operations the count stays a tensor, as a fused optimizer's does on a GPU."""

    def load_in_place():
        for state, its_saved in zip(optimizer.state.values(), saved["state"].values(), strict=True):
            torch._foreach_copy_(list(state.values()), list(its_saved.values()))

    def loss_of(model, step):
        return (model(inputs := data(recording.mon.step, 64, 6)) - inputs[:, :3]).square().mean()

    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters(), 1e-5), kernel=kernel)
    train(model, optimizer, 10, loss_of)
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 200, loss_of)
    {
        "rolled back": lambda: optimizer.load_state_dict(saved),
        "loaded in place": load_in_place,
        "dropped": lambda: optimizer.state.pop(model[2].weight),
        "emptied": lambda: optimizer.state[model[2].weight].clear(),
        "zeroed": lambda: optimizer.state[model[2].weight]["exp_avg_sq"].zero_(),
    }[change]()
    train(model, optimizer, 10, loss_of)
    assert [each.rule for each in recording.run.alerts()] == ["stale_moment"] * (change == "zeroed")
    assert recording.run.signals("rolled_back_to")["value"].to_pylist() == [11] * (" " in change)
    assert sum("rolled back by 200 steps" in each for each in said()) == (" " in change and kernel == "auto")


@pytest.mark.parametrize("change", ["replaced", "rolled back"])
def test_a_moment_that_once_waited_long_for_a_gradient_is_judged_after_a_fresh_start(record, change):
    def loss_of(model, step):
        return (model(inputs := data(recording.mon.step, 64, 6)) - inputs[:, :3]).square().mean()

    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters(), 1e-5))
    train(model, optimizer, 2, lambda model, step: 0 * loss_of(model, step))
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 60, lambda model, step: 0 * loss_of(model, step))
    if change == "replaced":
        model[2] = nn.Linear(16, 3)
        optimizer.add_param_group({"params": model[2].parameters()})
    else:
        optimizer.load_state_dict(saved)
    train(model, optimizer, 20, loss_of)
    optimizer.state[model[2].weight]["exp_avg_sq"].zero_()
    train(model, optimizer, 5, loss_of)
    found = [(each.name, each.step) for each in recording.run.alerts() if each.rule == "stale_moment"]
    assert found == [("2.weight", 82)]


def test_diagnose_says_that_no_step_has_finished_if_another_optimizer_stepped(record, capsys):
    recording = record(model := mlp(), _unused := sgd(model))
    train(model, sgd(model))
    assert main(["diagnose", str(recording.run.path)]) == 0
    assert "no finished step yet. The monitor has said: the optimizer never stepped" in capsys.readouterr().out


@pytest.mark.parametrize(("every", "step"), [(1, 60), (1, 59), (4, 60)])
@pytest.mark.parametrize("change", ["none", "harder data", "teacher", "16-bit", "no weights", "nothing loaded"])
def test_a_resume_is_checked_against_the_attempt_before(record, change, every, step):
    def loss_of(model, step, shift=0):
        return (model(inputs := data(step, 256, 6)) - 3 * inputs[:, :3] + shift).square().mean()

    optimizer = torch.optim.Adam((model := mlp()).parameters(), 0.02)
    with record(model, optimizer, output_dir="run", every=every).mon:
        train(model, optimizer, 60, loss_of)
    if change == "16-bit":
        model.bfloat16().float()
    elif change == "teacher":
        model[0].teacher = mlp().requires_grad_(False)
    elif change in ("no weights", "nothing loaded"):
        model.load_state_dict(mlp().state_dict())
        optimizer = optimizer if change == "no weights" else torch.optim.Adam(model.parameters(), 0.02)
    resumed = record(model, optimizer, output_dir="run", every=every, step=step)
    train(model, optimizer, 4, lambda model, at: loss_of(model, 60 + at, 3 * (change in ("harder data", "teacher"))))
    for verdict in (resumed.run.diagnose(), diagnose(resumed.run.replay()).verdict):
        assert (verdict and verdict.rule) == ("weights_reset" if change in ("no weights", "nothing loaded") else None)


@pytest.mark.parametrize("later_every", [25, 1])
def test_a_resume_is_checked_where_few_steps_are_measured(record, later_every):
    """The resumed job's config does not tell how far `max_overhead` had spaced them out."""
    model = mlp()
    for first_step, every in [(0, 25), (200, later_every)]:
        model.load_state_dict(mlp().state_dict())
        with (recording := record(model, optimizer := sgd(model), output_dir="run", every=every, step=first_step)).mon:
            train(model, optimizer, 200, lambda model, step: (model(data(step, 64, 6)) - 5).square().mean())
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("weights_reset", 200), ("spike", 200)]
    assert recording.run.diagnose().rule == "weights_reset"


def test_a_loop_that_counts_from_one_has_not_lost_its_optimizer_state(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()), step=1)
    train(model, optimizer)
    assert recording.run.alerts() == []


@pytest.mark.parametrize(("limit", "scale"), [(0.05, 4096), (0.5, 64)])
@pytest.mark.parametrize(("is_scaled", "alerts"), [(True, []), (False, ["clip_before_unscale"])])
def test_a_limit_that_falls_with_the_loss_scale_is_no_early_clipping(record, limit, scale, is_scaled, alerts):
    model = mlp()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=scale)
    recording = record(model, optimizer)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(data(step)).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), limit * (scaler.get_scale() if is_scaled or not step else 1))
        scaler.step(optimizer)
        scaler.update(scaler.get_scale() / 2)
    assert [each.rule for each in recording.run.alerts()] == alerts


@pytest.mark.parametrize(
    ("trial_steps", "loads_weights", "severity"), [(30, True, "note"), (30, False, "warning"), (110, True, "warning")]
)
def test_a_warm_up_that_is_undone_is_a_note_and_its_loss_no_spike(record, trial_steps, loads_weights, severity):
    """As in modded-nanogpt, which trains a few steps to compile its kernels."""
    model, optimizer, loss_of = build("gpt")
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    recording = record(model, optimizer)
    train(model, optimizer, trial_steps, loss_of)
    optimizer.load_state_dict(state)
    if loads_weights:
        model.load_state_dict(weights)
    train(model, optimizer, 12, loss_of)

    first, *others = recording.run.alerts()
    assert (first.rule, first.step, first.severity) == ("optimizer_reset", trial_steps, severity)
    assert severity == "warning" or (others, recording.run.diagnose()) == ([], None)


@pytest.mark.parametrize("first_step", [0, 1])
def test_an_undone_warm_up_covers_an_optimizer_that_steps_every_other_time(record, first_step):
    def run(steps):
        for step in range(steps):
            (model(inputs := data(step, 64, 6)) - inputs[:, :3]).square().mean().backward()
            for optimizer in optimizers[: 1 + step % 2]:
                optimizer.step()
                optimizer.zero_grad()

    model = mlp()
    optimizers = [torch.optim.AdamW(model[index].parameters(), 1e-2) for index in (0, 2)]
    saved = copy.deepcopy([each.state_dict() for each in (model, *optimizers)])
    recording = record(model, optimizers, step=first_step)
    run(30)
    for each, state in zip((model, *optimizers), saved, strict=True):
        each.load_state_dict(state)
    run(12)
    assert {(each.rule, each.severity) for each in recording.run.alerts()} == {("optimizer_reset", "note")}


def test_a_norm_that_passes_its_first_value_by_itself_hides_no_lost_state(record):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1))

    def loss_of(model, step):
        if step == 20:
            optimizer.state.clear()
        return (model(inputs := data(step, 32, 16)) - inputs.flip(1)).square().mean()

    train(model, optimizer, 22, loss_of)
    norms = recording.scalar("overview/weight_norm")
    assert abs(norms[20] - norms[0]) < abs(norms[20] - norms[19]) / 4
    assert recording.run.diagnose().rule == "optimizer_reset"


def test_a_warm_up_on_random_labels_is_seen_to_be_undone_too(record):
    def loss_of(model, step, is_random=False):
        inputs = data(step, 64, 6)
        return nn.functional.cross_entropy(
            model(inputs), (data(999 + step, 64, 6) if is_random else inputs)[:, :3].argmax(1)
        )

    train(model := mlp(), torch.optim.AdamW(model.parameters(), 1e-2), 100, loss_of)
    saved = copy.deepcopy((model.state_dict(), (optimizer := torch.optim.AdamW(model.parameters())).state_dict()))
    recording = record(model, optimizer)
    train(model, optimizer, 20, lambda model, step: loss_of(model, step, is_random=True))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, 3, loss_of)
    assert [(each.rule, each.severity) for each in recording.run.alerts()] == [("optimizer_reset", "note")]


def test_a_lone_weight_whose_norm_passes_its_first_has_had_no_warm_up(record):
    def run(lost_at=None):
        torch.manual_seed(0)
        model, norms = torch.nn.Linear(6, 3, bias=False), []
        recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), 0.02), output_dir=str(lost_at))

        def loss_of(model, step):
            norms.append(model.weight.norm().item())
            if step == lost_at:
                optimizer.state.clear()
            return (model(inputs := data(step, 64, 6)) - inputs[:, :3]).square().mean()

        train(model, optimizer, 60, loss_of)
        return [(each.rule, each.severity) for each in recording.run.alerts()], norms[1:]

    norms = run()[1]
    alerts, _ = run(min(range(8, 55), key=lambda step: abs(norms[step] - norms[0])))
    assert alerts == [("optimizer_reset", "warning")]
