"""Training that calls the model with other weights, or differentiates it inside the loss."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad

from monitor import TrainerMon, open_run
from monitor.discovery import Discovery
from tests.harness import Function, data, mlp, sgd, train


def meta_learning(model, step):
    def loss_at(weights):
        return functional_call(model, weights, data(step)).square().mean()

    slopes = grad(loss_at)(own := dict(model.named_parameters()))
    return loss_at({name: own[name] - 0.1 * slopes[name] for name in own})


def after_a_teacher(model, step):
    target = functional_call(model, dict(TEACHER.named_parameters()), data(step))
    return (model(data(step)) - target.detach()).square().mean()


def with_one_scaled(model, step):
    return functional_call(model, {"0.weight": 2 * model[0].weight}, data(step)).square().mean()


def swapped_by_hand(model, step):
    """As tensordict's `to_module` does."""

    @contextmanager
    def swapped():
        own = model[0].weight
        model[0]._parameters["weight"] = 2 * own
        yield
        model[0]._parameters["weight"] = own

    with swapped():
        return model(data(step)).square().mean()


TEACHER = mlp(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss_of", [meta_learning, after_a_teacher, with_one_scaled, swapped_by_hand])
def test_the_models_own_parameters_are_recorded_though_others_stand_in_for_a_call(record, said, loss_of):
    recording = record(model := mlp(), optimizer := sgd(model))
    losses = train(model, optimizer, 20, loss_of)
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses)
    for tag, tensors in [("grad", [each.grad for each in model.parameters()]), ("weight", model.parameters())]:
        norm = torch.cat([each.detach().flatten() for each in tensors]).double().norm().item()
        assert recording.scalar(f"overview/{tag}_norm")[19] == pytest.approx(norm)
    assert recording.run.alerts() == [] and [each for each in said() if "transforms" not in each] == []


def test_a_script_with_only_functional_calls_is_found():
    with ExitStack() as stack:
        Discovery(lambda: stack.enter_context(TrainerMon(output_dir="run", strict=True))).install(stack)
        train(model := mlp(), sgd(model), 3, meta_learning)
    assert len(open_run("run").stats("grad")) == 3 * 4


@pytest.mark.parametrize("is_differentiated", [True, False])
def test_a_nan_out_of_autograd_grad_is_not_put_down_to_the_targets_alone(record, is_differentiated):
    def forces(model, step):
        positions = data(step).index_fill(0, torch.tensor(0), float(step != 5)).requires_grad_()
        energy = model(positions).sum()
        return torch.autograd.grad(energy, positions, create_graph=True)[0].square().mean() + energy

    def without_forces(model, step):
        return model(data(step)).square().mean() * (torch.nan if step == 5 else 1)

    model = nn.Sequential(Function(lambda _, x: x.square().sqrt()), mlp())
    recording = record(model, optimizer := sgd(model, 1e-3))
    train(model, optimizer, 6, forces if is_differentiated else without_forces)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, "autograd.grad" in verdict.message) == ("nonfinite", 5, is_differentiated)
