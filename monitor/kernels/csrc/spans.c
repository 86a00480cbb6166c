/* Walks strided tensors block by block, in chunks that threads can share. */
#include <math.h>
#include <stdlib.h>

#include "moments.h"

enum {
    /* Chunks do not depend on the number of threads, so neither do the bits of the result. */
    CHUNK = 8 * BLOCK,
    SHORTEST_RUN = 256, /* adjacent elements worth reading in place rather than gathering */
};

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Order does not matter to a moment, so any permutation of a dense tensor becomes one run, and an
 * expanded dimension becomes a factor. Needs room for one dimension even when there is none. */
void simplify_span(Span *span)
{
    Dim *dims = span->dims;
    int kept = 0;
    span->count = 1;
    span->repeats = 1;
    for (int i = span->ndim; i-- > 0;) {
        if (dims[i].size == 0)
            span->count = 0;
    }
    for (int i = 0; i < span->ndim && span->count; i++) {
        const Dim dim = dims[i];
        if (dim.stride == 0 || dim.size == 1) {
            span->repeats *= (double)dim.size;
            continue;
        }
        span->count *= dim.size;
        int place = kept++;
        for (; place > 0 && dims[place - 1].stride > dim.stride; place--)
            dims[place] = dims[place - 1];
        dims[place] = dim;
    }
    if (kept == 0)
        dims[kept++] = (Dim){span->count, 1};
    span->ndim = 1;
    for (int i = 1; i < kept; i++) {
        Dim *inner = &dims[span->ndim - 1];
        if (dims[i].stride == inner->size * inner->stride)
            inner->size *= dims[i].size;
        else
            dims[span->ndim++] = dims[i];
    }
}

static int64_t common_factor(int64_t a, int64_t b) { return b ? common_factor(b, a % b) : a; }

/* The grid of sample_grid in sampling.py. Returns 0 unless the elements fill their memory. */
int narrow_to_sample(Span *span, int64_t limit)
{
    const int64_t count = span->count;
    if (count == 0 || span->ndim > 1 || span->dims[0].stride != 1 || span->repeats != 1)
        return 0;
    int64_t spacing = (count - 1) / limit + 1;
    while (common_factor(count, spacing) != 1)
        spacing++;
    span->count = (count - 1) / spacing + 1;
    span->dims[0] = (Dim){span->count, spacing};
    span->repeats = (double)count / (double)span->count;
    return 1;
}

static Row repeated(Row row, double repeats)
{
    row.count = rint(row.count * repeats);
    row.nans = rint(row.nans * repeats);
    row.infs = rint(row.infs * repeats);
    row.zeros = rint(row.zeros * repeats);
    return row;
}

/* Where element `index` lies, and how many follow it, itself included, in the innermost dimension. */
static const char *locate(const Span *span, int64_t index, int64_t *run)
{
    int64_t offset = 0;
    if (span->ndim == 1) {
        *run = span->count - index;
        offset = index * span->dims[0].stride;
    } else {
        *run = span->dims[0].size - index % span->dims[0].size;
        for (int i = 0; i < span->ndim; i++) {
            offset += index % span->dims[i].size * span->dims[i].stride;
            index /= span->dims[i].size;
        }
    }
    return span->data + offset * (int64_t)ITEM_BYTES[span->dtype];
}

static void gather(const Span *span, int64_t first, int64_t end, double *out)
{
    while (first < end) {
        int64_t run;
        const char *data = locate(span, first, &run);
        run = smaller(run, end - first);
        widen(data, span->dtype, span->dims[0].stride, (size_t)run, out);
        first += run;
        out += run;
    }
}

