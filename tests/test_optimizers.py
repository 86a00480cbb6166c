"""Loss scaling, clipping, closures, schedulers and several optimizers."""

import copy
import itertools
import math
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.harness import Function, assert_same_weights, data, mlp, sgd, train
from tests.oracle import Oracle, assert_row


def loss_of(model, step):
    return model(data(step)).square().mean()


def gradient_norm(model):
    return torch.cat([parameter.grad.flatten().double() for parameter in model.parameters()]).norm().item()


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("clips", [False, True], ids=["unclipped", "clipped"])
def test_grad_scaler_gives_unscaled_values_and_a_skipped_step_keeps_its_number(record, said, fused, clips, kernel):
    def run(model, optimizer, oracle=None):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=2)
        seen = []
        for step in range(8):
            optimizer.zero_grad()
            scale, losses, before = scaler.get_scale(), [], model[0].weight.clone()
            if oracle:
                oracle.scale = scale
            for micro_batch in range(2):
                with torch.autocast("cpu", torch.float16):
                    losses.append(model(data(2 * step + micro_batch)).float().square().mean() / 2)
                scaler.scale(losses[-1]).backward()
            if oracle:
                oracle.keep_gradients(scale=scale)
            norm = applied = gradient_norm(model) / scale
            if clips:
                scaler.unscale_(optimizer)
                norm = clip_grad_norm_(model.parameters(), 0.01).item()
                applied = gradient_norm(model)
            oracle.take_step(lambda: scaler.step(optimizer)) if oracle else scaler.step(optimizer)
            scaler.update()
            seen.append((sum(losses).item(), scale, torch.equal(before, model[0].weight), norm, applied))
        return seen

    twin, model = mlp(), mlp()
    oracle = Oracle(twin, torch.optim.AdamW(twin.parameters(), fused=fused))
    seen = run(twin, oracle.optimizer, oracle)
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=fused), kernel=kernel)
    run(model, optimizer)

    assert {skipped for _, _, skipped, _, _ in seen} == {True, False}
    oracle.assert_matches(recording.rows())
    assert_same_weights(model, twin)
    for tag, values in zip(["loss", "loss_scale", "skipped", "grad_norm", "grad_norm_applied"], zip(*seen)):  # noqa: B905
        expected = pytest.approx([float(value) for value in values], rel=1e-5, nan_ok=True)
        assert list(recording.scalar(f"overview/{tag}").values()) == expected, tag
    assert said() == []


def test_another_models_scaler_and_loss_are_not_ours(record):
    other, scaler = mlp(1), torch.amp.GradScaler("cpu")
    recording = record(model := mlp(), optimizer := sgd(model))
    loss = loss_of(model, 0)
    scaler.scale(loss_of(other, 0)).backward()
    scaler.step(sgd(other))
    loss.backward()
    optimizer.step()
    assert recording.scalar("overview/loss") == {0: loss.item()}
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(gradient_norm(model))}


def test_a_disabled_scaler_changes_nothing(record):
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    recording = record(model := mlp(), optimizer := sgd(model))
    scaler.scale(loss := loss_of(model, 0)).backward()
    scaler.step(optimizer)
    assert recording.scalar("overview/loss") == {0: loss.item()}
    assert recording.scalar("overview/skipped") == {0: 0}


def clip_through_data(model):
    for parameter in model.parameters():
        parameter.grad.data.clamp_(-0.01, 0.01)


CLIPS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.01),
    "layer_by_layer": lambda model: [clip_grad_norm_(parameter, 0.01) for parameter in model.parameters()],
    "value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "through_data": clip_through_data,
}


@pytest.mark.parametrize("clip", CLIPS)
def test_gradients_are_recorded_before_and_after_any_clipping(record, clip):
    recording = record(model := mlp(), optimizer := sgd(model), targets=["2"])
    loss_of(model, 0).backward()
    before = gradient_norm(model)
    CLIPS[clip](model)
    after = gradient_norm(model)
    optimizer.step()
    assert after < before / 2
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(before)}
    assert recording.scalar("overview/grad_norm_applied") == {0: pytest.approx(after)}
    assert recording.names("grad") == ["2.weight", "2.bias"]
    assert recording.names("grad_applied") == []


