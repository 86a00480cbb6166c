"""Every kind of tensor is measured, or left out with one note."""

import math

import pytest
import torch
from torch import nn

from tests.harness import Function, data, events_in, mlp, sgd, train
from tests.oracle import assert_row

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Tagged(torch.Tensor):
    pass


def same(tensor):
    return tensor, tensor


def sparse_with_duplicates():
    tensor = torch.sparse_coo_tensor([[0, 2, 2]], [1.0, 2.0, 3.0], (9,))
    return tensor, tensor.to_dense()


def nested(layout):
    rows = [data(0, 2, 3), data(1, 4, 3)]
    return torch.nested.nested_tensor(rows, layout=layout), torch.cat(rows)


MEASURED = {
    "nan_and_inf": lambda: same(torch.tensor([1.0, math.nan, math.inf, -math.inf, 3.0] * 20)),
    "only_nan": lambda: same(torch.full((100,), math.nan)),
    "huge": lambda: same(data(0, 999) * 1e28),
    "tiny": lambda: same(data(0, 999) * 1e-30),
    "beyond_float32": lambda: same(data(0, 999).double() * 1e200),
    "negative_zero": lambda: same(torch.tensor([-0.0] * 99)),
    "mean_far_above_spread": lambda: same(data(0, 9999) + 1e6),
    "float16_whose_norm_overflows": lambda: same(torch.full((999,), 6e4, dtype=torch.float16)),
    "bfloat16": lambda: same(data(0).bfloat16()),
    "float8_e4m3": lambda: same(data(0).to(torch.float8_e4m3fn)),
    "float8_e5m2": lambda: same(data(0).to(torch.float8_e5m2)),
    "integer": lambda: same(torch.arange(-5, 500)),
    "uint16": lambda: same(torch.arange(500).to(torch.uint16)),
    "bool": lambda: same(data(0) > 0),
    "complex": lambda: (torch.view_as_complex(data(0, 9, 2)), data(0, 9, 2)),
    "conjugate": lambda: (torch.view_as_complex(data(0, 9, 2)).conj(), data(0, 9, 2) * torch.tensor([1, -1])),
    "negated_view": lambda: (torch.view_as_complex(data(0, 9, 2)).conj().imag, -data(0, 9, 2)[:, 1]),
    "sparse": sparse_with_duplicates,
    "sparse_csr": lambda: (data(0).relu().to_sparse_csr(), data(0).relu()),
    "nested": lambda: nested(torch.strided),
    "jagged": lambda: nested(torch.jagged),
    "empty": lambda: same(torch.empty(0, 3)),
    "zero_dimensions": lambda: same(torch.tensor(2.5)),
    "strided": lambda: same(data(0, 9, 9, 9)[::2, 1:, ::3].permute(2, 0, 1)),
    "expanded": lambda: same(data(0, 3, 1).expand(3, 1000)),
    "subclass": lambda: (data(0).as_subclass(Tagged), data(0)),
}


def freed():
    tensor = data(0)
    tensor.untyped_storage().resize_(0)
    return tensor


LEFT_OUT = {
    "meta": lambda: torch.empty(3, device="meta"),
    "quantized": lambda: torch.quantize_per_tensor(data(0), 0.1, 0, torch.qint8),
    "MKL-DNN": lambda: data(0).to_mkldnn(),
    "float4": lambda: torch.empty(4, dtype=torch.float4_e2m1fn_x2),
    "FakeTensor": lambda: torch._subclasses.FakeTensorMode().from_tensor(data(0)),
    "freed": freed,
}


