/* The one-pass CPU kernel: strided memory in, one mergeable row of moments out. */
#ifndef TRAINERMON_MOMENTS_H
#define TRAINERMON_MOMENTS_H

#include <stddef.h>
#include <stdint.h>

/* The order is that of DTYPE_CODES in native.py. */
typedef enum {
    FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8, UINT8, DTYPE_COUNT
} Dtype;

enum {
    MAX_DIMS = 64, /* torch's own limit for reductions */
    BLOCK = 4096,  /* elements widened to double at a time, on the stack */
    LONG_BLOCK = 4 * BLOCK, /* elements summed in place at a time: a second look at them stays in the L2 cache */
    PARALLEL_ELEMENTS = 65536, /* below this, waking the other threads costs more than it saves */
};

/* The order is that of COLUMNS in stats/moments.py. The last four cover finite values only. */
typedef struct {
    double count, nans, infs, zeros, min, max, mean, std;
} Row;

typedef struct {
    int64_t size, stride; /* the stride is in elements */
} Dim;

/* A tensor's memory, innermost dimension first. Every element stands for `repeats` equal ones. */
typedef struct {
    const char *data;
    Dtype dtype;
    int ndim;
    Dim *dims, only_dim; /* most spans need no more room than only_dim */
    int64_t count;
    double repeats;
} Span;

/* Sums are taken over x * scale - shift, which keeps squares in range and avoids cancellation. */
typedef struct {
    double scale, shift;
} Pivot;

typedef struct {
    double min, max, sum, squares, zeros;
} Sums;

/* Sums `count` adjacent elements; `count` is a multiple of the instruction set's `granule`. */
typedef Sums (*BlockSummer)(const char *data, size_t count, Pivot pivot, double zero_below);

/* The sum of `count` words of `width` bytes, which are `step` bytes apart, each times its weight. */
typedef uint64_t (*Weigher)(const char *data, size_t width, int64_t step, const uint32_t *weights, int64_t count);

typedef struct {
    const char *name;
    int (*is_supported)(void);
    size_t granule;
    BlockSummer summers[FLOAT64 + 1];
    Weigher weigh;
} InstructionSet;

extern const InstructionSet PORTABLE;
#if defined(__x86_64__)
extern const InstructionSet AVX2, AVX512;
#endif

/* blocks.c */
extern int reads_in_streams;
extern const Row EMPTY_ROW;
extern const size_t ITEM_BYTES[DTYPE_COUNT];
void merge_rows(Row *into, const Row *other);
void widen(const char *data, Dtype dtype, int64_t stride, size_t count, double *out);
Pivot first_pivot(const char *data, Dtype dtype);
void add_block(Row *row, Pivot *pivot, const InstructionSet *isa, const char *data, Dtype dtype,
               size_t count, double zero_below);

/* spans.c */
typedef struct {
    const InstructionSet *isa;
    double zero_below;
    int threads;
} Settings;

void simplify_span(Span *span);
int narrow_to_sample(Span *span, int64_t limit);
int measure_spans(const Span *spans, size_t count, Settings settings, Row *rows);
void copy_spans(const Span *spans, const int64_t *offsets, size_t count, int threads, double *out);
void measure_changes(const Span *spans, const int64_t *offsets, size_t count, const double *before,
                     Settings settings, Row *rows);

/* checksum.c. Unlike a span's, the dimensions are in the order of the indices. They need room for one more. */
void prepare_checksums(void);
uint64_t checksum_of(const char *data, size_t width, Dim *dims, int ndim, Settings settings);
/* Returns 0 unless each span is float32 that fills its memory. */
int sum_spans(const Span *spans, const int64_t *offsets, size_t count, int threads, uint32_t *sums);

/* threads.c */
typedef void (*RangeWorker)(void *context, size_t first, size_t end);
int find_thread_pool(void);
void share_out(RangeWorker worker, void *context, const int64_t *offsets, size_t count, int threads);

#endif