def test_grad_norm_is_what_clipping_returns_after_gradients_are_divided_by_hand(record):
    recording, norms = record(model := mlp(), optimizer := sgd(model)), {}
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms[step] = gradient_norm(model)
        if step not in (2, 5):
            for parameter in model.parameters():
                parameter.grad.div_(8)
            norms[step] = clip_grad_norm_(model.parameters(), 0.01).item()
        step == 5 or optimizer.step()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms)


@pytest.mark.parametrize(
    ("actions", "limit", "is_early"),
    [
        ("divide clip step", 0.01, False),
        ("divide clip step", 100, False),
        ("divide clip step", math.inf, False),
        ("divide clip shake step", 1, False),
        ("divide_data clip step", 0.01, False),
        ("halve clip divide step", 1024, False),
        ("clip divide step", 1, True),
        ("clip step", 50, True),
        ("halve clip unscale step", 1, True),
        ("halve clip scalers_step", 1, True),
    ],
)
def test_gradients_that_the_script_unscales_itself_are_followed(record, actions, limit, is_early):
    recording, norms = record(model := mlp(), optimizer := sgd(model, 1e-4)), {}
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    does = {
        "divide": lambda: [each.grad.div_(1024) for each in model.parameters()],
        "divide_data": lambda: [each.grad.data.div_(1024) for each in model.parameters()],
        "halve": lambda: [each.grad.div_(2) for each in model.parameters()],
        "shake": lambda: model[0].bias.grad.add_(9),
        "clip": lambda: clip_grad_norm_(model.parameters(), limit),
        "unscale": lambda: scaler.unscale_(optimizer),
        "step": optimizer.step,
        "scalers_step": lambda: scaler.step(optimizer),
    }
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        norms[step] = gradient_norm(model) / 1024 / (1 + ("halve" in actions))
        for action in actions.split():
            does[action]()
        "scale" in actions and scaler.update()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms)
    assert [alert.rule for alert in recording.run.alerts()] == ["clip_before_unscale"] * is_early


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_nan_that_the_script_clears_before_clipping_is_recorded(record, set_to_none, goes_on):
    recording = record(model := mlp(), optimizer := sgd(model))
    model[2].weight.register_hook(lambda gradient: gradient * (torch.nan if step == 2 else 1))
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.zero_grad(set_to_none) if step == 2 else clip_grad_norm_(model.parameters(), 0.01)
        (step < 2 or goes_on) and optimizer.step()
    assert recording.rows()[2, "grad", "2.weight"]["nans"] == model[2].weight.numel()
    assert [(alert.rule, alert.name) for alert in recording.run.alerts()] == [("nonfinite", "2.weight")]


def test_grad_is_unclipped_whichever_way_each_step_clips(record):
    recording, norms, other = record(model := mlp(), optimizer := sgd(model)), {}, mlp(1)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms[step] = gradient_norm(model)
        for parameter in model.parameters() if step % 3 else ():
            (parameter.grad if step % 3 == 1 else parameter.grad.data).clamp_(-1e-3, 1e-3)
        if step % 3 != 1:
            loss_of(other, step).backward()
            clip_grad_norm_((other if step % 3 else model).parameters(), 0.01)
        optimizer.step()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms)


@pytest.mark.parametrize("clipped", [(0, 2), (0,), (2,)])
def test_gradients_may_be_assigned_and_clipped_group_by_group(record, clipped):
    recording, norms = record(model := mlp(), optimizer := sgd(model)), {}
    for step in range(2):
        norms[step] = 0
        for index in (0, 2):
            layer = model[index]
            layer.weight.grad, layer.bias.grad = torch.autograd.grad(loss_of(model, step), [layer.weight, layer.bias])
            norms[step] = math.hypot(norms[step], gradient_norm(layer))
            index in clipped and clip_grad_norm_(layer.parameters(), 0.01)
        optimizer.step()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms)


