"""Triton functions that reduce a range of memory to the eight moments, within one program.

A span is `(address, dtype code, count, sizes and strides of up to three dimensions, innermost first)`.
"""

from __future__ import annotations

import triton
import triton.language as tl

WARPS = 8
#: A tile of the float32 path. Each thread has `VECTOR` adjacent elements in each of its rows.
VECTOR = tl.constexpr(8)
WIDTH, HEIGHT = tl.constexpr(VECTOR.value * 32 * WARPS), tl.constexpr(4)
TILE = tl.constexpr(WIDTH.value * HEIGHT.value)
#: What the float64 path takes at a time.
LANES = tl.constexpr(32 * WARPS)
INF = tl.constexpr(float("inf"))
#: As in `native.DTYPE_CODES`.
FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8 = map(tl.constexpr, range(8))


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def widened(address: tl.tensor, code: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if code == FLOAT32:
        values = tl.load(pointer(address, tl.float32) + offsets, mask, 0).to(tl.float64)
    elif code == BFLOAT16:
        values = _as_float32(tl.load(pointer(address, tl.int16) + offsets, mask, 0)).to(tl.float64)
    elif code == FLOAT16:
        values = tl.load(pointer(address, tl.float16) + offsets, mask, 0).to(tl.float32).to(tl.float64)
    elif code == FLOAT64:
        values = tl.load(pointer(address, tl.float64) + offsets, mask, 0)
    elif code == INT64:
        values = tl.load(pointer(address, tl.int64) + offsets, mask, 0).to(tl.float64)
    elif code == INT32:
        values = tl.load(pointer(address, tl.int32) + offsets, mask, 0).to(tl.float64)
    elif code == INT16:
        values = tl.load(pointer(address, tl.int16) + offsets, mask, 0).to(tl.float64)
    elif code == INT8:
        values = tl.load(pointer(address, tl.int8) + offsets, mask, 0).to(tl.float64)
    else:
        values = tl.load(pointer(address, tl.uint8) + offsets, mask, 0).to(tl.float64)
    return values


@triton.jit
def empty_row() -> tl.tuple:
    zero = tl.zeros((), tl.float64)
    return zero, zero, zero, zero, zero + INF, zero - INF, zero, zero


@triton.jit
def of_range(span: tl.tuple, first: tl.tensor, end: tl.tensor, zero_below: tl.tensor) -> tl.tuple:
    """Whole tiles are summed in float32. The rest, and tiles that float32 cannot sum, go to `in_two_passes`."""
    address, code, count, size0, stride0, size1, stride1, stride2 = span
    row, skipped = empty_row(), tl.zeros((), tl.int64)
    item_bytes = tl.where(code == FLOAT32, 4, 2)
    is_dense = (size0 == count) & (address % item_bytes == 0)
    # As the gradient of an input of `cat` has them: no gap splits the elements that a thread loads at once.
    has_whole_vectors = (address % 16 == 0) & ((size0 | stride1) % VECTOR == 0) & (count < 2**31)
    has_whole_vectors &= (size0 * size1 == count) | (stride2 % VECTOR == 0)
    if (code <= FLOAT16) & (stride0 == 1) & (count >= TILE) & (is_dense | has_whole_vectors):
        # Elements are numbered from the first that is aligned to 16 bytes. Those before it come last.
        skipped = (16 - address % 16) % 16 // item_bytes
        tiles = ((tl.minimum(end, count - skipped) - first) // TILE).to(tl.int32)
        if tiles > 0:
            if is_dense:
                row = _of_tiles((address + (first + skipped) * item_bytes, first, span), tiles, zero_below, False)
            else:
                row = _of_tiles((address, first, span), tiles, zero_below, True)
            first += row[0].to(tl.int64)
    if first < end:
        row = in_two_passes((span, skipped, zero_below), first, end, row, False)
    return row


@triton.jit
def _of_tiles(source: tl.tuple, tiles: tl.tensor, zero_below: tl.tensor, has_gaps: tl.constexpr) -> tl.tuple:
    """An empty row if float32 cannot sum them."""
    code, row, taken = source[2][1], empty_row(), (tiles * TILE).to(tl.float64)
    # The first values may be unlike the rest, as an embedding's unused rows are. A second try knows the whole range.
    tries, peak, centre = tl.full((), 2, tl.int32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    while tries > 0:
        if code == FLOAT32:
            sums = _sum_tiles(source, tiles, zero_below, peak, centre, tl.float32, has_gaps)
        elif code == BFLOAT16:
            sums = _sum_tiles(source, tiles, zero_below, peak, centre, tl.int16, has_gaps)
        else:
            sums = _sum_tiles(source, tiles, zero_below, peak, centre, tl.float16, has_gaps)
        zeros, low, high, pivot, unit, total, squares = sums
        offset = total.to(tl.float64) / taken
        spread = squares.to(tl.float64) - offset * offset * taken
        mean = tl.where(low == high, low.to(tl.float64), (pivot.to(tl.float64) + offset) / unit.to(tl.float64))
        # A NaN or Inf, an overflow, an underflow and a cancellation each fail this.
        is_exact = (squares < INF) & ((low == high) | ((spread > 1e-20) & (4 * spread > squares)))
        if is_exact:
            std = tl.where(low == high, 0, tl.sqrt(tl.abs(spread) / taken) / unit.to(tl.float64))
            row = taken, row[1], row[2], zeros.to(tl.float64), low.to(tl.float64), high.to(tl.float64), mean, std
        peak, centre = tl.maximum(tl.abs(low), tl.abs(high)), mean.to(tl.float32)
        tries = tl.where((tl.abs(total) < INF) & ~is_exact, tries - 1, 0)
    return row


@triton.jit
def in_two_passes(source: tl.tuple, first: tl.tensor, end: tl.tensor, row: tl.tuple, of_rows: tl.constexpr) -> tl.tuple:
    """Merges a range of elements, or of rows, into `row`, in float64. The second pass reads from the cache."""
    count, nans, infs, zeros, low, high, mean, std = row
    finite = count - nans - infs
    # No weighted sum can overflow, as no range holds 2**48 elements.
    weight = tl.full((), 2.0**-48, tl.float64)
    counts = tl.zeros((LANES,), tl.float64)
    all_nans, all_infs, all_zeros, lows, highs, sums = counts, counts, counts, counts + INF, counts - INF, counts
    at = first
    while at < end:
        part = _rows_at(source, at, end, of_rows)
        counts, all_nans, all_infs = counts + part[0], all_nans + part[1], all_infs + part[2]
        all_zeros, lows, highs = all_zeros + part[3], tl.minimum(lows, part[4]), tl.maximum(highs, part[5])
        sums += (part[0] - part[1] - part[2]) * weight * part[6]
        at += LANES
    count, nans, infs = count + tl.sum(counts), nans + tl.sum(all_nans), infs + tl.sum(all_infs)
    zeros, low, high = zeros + tl.sum(all_zeros), tl.minimum(low, tl.min(lows)), tl.maximum(high, tl.max(highs))
    all_finite = tl.maximum(count - nans - infs, 1)

    if low < high:
        # About the mean, in units of a power of two near the largest value, nothing overflows or cancels.
        exponent = tl.maximum(tl.abs(low), tl.abs(high)).to(tl.int64, bitcast=True) >> 52
        unit = ((2046 - tl.minimum(tl.maximum(exponent, 23), 2023)) << 52).to(tl.float64, bitcast=True)
        pivot = (tl.sum(sums) + finite * weight * mean) * unit / (all_finite * weight)
        offsets, squares = tl.zeros((LANES,), tl.float64), tl.zeros((LANES,), tl.float64)
        at = first
        while at < end:
            part = _rows_at(source, at, end, of_rows)
            offset, square = _about(pivot, unit, part[0] - part[1] - part[2], part[6], part[7])
            offsets, squares = offsets + offset, squares + square
            at += LANES
        own_offset, own_square = _about(pivot, unit, finite, mean, std)
        shift = (tl.sum(offsets) + own_offset) / all_finite
        mean = (pivot + shift) / unit
        std = tl.sqrt(tl.maximum((tl.sum(squares) + own_square) / all_finite - shift * shift, 0)) / unit
    else:
        mean, std = tl.where(low == high, low, 0), tl.zeros((), tl.float64)
    return count, nans, infs, zeros, low, high, mean, std


@triton.jit
def _about(pivot: tl.tensor, unit: tl.tensor, finite: tl.tensor, mean: tl.tensor, std: tl.tensor) -> tl.tuple:
    offset, spread = mean * unit - pivot, std * unit
    return finite * offset, finite * (offset * offset + spread * spread)


@triton.jit
def _rows_at(source: tl.tuple, at: tl.tensor, end: tl.tensor, of_rows: tl.constexpr) -> tl.tuple:
    """A row for each lane. An element is a row of one value, and a lane past the end has an empty row."""
    index = at + tl.arange(0, LANES)
    mask = index < end
    if of_rows:
        # Other programs wrote these, so they must not come from this multiprocessor's own cache.
        columns, height = source
        row = (
            tl.load(columns + index, mask, 0, cache_modifier=".cg"),
            tl.load(columns + height + index, mask, 0, cache_modifier=".cg"),
            tl.load(columns + 2 * height + index, mask, 0, cache_modifier=".cg"),
            tl.load(columns + 3 * height + index, mask, 0, cache_modifier=".cg"),
            tl.load(columns + 4 * height + index, mask, INF, cache_modifier=".cg"),
            tl.load(columns + 5 * height + index, mask, -INF, cache_modifier=".cg"),
            tl.load(columns + 6 * height + index, mask, 0, cache_modifier=".cg"),
            tl.load(columns + 7 * height + index, mask, 0, cache_modifier=".cg"),
        )
    else:
        span, skipped, zero_below = source
        address, code, count, size0, stride0, _size1, _stride1, _stride2 = span
        if size0 == count:
            offsets = tl.where(index + skipped < count, index + skipped, index + skipped - count) * stride0
        else:
            offsets = _offsets_with_gaps(span, index, False)
        values = widened(address, code, offsets, mask)
        sizes = tl.abs(values)
        is_finite = mask & (sizes < INF)
        row = (
            mask.to(tl.float64),
            (values != values).to(tl.float64),
            (sizes == INF).to(tl.float64),
            (mask & ((sizes < zero_below) | (sizes == 0))).to(tl.float64),
            tl.where(is_finite, values, INF),
            tl.where(is_finite, values, -INF),
            tl.where(is_finite, values, 0),
            tl.zeros((LANES,), tl.float64),
        )
    return row


@triton.jit
def _offsets_with_gaps(span: tl.tuple, index: tl.tensor, are_vectors: tl.constexpr) -> tl.tensor:
    _address, _code, _count, size0, stride0, size1, stride1, stride2 = span
    if are_vectors:  # a division of 64 bits takes too many registers
        index, size0, size1 = index.to(tl.uint32), size0.to(tl.uint32), size1.to(tl.uint32)
    outer = index // size0
    offsets = index % size0 * stride0.to(tl.int64) + outer % size1 * stride1.to(tl.int64)
    offsets += outer // size1 * stride2.to(tl.int64)
    if are_vectors:
        # Here, as Triton 3.7 loses a hint on a call's result. With them, only a load's first offset is worked out.
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, VECTOR]), [1, VECTOR])
    return offsets


