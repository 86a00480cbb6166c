"""Ways of training that look like a fault, or that hide their optimizer or their weights."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

from tests.harness import Function, data, mlp, sgd, train
from tests.oracle import assert_row


def test_pruning_in_the_middle_of_a_run_detaches_nothing(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 3)
    prune.l1_unstructured(model[2], "weight", 0.5)
    train(model, optimizer, 20)
    assert "2.weight_orig" in recording.names("grad", steps=22)
    assert recording.run.alerts() == []


@pytest.mark.parametrize(("is_switched_back", "rules"), [(True, []), (False, ["eval_mode"])])
def test_an_attack_in_eval_mode_is_a_fault_only_if_the_model_stays_so(record, is_switched_back, rules):
    recording = record(model := mlp(), optimizer := sgd(model), alerts={"discarded_gradient": False})

    def attacked_loss(model, step):
        model.eval()
        model(batch := data(step).requires_grad_()).square().mean().backward()
        model.train(is_switched_back)
        optimizer.zero_grad()
        return model(batch.detach() + 0.01 * batch.grad.sign()).square().mean()

    train(model, optimizer, 4, attacked_loss)
    assert [alert.rule for alert in recording.run.alerts()] == rules


class SharpnessAware(torch.optim.Optimizer):
    """Is used as the common implementations of SAM are: `step` is never called."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.base_optimizer = sgd(model)

    def second_step(self):
        self.base_optimizer.step()


def test_sam_is_followed_through_its_base(record):
    recording = record(model := mlp(), optimizer := SharpnessAware(model))
    for step in range(3):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        optimizer.second_step()
    assert recording.steps("update") == [0, 1, 2]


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
