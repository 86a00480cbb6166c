/* Turns the fast sums of a block into moments that can be trusted, and merges them.
 *
 * Float sums fail in three ways: NaN or Inf, squares out of range, and a mean far larger than the
 * spread. Each shows in the sums themselves, so a block is summed fast first and read again, from
 * the cache, only when it has to be.
 */
#include <math.h>
#include <string.h>

#include "moments.h"

int reads_in_streams;
const Row EMPTY_ROW = {0, 0, 0, 0, INFINITY, -INFINITY, 0, 0};
const size_t ITEM_BYTES[DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 2, 1, 1};

static inline double larger_magnitude(double a, double b)
{
    return fabs(a) > fabs(b) ? fabs(a) : fabs(b);
}

/* The power of two that brings `magnitude` near 1, kept within what `dtype` computes in. */
static double unit_scale(double magnitude, Dtype dtype)
{
    const int limit = dtype == FLOAT64 ? 1020 : 124;
    int exponent;
    frexp(magnitude, &exponent);
    return ldexp(1, exponent > limit ? -limit : exponent < -limit ? limit : -exponent);
}

void merge_rows(Row *into, const Row *other)
{
    const double ours = into->count - into->nans - into->infs;
    const double theirs = other->count - other->nans - other->infs;
    into->count += other->count;
    into->nans += other->nans;
    into->infs += other->infs;
    into->zeros += other->zeros;
    if (theirs == 0)
        return;
    into->min = other->min < into->min ? other->min : into->min;
    into->max = other->max > into->max ? other->max : into->max;
    if (ours == 0) {
        into->mean = other->mean;
        into->std = other->std;
        return;
    }
    const double magnitude = larger_magnitude(into->min, into->max);
    const double scale = magnitude > 1e-100 && magnitude < 1e100 ? 1 : unit_scale(magnitude, FLOAT64);
    const double total = ours + theirs, our_share = ours / total, their_share = theirs / total;
    const double gap = other->mean * scale - into->mean * scale;
    const double our_std = into->std * scale, their_std = other->std * scale;
    into->mean = (into->mean * scale + gap * their_share) / scale;
    into->std = sqrt(our_share * our_std * our_std + their_share * their_std * their_std
                     + our_share * their_share * gap * gap) / scale;
}

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline double widen_half(uint16_t half)
{
    const uint32_t exponent = half & 0x7c00u, bits = (uint32_t)(half & 0x7fffu) << 13;
    const double magnitude = exponent == 0        ? (half & 0x3ffu) * 0x1p-24
                             : exponent == 0x7c00 ? float_from_bits(bits + (224u << 23))
                                                  : float_from_bits(bits + (112u << 23));
    return half & 0x8000u ? -magnitude : magnitude;
}

/* memcpy, because torch.frombuffer makes tensors whose elements are not aligned. */
#define WIDEN_EACH(Type, expression)                                           \
    for (size_t i = 0; i < count; i++) {                                       \
        Type item;                                                             \
        memcpy(&item, data + (int64_t)i * stride * sizeof item, sizeof item);  \
        out[i] = (double)(expression);                                         \
    }                                                                          \
    break

static inline __attribute__((always_inline)) void widen_spaced(const char *data, Dtype dtype, int64_t stride,
                                                               size_t count, double *out)
{
    switch (dtype) {
    case FLOAT32: WIDEN_EACH(float, item);
    case BFLOAT16: WIDEN_EACH(uint16_t, float_from_bits((uint32_t)item << 16));
    case FLOAT16: WIDEN_EACH(uint16_t, widen_half(item));
    case FLOAT64: WIDEN_EACH(double, item);
    case INT64: WIDEN_EACH(int64_t, item);
    case INT32: WIDEN_EACH(int32_t, item);
    case INT16: WIDEN_EACH(int16_t, item);
    case INT8: WIDEN_EACH(int8_t, item);
    default: WIDEN_EACH(uint8_t, item);
    }
}

void widen(const char *data, Dtype dtype, int64_t stride, size_t count, double *out)
{
    /* With a constant stride the compiler makes vector code. */
    if (stride == 1)
        widen_spaced(data, dtype, 1, count, out);
    else
        widen_spaced(data, dtype, stride, count, out);
}