def test_gradients_that_are_zeroed_through_data_before_clipping_are_discarded(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    loss_of(model, 0).backward()
    for parameter in model.parameters():
        parameter.grad.data.zero_()
    clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert recording.run.diagnose().rule == "discarded_gradient"


def test_hooks_that_the_script_adds_later_may_clip_log_and_close(record):
    def after_step(*_):
        recording.mon.log(ratio=3.0)
        recording.mon.close()

    recording = record(model := mlp(), optimizer := sgd(model))
    optimizer.register_step_pre_hook(lambda *_: clip_grad_norm_(model.parameters(), 0.01).item() and None)
    optimizer.register_step_post_hook(after_step)
    train(model, optimizer, 1)
    assert recording.scalar("overview/grad_norm_applied")[0] == pytest.approx(0.01, rel=1e-4)
    assert recording.scalar("overview/ratio") == {0: 3}


def test_a_pre_hook_may_run_the_pass_itself(record):
    optimizer = sgd(model := mlp())
    optimizer.register_step_pre_hook(lambda *_: loss_of(model, 0).backward())
    first, second = record(model, optimizer), record(model, optimizer)
    optimizer.step()
    assert first.steps("grad") == second.steps("grad") == [0]


def test_losses_that_are_scaled_in_one_call_each_keep_the_scale(record):
    models, scaler = {"a": mlp(), "b": mlp(1)}, torch.amp.GradScaler("cpu")
    recording = record(models, optimizers := [sgd(model) for model in models.values()])
    losses = [loss_of(model, 0) for model in models.values()]
    for scaled, optimizer in zip(scaler.scale(losses), optimizers, strict=True):
        scaled.backward()
        scaler.step(optimizer)
    assert_row(recording.rows()[0, "grad", "b.0.weight"], models["b"][0].weight.grad)
    assert recording.scalar("overview/loss")[0] == pytest.approx(sum(losses).item())


@pytest.mark.parametrize("order", ["unscale each, then step both", "only the first is scaled"])
def test_each_optimizers_gradients_keep_their_own_scale(record, order):
    models, scaler = {"a": mlp(), "b": mlp(1)}, torch.amp.GradScaler("cpu")
    recording = record(models, [first := sgd(models["a"]), second := sgd(models["b"])], gradients={"applied": True})
    scaler.scale(loss := loss_of(models["a"], 0)).backward()
    scaler.unscale_(first)
    if order.startswith("only"):
        scaler.step(first)
        (other := loss_of(models["b"], 0)).backward()
        second.step()
    else:
        scaler.scale(other := loss_of(models["b"], 0)).backward()
        scaler.step(first), scaler.step(second)
    for kind, (name, model) in itertools.product(("grad", "grad_applied"), models.items()):
        assert_row(recording.rows()[0, kind, f"{name}.0.weight"], model[0].weight.grad)
    assert recording.scalar("overview/loss")[0] == pytest.approx((loss + other).item())


def test_a_closure_that_raises_once_costs_one_skipped_step(record):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, step)
        if step == 1:
            raise MemoryError
        loss.backward()

    recording = record(model := mlp(), optimizer := sgd(model))
    for step in range(4):  # noqa: B007
        with suppress(MemoryError):
            optimizer.step(closure)
    assert recording.scalar("overview/skipped") == {0: 0, 1: 1, 2: 0, 3: 0}


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def subclass(parameters):
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # makes the parent's step run the hooks too
    return Subclass(parameters)


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "nesterov_overwrites_gradients": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "amsgrad": lambda parameters: torch.optim.Adam(parameters, amsgrad=True, lr=torch.tensor(0.01)),
    "adafactor": torch.optim.Adafactor,
    "muon": lambda parameters: torch.optim.Muon(parameters),
    "subclass": subclass,
}


