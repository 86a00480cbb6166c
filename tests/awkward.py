"""Values and layouts that a kernel could get wrong."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


@st.composite
def filled(draw, count, dtype):
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    if not dtype.is_floating_point:
        return torch.from_numpy(generator.integers(-(2**40), 2**40, count) * generator.integers(0, 2, count)).to(dtype)
    reach = {torch.float16: 4, torch.float64: 290}.get(dtype, 37)
    magnitude = 10.0 ** draw(st.sampled_from([0, 0, -8, -reach, reach]) | st.integers(-reach, reach))
    values = generator.standard_normal(count)
    shape = draw(st.sampled_from(["normal", "offset", "constant", "relu", "two values", "drifting", "outlier"]))
    values = {
        "normal": values,
        "offset": 1 + values * 10.0 ** -draw(st.integers(1, 7)),
        "constant": np.full(count, 0.7),
        "relu": np.maximum(values, 0),
        "two values": np.where(values > 0, 0.1, -0.3),
        "drifting": values * np.logspace(0, -30, count),
        "outlier": np.where(np.arange(count) == count // 3, 1, values * 1e-12),
    }[shape] * magnitude
    for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, -0.0]), max_size=3)):
        values[generator.random(count) < draw(st.sampled_from([1e-4, 0.01, 0.5, 1]))] = special
    return torch.from_numpy(values).to(dtype)


@st.composite
def strided(draw, dtype):
    """The values, and the arguments of `as_strided`."""
    sizes = draw(st.lists(st.integers(0, 7), max_size=3)) + draw(st.lists(st.integers(1, 600), max_size=1))
    sizes = draw(st.permutations(sizes))
    strides = [draw(st.sampled_from([0, 1, 1, 2, 3, *sizes, 601])) for _ in sizes]
    offset = draw(st.integers(0, 9))
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return draw(filled(extent, dtype)), (sizes, strides, offset)
