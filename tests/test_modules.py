"""Ways of writing and calling modules that break other monitors."""

import functools
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributions import Beta, Categorical, Independent, Normal
from torch.utils import checkpoint

from monitor.records import FEATURE_KINDS
from tests.harness import Function, assert_same_weights, data, mlp, needs_torchscript, sgd, train
from tests.oracle import Oracle, assert_row


def mean_square(model, step):
    return model(data(step, 2, 5, 6)).square().mean()


def compare(record, build, loss_of=mean_square, **config):
    torch.manual_seed(0)
    twin = build()
    oracle = Oracle(twin, sgd(twin), inputs=config.get("inputs", False)).train(2, loss_of)
    torch.manual_seed(0)
    model = build()
    recording = record(model, optimizer := sgd(model), **config)
    train(model, optimizer, 2, loss_of)
    oracle.assert_matches(recording.rows())
    return recording


class Reshaping(nn.Module):
    """Returns a view of its own product, as Hugging Face's Conv1D does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        self.product = x.reshape(-1, 6) @ self.weight
        return self.product.view(x.shape)


@pytest.mark.parametrize("first", [lambda: nn.Linear(6, 6), Reshaping, lambda: nn.Sequential(nn.Linear(6, 6))])
def test_in_place_relu_after_a_module_that_returns_a_view(record, said, first):
    recording = compare(record, lambda: nn.Sequential(first(), nn.ReLU(inplace=True), nn.Linear(6, 2)), inputs=True)
    rows = recording.rows()
    assert rows[0, "input", "1"]["min"] < 0 == rows[0, "activation", "1"]["min"]
    assert said() == []


def test_a_view_gets_its_own_gradient_when_its_base_has_other_uses(record):
    def forward(self, x):
        y = self.fc(x)
        z = self.own(self.flat(y).view(y.shape) + y)
        return z + self.own.product.sum()

    compare(record, lambda: Function(forward, fc=nn.Linear(6, 6), flat=nn.Flatten(), own=Reshaping()))


@pytest.mark.parametrize("change", [lambda y: y, torch.relu_, lambda y: y[:, 1:], lambda y: y.transpose(0, 1)])
@pytest.mark.parametrize("then", [nn.Tanh, nn.Identity])
def test_a_block_that_hands_on_its_last_layers_output(record, change, then):
    def build():
        block = Function(lambda self, x: change(self.fc(x)), fc=nn.Linear(6, 6))
        return nn.Sequential(block, then(), nn.Linear(6, 2))

    compare(record, build)


def test_an_overwritten_view_of_someone_elses_tensor_gets_a_note_and_no_wrong_row(record, said):
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(30, 1))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, mean_square)
    assert set(recording.names("activation_grad")) == {"0", "1", "3", "4", "(root)"}
    assert len(said()) == 1
    assert '"2" is a view' in said()[0]


@dataclass
class Result:
    logits: torch.Tensor
    extras: dict
    cache: object = None


class Cache:
    def __init__(self):
        self.keys = torch.ones(3)


def test_every_tensor_in_dicts_dataclasses_and_keywords_is_found(record, said):
    pair = namedtuple("pair", "left right")

    def forward(self, x, *, mask, cache, nothing):
        y = self.single(x)[0]
        y.retain_grad()
        extras = OrderedDict(hidden=[y * 2, None, y * 3], pair=pair(y * 4, y * 5))
        extras["itself"] = extras
        return Result(y, extras, cache)

    single = Function(lambda self, x: (self.fc(x), None, "text"), fc=nn.Linear(6, 3))
    model = Function(forward, single=single)
    recording = record(model, optimizer := sgd(model))
    mask = torch.full((4, 4), -torch.inf).triu(1)
    result = model(data(0), mask=mask, cache=Cache(), nothing=None)
    (result.logits.sum() + result.extras["hidden"][2].square().sum()).backward()
    optimizer.step()

    rows = recording.rows()
    assert recording.names("input") == ["(root):0", "(root):mask"]
    paths = ["logits", "extras.hidden.0", "extras.hidden.2", "extras.pair.left", "extras.pair.right"]
    assert recording.names("activation") == ["single.fc", "single", *(f"(root):{path}" for path in paths)]
    assert_row(rows[0, "input", "(root):mask"], mask)
    assert_row(rows[0, "activation", "(root):extras.pair.right"], result.logits * 5)
    assert_row(rows[0, "activation_grad", "(root):logits"], result.logits.grad)
    assert_row(rows[0, "activation_grad", "(root):extras.hidden.2"], result.logits * 6)
    assert (0, "activation_grad", "(root):extras.hidden.0") not in rows
    assert said() == []


def test_modules_with_several_outputs(record):
    def forward(self, x):
        y, (hidden, _) = self.lstm(x)
        return self.attention(y, y, y)[0] + hidden.sum()

    def build():
        return Function(forward, lstm=nn.LSTM(6, 4, batch_first=True), attention=nn.MultiheadAttention(4, 2))

    recording = compare(record, build)
    assert recording.names("activation")[:5] == ["lstm:0", "lstm:1.0", "lstm:1.1", "attention:0", "attention:1"]
    assert "attention.out_proj.weight" in recording.names("grad")


def tied():
    model = Function(lambda self, x: self.head(self.act(self.fc(self.act(self.fc(x))))), fc=nn.Linear(6, 6))
    model.act, model.head = nn.Tanh(), nn.Linear(6, 6)
    model.head.weight = model.fc.weight
    return model


@pytest.mark.parametrize("is_training", [True, False])
def test_a_distribution_is_measured_by_its_parameters(record, is_training):
    def forward(self, x):
        self.made.append(Normal(self.mean(x) + 1, self.spread(x).exp()))
        self.made[-1].loc.retain_grad()
        return Independent(self.made[-1], 1)

    model = Function(forward, mean=nn.Linear(6, 3), spread=nn.Linear(6, 3), made=[]).train(is_training)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: -model(data(step)).log_prob(data(1, 5, 3)).mean())
    rows, (made,) = recording.rows(), model.made
    assert_row(rows[0, "activation", "(root):base_dist.scale"], made.scale)
    assert_row(rows[0, "activation_grad", "(root):base_dist.loc"], made.loc.grad)


def test_a_prior_that_is_passed_in_is_no_batch_and_a_mask_on_logits_no_spike(record):
    def forward(self, prior, step):
        mask = torch.tensor([0, 0, -1e8 * (step >= 39)])
        return Categorical(logits=self.layer(prior.sample()) + mask)

    model, prior = Function(forward, layer=nn.Linear(6, 3)), Normal(data(0, 256, 6), 1)
    recording = record(model, optimizer := sgd(model, lr=1e-3))
    train(model, optimizer, 42, lambda model, step: model(prior, step).entropy().mean())
    assert recording.run.alerts() == []


@pytest.mark.parametrize("make", [lambda out: Categorical(logits=out), lambda out: Beta(out.exp(), 1.0)])
def test_a_policy_that_is_trained_in_eval_mode_is_measured_whatever_its_distribution(record, make):
    model = Function(lambda self, x: make(self.layer(x)), layer=nn.Linear(6, 3)).eval()
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, lambda model, step: model(data(step)).entropy().mean())
    assert recording.steps("activation", name="layer") == [0, 1]


def test_a_tensor_beside_a_distribution_keeps_the_modules_own_name(record):
    model = Function(lambda self, x: (out := self.layer(x), Normal(out, 1)), layer=nn.Linear(6, 3))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: model(data(step))[0].sum())
    assert set(recording.names("activation")) == {"(root)", "layer"}


@pytest.mark.parametrize("is_alias", [False, True])
def test_a_model_that_runs_no_hooks_is_told_so_and_its_outputs_are_not_vouched_for(record, said, is_alias):
    class Direct(Function):
        """As GPyTorch's modules are."""

        def __call__(self, *inputs):
            return self.forward(*inputs)

    if is_alias:
        Direct.__call__ = Function.forward
    model = Direct(lambda self, x: self.layer(x) * self.factor, layer=nn.Linear(6, 3), factor=1.0)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2)
    assert ["(root)" in each and "own `__call__`" in each for each in said()] == [True]
    model.factor = torch.nan
    train(model, optimizer, 1)
    assert "the measured outputs were finite" in recording.run.diagnose().message


