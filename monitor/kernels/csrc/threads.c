/* Runs work on the OpenMP threads that torch already has.
 *
 * Threads of our own would fight torch's, which spin for a while after each operation. Linking
 * OpenMP could load a second runtime beside torch's. So the entry point is looked up in the running
 * process: GNU's, LLVM's and Intel's runtimes all export GOMP_parallel.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "moments.h"

static void (*run_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*thread_number)(void), (*team_size)(void);

int find_thread_pool(void)
{
    *(void **)&thread_number = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    *(void **)&team_size = dlsym(RTLD_DEFAULT, "omp_get_num_threads");
    if (thread_number && team_size)
        *(void **)&run_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return run_parallel != NULL;
}

typedef struct {
    RangeWorker worker;
    void *context;
    const int64_t *offsets;
    size_t count;
} Job;

/* The first item that starts at or after this thread's share of all the elements. */
static size_t share_start(const Job *job, int thread, int threads)
{
    if (thread == threads)
        return job->count;
    const int64_t start = job->offsets[job->count] / threads * thread;
    size_t low = 0, high = job->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (job->offsets[middle] < start)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Equal adjacent shares, as torch makes them, so a thread reads what it has just written. */
static void run_share(void *argument)
{
    const Job *job = argument;
    const int thread = thread_number(), threads = team_size();
    job->worker(job->context, share_start(job, thread, threads), share_start(job, thread + 1, threads));
}

/* Item i covers the elements from offsets[i] to offsets[i + 1]. */
void share_out(RangeWorker worker, void *context, const int64_t *offsets, size_t count, int threads)
{
    if (!run_parallel || threads < 2 || count < 2 || offsets[count] < PARALLEL_ELEMENTS) {
        worker(context, 0, count);
        return;
    }
    /* Always the whole team: GNU's runtime ends the threads that a smaller one leaves out. */
    Job job = {worker, context, offsets, count};
    run_parallel(run_share, &job, (unsigned)threads, 0);
}