@pytest.mark.parametrize("closure", ["none", "positional", "keyword"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_this_steps_gradients_and_whatever_state_it_has(record, name, closure):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))

    twin, model = build(), build()
    oracle = Oracle(twin, OPTIMIZERS[name](twin.parameters())).train(3, loss_of)
    recording = record(model, optimizer := OPTIMIZERS[name](model.parameters()))
    for step in range(3):

        def compute(step=step):
            optimizer.zero_grad()
            (loss := loss_of(model, step)).backward()
            return loss

        if closure == "none":
            loss, _ = compute(), optimizer.step()
        else:
            loss = optimizer.step(compute) if closure == "positional" else optimizer.step(closure=compute)
    oracle.assert_matches(recording.rows())
    assert recording.scalar("overview/loss")[2] == loss.item()
    assert recording.scalar("overview/grad_norm_applied")[2] == pytest.approx(oracle.norm(2, "grad"))
    assert recording.scalar("overview/lr")[2] == pytest.approx(float(optimizer.param_groups[0]["lr"]))


def test_lbfgs_is_one_step_with_the_gradients_of_its_first_evaluation(record):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    recording = record(model, optimizer)
    norms, losses, firsts = [], [], []

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, 0)).backward()
        norms.append(gradient_norm(model))
        return loss

    for _ in range(2):
        firsts.append(len(norms))
        before = model[0].weight.detach().double()
        losses.append(optimizer.step(closure).item())
    rows = recording.rows()
    assert len(norms) > 4
    assert list(recording.scalar("overview/loss").values()) == losses
    assert list(recording.scalar("overview/grad_norm").values()) == pytest.approx([norms[i] for i in firsts])
    assert rows[1, "activation", "0"]["count"] == rows[1, "activation_grad", "0"]["count"] == 80
    assert_row(rows[1, "update", "0.weight"], model[0].weight.double() - before)
    assert_row(rows[1, "state", "0.weight:old_dirs.0"], optimizer.state[model[0].weight]["old_dirs"][0])


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_scheduler_gives_no_warning_and_each_step_has_the_rate_it_used(record, order):
    model = mlp()
    optimizer = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 4}], lr=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recording = record(model, optimizer) if order == "after" else None
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        recording = recording or record(model, optimizer)
        for _ in range(3):
            train(model, optimizer, 1)
            scheduler.step()
    assert recording.scalar("overview/lr") == recording.scalar("overview/lr/0") == {0: 1, 1: 0.5, 2: 0.25}
    assert recording.scalar("overview/lr/1") == {0: 4, 1: 2, 2: 1}


