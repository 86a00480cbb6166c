/* Two checksums. That of kernels/checksum.py walks a strided tensor in the order of its indices. That of
 * kernels/reference.py is a plain sum of words, for comparing replicas at every step. */
#include <string.h>

#include "moments.h"

enum { PIECES = 64, GROUP = 1024 };

static uint32_t weights_in_group[GROUP];

static uint32_t hash_of(uint32_t number)
{
    uint32_t mixed = number * 0x9E3779B1u;
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6Du;
    return (mixed ^ mixed >> 13) | 1;
}

void prepare_checksums(void)
{
    for (uint32_t place = 0; place < GROUP; place++)
        weights_in_group[place] = hash_of(1 + place);
}

typedef struct {
    const char *data;
    size_t width;
    const Dim *dims;
    int ndim;
    Weigher weigh;
    int64_t offsets[PIECES + 1];
    uint64_t sums[PIECES];
} Job;

static void hash_pieces(void *context, size_t first_piece, size_t end_piece)
{
    Job *job = context;
    const Dim inner = job->dims[0];
    const int64_t end = job->offsets[end_piece], width = (int64_t)job->width;
    uint64_t sum = 0;
    for (int64_t at = job->offsets[first_piece]; at < end;) {
        int64_t offset = 0, rest = at;
        for (int i = 0; i < job->ndim; i++) {
            offset += rest % job->dims[i].size * job->dims[i].stride;
            rest /= job->dims[i].size;
        }
        const int64_t row_end = at + inner.size - at % inner.size, stop = row_end < end ? row_end : end;
        while (at < stop) {
            const int64_t place = at % GROUP, count = stop - at < GROUP - place ? stop - at : GROUP - place;
            const uint32_t *weights = weights_in_group + place;
            sum += hash_of((uint32_t)(1 + GROUP + at / GROUP)) *
                   job->weigh(job->data + offset * width, job->width, inner.stride * width, weights, count);
            offset += count * inner.stride;
            at += count;
        }
    }
    if (first_piece < end_piece)
        job->sums[first_piece] = sum;
}

uint64_t checksum_of(const char *data, size_t width, Dim *dims, int ndim, Settings settings)
{
    if (width == 8) {
        for (int i = ndim++; i > 0; i--)
            dims[i] = (Dim){dims[i - 1].size, 2 * dims[i - 1].stride};
        dims[0] = (Dim){2, 1};
        width = 4;
    }
    int kept = 0;
    int64_t elements = 1;
    for (int i = 0; i < ndim; i++) {
        elements *= dims[i].size;
        if (kept && dims[kept - 1].size * dims[kept - 1].stride == dims[i].stride)
            dims[kept - 1].size *= dims[i].size;
        else if (dims[i].size != 1)
            dims[kept++] = dims[i];
    }
    if (!kept)
        dims[kept++] = (Dim){1, 1};

    Job job = {.data = data, .width = width, .dims = dims, .ndim = kept, .weigh = settings.isa->weigh};
    for (int piece = 0; piece <= PIECES; piece++)
        job.offsets[piece] = piece < PIECES ? elements / PIECES * piece : elements;
    share_out(hash_pieces, &job, job.offsets, PIECES, settings.threads);
    uint64_t sum = 0;
    for (int piece = 0; piece < PIECES; piece++)
        sum += job.sums[piece];
    return sum;
}

/* In several streams, for the reason given in summers.inc. */
static uint32_t sum_of_words(const char *data, int64_t count)
{
    typedef uint32_t Words __attribute__((vector_size(16)));
    enum { STREAMS = 8, LINE = 64, AHEAD = 512 };
    const int64_t length = 4 * count / (STREAMS * LINE) * LINE;
    Words lanes = {0}, words;
    for (int64_t offset = 0; offset < length; offset += LINE) {
        for (int stream = 0; stream < STREAMS; stream++) {
            const char *const line = data + stream * length + offset;
            __builtin_prefetch((const void *)((uintptr_t)line + AHEAD));
            for (const char *at = line; at < line + LINE; at += sizeof words) {
                memcpy(&words, at, sizeof words);
                lanes += words;
            }
        }
    }
    uint32_t sum = lanes[0] + lanes[1] + lanes[2] + lanes[3], word;
    for (int64_t offset = STREAMS * length; offset < 4 * count; offset += 4) {
        memcpy(&word, data + offset, 4);
        sum += word;
    }
    return sum;
}

typedef struct {
    const Span *spans;
    uint32_t *sums;
} SumJob;

static void sum_range(void *context, size_t first, size_t end)
{
    const SumJob *job = context;
    for (size_t i = first; i < end; i++)
        job->sums[i] = sum_of_words(job->spans[i].data, job->spans[i].count);
}

int sum_spans(const Span *spans, const int64_t *offsets, size_t count, int threads, uint32_t *sums)
{
    for (const Span *span = spans; span < spans + count; span++) {
        if (span->dtype != FLOAT32 || span->ndim > 1 || span->dims[0].stride != 1 || span->repeats != 1)
            return 0;
    }
    SumJob job = {spans, sums};
    share_out(sum_range, &job, offsets, count, threads);
    return 1;
}
