/* A Python list of tensors as spans. The caller keeps the tensors alive. */
#ifndef TRAINERMON_BATCH_H
#define TRAINERMON_BATCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "moments.h"

typedef struct {
    size_t count;
    Span *spans;
    int64_t *offsets; /* of each span among all elements; the last is their total */
    PyObject *others; /* the positions of the items that have no span */
} Batch;

enum { DL_CPU = 1, DL_CUDA = 2 };

/* A tensor without gaps, or all 0. The upper half of `device` is DLPack's type, and the lower its index. */
typedef struct {
    int64_t device, address, dtype, count, whole;
} Location;

PyObject *describe_with(PyObject *self, PyObject *args);
PyObject *locate(PyObject *self, PyObject *list);

/* With a `sample_limit` above 0, each span is that of the tensor's sample. On success, free the batch. */
int read_batch(PyObject *list, int64_t sample_limit, Batch *batch);
/* 1 if the tensor has a span, 0 if not, and -1 on failure. `dims` needs room for MAX_DIMS. */
int read_span(PyObject *tensor, Span *span, Dim *dims);
/* Returns the same. */
int read_location(PyObject *tensor, Location *location);
void free_batch(Batch *batch);

#endif