def test_loading_state_mid_run_freezes_nothing(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()))
    train(model, optimizer, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    train(model, optimizer, 2)
    optimizer.load_state_dict(saved)
    model.load_state_dict(mlp(1).state_dict())
    train(model, optimizer, 1)
    rows = recording.rows()
    assert_row(rows[4, "state", "0.weight:exp_avg"], optimizer.state[model[0].weight]["exp_avg"])
    assert_row(rows[4, "weight", "0.weight"], model[0].weight)
    assert rows[4, "update", "0.weight"]["max"] <= 0.5
    assert recording.scalar("overview/lr")[4] == 0.5


@pytest.mark.parametrize("zeroing", ["to_none", "in_place", "never"])
def test_a_frozen_or_unused_parameter_has_no_gradient_row(record, zeroing):
    def forward(self, x, use_branch):
        return self.always(self.frozen(x)) + (self.branch(x) if use_branch else 0)

    model = Function(forward, frozen=nn.Linear(6, 6).requires_grad_(False), always=mlp(), branch=nn.Linear(6, 3))
    recording = record(model, optimizer := sgd(model))
    for window in ([True], [False], [True, False], [False]):
        if zeroing != "never":
            optimizer.zero_grad(set_to_none=zeroing == "to_none")
        for use_branch in window:
            model(data(0), use_branch).sum().backward()
        optimizer.step()
    assert recording.steps("grad", name="always.0.bias") == [0, 1, 2, 3]
    assert recording.steps("grad", name="branch.bias") == recording.steps("activation", name="branch") == [0, 2]
    assert recording.steps(["grad", "update"], name="frozen.*") == []


def test_gradients_assigned_by_hand_are_recorded_and_the_missing_loss_is_explained(record, said):
    recording = record(model := mlp(), optimizer := sgd(model))
    for step in range(4):
        gradients = torch.autograd.grad(loss_of(model, step), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_row(recording.rows()[3, "grad", "0.weight"], gradients[0])
    assert len(said()) == 1
    assert "log(loss=" in said()[0]


@pytest.mark.parametrize(("fused", "clips"), [(True, False), (False, False), (True, True), (False, True)])
def test_gradients_that_no_pass_was_seen_to_make_are_unscaled_and_read_before_clipping(record, fused, clips):
    """A CUDA graph's replay writes them so, without running Python or changing their versions."""
    model, scaler, norms = mlp(), torch.amp.GradScaler("cpu"), {}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    scaler.scale(torch.ones(()))
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=fused))
    for step in range(3):
        if clips:  # a batch that the script skips once it has seen the norm
            model[0].bias.grad.data.fill_(1e9)
            clip_grad_norm_(model.parameters(), 0.01)
        for parameter in model.parameters():
            parameter.grad.data.copy_(data(step, *parameter.shape) * scaler.get_scale())
        norms[step] = gradient_norm(model) / scaler.get_scale()
        if clips:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
    assert recording.scalar("overview/grad_norm") == pytest.approx(norms, rel=1e-5)


def run_gan(record, critic_steps, rounds, **config):
    models = {"generator": mlp(), "critic": nn.Linear(3, 1)}
    optimizers = {name: sgd(model, lr=0.1 * (1 + (name == "critic")), momentum=0.9) for name, model in models.items()}
    recording, seen = record(models, optimizers, **config), []
    for _ in range(rounds):
        for name in ["critic"] * critic_steps + ["generator"]:
            optimizers[name].zero_grad()
            with torch.set_grad_enabled(name == "generator"):
                fake = models["generator"](data(len(seen)))
            (loss := models["critic"](fake).square().mean()).backward()
            gradient = next(models[name].parameters()).grad.clone()
            optimizers[name].step()
            seen.append((loss.item(), gradient, next(models[name].parameters()).detach().clone()))
    return recording, seen


def test_two_models_with_two_optimizers_give_one_row_each(record, said):
    recording, seen = run_gan(record, critic_steps=1, rounds=3)
    rows = recording.rows()
    assert recording.steps() == [0, 1, 2]
    for step in range(3):
        critic, generator = seen[2 * step : 2 * step + 2]
        # The generator's backward pass adds to the critic's gradients too, after the critic has stepped.
        assert_row(rows[step, "grad", "critic.weight"], critic[1])
        assert_row(rows[step, "grad", "generator.0.weight"], generator[1])
        assert_row(rows[step, "weight", "generator.0.weight"], generator[2])
        assert recording.scalar("overview/loss")[step] == critic[0] + generator[0]
    assert {"generator.(root)", "critic.(root)"} < set(recording.names("activation"))
    assert recording.scalar("overview/lr/critic")[0] == 0.2
    assert said() == []


@pytest.mark.parametrize("every", [1, 2])
def test_an_optimizer_that_runs_again_starts_a_new_step(record, every):
    recording, seen = run_gan(record, critic_steps=3, rounds=2, every=every)
    rows, critic_runs = recording.rows(), [0, 1, 2, 4, 5, 6]
    assert recording.steps() == list(range(0, 6, every))
    assert recording.steps("grad", name="generator.*") == [2, 5][: 3 - every]
    for step in recording.steps():
        assert_row(rows[step, "grad", "critic.weight"], seen[critic_runs[step]][1])
        assert_row(rows[step, "weight", "critic.weight"], seen[critic_runs[step]][2])
        assert rows[step, "activation", "critic.(root)"]["count"] == (10 if step in (2, 5) else 5)
    assert recording.scalar("overview/loss")[1] == seen[1][0]