def returning(tensor):
    return Function(lambda self, x: (self.odd(), self.fc(x))[1], odd=Function(lambda self: tensor), fc=mlp())


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("name", MEASURED)
def test_an_unusual_tensor_is_measured_and_its_histogram_counts_its_finite_values(record, said, name, kernel):
    tensor, expected = MEASURED[name]()
    model = returning(tensor)
    recording = record(
        model, optimizer := sgd(model), kernel=kernel, targets=["odd"], histograms=True, alerts={"near_overflow": False}
    )
    train(model, optimizer, 1)
    row = recording.rows()[0, "activation", "odd"]
    assert_row(row, expected)
    values = [value for event in events_in(recording.mon.output_dir / "rank0") for value in event.summary.value]
    counted = sum(sum(value.histo.bucket) for value in values if value.tag == "activation.histogram/odd")
    assert counted == row["count"] - row["nans"] - row["infs"]
    assert said() == []


@pytest.mark.parametrize("name", LEFT_OUT)
def test_an_unreadable_tensor_is_left_out_with_one_note(record, said, name):
    model = returning(LEFT_OUT[name]())
    recording = record(model, optimizer := sgd(model), preset="full")
    train(model, optimizer, 3)
    assert "odd" not in recording.names("activation")
    assert recording.steps("activation", name="fc") == [0, 1, 2]
    assert len(said()) == 1
    assert name in said()[0]
    assert '"odd"' in said()[0]


def test_sparse_gradients(record, said):
    model = nn.Embedding(50, 4, sparse=True)
    recording = record(model, optimizer := torch.optim.SparseAdam(model.parameters()))
    train(model, optimizer, 1, lambda model, step: model(torch.tensor([3, 3, 7])).square().sum())
    assert_row(recording.rows()[0, "grad", "weight"], model.weight.grad.to_dense())
    assert said() == []


def test_complex_parameters_have_the_norm_that_torch_gives(record):
    model = nn.Linear(6, 3, dtype=torch.complex64)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1, lambda model, step: model(data(0).to(torch.complex64)).abs().sum())
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(norm.item())}
    assert recording.rows()[0, "update", "bias"]["norm"] == pytest.approx(0.1 * model.bias.grad.norm().item())


def test_a_value_with_thousands_of_tensors_is_cut_with_one_note(record, said):
    model = returning([torch.ones(1)] * 5000)
    recording = record(model, optimizer := sgd(model), targets=["odd"])
    train(model, optimizer)
    assert len(recording.names("activation")) == 256
    assert len(said()) == 1


class PackedLinear(nn.Linear):
    """Keeps codes in its weight, and has a `quant_state`, as bitsandbytes' `Linear4bit` does."""

    def __init__(self, storage):
        super().__init__(3, 3)
        self.quant_state = self.weight.detach().clone()
        self.weight = nn.Parameter(torch.full((8, 2), 255, dtype=torch.uint8).view(storage), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.quant_state, self.bias)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_the_codes_of_a_quantized_weight_are_not_taken_for_its_values(record, said, storage):
    model = nn.Sequential(mlp(), PackedLinear(storage))
    recording = record(model, optimizer := sgd(model), preset="full")
    train(model, optimizer)
    real = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert recording.names("weight") == list(real)
    norm = torch.nn.utils.get_total_norm(real.values()).item()
    assert recording.scalar("overview/weight_norm")[1] == pytest.approx(norm)
    (note,) = said()
    assert '"1.weight"' in note and recording.run.alerts() == []


def test_a_mask_that_is_a_frozen_parameter_is_no_fault_and_hides_none(record):
    mask = nn.Parameter(torch.tensor([0, 0, -math.inf]), requires_grad=False)
    model = Function(lambda self, x: (self.net(x) + self.mask).softmax(1), mask=mask, net=mlp())
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 3)
    optimizer.register_step_post_hook(lambda *_: model.net[2].bias.data.fill_(math.nan))
    recording.mon.close()
    recording = record(model, optimizer, step=3, output_dir=recording.mon.output_dir)
    train(model, optimizer, 1)
    assert [(alert.rule, alert.step, alert.name) for alert in recording.run.alerts()] == [
        ("nonfinite", 3, "net.2.bias")
    ]
