"""Ways of training that look like a fault, or that hide their optimizer or their weights."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

from monitor import TrainerMon, open_run
from tests.harness import Function, data, mlp, sgd, train
from tests.oracle import assert_row
from tests.ranks import SAID, on_ranks


def test_pruning_in_the_middle_of_a_run_detaches_nothing(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 3)
    prune.l1_unstructured(model[2], "weight", 0.5)
    train(model, optimizer, 20)
    prune.remove(model[2], "weight")
    train(model, optimizer, 20)
    assert "2.weight_orig" in recording.names("grad", steps=22)
    assert set(recording.names("grad", steps=23)) == set(dict(model.named_parameters()))
    assert recording.run.alerts() == []


def test_a_module_that_is_given_another_name_is_recorded_under_it(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 2)
    head = model[-1]
    del model[-1]
    model.head = head
    train(model, optimizer, 1)
    assert "head" in recording.names("activation", steps=2)
    assert set(recording.names("grad", steps=2)) == set(dict(model.named_parameters()))


@pytest.mark.parametrize(("is_switched_back", "rules"), [(True, []), (False, ["eval_mode"])])
def test_an_attack_in_eval_mode_is_a_fault_only_if_the_model_stays_so(record, is_switched_back, rules):
    recording = record(model := mlp(), optimizer := sgd(model))

    def attacked_loss(model, step):
        model.eval()
        model(batch := data(step).requires_grad_()).square().mean().backward()
        model.train(is_switched_back)
        optimizer.zero_grad()
        return model(batch.detach() + 0.01 * batch.grad.sign()).square().mean()

    train(model, optimizer, 4, attacked_loss)
    assert [alert.rule for alert in recording.run.alerts()] == rules


@pytest.mark.parametrize("preset", ["default", "light"])
@pytest.mark.parametrize(("is_attack", "rules"), [(True, []), (False, ["discarded_gradient"])])
def test_a_pass_for_the_inputs_gradient_is_lost_only_if_all_are_such(record, preset, is_attack, rules):
    recording = record(model := mlp(), optimizer := sgd(model), preset=preset)

    def second_loss(model, step):
        model(input=data(step).requires_grad_()).square().mean().backward()
        optimizer.zero_grad()
        return model(data(step).requires_grad_(not is_attack)).square().mean()

    train(model, optimizer, 3, second_loss)
    assert [alert.rule for alert in recording.run.alerts()] == rules


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("is_in_eval_mode", [True, False])
@pytest.mark.parametrize("attacked", [[20], range(20, 40)], ids=["once", "from then on"])
def test_a_dropped_attack_is_no_part_of_the_loss(record, attacked, is_in_eval_mode, set_to_none):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))

    def loss_of(model, step):
        for _ in range(3 * (step in attacked)):
            model.train(not is_in_eval_mode)(data(step, 64, 6).requires_grad_()).square().sum().backward()
        optimizer.zero_grad(set_to_none)
        return model.train()(data(step, 64, 6)).square().mean()

    losses = train(model, optimizer, 40, loss_of)
    assert recording.scalar("overview/loss") == pytest.approx(dict(enumerate(losses)))
    assert recording.run.alerts() == []


@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_attack_on_a_second_models_input_is_not_lost(record, is_frozen):
    models = {"encoder": nn.Linear(6, 6).requires_grad_(not is_frozen), "head": mlp()}
    recording = record(models, optimizer := sgd(nn.ModuleDict(models), 1e-3))
    for step in range(4):
        code = models["encoder"](data(step))
        attacked = code + torch.zeros_like(code, requires_grad=True) if is_frozen else code.detach().requires_grad_()
        models["head"](attacked).square().mean().backward()
        train(models["head"], optimizer, 1, lambda head, at: optimizer.zero_grad() or head(data(at)).square().mean())
    assert recording.run.alerts() == []


def test_an_attack_does_not_excuse_the_micro_batches_after_it(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    for step in range(3):
        model.eval()(data(step).requires_grad_()).square().mean().backward()
        for part in data(step).chunk(2):
            optimizer.zero_grad()
            model.train()(part).square().mean().backward()
        optimizer.step()
    (alert,) = recording.run.alerts()
    assert (alert.rule, "one backward pass was lost" in alert.message) == ("discarded_gradient", True)


@pytest.mark.parametrize(("attack", "real"), [("input", ""), ("eval input", "input"), ("eval input", "eval")])
def test_an_attack_is_told_by_any_trait_that_the_real_pass_lacks_also_through_two_models(record, attack, real):
    models = {"trunk": mlp(), "head": nn.Linear(3, 1)}
    whole = nn.Sequential(*models.values()).train("eval" not in real)
    recording = record(models, optimizer := sgd(whole, 1e-3))

    def loss_of(traits, step):
        return whole.train("eval" not in traits)(data(step).requires_grad_("input" in traits)).square().mean()

    losses = train(
        whole, optimizer, 4, lambda _, at: loss_of(attack, at).backward() or whole.zero_grad() or loss_of(real, at)
    )
    assert recording.scalar("overview/loss") == pytest.approx(dict(enumerate(losses)))
    assert recording.run.alerts() == []


@pytest.mark.parametrize("order", [(True, False), (False, True), (True, True)])
def test_a_pass_in_eval_mode_that_is_applied_is_part_of_the_loss(record, order):
    recording, losses = record(model := mlp(), optimizer := sgd(model)), []
    for index, is_in_eval_mode in enumerate(order):
        losses.append(model.train(not is_in_eval_mode)(data(index)).square().mean())
        losses[-1].backward()
    optimizer.step()
    assert recording.scalar("overview/loss") == {0: pytest.approx(sum(losses).item())}


class SharpnessAware(torch.optim.Optimizer):
    """Is used as the common implementations of SAM are: `step` is never called."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.base_optimizer = sgd(model)

    @torch.no_grad()
    def climb(self):
        self.climbs = {each: 0.05 * each.grad for each in self.param_groups[0]["params"]}
        for parameter, climb in self.climbs.items():
            parameter.add_(climb)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter, climb in self.climbs.items():
            parameter.sub_(climb)
        self.base_optimizer.step()