def test_two_optimizers_over_one_backward_pass_with_one_scaler(record):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizers = [sgd(model[0]), torch.optim.Adam(model[2].parameters())]
    recording = record([model], optimizers)
    for step in range(2):
        model.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        norm = gradient_norm(model) / scaler.get_scale()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert recording.steps() == [0, 1]
    assert recording.scalar("overview/grad_norm")[1] == pytest.approx(norm)
    assert recording.scalar("overview/grad_norm_applied")[1] == pytest.approx(norm)


def test_a_list_of_models_is_named_by_position(record):
    models = [mlp(), nn.Linear(3, 1)]
    recording = record(models, optimizer := sgd(whole := nn.Sequential(*models)), targets=["1"])
    train(whole, optimizer)
    assert recording.names("activation") == ["1.(root)"]
    assert recording.names("grad") == ["1.weight", "1.bias"]


def test_an_optimizer_that_raises_once_costs_one_skipped_step(record):
    class Failing(torch.optim.SGD):
        def step(self, closure=None):
            if failures:
                raise failures.pop()
            super().step()

    failures = [MemoryError()]
    recording = record(model := mlp(), optimizer := Failing(model.parameters(), lr=0.1))
    with pytest.raises(MemoryError):
        train(model, optimizer, 1)
    losses = train(model, optimizer, 2)
    assert recording.scalar("overview/skipped") == {0: 1, 1: 0, 2: 0}
    assert recording.scalar("overview/loss")[2] == losses[1]
    assert recording.rows()[1, "activation", "0"]["count"] == 80


def test_a_non_finite_gradient_shows_in_the_overview(record):
    recording = record(model := mlp(), optimizer := sgd(model, lr=0))
    for value in (math.inf, math.nan):
        train(model, optimizer, 1, lambda model, step: (model[2].bias * torch.tensor([value, 1, 1])).sum())  # noqa: B023
    assert list(recording.scalar("overview/grad_norm").values()) == pytest.approx([math.inf, math.nan], nan_ok=True)
    assert recording.rows()[0, "grad", "2.bias"]["norm"] == pytest.approx(math.sqrt(2))


def test_a_critic_that_steps_more_often_than_its_generator_raises_no_alert(record):
    """The steps in which both run have one more term in their loss."""
    generator, critic = mlp(), torch.nn.Linear(3, 1)
    optimizers = {"generator": sgd(generator, 1e-3), "critic": sgd(critic, 1e-3)}
    recording = record({"generator": generator, "critic": critic}, optimizers)
    for step, name in enumerate(["critic", "critic", "generator"] * 20):
        optimizers[name].zero_grad()
        fake = generator(data(step))
        (critic(fake.detach()).square().mean() if name == "critic" else 9 - critic(fake).mean()).backward()
        optimizers[name].step()
    losses = list(recording.scalar("overview/loss").values())
    assert min(losses[1::2]) > 4 * max(losses[::2])
    assert not recording.run.alerts()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_the_step_with_which_a_distributed_checkpoint_makes_state_is_none(record, kind):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model, losses, saved = mlp(), [], None
    for first in (0, 10):
        optimizer = kind(model.parameters(), 1e-2)
        with (recording := record(model, optimizer, output_dir="run", step=first)).mon:
            if saved:
                set_optimizer_state_dict(model, optimizer, saved)
            for _ in range(2):
                optimizer.zero_grad()
                get_optimizer_state_dict(model, optimizer)
                losses += train(model, optimizer, 5)
            saved = get_optimizer_state_dict(model, optimizer)
            optimizer.zero_grad()
    assert recording.scalar("overview/loss") == dict(enumerate(losses))
    assert recording.run.alerts() == recording.run.notes().to_pylist() == []
