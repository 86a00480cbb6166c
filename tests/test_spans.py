"""The tables from which the Triton kernel reads a list of tensors."""

import ctypes

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.kernels import native
from monitor.kernels.spans import tables_of
from tests.awkward import FLOATS, INTEGERS, strided
from tests.harness import SLOWDOWN

CPU = torch.device("cpu")


@pytest.fixture(params=["DLPack", "no DLPack", "no C"], autouse=True)
def way(request, monkeypatch):
    monkeypatch.setattr(native, "IS_BUILT", request.param != "no C")
    native.connect(request.param == "DLPack")
    yield
    native.connect()


@settings(max_examples=100 // SLOWDOWN)
@given(st.lists(st.sampled_from(FLOATS + INTEGERS).flatmap(strided), max_size=5))
def test_a_table_has_each_tensor_whose_elements_fill_their_memory(drawn):
    tensors = [values.as_strided(*layout) for values, layout in drawn if 0 not in layout[0]]
    expected = {}
    for position, tensor in enumerate(tensors):
        indices = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
        distinct = indices[tuple(slice(None if stride else 1) for stride in tensor.stride())].flatten().sort().values
        if distinct.tolist() == list(range(len(distinct))):
            expected[position] = [tensor.data_ptr(), native.DTYPE_CODES[tensor.dtype], len(distinct), tensor.numel()]
    found = [zip(positions, table.tolist(), strict=True) for positions, table in tables_of(tensors).values()]
    assert list(map(dict, found)) == [expected] * bool(expected)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_what_has_no_plain_values_is_left_out_and_an_empty_shard_is_not():
    (freed := torch.ones(8)[2:]).untyped_storage().resize_(0)
    unreadable = [
        freed,
        torch.ones(3, dtype=torch.complex64),
        torch.ones(1, dtype=torch.complex64).conj().imag,
        torch.ones(3).to_sparse(),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        torch.ones(3, device="meta"),
        torch.ones(3).as_subclass(type("Own", (torch.Tensor,), {})),
    ]
    tensors = [torch.ones(0), *unreadable, torch.nn.Parameter(torch.full((2,), 7.0))]
    ((device, (positions, table)),) = tables_of(tensors).items()
    assert (device, positions, table[:, 2].tolist()) == (CPU, [0, 8], [0, 2])
    assert ctypes.c_float.from_address(int(table[1, 0])).value == 7
