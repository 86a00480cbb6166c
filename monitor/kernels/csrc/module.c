/* The Python face of the kernel. It sees addresses and sizes only, never a torch type.
 *
 * A span is the tuple (address, dtype code, sizes, strides). The caller keeps the memory alive.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "moments.h"

/* Handing over the GIL can cost a whole switch interval, so small jobs keep it. */
enum { GIL_FREE_ELEMENTS = 1 << 18 };

static const InstructionSet *const INSTRUCTION_SETS[] = {
#if defined(__x86_64__)
    &AVX512, &AVX2,
#endif
    &PORTABLE,
};
enum { INSTRUCTION_SET_COUNT = sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS };

static const InstructionSet *chosen = &PORTABLE;

typedef struct {
    size_t count;
    Span *spans;
    int64_t *offsets; /* of each span among all elements; the last is their total */
} Batch;

static int read_span(PyObject *item, Span *span)
{
    const long dtype = PyLong_AsLong(PyTuple_GetItem(item, 1));
    PyObject *sizes = PyTuple_GetItem(item, 2), *strides = PyTuple_GetItem(item, 3);
    span->data = PyLong_AsVoidPtr(PyTuple_GetItem(item, 0));
    span->dtype = (Dtype)dtype;
    span->ndim = (int)PyTuple_Size(sizes);
    int is_valid = dtype >= 0 && dtype < DTYPE_COUNT && PyTuple_Size(strides) == span->ndim;
    for (int i = 0; is_valid && i < span->ndim; i++) {
        span->dims[i].size = PyLong_AsLongLong(PyTuple_GetItem(sizes, i));
        span->dims[i].stride = PyLong_AsLongLong(PyTuple_GetItem(strides, i));
        is_valid = span->dims[i].size >= 0 && span->dims[i].stride >= 0;
    }
    if (PyErr_Occurred())
        return -1;
    if (is_valid)
        simplify_span(span);
    if (!is_valid || (span->count && !span->data)) {
        PyErr_SetString(PyExc_ValueError, "a span has a bad address, dtype, size or stride");
        return -1;
    }
    return 0;
}

/* On success the caller frees batch->spans. */
static int read_batch(PyObject *list, Batch *batch)
{
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return -1;
    size_t dim_count = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        const Py_ssize_t ndim = PyTuple_Size(item) == 4 ? PyTuple_Size(PyTuple_GetItem(item, 2)) : -1;
        if (ndim < 0 || ndim > MAX_DIMS) {
            PyErr_SetString(PyExc_ValueError, "a span is (address, dtype, sizes, strides), in at most 64 dimensions");
            return -1;
        }
        dim_count += (size_t)ndim + 1;
    }
    batch->count = (size_t)count;
    batch->spans = malloc(batch->count * sizeof(Span) + (batch->count + 1) * sizeof(int64_t) + dim_count * sizeof(Dim));
    if (!batch->spans) {
        PyErr_NoMemory();
        return -1;
    }
    batch->offsets = (int64_t *)(batch->spans + count);
    batch->offsets[0] = 0;
    Dim *dims = (Dim *)(batch->offsets + count + 1);
    for (Py_ssize_t i = 0; i < count; i++) {
        Span *span = &batch->spans[i];
        span->dims = dims;
        if (read_span(PyList_GetItem(list, i), span) < 0) {
            free(batch->spans);
            return -1;
        }
        dims += span->ndim;
        batch->offsets[i + 1] = batch->offsets[i] + span->count;
    }
    return 0;
}

static PyThreadState *begin_work(const Batch *batch)
{
    return batch->offsets[batch->count] >= GIL_FREE_ELEMENTS ? PyEval_SaveThread() : NULL;
}

static void end_work(PyThreadState *state)
{
    if (state)
        PyEval_RestoreThread(state);
}