/* The moments of elements [first, end), less `before` where that is given. */
static Row measure_range(const Span *span, int64_t first, int64_t end, const double *before,
                         const Settings *settings)
{
    const int in_place = !before && span->dtype <= FLOAT64 && span->dims[0].stride == 1
                         && (span->ndim == 1 || span->dims[0].size >= SHORTEST_RUN);
    const Dtype dtype = in_place ? span->dtype : FLOAT64;
    double gathered[BLOCK];
    Row row = EMPTY_ROW;
    Pivot pivot = {1, 0};
    for (int64_t index = first, count; index < end; index += count) {
        const char *data = (const char *)gathered;
        count = smaller(in_place ? LONG_BLOCK : BLOCK, end - index);
        if (in_place) {
            int64_t run;
            data = locate(span, index, &run);
            count = smaller(count, run);
            if (index == first)
                pivot = first_pivot(data, dtype);
        } else {
            gather(span, index, index + count, gathered);
            for (int64_t i = 0; before && i < count; i++)
                gathered[i] -= before[index + i];
        }
        add_block(&row, &pivot, settings->isa, data, dtype, (size_t)count, settings->zero_below);
    }
    return row;
}

typedef struct {
    const Span *span;
    int64_t first, end;
    Row row;
} Chunk;

typedef struct {
    Chunk *chunks;
    Settings settings;
} ChunkJob;

static void measure_chunks(void *context, size_t first, size_t end)
{
    const ChunkJob *job = context;
    for (Chunk *chunk = job->chunks + first; chunk < job->chunks + end; chunk++)
        chunk->row = measure_range(chunk->span, chunk->first, chunk->end, NULL, &job->settings);
}

/* Returns -1 when out of memory. */
int measure_spans(const Span *spans, size_t count, Settings settings, Row *rows)
{
    if (count == 1 && spans->count <= CHUNK) {
        rows[0] = repeated(measure_range(spans, 0, spans->count, NULL, &settings), spans->repeats);
        return 0;
    }
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += (size_t)((spans[i].count + CHUNK - 1) / CHUNK);
    Chunk *chunks = malloc(total * sizeof(Chunk) + (total + 1) * sizeof(int64_t));
    if (!chunks)
        return -1;
    int64_t *offsets = (int64_t *)(chunks + total);

    size_t next = 0;
    offsets[0] = 0;
    for (const Span *span = spans; span < spans + count; span++) {
        for (int64_t first = 0; first < span->count; first += CHUNK, next++) {
            chunks[next] = (Chunk){span, first, smaller(first + CHUNK, span->count), EMPTY_ROW};
            offsets[next + 1] = offsets[next] + chunks[next].end - first;
        }
    }
    ChunkJob job = {chunks, settings};
    share_out(measure_chunks, &job, offsets, total, settings.threads);

    next = 0;
    for (size_t i = 0; i < count; i++) {
        Row row = EMPTY_ROW;
        for (; next < total && chunks[next].span == &spans[i]; next++)
            merge_rows(&row, &chunks[next].row);
        rows[i] = repeated(row, spans[i].repeats);
    }
    free(chunks);
    return 0;
}

typedef struct {
    const Span *spans;
    const int64_t *offsets;
    double *copies;
    Settings settings;
    Row *rows;
} SampleJob;

static void copy_range(void *context, size_t first, size_t end)
{
    const SampleJob *job = context;
    for (size_t i = first; i < end; i++)
        gather(&job->spans[i], 0, job->spans[i].count, job->copies + job->offsets[i]);
}

void copy_spans(const Span *spans, const int64_t *offsets, size_t count, int threads, double *out)
{
    SampleJob job = {.spans = spans, .offsets = offsets, .copies = out};
    share_out(copy_range, &job, offsets, count, threads);
}

static void compare_range(void *context, size_t first, size_t end)
{
    const SampleJob *job = context;
    for (size_t i = first; i < end; i++) {
        const Span *span = &job->spans[i];
        const Row row = measure_range(span, 0, span->count, job->copies + job->offsets[i], &job->settings);
        job->rows[i] = repeated(row, span->repeats);
    }
}

/* The moments of each span's change since copy_spans wrote `before`. */
void measure_changes(const Span *spans, const int64_t *offsets, size_t count, const double *before,
                     Settings settings, Row *rows)
{
    SampleJob job = {spans, offsets, (double *)before, settings, rows};
    share_out(compare_range, &job, offsets, count, settings.threads);
}