@triton.jit
def _load_rows(source: tl.tuple, index: tl.tensor, dtype: tl.constexpr, has_gaps: tl.constexpr) -> tl.tensor:
    """The source is `(address, first element, span)`. The address is the span's with gaps, else the element's."""
    address, first, span = source
    # Not through `pointer`: the hint would be lost when the call is inlined, and with it the 16-byte loads.
    start = tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)
    offsets = _offsets_with_gaps(span, first + index, True) if has_gaps else index
    return _as_float32(tl.load(start + offsets))


@triton.jit
def _sum_tiles(
    source: tl.tuple, tiles: tl.tensor, zero_below: tl.tensor, peak: tl.tensor, centre: tl.tensor,
    dtype: tl.constexpr, has_gaps: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums are of `x * unit - pivot`, so that float32 is enough. With no `peak`, both come from the first row."""
    columns = tl.arange(0, WIDTH)[None, :]
    opening = _load_rows(source, columns, dtype, has_gaps)
    exponent = tl.where(peak > 0, peak, tl.max(tl.abs(opening))).to(tl.int32, bitcast=True) >> 23
    exponent = tl.where(exponent == 0, 127, tl.minimum(tl.maximum(exponent, 27), 227))
    unit = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    pivot = tl.where(peak > 0, centre * unit, tl.sum(opening * unit) * (1 / WIDTH))

    # The least float32 that is not below the threshold.
    nearest = zero_below.to(tl.float32)
    bits = nearest.to(tl.int32, bitcast=True) + (nearest.to(tl.float64) < zero_below).to(tl.int32)
    threshold = tl.maximum(bits, 1).to(tl.float32, bitcast=True)

    grid = tl.arange(0, HEIGHT)[:, None] * WIDTH + columns
    totals = tl.zeros((WIDTH,), tl.float32)
    squares, zeros, lows, highs = totals, totals, totals + INF, totals - INF
    tile = tl.zeros((), tl.int32)
    while tile < tiles:
        values = _load_rows(source, tile * TILE + grid, dtype, has_gaps)
        offsets = values * unit - pivot
        totals += tl.sum(offsets, 0)
        squares += tl.sum(offsets * offsets, 0)
        zeros += tl.sum(tl.where(tl.abs(values) < threshold, 1.0, 0.0), 0)
        lows, highs = tl.minimum(lows, tl.min(values, 0)), tl.maximum(highs, tl.max(values, 0))
        tile += 1
    return tl.sum(zeros), tl.min(lows), tl.max(highs), pivot, unit, tl.sum(totals), tl.sum(squares)


@triton.jit
def _as_float32(values: tl.tensor) -> tl.tensor:
    """bfloat16 is read as int16: it is the upper half of a float32, also on a GPU that has no such type."""
    if values.dtype == tl.int16:
        wide = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide
