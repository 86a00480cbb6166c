"""The CPU stands in for a device that has no float64, such as Ascend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from monitor.kernels import Kernels, Transfer, reference
from tests.awkward import filled
from tests.harness import build, train
from tests.oracle import Oracle, assert_row
from tests.test_kernels import row_of


@pytest.fixture(autouse=True)
def no_float64(monkeypatch):
    monkeypatch.setattr(reference, "DEVICES_WITH_FLOAT64", ())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@given(data=st.data())
def test_rows_agree_with_float64(dtype, data):
    values = data.draw(filled(data.draw(st.integers(1, 300) | st.just(300_000)), dtype))
    rows = Kernels(1e-8, use_native=False).measure(values)
    assert rows.dtype == torch.float32
    assert_row(row_of(rows.double()), values)


def test_one_outlier_in_a_whole_chunk_costs_no_digits(monkeypatch):
    monkeypatch.setattr(reference, "CPU_CHUNK", reference.CHUNK)
    for bulk, outlier in [(1e-4, 1.0), (1e-4, -1.0), (1000.0, 0.0)]:
        values = bulk + 1e-5 * torch.randn(reference.CHUNK)
        values[77] = outlier
        assert_row(row_of(reference.measure(values, 1e-8).double()), values)


def test_a_monitored_step_uses_none_and_is_true(record):
    twin = build("gpt")
    oracle = Oracle(*twin[:2]).train(2, twin[2])
    model, optimizer, loss_of = build("gpt")
    recording = record(model, optimizer, kernel="torch", preset="full", histograms={"every": 1})
    with profile(record_shapes=True) as profiler:
        train(model, optimizer, 2, loss_of)
    # A Python number reaches an operation as a float64 of no dimensions.
    inputs = {
        (event.name(), dtype)
        for event in profiler.profiler.kineto_results.events()
        for dtype, shape in zip(event.dtypes(), event.shapes(), strict=True)
        if shape
    }
    assert ("aten::amax", "float") in inputs
    assert not [name for name, dtype in inputs if dtype == "double"]
    oracle.assert_matches(recording.rows(), {"activation", "activation_grad", "grad", "weight", "state"})


def test_a_checksum_arrives_whole_beside_float32_rows():
    arrived = Transfer([torch.full((2,), 0.5), torch.tensor(2**48 - 1), torch.ones(1)]).wait()
    assert [each.tolist() for each in arrived] == [[0.5, 0.5], [2**48 - 1], [1]]