@pytest.mark.parametrize(
    "names", [("first_step", "second_step"), ("ascent_step", "descent_step"), ("step_1", "step_2")]
)
def test_sam_is_followed_through_its_base(record, names):
    methods = dict(zip(names, (SharpnessAware.climb, SharpnessAware.descend), strict=True))
    recording = record(model := mlp(), optimizer := type("SAM", (SharpnessAware,), methods)(model))
    for step in range(3):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        optimizer.climb()
        model(data(step)).square().mean().backward()
        optimizer.descend()
    assert recording.steps("update") == [0, 1, 2] and recording.run.alerts() == []


class Wrapped(torch.Tensor):
    """Has the form of torchao's `WeightWithDynamicFloat8CastTensor` or, around codes, of its quantized tensors."""

    __module__ = "torchao.float8"

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)
        wrapper._tensor = inner
        return wrapper

    def __tensor_flatten__(self):
        return ["_tensor"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(*tree_map_only(cls, lambda each: each._tensor, args), **kwargs or {})
        return cls(result) if function is torch.ops.aten.detach.default else result


def test_torchaos_wrapper_of_a_weight_is_seen_through_and_one_of_codes_is_not(record, said):
    weight, codes = torch.ones(6), torch.ones(6, dtype=torch.int8)
    parameters = {"weight": nn.Parameter(Wrapped(weight)), "codes": nn.Parameter(Wrapped(codes), requires_grad=False)}
    model = Function(lambda self, x: x * self.weight, **parameters)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    rows = recording.rows()
    assert_row(rows[0, "weight", "weight"], weight)
    assert_row(rows[0, "update", "weight"], weight.double() - 1)
    assert (weight < 1).all() and (0, "weight", "codes") not in rows
    (note,) = said()
    assert 'Wrapped, such as "codes"' in note


class Container(torch.optim.Optimizer):
    """Has groups and a state of its own that nothing uses, as torchtitan's has."""

    def __init__(self, model):
        self.optimizers = [sgd(model[index], momentum=0.9) for index in (0, 2)]
        super().__init__(model.parameters(), {"lr": 7.0})

    def step(self):
        for each in self.optimizers:
            each.step()


def test_a_container_stands_for_its_members_also_under_a_scaler(record):
    recording = record(model := mlp(), optimizer := Container(model))
    scaler, norms = torch.amp.GradScaler("cpu"), {}
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(data(step)).square().mean() * (1e36 if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        norms[step] = nn.utils.clip_grad_norm_(model.parameters(), 1e3).item()
        scaler.step(optimizer)
        scaler.update()
    assert recording.scalar("overview/skipped") == {0: 0, 1: 1, 2: 0}
    assert recording.scalar("overview/grad_norm_applied")[2] == pytest.approx(norms[2])
    assert set(recording.scalar("overview/lr").values()) == {0.1}
    assert len(recording.names("state")) == 4


class Uninitialised(torch.optim.Optimizer):
    """Leaves out `Optimizer.__init__`, as torch's `PostLocalSGDOptimizer` and timm's `Lookahead` do."""

    def __init__(self, inner):
        self.anything = inner

    def step(self):
        self.anything.step()

    def zero_grad(self):
        self.anything.zero_grad()


def test_a_wrapper_that_takes_no_hooks_is_seen_through_or_refused_clearly(record):
    recording = record(model := mlp(), optimizer := Uninitialised(sgd(model)))
    train(model, optimizer)
    assert recording.steps("update") == [0, 1]
    with pytest.raises(TypeError, match="Uninitialised takes no hooks"):
        record(model, Uninitialised(None))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("skipped", "alerts"), [([15], []), ([10, 12, 15, 17], []), (range(10, 24, 2), [("discarded_gradient", 10)])]
)
def test_a_batch_may_be_skipped_now_and_then(record, set_to_none, passes, skipped, alerts):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-4))
    for batch in range(24):
        optimizer.zero_grad(set_to_none)
        for part in range(passes):
            (model(data(3 * batch + part, 500, 6)) - 2).square().mean().backward()
        if batch not in skipped:
            optimizer.step()
    assert [(alert.rule, alert.step) for alert in recording.run.alerts()] == alerts


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("cleared_before", [1, 2, 3])
def test_clearing_within_a_usual_step_is_told_at_once(record, set_to_none, cleared_before):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-4))
    for step in range(6):
        for part in range(4):
            if part == 0 or (step, part) == (5, cleared_before):
                optimizer.zero_grad(set_to_none)
            model(data(4 * step + part)).square().mean().backward()
        optimizer.step()
    assert [(alert.rule, alert.step) for alert in recording.run.alerts()] == [("discarded_gradient", 5)]


