"""The ways in which a fault can look like another, or like health."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

from monitor.demo.faults import change_output, corrupt_batch, with_one_nan
from monitor.demo.recipe import Recipe
from monitor.demo.workloads import WORKLOADS
from tests.harness import Function, data, mlp, needs_torchscript, sgd, train


@pytest.fixture
def trained(record):
    """`trained(workload, plant)` plants a fault before step `at`, and returns the run."""

    def run(workload, plant, at=12, steps=16, prepare=lambda recipe: None, **config):
        recipe = Recipe(WORKLOADS[workload])
        prepare(recipe)
        recording = record(recipe.model, recipe.optimizer, **config)
        for step in range(steps):
            if step == at:
                plant(recipe)
            recipe.train_step()
        return recording.run

    return run


def place(run):
    verdict = run.diagnose()
    return verdict and (verdict.rule, verdict.name, verdict.step)


def layered(function):
    inner = Function(function, first=nn.Linear(6, 6), second=nn.Linear(6, 6), side=nn.Linear(6, 6))
    return nn.Sequential(nn.Linear(6, 6), inner, nn.Linear(6, 2))


@pytest.mark.parametrize("config", [{}, {"inputs": True}, {"kernel": "torch"}])
def test_a_nan_made_between_two_children_is_their_parents(record, config):
    model = layered(lambda self, x: self.second((self.first(x) - 100).log()))
    recording = record(model, optimizer := sgd(model), **config)
    train(model, optimizer)
    assert place(recording.run) == ("nonfinite", "1", 0)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("middle", "maker"),
    [
        (nn.Flatten(), "(root)"),
        (nn.Sequential(nn.Dropout(0.0)), "(root)"),
        (type("Stage", (nn.Sequential,), {})(), "(root)"),
        (Function(lambda _, x: x.data.log_() is None or x), "middle"),
    ],
    ids=["flatten", "no dropout", "subclass", "in place"],
)
def test_a_module_that_returns_its_input_is_blamed_only_if_it_has_written_to_it(record, middle, maker, is_frozen):
    between = torch.log if maker == "(root)" else torch.neg
    parts = {"first": nn.Linear(6, 6).requires_grad_(not is_frozen), "middle": middle, "last": nn.Linear(6, 2)}
    model = Function(lambda self, x: self.last(self.middle(between(self.first(x)))), **parts)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert place(recording.run) == ("nonfinite", maker, 0)


@needs_torchscript
def test_a_scripted_module_that_returns_a_nan_input_breaks_no_probe(record):
    parts = {"first": nn.Linear(6, 6), "middle": torch.jit.script(nn.Dropout(0.0))}
    model = Function(lambda self, x: self.middle(self.first(x).log()), **parts)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert recording.run.diagnose().rule == "nonfinite"


def test_a_nan_is_not_blamed_on_the_first_module_that_gets_it(record):
    model = Function(
        lambda self, x: self.late(self.early(x) / 0 * 0), early=nn.Linear(6, 6), late=layered(lambda s, x: s.first(x))
    )
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert place(recording.run) == ("nonfinite", "(root)", 0)


@pytest.mark.parametrize("at", [0, 12])
@pytest.mark.parametrize(
    ("name", "value"),
    [("blocks.1.up.weight", math.nan), ("blocks.0.mlp_norm.bias", math.inf), ("head.weight", math.nan)],
)
def test_a_weight_that_held_the_nan_is_named(trained, at, name, value):
    def plant(recipe):
        recipe.micro_batches = 2
        recipe.model.get_parameter(name).data.view(-1)[:3] = value

    run = trained("gpt", plant, at=at, steps=at + 2)
    module, _, attribute = name.rpartition(".")
    assert place(run) == ("nonfinite", module, at)
    assert f"from its {attribute}, which already held" in run.diagnose().message
    assert f"its {attribute} has 3 NaN or Inf" in run.diagnose().evidence
    assert run.replay()[0].message == run.diagnose().message


@pytest.mark.parametrize(("value", "is_named"), [(math.nan, True), (-math.inf, False)])
def test_a_buffer_is_named_for_a_nan_and_not_for_being_a_mask(record, value, is_named):
    model = layered(lambda self, x: (x + self.table).exp() * math.nan)
    model[1].register_buffer("table", torch.zeros(6).index_fill(0, torch.tensor(2), value))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert place(recording.run) == ("nonfinite", "1", 0)
    assert ("from its table" in recording.run.diagnose().message) == is_named


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_root_at_zero_between_two_children_is_their_parents(record, is_checkpointed):
    def forward(self, x):
        return self.side(x) + self.second(self.first(x).relu().sqrt().abs() + (x * 0).sqrt())

    model = layered(
        lambda self, x: checkpoint(forward, self, x, use_reentrant=False) if is_checkpointed else forward(self, x)
    )
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert place(recording.run) == ("nonfinite", "1", 0)
    assert "SqrtBackward" in recording.run.diagnose().message


def test_without_the_graph_a_nan_in_backward_is_placed_from_the_rows(trained, monkeypatch):
    """As on a GPU if the graph changes at every step."""
    monkeypatch.setattr("monitor.probes.backward_graph.BackwardGraph.origin", lambda *_: None)
    for name in ("blocks.1.act", "blocks.1.up", "blocks.2.attn.out"):
        run = trained("gpt", lambda recipe, name=name: change_output(recipe, name, lambda y: y + (y * 0).sqrt()))
        assert place(run) == ("nonfinite", name, 12)


@pytest.mark.parametrize(("change", "rule"), [(with_one_nan, "nonfinite"), (lambda y: 100 * y, "spike")])
def test_a_fault_in_a_later_micro_batch_keeps_its_place(trained, change, rule):
    def plant(recipe):
        calls = iter([False, False, True])
        change_output(recipe, "1.norm2", lambda output: change(output) if next(calls) else output)

    # Its block's ReLU is called both before and after it, and has one row.
    run = trained("conv_net", plant, prepare=lambda recipe: setattr(recipe, "micro_batches", 3))
    assert place(run) == (rule, "1.norm2", 12)


@pytest.mark.parametrize("at", [0, 3])
def test_a_mask_of_minus_infinity_is_no_fault_and_hides_none(record, at):
    mask = torch.zeros(5, 6).index_fill(1, torch.tensor(2), -math.inf)
    masking = Function(lambda self, x, mask: x + mask)
    model = Function(
        lambda s, x, mask: s.b(s.masking(s.a(x), mask).softmax(-1)),
        a=nn.Linear(6, 6),
        masking=masking,
        b=nn.Linear(6, 2),
    )
    recording = record(model, optimizer := sgd(model))

    def loss_of(model, step):
        if step == at:
            assert step == 0 or (recording.mon.flush(), open_alerts(recording))[1] == []
            model.b.register_forward_hook(lambda module, args, output: output * math.nan)
        return model(data(step), mask).square().mean()

    train(model, optimizer, 5, loss_of)
    assert place(recording.run) == ("nonfinite", "b", at)


def open_alerts(recording):
    from monitor import open_run

    return open_run(recording.mon.output_dir).alerts()


def test_a_nan_in_the_loss_function_names_the_loss(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    ignored = torch.full([5], -100)
    train(model, optimizer, 2, lambda model, step: nn.functional.cross_entropy(model(data(step)), ignored))
    assert place(recording.run) == ("nonfinite", "overview/loss", 0)


def test_a_nan_outside_the_targets_is_not_put_down_to_the_loss_function(record):
    model = mlp().append(Function(lambda self, x: x * torch.nan))
    recording = record(model, optimizer := sgd(model), targets=["0"])
    train(model, optimizer, 1)
    assert "outside `targets`" in recording.run.diagnose().advice


def test_a_nan_from_the_optimizer_names_the_parameter(record):
    model = nn.Embedding(4, 2).half()
    recording = record(model, optimizer := torch.optim.Adam(model.parameters(), eps=1e-8))
    train(model, optimizer, 2, lambda model, step: model(torch.tensor([step])).sum())
    assert place(recording.run) == ("nonfinite", "weight", 0)


def test_the_verdict_tells_how_an_output_grew_and_counts_what_follows(trained):
    def plant(recipe):
        change_output(
            recipe, "0.0", lambda y: y * 1.13 ** (recipe.step - 20) if recipe.step < 51 else y * math.nan, True
        )

    run = trained("conv_net", plant, at=20, steps=56)
    verdict = run.diagnose()
    assert (verdict.name, verdict.step, verdict.last_step) == ("0.0", 51, 55)
    growth = float(verdict.message.partition("grown ")[2].partition("-fold in 30 steps")[0])
    assert growth == pytest.approx(1.13**30, rel=0.2)
    bad = [row for row in run.stats().to_pylist() if row["nans"] + row["infs"]]
    assert verdict.findings >= len(bad) > 300
    assert len(run.alerts()) == 1


def test_an_old_warning_does_not_stand_for_a_later_error(trained):
    def plant(recipe):
        change_output(
            recipe, "1.conv1", lambda y: y * (100 if recipe.step == 12 else math.nan if recipe.step == 50 else 1), True
        )

    run = trained("conv_net", plant, steps=52)
    assert [alert.rule for alert in run.alerts()] == ["spike", "nonfinite"]
    assert place(run) == ("nonfinite", "1.conv1", 50)


@pytest.mark.parametrize("workload", ["gpt", "conv_net", "perceptron", "encoder"])
@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.Adam, 1.0), (torch.optim.SGD, 50.0)])
@pytest.mark.parametrize("at", [0, 30])
def test_a_rate_far_too_high_is_divergence_even_if_it_ends_in_nan(trained, workload, optimizer, rate, at):
    def prepare(recipe):
        recipe.optimizer, recipe.clip_to = optimizer(recipe.model.parameters(), lr=rate / 1000), None

    run = trained(workload, lambda recipe: recipe.optimizer.param_groups[0].update(lr=rate), at, at + 22, prepare)
    assert place(run)[:2] == ("divergence", "overview/loss")


def test_a_module_that_multiplies_the_gradient_is_named_and_not_the_one_before_it(trained):
    def plant(recipe):
        change_output(recipe, "blocks.1.up", lambda y: 100 * y - 99 * y.detach())

    assert place(trained("gpt", plant)) == ("spike", "blocks.1.up", 12)


def test_a_gradient_changed_after_backward_names_its_parameter(trained):
    def plant(recipe):
        weight, recipe.clip_to = recipe.module("blocks.1.up").weight, None
        recipe.before_update = lambda: weight.grad.mul_(100 if recipe.step == 12 else 1)

    run = trained("gpt", plant, prepare=lambda recipe: setattr(recipe, "clip_to", None))
    assert place(run) == ("spike", "blocks.1.up.weight", 12)


def test_a_functional_relu_that_dies_names_the_layer_before_it(record):
    model = layered(lambda self, x: self.second(self.first(x).relu()) + self.side(x))
    model[1].first.bias.data.fill_(-50)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 20)
    assert place(recording.run) == ("dead_layer", "1.first", 9)


def test_a_second_moment_that_was_shrunk_is_stale(trained):
    def plant(recipe):
        recipe.optimizer.state[recipe.module("body.3").weight]["exp_avg_sq"].mul_(1e-8)

    assert place(trained("perceptron", plant)) == ("stale_moment", "body.3.weight", 12)


def zero_through_data(recipe):
    for parameter in recipe.model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


CLEARINGS = {
    "to none": lambda recipe: recipe.optimizer.zero_grad(),
    "in place": lambda recipe: recipe.optimizer.zero_grad(set_to_none=False),
    "by the model": lambda recipe: recipe.model.zero_grad(),
    "through data": zero_through_data,
}


@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
@pytest.mark.parametrize(
    ("when", "rule"),
    [
        ("before_step", None),
        ("after_update", None),
        ("before_update", "discarded_gradient"),
        ("before_forward", "discarded_gradient"),
    ],
)
def test_gradients_may_be_cleared_in_any_way_but_only_between_steps(trained, clear, when, rule):
    def prepare(recipe):
        recipe.micro_batches, recipe.before_step = 2, lambda: None
        setattr(recipe, when, lambda: clear(recipe))

    verdict = place(trained("perceptron", None, at=-1, steps=4, prepare=prepare))
    is_traceless = when == "before_forward" and clear is zero_through_data
    assert verdict == (None if rule is None or is_traceless else (rule, "", 0))


@pytest.mark.parametrize("monitored", ["both", "critic", "both models, one optimizer"])
@pytest.mark.parametrize("clears_both", [False, True])
def test_a_gan_is_healthy(record, monitored, clears_both):
    maker, critic = nn.Linear(6, 6), mlp()
    of_maker, of_critic = sgd(maker, 0.01), sgd(critic, 0.01)
    models = critic if monitored == "critic" else {"maker": maker, "critic": critic}
    recording = record(models, [of_critic, of_maker] if monitored == "both" else of_critic)
    for step in range(25):
        for optimizer, fake in ((of_critic, maker(data(step)).detach()), (of_maker, maker(data(step)))):
            for each in (of_critic, of_maker) if clears_both else (optimizer,):
                each.zero_grad()
            critic(fake).square().mean().backward()
            optimizer.step()
    assert recording.run.alerts() == []


def test_clipping_to_a_scaled_limit_is_right(trained):
    def prepare(recipe):
        recipe.use_float16(1024)
        recipe.before_clipping, recipe.clip_to = lambda: None, 1024.0

    assert trained("perceptron", None, at=-1, prepare=prepare).alerts() == []


def test_a_loss_scale_that_never_falls_is_to_be_lowered(record):
    recording, scaler = record(model := mlp(), optimizer := sgd(model)), torch.amp.GradScaler("cpu", 2.0**127)
    for step in range(15):
        optimizer.zero_grad()
        scaler.scale((1e6 * (output := model(data(step))) - 1e6 * output.detach()).sum()).backward()
        scaler.step(optimizer)
        scaler.update(2.0**127)
    verdict = recording.run.diagnose()
    assert verdict.rule == "skipped_steps" and "stayed at" in verdict.message and "lower loss scale" in verdict.advice


def test_a_part_left_in_eval_mode_is_named_and_a_frozen_batch_norm_is_not(trained):
    assert place(trained("gpt", lambda recipe: recipe.module("blocks.1").eval())) == ("eval_mode", "blocks.1", 12)
    assert "eval_mode" not in [
        each.rule for each in trained("conv_net", lambda recipe: recipe.module("1.norm1").eval()).alerts()
    ]


def test_freezing_and_unused_layers_are_not_a_lost_gradient(trained):
    def prepare(recipe):
        recipe.model.unused = nn.Linear(2, 2)
        recipe.optimizer = recipe.new_optimizer()

    for preset in ("light", "default"):
        run = trained(
            "gpt", lambda recipe: recipe.module("blocks.0").requires_grad_(False), 8, 30, prepare, preset=preset
        )
        assert run.alerts() == []


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, torch.optim.RMSprop, lambda p: torch.optim.SGD(p, 0.1, 0.9), torch.optim.Adagrad]
)
def test_a_resume_is_a_fault_only_without_the_optimizers_state(record, make, is_loaded):
    train(model := mlp(), old := make(model.parameters()), 10)
    optimizer = make(model.parameters())
    if is_loaded:
        optimizer.load_state_dict(old.state_dict())
    recording = record(model, optimizer, step=10)
    train(model, optimizer, 3)
    found = [(alert.rule, alert.step, alert.findings) for alert in recording.run.alerts()]
    assert found[:1] == ([] if is_loaded else [("optimizer_reset", 10, 1)])


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("is_resumed", [True, False])
def test_state_that_was_made_to_load_a_checkpoint_into_is_a_reset_until_loaded(record, is_resumed, is_loaded, kernel):
    """With torch operations the count of steps stays a tensor, as a fused optimizer's does on a GPU."""
    model, trained_model, new_model = mlp(), mlp(), mlp()
    optimizer, used, new = (torch.optim.AdamW(each.parameters()) for each in (model, trained_model, new_model))
    train(trained_model, used, 10)
    get_optimizer_state_dict(new_model, new)  # fills it with zeros
    recording = record(model, optimizer, step=10 * is_resumed, kernel=kernel)
    train(model, optimizer, 0 if is_resumed else 10)
    optimizer.load_state_dict((used if is_loaded else new).state_dict())
    train(model, optimizer, 3)
    found = [(alert.rule, alert.step, alert.findings) for alert in recording.run.alerts()]
    assert found == ([] if is_loaded else [("optimizer_reset", 10, 1)])


