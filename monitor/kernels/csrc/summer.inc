/* The vector loop for one element type. Included by summers.inc, once per type.
 *
 * Takes NAME, REAL (the type to compute in), VECTOR and MASK (vectors of it and of integers of its
 * width), LOWER, HIGHER and COUNT_BELOW, ITEM (bytes per element), and LOAD(pointer, a, b), which
 * fills two vectors. Order does not matter to a moment, so LOAD may interleave them.
 */
#define LANES (WIDTH / sizeof(REAL))

TARGET static inline __attribute__((always_inline)) Sums
JOIN(NAME, _loop)(const char *data, size_t count, Pivot pivot, double zero_below, const int pivoted,
                  const size_t streams)
{
    /* Rounded up, the threshold compares in REAL exactly as it would in double. */
    REAL threshold = (REAL)zero_below;
    if (threshold < zero_below)
        threshold = (REAL)nextafterf((float)threshold, INFINITY);

    const VECTOR zero = {0};
    const VECTOR scale = zero + (REAL)pivot.scale, shift = zero + (REAL)pivot.shift;
    const MASK magnitude = ~(MASK)(-zero);
    const VECTOR small = zero + threshold;
    VECTOR low = zero + (REAL)INFINITY, high = -low, sum = zero, squares = zero;
    MASK zeros = {0};

    const size_t bytes = count * ITEM, length = bytes / streams;
    /* Short inner runs bound the rounding error, which grows with the length of a chain of sums. */
    const size_t step = 2 * LANES * ITEM, run = 32 / streams * step, ahead = PREFETCH_AHEAD / streams;
    for (size_t start = 0; start < length; start += run) {
        const size_t end = length - start > run ? start + run : length;
        /* Near its end, a stream looks ahead to its place in the next block. */
        const size_t wanted = start + ahead < length ? ahead : ahead + bytes - length;
        VECTOR sum_a = zero, sum_b = zero, squares_a = zero, squares_b = zero;
        for (size_t offset = start; offset < end; offset += step) {
#pragma GCC unroll 1 /* unrolled, it is no faster and takes longer to build */
            for (size_t stream = 0; stream < streams; stream++) {
                const char *const at = data + stream * length + offset;
                VECTOR a, b;
                for (size_t line = 0; line < step; line += CACHE_LINE)
                    __builtin_prefetch((const void *)((uintptr_t)at + wanted + line));
                LOAD(at, a, b);
                low = LOWER(low, LOWER(a, b));
                high = HIGHER(high, HIGHER(a, b));
                zeros = COUNT_BELOW(zeros, (MASK)a & magnitude, small);
                zeros = COUNT_BELOW(zeros, (MASK)b & magnitude, small);
                if (pivoted) {
                    a = a * scale - shift;
                    b = b * scale - shift;
                }
                sum_a += a;
                sum_b += b;
                squares_a += a * a;
                squares_b += b * b;
            }
        }
        sum += sum_a + sum_b;
        squares += squares_a + squares_b;
    }

    Sums sums = {INFINITY, -INFINITY, 0, 0, 0};
    for (size_t lane = 0; lane < LANES; lane++) {
        sums.min = low[lane] < sums.min ? low[lane] : sums.min;
        sums.max = high[lane] > sums.max ? high[lane] : sums.max;
        sums.sum += sum[lane];
        sums.squares += squares[lane];
        sums.zeros += (double)zeros[lane];
    }
    return sums;
}

TARGET static Sums NAME(const char *data, size_t count, Pivot pivot, double zero_below)
{
    const int is_plain = pivot.scale == 1 && pivot.shift == 0;
    if (count == LONG_BLOCK && reads_in_streams)
        return is_plain ? JOIN(NAME, _loop)(data, LONG_BLOCK, pivot, zero_below, 0, STREAMS)
                        : JOIN(NAME, _loop)(data, LONG_BLOCK, pivot, zero_below, 1, STREAMS);
    return is_plain ? JOIN(NAME, _loop)(data, count, pivot, zero_below, 0, 1)
                    : JOIN(NAME, _loop)(data, count, pivot, zero_below, 1, 1);
}

#undef LANES
#undef NAME
#undef ITEM
#undef LOAD