static PyObject *measure(PyObject *self, PyObject *args)
{
    PyObject *list;
    double eps, divisor;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "Oddi", &list, &eps, &divisor, &threads) || read_batch(list, &batch) < 0)
        return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.count * sizeof(Row)));
    if (result) {
        Row *rows = (Row *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(&batch);
        const int status = measure_spans(batch.spans, batch.count, (Settings){chosen, eps * divisor, threads}, rows);
        end_work(state);
        for (Row *row = rows; status == 0 && divisor != 1 && row < rows + batch.count; row++) {
            row->min /= divisor;
            row->max /= divisor;
            row->mean /= divisor;
            row->std /= divisor;
        }
        if (status < 0) {
            Py_DECREF(result);
            result = PyErr_NoMemory();
        }
    }
    free(batch.spans);
    return result;
}

static PyObject *copy(PyObject *self, PyObject *args)
{
    PyObject *list;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "Oi", &list, &threads) || read_batch(list, &batch) < 0)
        return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.offsets[batch.count] * sizeof(double)));
    if (result) {
        double *out = (double *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(&batch);
        copy_spans(batch.spans, batch.offsets, batch.count, threads, out);
        end_work(state);
    }
    free(batch.spans);
    return result;
}

static PyObject *measure_change(PyObject *self, PyObject *args)
{
    PyObject *list, *before, *result = NULL;
    double eps;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "OSdi", &list, &before, &eps, &threads) || read_batch(list, &batch) < 0)
        return NULL;
    if ((size_t)PyBytes_Size(before) != batch.offsets[batch.count] * sizeof(double))
        PyErr_SetString(PyExc_ValueError, "the copy was taken from spans of other sizes");
    else
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.count * sizeof(Row)));
    if (result) {
        const double *copies = (const double *)PyBytes_AsString(before);
        Row *rows = (Row *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(&batch);
        measure_changes(batch.spans, batch.offsets, batch.count, copies, (Settings){chosen, eps, threads}, rows);
        end_work(state);
    }
    free(batch.spans);
    return result;
}

static PyObject *instruction_sets(PyObject *self, PyObject *unused)
{
    PyObject *names = PyList_New(0);
    for (int i = 0; names && i < INSTRUCTION_SET_COUNT; i++) {
        if (!INSTRUCTION_SETS[i]->is_supported())
            continue;
        PyObject *name = PyUnicode_FromString(INSTRUCTION_SETS[i]->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *instruction_set(PyObject *self, PyObject *unused)
{
    return PyUnicode_FromString(chosen->name);
}

static PyObject *use_instruction_set(PyObject *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    for (int i = 0; i < INSTRUCTION_SET_COUNT; i++) {
        if (strcmp(INSTRUCTION_SETS[i]->name, name) == 0 && INSTRUCTION_SETS[i]->is_supported()) {
            chosen = INSTRUCTION_SETS[i];
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no instruction set named %s", name);
}

static PyObject *join_thread_pool(PyObject *self, PyObject *unused)
{
    return PyBool_FromLong(find_thread_pool());
}

static PyMethodDef METHODS[] = {
    {"measure", measure, METH_VARARGS, "measure(spans, eps, divisor, threads): a row for each span / divisor."},
    {"copy", copy, METH_VARARGS, "copy(spans, threads): the spans' elements as doubles."},
    {"measure_change", measure_change, METH_VARARGS,
     "measure_change(spans, copy, eps, threads): a row for each span's change since the copy."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this processor has, best first."},
    {"instruction_set", instruction_set, METH_NOARGS, "The one in use."},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, "Switch to another, for tests and benchmarks."},
    {"join_thread_pool", join_thread_pool, METH_NOARGS, "Use the process's OpenMP threads; false if it has none."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_moments", .m_size = -1, .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__moments(void)
{
    for (int i = INSTRUCTION_SET_COUNT; i-- > 0;) {
        if (INSTRUCTION_SETS[i]->is_supported())
            chosen = INSTRUCTION_SETS[i];
    }
    return PyModule_Create(&MODULE);
}