def test_state_that_is_cleared_in_mid_run_is_a_reset(trained):
    assert place(trained("perceptron", lambda recipe: recipe.optimizer.state.clear())) == ("optimizer_reset", "", 12)


def test_one_hot_batches_with_equal_statistics_are_not_repeats(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 8, lambda model, step: model(torch.eye(6).roll(step, 0)).square().mean())
    assert recording.run.alerts() == []


def test_rules_work_on_every_nth_step_and_under_the_light_preset(trained):
    def plant(recipe):
        change_output(recipe, "blocks.1.attn", torch.Tensor.detach, is_lasting=True)

    assert place(trained("gpt", plant, steps=45, every=2))[0] == "no_gradient"
    assert place(trained("gpt", plant, steps=30, preset="light"))[0] == "no_gradient"
    run = trained("gpt", lambda recipe: change_output(recipe, "blocks.1.up", with_one_nan), preset="light")
    assert place(run) == ("nonfinite", "overview/loss", 12)


@pytest.mark.parametrize("at", [20, 35, 50])
def test_a_batch_of_noise_is_a_spike_early_in_training(trained, at):
    assert place(trained("gpt", corrupt_batch, at, at + 2)) == ("spike", "overview/loss", at)


def test_a_rate_that_only_keeps_the_loss_above_its_start_is_divergence(trained):
    run = trained("gpt", lambda recipe: recipe.optimizer.param_groups[0].update(lr=0.4), 0, 20)
    assert place(run)[:2] == ("divergence", "overview/loss")


