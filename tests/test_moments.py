import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from monitor.kernels import Kernels
from monitor.stats import STATISTICS, Moments, compute
from monitor.stats.histograms import buckets
from tests.oracle import assert_row, to_numpy

KERNELS = Kernels(1e-8)
NUMBERS = st.floats(width=32) | st.sampled_from([0.0, 1e-30, 1e28]) | st.floats(1e6, 1e6 + 1)


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(NUMBERS, max_size=6)), min_size=1, max_size=12))
def test_merged_rows_equal_the_row_of_the_joined_tensors_in_order_of_first_appearance(parts):
    blocks = [KERNELS.measure(torch.tensor(values, dtype=torch.float64)) for _, values in parts]
    rows = Moments.from_bytes(b"".join(b if isinstance(b, bytes) else b.numpy().tobytes() for b in blocks))
    keys, merged = rows.merged_by(np.array([key for key, _ in parts]))
    assert keys.tolist() == list(dict.fromkeys(key for key, _ in parts))
    for index, key in enumerate(keys):
        joined = np.array([value for each, values in parts if each == key for value in values], float)
        assert_row({name: compute(name, merged)[index] for name in STATISTICS}, joined)


@given(st.lists(st.floats(width=32) | st.floats(), max_size=40))
def test_a_histogram_counts_each_finite_value_in_a_bucket_that_holds_it(values):
    tensor = torch.tensor(values, dtype=torch.float64)
    finite = to_numpy(tensor[tensor.isfinite()])
    limits, counts = buckets(KERNELS.histogram(tensor)[0].numpy(), finite.min(initial=0), finite.max(initial=0))
    assert counts.sum() == len(finite)
    assert (np.diff(limits) >= 0).all()
    for limit, up_to_here in zip(limits, counts.cumsum(), strict=True):
        slack = abs(limit) * 1e-6 + 1e-44  # values are binned as float32
        assert (finite < limit - slack).sum() <= up_to_here <= (finite <= limit + slack).sum() or abs(limit) > 3e38