def test_a_dummy_pass_before_training_is_not_lost(record):
    recording = record(model := mlp(), optimizer := sgd(model), step=70)
    model(data(9)).sum().backward()
    train(model, optimizer, 3)
    assert recording.run.alerts() == []


@pytest.mark.parametrize(("corrupt", "alerts"), [(None, []), (62, [("spike", 14)])])
def test_an_epochs_leftover_passes_make_no_spike_and_hide_none(record, corrupt, alerts):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-4))
    for batch in range(100):
        (model(data(batch, 500, 6)) - (12 if batch == corrupt else 2)).square().mean().div(4).backward()
        if batch % 31 % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    assert [(alert.rule, alert.step) for alert in recording.run.alerts()] == alerts


def run_out(gradient):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("actions", "counted"), [("ofo", [0, 2]), ("ofzo", [3]), ("ofzfoo", [4, 5]), ("of", [0, 1]), ("ofoo", [0, 2, 3])]
)
def test_a_failed_pass_that_is_tried_again_is_no_part_of_the_loss(record, actions, counted):
    """Each letter is a pass that is in order, one that fails, or `zero_grad`."""
    recording, losses = record(model := mlp(), optimizer := sgd(model)), {}
    for step in range(2):
        optimizer.zero_grad()
        for at, action in enumerate(actions):
            if action == "z":
                optimizer.zero_grad()
                continue
            hidden = model[0](data(at))
            action == "f" and hidden.register_hook(run_out)
            loss = model[2](hidden).square().mean()
            with pytest.raises(torch.OutOfMemoryError) if action == "f" else nullcontext():
                loss.backward()
            losses[step] = losses.get(step, 0) + loss.item() * (at in counted)
        optimizer.step()
    assert recording.scalar("overview/loss") == pytest.approx(losses)


def test_gradients_may_be_dropped_after_memory_ran_out(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-4))

    def retried_loss(model, step):
        hidden = model[0](data(step))
        hidden.register_hook(run_out)
        with pytest.raises(torch.OutOfMemoryError):
            model[2](hidden).sum().backward()
        optimizer.zero_grad()
        return model(data(step)).square().mean()

    train(model, optimizer, 7, retried_loss)
    assert [alert.rule for alert in recording.run.alerts()] == ["out_of_memory"]