def test_an_fx_model_that_sits_a_step_out_is_not_taken_to_run_no_hooks(record, said):
    recording = record([model := mlp(), torch.fx.symbolic_trace(mlp(1))], optimizer := sgd(model))
    train(model, optimizer, 2)
    assert recording.steps("activation") == [0, 1] and not any("__call__" in each for each in said())


def test_a_module_called_twice_is_merged_and_a_tied_weight_appears_once(record):
    recording = compare(record, tied)
    assert recording.rows()[0, "activation", "fc"]["count"] == 2 * 60
    assert recording.names("weight") == ["fc.weight", "fc.bias", "head.bias"]


@pytest.mark.parametrize(("target", "names"), [("head", ["fc.weight", "head.bias"]), ("head.weight", ["fc.weight"])])
def test_a_target_may_name_the_second_owner_of_a_tied_weight(record, said, target, names):
    recording = record(model := tied(), optimizer := sgd(model), targets=[target])
    train(model, optimizer)
    assert recording.names("grad") == names
    assert said() == []


def test_calling_forward_directly_still_gives_steps_and_inner_activations(record):
    recording = compare(record, mlp, lambda model, step: model.forward(data(step)).square().mean())
    assert recording.steps() == [0, 1]
    assert recording.names("activation") == ["0", "1", "2"]