@pytest.mark.parametrize("name", ["blocks.0.attn.qkv.weight", "blocks.2.mlp_norm.weight", "head.weight"])
def test_one_parameters_gradient_that_jumps_is_a_spike(trained, name):
    def plant(recipe):
        recipe.model.get_parameter(name).register_hook(lambda gradient: gradient * (100 if recipe.step == 30 else 1))

    assert place(trained("gpt", plant, 30, 33)) == ("spike", name, 30)


@pytest.mark.parametrize("name", ["1.first", "1.first.weight"])
def test_a_gradient_that_jumps_is_a_spike_however_small_it_is(record, name):
    """As behind LayerScale, or in attention's queries early in training."""
    model = layered(lambda self, x: self.side(self.second(x)) + 1e-4 * self.first(x))
    recording = record(model, optimizer := sgd(model))

    def raise_gradient(tensor):
        tensor.register_hook(lambda gradient: 100 * gradient)

    for step in range(13):
        if step == 12 and name == "1.first":
            model[1].first.register_forward_hook(lambda module, args, output: raise_gradient(output))
        elif step == 12:
            raise_gradient(model[1].first.weight)
        optimizer.zero_grad()
        (model(torch.randn(256, 6)) - 10).square().mean().mul(1e-3).backward()
        optimizer.step()
    assert place(recording.run) == ("spike", name, 12)