/* The textbook two passes in double, for blocks with NaN or Inf and for the ends of tensors. */
static void add_block_slowly(Row *row, const char *data, Dtype dtype, size_t count, double zero_below)
{
    double values[BLOCK];
    widen(data, dtype, 1, count, values);
    Row block = EMPTY_ROW;
    size_t finite = 0, nans = 0, zeros = 0;
    for (size_t i = 0; i < count; i++) {
        const double value = values[i];
        values[finite] = value;
        finite += isfinite(value) != 0;
        nans += isnan(value) != 0;
        zeros += fabs(value) < zero_below;
    }
    for (size_t i = 0; i < finite; i++) {
        block.min = values[i] < block.min ? values[i] : block.min;
        block.max = values[i] > block.max ? values[i] : block.max;
    }
    block.count = (double)count;
    block.nans = (double)nans;
    block.infs = (double)(count - finite - nans);
    block.zeros = (double)zeros;
    if (finite) {
        const double scale = unit_scale(larger_magnitude(block.min, block.max), FLOAT64);
        const double origin = values[0] * scale;
        double offset = 0, squares = 0;
        for (size_t i = 0; i < finite; i++) {
            values[i] = values[i] * scale - origin;
            offset += values[i];
        }
        offset /= (double)finite;
        for (size_t i = 0; i < finite; i++)
            squares += (values[i] - offset) * (values[i] - offset);
        block.mean = (origin + offset) / scale;
        block.std = sqrt(squares / (double)finite) / scale;
    }
    merge_rows(row, &block);
}

/* Guesses the scale from one element: squares that come out subnormal are very slow on Intel. */
Pivot first_pivot(const char *data, Dtype dtype)
{
    double value;
    widen(data, dtype, 1, 1, &value);
    const int is_ordinary = value == 0 || !isfinite(value) || (fabs(value) > 0x1p-36 && fabs(value) < 0x1p36);
    return (Pivot){is_ordinary ? 1 : unit_scale(value, dtype), 0};
}

/* Returns 0 if no pivot makes the block's sums trustworthy. Leaves the pivot that worked. */
static int add_block_quickly(Row *row, Pivot *pivot, BlockSummer summer, const char *data, Dtype dtype,
                             size_t count, double zero_below)
{
    for (int attempt = 0; attempt < 4; attempt++) {
        const Sums sums = summer(data, count, *pivot, zero_below);
        if (isnan(sums.squares) || !isfinite(sums.min) || !isfinite(sums.max))
            return 0;
        Row block = {(double)count, 0, 0, sums.zeros, sums.min, sums.max, sums.min, 0};
        if (sums.min != sums.max) {
            const double reach = larger_magnitude(sums.min * pivot->scale - pivot->shift,
                                                  sums.max * pivot->scale - pivot->shift);
            if (!(reach > 0x1p-44 && reach < 0x1p44)) {
                *pivot = (Pivot){unit_scale(larger_magnitude(sums.min, sums.max), dtype), 0};
                continue;
            }
            const double offset = sums.sum / block.count, mean_square = sums.squares / block.count;
            const double variance = mean_square - offset * offset;
            if (4 * variance < mean_square) {
                const double shift = pivot->shift + offset;
                pivot->shift = dtype == FLOAT64 ? shift : (float)shift;
                continue;
            }
            block.mean = (pivot->shift + offset) / pivot->scale;
            block.std = sqrt(variance) / pivot->scale;
        }
        merge_rows(row, &block);
        return 1;
    }
    return 0;
}

/* Adds at most LONG_BLOCK adjacent floating-point elements to `row`. */
void add_block(Row *row, Pivot *pivot, const InstructionSet *isa, const char *data, Dtype dtype,
               size_t count, double zero_below)
{
    size_t done = count & ~(isa->granule - 1);
    if (done && !add_block_quickly(row, pivot, isa->summers[dtype], data, dtype, done, zero_below))
        done = 0;
    for (; done < count; done += BLOCK) {
        const size_t left = count - done;
        add_block_slowly(row, data + done * ITEM_BYTES[dtype], dtype, left < BLOCK ? left : BLOCK, zero_below);
    }
}