def test_a_module_that_returns_a_parameter_collects_no_hooks(record):
    model = Function(lambda self, x: self.table() * x, table=Function(lambda self: self.values))
    model.table.values = nn.Parameter(torch.ones(6))
    recording = record(model, optimizer := sgd(model))
    for step in range(3):
        for micro_batch in range(2):
            model(data(2 * step + micro_batch)).sum().backward()
        optimizer.step()
        assert not model.table.values._backward_hooks
    expected = torch.cat([data(4).sum(0), data(5).sum(0)])
    assert_row(recording.rows()[2, "activation_grad", "table"], expected)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_output_is_the_one_that_the_users_own_hooks_leave(record, when):
    model = mlp()
    if when == "before":
        model[0].register_forward_hook(lambda module, args, output: output * 0 + 7)
    recording = record(model, optimizer := sgd(model))
    if when == "after":
        model[0].register_forward_hook(lambda module, args, output: output * 0 + 7)
    train(model, optimizer)
    assert recording.rows()[1, "activation", "0"]["mean"] == 7
    assert len(model[0]._forward_hooks) == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "hook"])
def test_an_exception_in_forward_reaches_the_user_and_later_steps_are_right(record, error, where):
    def fail(*_):
        if failing:
            raise error("mine")

    model = nn.Sequential(nn.Linear(6, 4), Function(lambda self, x: (where == "forward" and fail()) or x * 2))
    model[1].register_forward_hook(fail)
    recording = record(model, optimizer := sgd(model))
    failing = True
    with pytest.raises(error, match="mine"), torch.no_grad():
        model(data(0, 9, 6))
    failing = False
    train(model, optimizer)
    assert [recording.rows()[step, "activation", "1"]["count"] for step in (0, 1)] == [20, 20]
    assert len(model[1]._forward_hooks) == 1


def save_products_and_maxima(context, op, *args, **kwargs):
    aten = torch.ops.aten
    is_saved = op in (aten.addmm.default, aten.max.default, aten.amax.default, aten.sum.default)
    return checkpoint.CheckpointPolicy.MUST_SAVE if is_saved else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "not_reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "selective": functools.partial(
        checkpoint.checkpoint,
        use_reentrant=False,
        context_fn=functools.partial(checkpoint.create_selective_checkpoint_contexts, save_products_and_maxima),
    ),
}


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
@pytest.mark.parametrize("variant", CHECKPOINTS)
def test_checkpointing_gives_the_same_statistics_as_without(record, variant, entry, kernel):
    def build(run):
        torch.manual_seed(0)
        rescale = Function(lambda self, x: x / x.max() + x.sum() * 0.01)
        block = nn.Sequential(nn.Identity(), nn.Linear(6, 8), nn.Dropout(0.3), rescale, nn.GELU(), nn.Linear(8, 6))
        children = {"first": nn.Linear(6, 6), "block": block, "last": nn.Linear(6, 2)}
        return Function(lambda self, x: self.last(run(self.block, self.first(x))), **children)

    def loss_of(model, step):
        return getattr(model, entry)(data(step, 2, 5, 6)).square().mean()

    twin = build(lambda block, x: block(x))
    oracle = Oracle(twin, sgd(twin), inputs=True).train(2, loss_of)
    model = build(CHECKPOINTS[variant])
    recording = record(model, optimizer := sgd(model), kernel=kernel, preset="full")
    losses = train(model, optimizer, 2, loss_of)
    oracle.assert_matches({key: row for key, row in recording.rows().items() if key[1] not in FEATURE_KINDS})
    assert_same_weights(model, twin)
    assert list(recording.scalar("overview/loss").values()) == losses


@pytest.mark.parametrize("mode", ["eval_and_no_grad", "no_grad", "eval", "inference_mode"])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_evaluation_between_steps_leaves_training_statistics_untouched(record, mode, entry):
    twin = mlp()
    oracle = Oracle(twin, sgd(twin)).train(3, mean_square)

    def evaluate_then_train(model, step):
        context = torch.inference_mode() if mode == "inference_mode" else torch.set_grad_enabled("no_grad" not in mode)
        with context:
            getattr(model.train("eval" not in mode), entry)(data(9, 50, 6) * 100)
        return mean_square(model.train(), step)

    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 3, evaluate_then_train)
    with torch.no_grad():
        model(data(0))
    oracle.assert_matches(recording.rows())