@pytest.mark.parametrize(("chosen", "factor"), [(slice(None), 1e-3), (slice(2, 3), 0.025)])
def test_gradients_that_come_back_after_a_quiet_time_leave_the_moment_stale(trained, chosen, factor):
    def prepare(recipe):
        for parameter in list(recipe.model.parameters())[chosen]:
            parameter.register_hook(lambda gradient: gradient * (factor if recipe.step < 30 else 1))

    verdict = place(trained("perceptron", None, -1, 40, prepare))
    assert (verdict[0], verdict[2]) == ("stale_moment", 30)


def test_a_moment_that_overflows_is_not_taken_for_one_that_shrank(trained):
    def plant(recipe):
        recipe.module("body.3").weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(1), 1e30))

    run = trained("perceptron", plant, prepare=lambda recipe: setattr(recipe, "clip_to", None))
    assert place(run) == ("spike", "body.3.weight", 12)


def test_a_dead_relu_before_dropout_names_the_layer_that_feeds_it(trained):
    run = trained("encoder", lambda recipe: recipe.module("1.linear1").bias.data.fill_(-50), steps=25)
    assert place(run) == ("dead_layer", "1.linear1", 21)


@pytest.mark.parametrize("cleared", [0, 2])
def test_clearing_only_one_modules_gradients_leaves_the_others_stale(record, cleared):
    recording = record(model := mlp(), optimizer := sgd(model))
    for step in range(3):
        model(data(step)).square().mean().backward()
        optimizer.step()
        model[cleared].zero_grad()
    assert place(recording.run) == ("stale_gradient", "", 1)