def train_own_heads(rank):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner := mlp(), ["2.weight", "2.bias"])
    model = DistributedDataParallel(inner)
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 3, lambda model, step: model(data(10 * rank + step)).square().mean())
        inner[0].bias.data[0] += rank
        train(model, optimizer, 1, lambda model, step: model(data(rank)).square().mean())


@pytest.mark.slow
def test_parameters_that_ddp_ignores_may_differ_and_the_others_may_not():
    on_ranks(2, train_own_heads)
    assert [(each.rule, each.step, each.name) for each in open_run("run").alerts()] == [("replica_drift", 3, "0.bias")]
    norms = [
        open_run("run").stats("weight", "0.bias", rank, step)["norm"][0].as_py()
        for rank, step in [(0, 2), (0, 3), (1, 3)]
    ]
    told = re.fullmatch(
        r"the norm of 0.bias went from (.*) to (.*) on rank 0, and to (.*) on rank 1",
        open_run("run").diagnose().evidence[-1],
    )
    assert list(map(float, told.groups())) == pytest.approx(norms, rel=0.01)


def train_apart(rank):
    for name in ("join", "local"):
        model = DistributedDataParallel(mlp())
        if name == "local":
            model.register_comm_hook(PostLocalSGDState(None, None, 2, False), post_localSGD_hook)
        with TrainerMon(output_dir=name, strict=True).monitor(model, optimizer := sgd(model)):
            for epoch in range(2):
                batches = [data(100 * epoch + 10 * rank + step) for step in range(3 + rank * (name == "join"))]
                with model.join() if name == "join" else nullcontext():
                    train(
                        model, optimizer, len(batches), lambda model, step, of=batches: model(of[step]).square().mean()
                    )
    model = DistributedDataParallel(inner := mlp())
    with TrainerMon(output_dir="bypassed", strict=True).monitor(model, optimizer := sgd(model)), model.join():
        train(inner, optimizer, 1)
    return SAID


@pytest.mark.slow
def test_ranks_that_ddp_lets_differ_are_not_compared():
    first, second, _ = [each for each in on_ranks(2, train_apart)[0] if "replica_drift" in each]
    assert "join()" in first and "post-local SGD" in second
    assert open_run("join").alerts() == open_run("local").alerts() == []
    assert open_run("bypassed").diagnose().rule == "unsynced_gradients"


def test_a_saliency_map_after_training_is_no_step_in_eval_mode(record):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 20)
    optimizer.zero_grad()
    model.eval()(data(0).requires_grad_()).abs().sum().mul(100).backward()
    assert recording.run.alerts() == []


def test_passes_whose_gradients_the_script_combines_itself_are_not_lost(record):
    recording, kept = record(model := mlp(), optimizer := sgd(model)), []
    for task in range(2):
        optimizer.zero_grad()
        model(data(task)).square().mean().backward()
        kept.append([each.grad.clone() for each in model.parameters()])
    for parameter, *gradients in zip(model.parameters(), *kept, strict=True):
        parameter.grad = sum(gradients)
    optimizer.step()
    assert recording.run.alerts() == []


@pytest.mark.parametrize(
    ("kind", "factor", "alerts"), [("SGD", 1, []), ("SGD", 1e4, [("spike", "0.bias")]), ("Adam", 1, [])]
)
def test_freezing_a_batch_norm_wakes_the_bias_before_it_with_no_alarm(record, kind, factor, alerts):
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), *mlp()[1:])
    model[0].bias.register_hook(lambda gradient: gradient * (1 if model[1].training else factor))
    recording = record(model, optimizer := getattr(torch.optim, kind)(model.parameters(), 1e-3))

    def loss_of(model, step):
        model[1].train(step < 40)
        return (model(data(step, 64, 6)) - 1).square().mean()

    train(model, optimizer, 41 if alerts else 60, loss_of)
    assert [(alert.rule, alert.name) for alert in recording.run.alerts()] == alerts