def test_training_in_eval_mode_is_recorded(record):
    compare(record, lambda: mlp().eval())


def test_a_backbone_in_eval_mode_under_no_grad_is_part_of_the_training_pass(record):
    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x)
        return self.head(x)

    recording = compare(record, lambda: Function(forward, backbone=mlp().eval(), head=nn.Linear(3, 1)))
    assert "backbone.1" in recording.names("activation")


def test_a_gradient_penalty_does_not_mix_into_activation_gradients(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    x = data(0).requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    loss = output.square().mean() + slope.square().sum()
    loss.backward()
    optimizer.step()
    assert_row(recording.rows()[0, "activation_grad", "(root)"], 2 * output / output.numel())
    assert recording.scalar("overview/loss") == {0: loss.item()}


def test_a_batched_jacobian_inside_backward_is_left_out(record, said):
    """As an adjoint solver takes one, for a flow's exact trace."""

    def take_jacobian(gradient):
        with torch.enable_grad():
            inputs, slopes = data(1).requires_grad_(), torch.eye(3)[:, None].expand(3, 5, 3)
            torch.autograd.grad(model(inputs), inputs, slopes, is_grads_batched=True)

    recording = record(model := mlp(), optimizer := sgd(model))
    (output := model(data(0))).register_hook(take_jacobian)
    output.square().sum().backward()
    optimizer.step()
    assert_row(recording.rows()[0, "activation_grad", "(root)"], 2 * output)
    assert said() == []


def test_modules_under_vmap_get_one_note(record, said):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 2, lambda model, step: torch.vmap(model)(data(step)).sum() + model(data(step)).sum())
    assert recording.rows()[1, "activation", "0"]["count"] == 80
    assert len(said()) == 1
    assert "vmap" in said()[0]


def test_a_head_that_is_replaced_later_is_followed(record, said):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 1)
    model[2] = nn.Linear(16, 7)
    train(model, optimizer, 1)
    optimizer.param_groups[0]["params"][2:] = []
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, 1)
    rows = recording.rows()
    assert [rows[step, "activation", "2"]["count"] for step in range(3)] == [15, 35, 35]
    assert [rows[step, "grad", "2.bias"]["count"] for step in range(3)] == [3, 7, 7]
    assert recording.steps("update", name="2.bias") == [0, 2]


def test_lazy_modules(record):
    compare(record, lambda: nn.Sequential(nn.LazyLinear(4), nn.Tanh()))


def test_names_have_no_wrapper_prefixes(record):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = mlp()
    model[0] = checkpoint_wrapper(model[0])
    named_module = nn.Sequential(OrderedDict(module=model))
    wrapped = nn.DataParallel(named_module)
    recording = record(wrapped, optimizer := sgd(model))
    train(wrapped, optimizer)
    assert recording.names("activation") == ["module.0", "module.1", "module.2", "module", "(root)"]
    assert recording.names("grad") == [f"module.{name}" for name, _ in mlp().named_parameters()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", [pytest.param("TorchScript", marks=needs_torchscript), "DataParallel"])
def test_a_scripted_submodule_or_data_parallel_records_parameters_and_gives_one_note(record, said, kind):
    def build():
        return nn.Sequential(mlp(), nn.Linear(3, 2))

    twin, model = build(), build()
    oracle = Oracle(twin, sgd(twin)).train(2, mean_square)
    if kind == "TorchScript":
        model[0] = torch.jit.script(model[0])
    else:
        model = nn.DataParallel(model)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, mean_square)
    oracle.assert_matches(recording.rows(), kinds=["grad", "weight", "update"])
    assert len(said()) == 1
    assert kind in said()[0]


@needs_torchscript
def test_a_scripted_module_outside_the_model_is_left_alone(record, said):
    recording, criterion = record(model := mlp(), optimizer := sgd(model)), torch.jit.script(nn.MSELoss())
    train(model, optimizer, 2, lambda model, step: criterion(model(data(step)), data(step, 5, 3)))
    assert recording.steps("activation") == [0, 1] and not said()


@pytest.mark.parametrize("levels", [8, 9])
def test_an_output_that_is_nested_too_deep_gets_a_note(record, said, levels):
    def forward(self, x):
        self.output = value = self.layer(x)
        for _ in range(levels):
            value = [value]
        return value

    recording = record(model := Function(forward, layer=nn.Linear(6, 3)), optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: model(data(step)) and model.output.sum())
    assert ("(root)" in recording.names("activation")) == (levels == 8)
    assert ["more than 8 levels" in each for each in said()] == [True] * (levels == 9)