def test_a_backward_that_raises_its_own_gradient_is_named_though_a_skip_dilutes_what_it_passes_on(record):
    def boosted(x):
        y = nn.Linear.forward(inner, x)
        y.register_hook(lambda gradient: gradient * (100 if recording.mon.step == 15 else 1))
        return y * 1

    torch.manual_seed(0)
    inner = nn.Linear(6, 6)
    inner.forward = boosted
    model = nn.Sequential(nn.Linear(6, 6), Function(lambda self, x: x + 0.3 * self.inner(x), inner=inner))
    recording = record(model, optimizer := sgd(model, 1e-3))
    train(model, optimizer, 16, lambda model, step: model(data(step, 200, 6)).square().mean())
    rule, name, step = place(recording.run)
    assert (rule, name.rpartition(".")[0], step) == ("spike", "1.inner", 15)


@pytest.mark.parametrize("around", ["backward hook", "halving", "reentrant"])
def test_what_runs_just_before_a_faulty_module_is_not_blamed_for_its_backward(record, around):
    def forward(self, x):
        return self.inner(x / 2 if around == "halving" else x) + x

    block = Function(forward, inner=Function(lambda _, x: x + (x * 0).sqrt()))
    run = (lambda _, x: checkpoint(block, x, use_reentrant=True)) if around == "reentrant" else lambda _, x: block(x)
    model = nn.Sequential(nn.Linear(6, 6), Function(run, block=block))
    if around == "backward hook":
        block.register_full_backward_hook(lambda *_: None)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    assert recording.run.diagnose().name == "1.block.inner"


