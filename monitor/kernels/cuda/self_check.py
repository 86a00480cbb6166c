"""Holds the Triton kernel to the torch-ops kernel, once for each device, before anything relies on it."""

from __future__ import annotations

import functools
import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import native, reference, streams
from monitor.kernels.cuda.launcher import Launcher
from monitor.kernels.cuda.reductions import TILE, WIDTH
from monitor.kernels.sampling import sample_of
from monitor.kernels.spans import Span, Table, index_of, span_of, tables_of
from monitor.kernels.transfer import Transfer
from monitor.stats import COLUMNS

_EPS, _SCALE, _LIMIT = 1e-3, 4.0, 1000


@functools.cache
def checked_launcher(device: torch.device) -> Launcher:
    """Raises if Triton cannot compile for the device, or gets a number wrong. This waits for the device."""
    launcher = Launcher(device)
    with torch_private.unobserved():
        values = torch.from_numpy(np.random.default_rng(0).normal(0.1, 1, 3 * TILE.value + 100))
        faulty = values.clone()
        faulty[[5, TILE.value + 5, -1]] = values.new_tensor([math.nan, -math.inf, math.inf])
        dense = [values.float(), values.bfloat16(), values.half(), values, faulty.float(), (100 * values).long()]
        dense.append(torch.cat([values.new_zeros(WIDTH.value), 1e25 * values]).float())  # takes a second try

        def cases(on: torch.device) -> list[Tensor]:
            moved = [streams.to_device(each, on) for each in dense]
            blocks = [each[: 3 * TILE.value].view(-1, 16, 64) for each in moved[:3]]
            return [*moved, moved[1][3:], blocks[0][:3, 1:, ::3], *(each[:, 1:, 8:56] for each in blocks)]

        def table_of(tensors: list[Tensor]) -> Table:
            return tables_of(tensors)[device][1]

        ours, theirs = cases(device), cases(values.device)
        found = [launcher.measure(span, _EPS, _SCALE) for span in map(span_of, ours) if span is not None]
        found.append(launcher.measure_list(table_of(ours[: len(dense) + 1]), _EPS, _SCALE))
        expected = [reference.measure(each.double(), _EPS, _SCALE) for each in theirs + theirs[: len(dense) + 1]]

        # Only a large tensor has several tiles in a part, and a part for each of the device's programs.
        large = ours[1].repeat(repeats := 2 * launcher.sizing[0] * TILE.value // len(values))
        span, scale = cast("Span", span_of(large)), streams.to_device(values.new_tensor(_SCALE), device)
        of_finite, of_faulty = found[0], found[4]
        found += [launcher.measure(span, _EPS, scale, only_if) for only_if in (of_finite, of_faulty)]
        expected += [reference.measure(values[:0], _EPS), expected[1].clone()]
        expected[-1][:, :4] *= repeats

        if launcher.direct is not None and native.IS_BUILT:
            with torch.cuda.device(index := index_of(device)):
                direct = native.kernel.launch_one({index: launcher}, _EPS, ours[1], _SCALE, None)
            if direct is None:
                launcher.direct = None  # what could not be checked is not used
            else:
                found.append(direct)
                expected.append(expected[1])

        sample = launcher.sample(table_of(ours[:1]), _LIMIT)
        found.append(launcher.measure_changes(table_of(ours[1:2]), sample, _EPS))
        change = sample_of(theirs[1], _LIMIT).double() - sample_of(theirs[0], _LIMIT).double()
        expected.append(reference.measure(change, _EPS))
        expected[-1][:, :4] = (expected[-1][:, :4] * (len(values) / len(change))).round()

        arrived = Transfer([rows.slab[rows.first : rows.first + len(rows), : len(COLUMNS)] for rows in found]).wait()
        got, wanted = np.concatenate(arrived).reshape(-1, len(COLUMNS)), torch.cat(expected).numpy()
    if (is_wrong := ~np.isclose(got, wanted, rtol=1e-5, atol=1e-9)).any():
        row, column = np.argwhere(is_wrong)[0]
        raise ArithmeticError(
            f"its self-check gave a {COLUMNS[column]} of {got[row, column]} for {wanted[row, column]}"
        )
    return launcher
