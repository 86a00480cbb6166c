/* The vector loops for every floating type, in GNU C vectors. Included once per instruction set.
 *
 * Takes WIDTH (bytes per vector) and TARGET (a function attribute). An instruction set that has
 * them also gives MIN_FLOATS, MAX_FLOATS, MIN_DOUBLES, MAX_DOUBLES, LOAD_HALVES and
 * COUNT_INTS_BELOW.
 */
#include <math.h>
#include <string.h>

#include "moments.h"

/* The processor's own prefetching stops while a block's sums are folded. A prefetch never faults. */
#define CACHE_LINE 64
#define PREFETCH_AHEAD 4096
/* A Xeon prefetches within one page at a time. Reading a long block at several places in turn keeps more lines
 * in flight, and brings it a quarter more bytes from memory. These loops then get a third fewer on an EPYC, so
 * `reads_in_streams` is set for Intel's processors only. */
#define STREAMS 8

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef double Doubles __attribute__((vector_size(WIDTH)));
typedef int32_t Ints __attribute__((vector_size(WIDTH)));
typedef uint32_t Words __attribute__((vector_size(WIDTH)));
typedef int64_t Longs __attribute__((vector_size(WIDTH)));

#define LOAD_TWO(data, a, b) (memcpy(&a, data, WIDTH), memcpy(&b, data + WIDTH, WIDTH))
#define LOAD_BFLOATS(data, a, b)              \
    do {                                      \
        Words pairs;                          \
        memcpy(&pairs, data, WIDTH);          \
        a = (Floats)(pairs << 16);            \
        b = (Floats)(pairs & 0xffff0000u);    \
    } while (0)

#ifndef MIN_FLOATS
#define SELECT(Mask, take_a, a, b) (((Mask)(take_a) & (Mask)(a)) | (~(Mask)(take_a) & (Mask)(b)))
#define MIN_FLOATS(a, b) ((Floats)SELECT(Ints, (a) < (b), a, b))
#define MAX_FLOATS(a, b) ((Floats)SELECT(Ints, (a) > (b), a, b))
#define MIN_DOUBLES(a, b) ((Doubles)SELECT(Longs, (a) < (b), a, b))
#define MAX_DOUBLES(a, b) ((Doubles)SELECT(Longs, (a) > (b), a, b))

/* Widens the low half of each word, without ever making a subnormal float: those are slow, and
 * read as zero after torch.set_flush_denormal(True). */
TARGET static inline Floats widen_halves(Words halves)
{
    const Words exponent = halves & 0x7c00u;
    const Words subnormal = (Words)(exponent == 0), special = (Words)(exponent == 0x7c00u);
    const Words rebased = ((halves & 0x7fffu) << 13) + (112u << 23) + (special & (112u << 23));
    const Floats tiny = (Floats)(rebased + (1u << 23)) - 0x1p-14f;
    return (Floats)(SELECT(Words, subnormal, tiny, rebased) | (halves & 0x8000u) << 16);
}

#define LOAD_HALVES(data, a, b)        \
    do {                               \
        Words pairs;                   \
        memcpy(&pairs, data, WIDTH);   \
        a = widen_halves(pairs);       \
        b = widen_halves(pairs >> 16); \
    } while (0)
#endif

#ifndef COUNT_INTS_BELOW
#define COUNT_INTS_BELOW(counts, ints, limit) ((counts) - ((ints) < (limit)))
#endif

#define REAL float
#define VECTOR Floats
#define MASK Ints
#define LOWER MIN_FLOATS
#define HIGHER MAX_FLOATS
/* Magnitudes order as their bits do, and integer compares leave the multiply units free. */
#define COUNT_BELOW(counts, bits, limit) COUNT_INTS_BELOW(counts, bits, (Ints)(limit))

#define NAME sum_float32
#define ITEM 4
#define LOAD LOAD_TWO
#include "summer.inc"

#define NAME sum_bfloat16
#define ITEM 2
#define LOAD LOAD_BFLOATS
#include "summer.inc"

#define NAME sum_float16
#define ITEM 2
#define LOAD LOAD_HALVES
#include "summer.inc"

#undef REAL
#undef VECTOR
#undef MASK
#undef LOWER
#undef HIGHER
#undef COUNT_BELOW
#define REAL double
#define VECTOR Doubles
#define MASK Longs
#define LOWER MIN_DOUBLES
#define HIGHER MAX_DOUBLES
#define COUNT_BELOW(counts, bits, limit) ((counts) - (Longs)((Doubles)(bits) < (limit)))

#define NAME sum_float64
#define ITEM 8
#define LOAD LOAD_TWO
#include "summer.inc"

#include "hasher.inc"

#define INSTRUCTION_SET(name, is_supported) \
    {name, is_supported, 2 * WIDTH / sizeof(float), {sum_float32, sum_bfloat16, sum_float16, sum_float64}, weigh}