def test_without_the_graph_the_other_term_of_a_sum_is_not_blamed(record, monkeypatch):
    monkeypatch.setattr("monitor.probes.backward_graph.BackwardGraph.origin", lambda *_: None)
    faulty = nn.Sequential(nn.Linear(6, 3), Function(lambda self, x: x + (x * 0).sqrt()))
    model = Function(lambda self, x: self.body(x) + self.shortcut(x), body=faulty, shortcut=nn.Linear(6, 3))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    assert recording.run.diagnose().name == "body.1"


def test_a_nan_from_one_of_several_operations_of_a_module_names_them_all(record):
    def distances(self, x):
        unit = nn.functional.normalize(self.linear(x))
        return (unit[:, None] - unit).square().sum(-1).sqrt()

    recording = record(
        model := nn.Sequential(mlp(), Function(distances, linear=nn.Linear(3, 3))), optimizer := sgd(model)
    )
    train(model, optimizer, 1)
    assert recording.run.diagnose().name == "1" and "in one of SqrtBackward0, " in recording.run.diagnose().message


@pytest.mark.parametrize("name", ["self_attn.o_proj", "input_layernorm", "self_attn.v_proj", "mlp.up_proj"])
def test_a_nan_from_the_backward_of_a_llamas_module_is_traced_past_its_residual(record, name):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)), torch.arange(16).view(2, 8)
    module = model.get_submodule(name := f"model.layers.1.{name}")
    module.forward = lambda x, forward=module.forward: forward(x + (x * 0).sqrt())
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: model(input_ids=ids, labels=ids).loss)
    assert recording.run.diagnose().name == name and "SqrtBackward0" in recording.run.diagnose().message


def _with_table():
    return Function(lambda self, x: self.inner(x + self.table), inner=mlp(), table=nn.Parameter(torch.ones(6)))


def _with_fused_head():
    metric = nn.Module()
    metric.register_buffer("best", torch.tensor(torch.nan))
    return Function(lambda self, x: self.body(x) @ self.head.weight, body=mlp(), metric=metric, head=nn.Linear(2, 3))


def _with_parametrization():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)))


@pytest.mark.parametrize(
    ("build", "parameter", "cause"),
    [
        (_with_table, "table", "(root) produced the first NaN from its table,"),
        (_with_fused_head, "head.weight", "(root) produced the first NaN from its head.weight,"),
        (_with_parametrization, "0.parametrizations.weight.original", "weight produced the first NaN from its orig"),
    ],
)
def test_a_nan_in_a_weight_is_named_also_where_no_leaf_module_reads_it(record, build, parameter, cause):
    recording = record(model := build(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 2)
    model.get_parameter(parameter).data.view(-1)[0] = torch.nan
    train(model, optimizer, 1)
    assert cause in recording.run.diagnose().message


def test_a_mask_that_a_block_keeps_as_a_parameter_is_not_blamed_for_its_nan(record):
    mask = nn.Parameter(torch.full((6,), -math.inf), requires_grad=False)
    model = nn.Sequential(Function(lambda self, x: self.inner((x + shift).log()), inner=mlp(), mask=mask))
    recording = record(model, optimizer := sgd(model, 1e-3))
    for shift in (10, -10):  # noqa: B007  (the model reads it)
        train(model, optimizer)
    assert "0 produced the first NaN in its own code" in recording.run.diagnose().message
