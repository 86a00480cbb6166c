"""The three Triton programs. Every argument is a 64-bit integer that is not specialised on, so each compiles once.

A tensor is cut into parts, with a program for each. The last to finish merges their rows, always in the same order.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from monitor.kernels.cuda.reductions import LANES, WARPS, empty_row, in_two_passes, of_range, pointer, widened
from monitor.kernels.device_rows import ROW_WIDTH

IS_INTERPRETED = tl.constexpr(not isinstance(pointer, triton.JITFunction))
#: Triton 3.9 warns unless it is told whether to fuse multiplications and additions.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": True}
PROGRAMS_PER_PROCESSOR = 2
if not torch.version.hip:
    # So many programs share the 65,536 registers of a multiprocessor.
    OPTIONS["maxnreg"] = 65_536 // (PROGRAMS_PER_PROCESSOR * LANES.value)
_ROW_WIDTH = tl.constexpr(ROW_WIDTH)


def _program(function: Callable[..., None]) -> Any:
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@_program
def measure_tensor(
    address: tl.int64, code: tl.int64, count: tl.int64, whole: tl.int64,
    size0: tl.int64, stride0: tl.int64, size1: tl.int64, stride1: tl.int64, stride2: tl.int64, only_if: tl.int64,
    part_size: tl.int64, eps: tl.int64, scale: tl.int64, scale_at: tl.int64,
    row: tl.int64, partials: tl.int64, tickets: tl.int64,
) -> None:  # fmt: skip
    """The `count` elements stand for `whole`. With the address of a row in `only_if`, that row must not be finite."""
    part, parts = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    count, whole = count.to(tl.int64), whole.to(tl.int64)
    if only_if != 0:
        other = pointer(only_if, tl.float64)
        if tl.load(other + 1) + tl.load(other + 2) == 0:
            count, whole, parts = count * 0, whole * 0, parts * 0 + 1
    if part < parts:
        span = address.to(tl.int64), code, count, size0, stride0, size1, stride1, stride2
        place = pointer(row, tl.float64), pointer(partials, tl.float64), pointer(tickets, tl.int32)
        _measure_part(span, whole, part, parts, part_size, eps, scale, scale_at, place)


@_program
def measure_list(
    table: tl.int64, tensors: tl.int64, part_size: tl.int64, eps: tl.int64, scale: tl.int64, scale_at: tl.int64,
    rows: tl.int64, partials: tl.int64, tickets: tl.int64,
) -> None:  # fmt: skip
    """For each tensor without gaps, the table has its address, dtype code, count, `whole`, first part and parts."""
    entries, part = pointer(table, tl.int64), tl.program_id(0).to(tl.int64)
    index, end = tl.zeros((), tl.int64), tensors.to(tl.int64)
    while index + 1 < end:
        middle = (index + end) // 2
        has_begun = tl.load(entries + 6 * middle + 4) <= part
        index, end = tl.where(has_begun, middle, index), tl.where(has_begun, end, middle)
    entry = entries + 6 * index
    count, first, one = tl.load(entry + 2), tl.load(entry + 4), tl.full((), 1, tl.int64)
    span = tl.load(entry), tl.load(entry + 1), count, count, one, one, one, one
    row = pointer(rows, tl.float64) + _ROW_WIDTH * index
    place = row, pointer(partials, tl.float64) + 8 * first, pointer(tickets, tl.int32) + index
    _measure_part(span, tl.load(entry + 3), part - first, tl.load(entry + 5), part_size, eps, scale, scale_at, place)


@_program
def copy_samples(table: tl.int64, as_change: tl.int64) -> None:
    """The table has each tensor's address, dtype code, sample size and spacing, and the address of its copy."""
    entry = pointer(table, tl.int64) + 5 * tl.program_id(0)
    address, code, taken, spacing = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    copy, at = pointer(tl.load(entry + 4), tl.float64), tl.zeros((), tl.int64)
    while at < taken:
        index = at + tl.arange(0, LANES)
        values = widened(address, code, index * spacing, index < taken)
        if as_change != 0:
            values -= tl.load(copy + index, index < taken, 0)
        tl.store(copy + index, values, index < taken)
        at += LANES


@triton.jit
def _measure_part(
    span: tl.tuple, whole: tl.tensor, part: tl.tensor, parts: tl.tensor, part_size: tl.tensor,
    eps: tl.tensor, scale: tl.tensor, scale_at: tl.tensor, place: tl.tuple,
) -> None:  # fmt: skip
    """`eps` and `scale` are the bits of float64 values. A scale that is on the device is at `scale_at`."""
    destination, partials, ticket = place
    if part == 0:
        _store_time(destination + 8)
    divisor = scale.to(tl.int64).to(tl.float64, bitcast=True)
    if scale_at != 0:
        divisor = tl.load(pointer(scale_at, tl.float64))
    count, first = span[2], part * part_size
    zero_below = eps.to(tl.int64).to(tl.float64, bitcast=True) * divisor
    row = of_range(span, first, tl.minimum(first + part_size, count), zero_below)

    is_last = parts == 1
    if parts > 1:
        for column in tl.static_range(8):
            tl.store(partials + column * parts + part, row[column])
        tl.debug_barrier()
        is_last = tl.atomic_add(ticket, 1, sem="acq_rel", scope="gpu") == parts - 1
        if is_last:
            tl.store(ticket, 0)
            row = in_two_passes((partials, parts), tl.zeros((), tl.int64), parts, empty_row(), True)
    if is_last:
        repeats = whole.to(tl.float64) / tl.maximum(count, 1).to(tl.float64)
        for column in tl.static_range(4):
            tl.store(destination + column, tl.floor(row[column] * repeats + 0.5))
            tl.store(destination + 4 + column, row[4 + column] / divisor)
        _store_time(destination + 9)


@triton.jit
def _store_time(destination: tl.tensor) -> None:
    """The device's clock, in nanoseconds."""
    now = tl.zeros((), tl.int64) if IS_INTERPRETED else globaltimer()
    tl.store(destination, now.to(tl.float64, bitcast=True))