def test_a_detached_branch_is_found_in_time_though_its_critic_has_most_turns(record):
    critic = Function(lambda self, x: self.main(x) + self.side(x).detach(), main=mlp(), side=nn.Linear(6, 3))
    maker = nn.Linear(6, 6)
    optimizers = [sgd(critic, 1e-4), sgd(maker, 1e-4)]
    recording = record({"critic": critic, "maker": maker}, optimizers)
    for step in range(40):
        for turn, optimizer in enumerate(optimizers[: 1 + (step % 20 == 0)]):
            optimizer.zero_grad()
            made = maker(data(step, 64, 6))
            critic(made if turn else made.detach()).square().mean().backward()
            optimizer.step()
    (alert,) = recording.run.alerts()
    assert (alert.rule, alert.name, alert.step) == ("no_gradient", "critic.side.weight", 14)
    assert "maker" not in str(alert.evidence)


@pytest.mark.parametrize(("factor", "alerts"), [(1, []), (300, [("spike", "2.weight")])])
def test_a_short_batch_hides_no_gradient_spike_without_a_batch_norm(record, factor, alerts):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3))
    train(model, optimizer, 20, lambda model, step: model(data(step, 32, 6)).square().mean())
    model[2].weight.register_hook(lambda gradient: gradient * factor)
    train(model, optimizer, 1, lambda model, step: model(data(99, 8, 6)).square().mean())
    assert [(alert.rule, alert.name) for alert in recording.run.alerts()] == alerts


@pytest.mark.parametrize(("factor", "rules"), [(1, []), (1000, ["spike"])])
def test_an_expert_that_was_called_without_tokens_comes_back_with_no_spike(record, factor, rules):
    def forward(self, x, tokens, factor=1):
        return self.shared(x).square().mean() + self.expert(x[:tokens] * factor).square().sum() / 1e3

    model = Function(forward, shared=mlp(), expert=nn.Linear(6, 3))
    recording = record(model, optimizer := sgd(model, 1e-3))
    uses = [(8,)] * 12 + [(0,)] * 60 + [(8, factor)]
    train(model, optimizer, len(uses), lambda model, step: model(data(step, 64, 6), *uses[step]))
    assert [alert.rule for alert in recording.run.alerts()] == rules


@pytest.mark.parametrize(("clears", "rules"), [(True, []), (False, ["stale_gradient"])])
def test_a_missing_zero_grad_is_found_in_sparse_gradients(record, clears, rules):
    recording = record(model := nn.Embedding(50, 4, sparse=True), optimizer := sgd(model))
    for step in range(4):
        model(torch.arange(3) + step).square().mean().backward()
        optimizer.step()
        clears and optimizer.zero_grad(set_to_none=step % 2)
    assert [alert.rule for alert in recording.run.alerts()] == rules


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("clearing", ["none", "all at once", "each in its turn", "each through data"])
def test_a_missing_zero_grad_is_found_where_each_pass_has_parameters_of_its_own(record, count, clearing):
    """As with an actor and a critic under one optimizer."""
    parts = nn.ModuleList(map(mlp, range(count)))
    recording = record(parts, optimizer := sgd(parts))
    for step in range(4):
        if clearing == "all at once":
            optimizer.zero_grad()
        for part in parts:
            if clearing == "each in its turn":
                part.zero_grad()
            for each in part.parameters() if clearing == "each through data" and step else ():
                each.grad.data.zero_()
            part(data(step)).square().mean().backward()
        optimizer.step()
    assert [(each.rule, each.step) for each in recording.run.alerts()] == [("stale_gradient", 1)] * (clearing == "none")


@pytest.mark.parametrize(("each_layer", "rules"), [(0.4, []), (0.2, ["vanishing_gradient"])])
def test_gates_do_not_count_towards_a_vanishing_gradient(record, each_layer, rules):
    factors = [*[each_layer] * 4, 0.02, *[each_layer] * 4, 0.02]
    model = nn.Sequential(nn.Linear(6, 6), *(Function(lambda self, x, by=by: x * by) for by in factors))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 6, lambda model, step: (model(data(step)) - 1).square().mean())
    assert [alert.rule for alert in recording.run.alerts()] == rules


def test_a_model_that_returns_the_loss_of_ignored_labels_is_told_to_check_them(record):
    def forward(self, x, labels):
        return {"logits": (logits := self.net(x)), "loss": nn.functional.cross_entropy(logits, labels)}

    recording = record(model := Function(forward, net=mlp()), optimizer := sgd(model))
    train(model, optimizer, 3, lambda model, step: model(data(step), torch.full([5], -100 * (step == 2)))["loss"])
    verdict = recording.run.diagnose()
    assert (verdict.step, verdict.name) == (2, "(root)") and "labels are all ignored" in verdict.advice


