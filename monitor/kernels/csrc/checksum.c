/* Walks a strided tensor in the order of its indices, for the checksum. */
#include "moments.h"

enum { PIECES = 64 };

typedef struct {
    const char *data;
    size_t width;
    const Dim *dims;
    int ndim;
    RunHasher hash_run;
    int64_t offsets[PIECES + 1];
    uint64_t sums[PIECES];
} Job;

static void hash_pieces(void *context, size_t first_piece, size_t end_piece)
{
    Job *job = context;
    const Dim inner = job->dims[0];
    const int64_t end = job->offsets[end_piece];
    for (int64_t at = job->offsets[first_piece]; at < end;) {
        int64_t offset = 0, rest = at;
        for (int i = 0; i < job->ndim; i++) {
            offset += rest % job->dims[i].size * job->dims[i].stride;
            rest /= job->dims[i].size;
        }
        const int64_t left = inner.size - at % inner.size, count = left < end - at ? left : end - at;
        job->sums[first_piece] +=
            job->hash_run(job->data + offset * (int64_t)job->width, job->width, inner.stride, at, count);
        at += count;
    }
}

uint64_t checksum_of(const char *data, size_t width, Dim *dims, int ndim, Settings settings)
{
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

    Job job = {.data = data, .width = width, .dims = dims, .ndim = kept, .hash_run = settings.isa->hash_run};
    for (int piece = 0; piece <= PIECES; piece++)
        job.offsets[piece] = piece < PIECES ? elements / PIECES * piece : elements;
    share_out(hash_pieces, &job, job.offsets, PIECES, settings.threads);
    uint64_t sum = 0;
    for (int piece = 0; piece < PIECES; piece++)
        sum += job.sums[piece];
    return sum;
}