def test_an_optimizer_that_scales_its_second_moment_has_no_stale_one(record):
    """As Prodigy does, by the square of a step size that it learns."""

    class Scaling(torch.optim.Optimizer):
        size = 1e-6

        def step(self):
            self.size = min(2 * self.size, 0.08)
            for parameter in self.param_groups[0]["params"]:
                moment = self.state[parameter].setdefault("exp_avg_sq", torch.zeros_like(parameter))
                moment.mul_(0.999).add_((self.size * parameter.grad) ** 2, alpha=0.001)
                parameter.data.addcdiv_(parameter.grad, moment.sqrt() + 1e-8, value=-1e-3 * self.size**2)

    def loss_of(model, step):
        return (model(inputs := data(step, 64, 6)) - inputs[:, :3]).square().mean()

    model = mlp()
    recording = record(model, optimizer := Scaling(model.parameters(), {"lr": 1, "betas": (0.9, 0.999), "eps": 1e-8}))
    train(model, optimizer, 300, loss_of)
    assert len(recording.names("state")) == 4 and recording.run.alerts() == []


def test_modules_that_run_with_gradients_only_inside_backward_break_no_rule(record):
    """As under the adjoint method of an ODE solver."""

    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return inner(x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                inner(x := context.saved_tensors[0].detach().requires_grad_()).backward(gradient)
            return x.grad

    inner = mlp()
    # `trainermon run` attaches only in the first backward pass, as no module has run with gradients before.
    losses = [Adjoint.apply(data(step).requires_grad_()).square().mean() for step in range(4)]
    recording = record(inner, optimizer := sgd(inner))
    train(inner, optimizer, 4, lambda model, step: losses[step])
    assert recording.run.alerts() == [] and recording.steps("grad") == [0, 1, 2, 3]


@pytest.mark.parametrize("is_detached", [False, True])
def test_parts_that_only_pretraining_needs_are_a_note_and_hide_no_detached_layer(record, is_detached):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask_token = nn.Parameter(torch.zeros(6))
            self.body, self.branch, self.pooler = mlp(), nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            x = (x := self.body(x)) + (self.branch(x).detach() if is_detached else self.branch(x))
            return x, self.pooler(x)

    recording = record(model := Encoder(), optimizer := sgd(model, 0.01))
    train(model, optimizer, 20, lambda model, step: model(data(step))[0].square().mean())
    found = {(each.severity, each.name) for each in recording.run.alerts()}
    assert found == {("note", "mask_token"), *[("warning", "branch.weight")] * is_detached}


def test_a_moment_that_has_held_only_rounding_since_the_start_is_not_stale(record):
    """A batch norm cancels the bias before it, until something between them treats samples differently."""

    def loss_of(model, step):
        kept[0] = float(step < 8)
        return (model(inputs := data(step, 16, 6)) - inputs[:, :3]).square().mean()

    kept = torch.ones(16, 1)
    model = nn.Sequential(mlp(), Function(lambda _, x: x * kept), nn.BatchNorm1d(3))
    recording = record(model, optimizer := torch.optim.Adam(model.parameters(), 1e-4, eps=1e-12))
    train(model, optimizer, 20, loss_of)
    assert recording.run.alerts() == []


def test_the_parameters_of_a_head_that_was_replaced_are_not_taken_for_another_models(record, said):
    record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer)
    model[2] = nn.Linear(16, 3)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer)
    assert said() == []


def test_an_unknown_wrapper_is_refused_with_the_name_of_what_it_holds(record):
    """schedulefree's swaps other values into the weights around the inner step, so to follow that is a choice."""
    model = mlp()
    with pytest.raises(TypeError, match=r"not SimpleNamespace\. To record what it holds, pass its \.base\.$"):
        record(model, SimpleNamespace(momentum=0.9, base=sgd(model)))
    with pytest.raises(TypeError, match=r"pass its \.criterion or \.net\.$"):
        record(SimpleNamespace(criterion=nn.MSELoss(), net=model), sgd(model))


def test_a_wrapper_in_the_manner_of_larc_is_seen_through(record):
    class Wrapper:
        def __init__(self, optimizer):
            self.optim, self.step, self.zero_grad = optimizer, optimizer.step, optimizer.zero_grad

    recording = record(model := mlp(), optimizer := Wrapper(sgd(model)))
    train(model, optimizer)
    assert recording.steps("update") == [0, 1]
