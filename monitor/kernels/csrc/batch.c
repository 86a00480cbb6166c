/* Finds each tensor's address, dtype, sizes and strides, with no use of torch's ABI.
 *
 * DLPack's exchange table gives them in one C call. Where torch has none, a Python function gives
 * them as a span: the tuple (address, dtype code, sizes, strides).
 */
#include "batch.h"

#include <stdlib.h>
#include <string.h>

/* The parts of dlpack.h, major version 1, that are used here. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *older_table, *unused[3];
    int (*view_of)(void *tensor, DLTensor *view);
} DLExchange;

enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };
enum { FAILED = -1, NO_SPAN, FOUND };

static PyObject *span_of, *tensor_type, *parameter_type, *is_neg, *storage_offset;
static int (*view_of)(void *, DLTensor *);

PyObject *describe_with(PyObject *self, PyObject *args)
{
    PyObject *function, *tensor, *parameter, *capsule;
    if (!PyArg_ParseTuple(args, "OOOO", &function, &tensor, &parameter, &capsule))
        return NULL;
    view_of = NULL;
    span_of = Py_NewRef(function);
    tensor_type = Py_NewRef(tensor);
    parameter_type = Py_NewRef(parameter);
    if (!(is_neg = PyObject_GetAttrString(tensor, "is_neg"))
        || !(storage_offset = PyObject_GetAttrString(tensor, "storage_offset")))
        return NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const DLExchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        view_of = table->major == 1 ? table->view_of : NULL;
    }
    return PyBool_FromLong(view_of != NULL);
}

static int read_tuple(PyObject *item, Span *span)
{
    const Py_ssize_t ndim = PyTuple_Size(item) == 4 ? PyTuple_Size(PyTuple_GetItem(item, 2)) : -1;
    int is_valid = ndim >= 0 && ndim <= MAX_DIMS && PyTuple_Size(PyTuple_GetItem(item, 3)) == ndim;
    if (is_valid) {
        const long dtype = PyLong_AsLong(PyTuple_GetItem(item, 1));
        span->data = PyLong_AsVoidPtr(PyTuple_GetItem(item, 0));
        span->dtype = (Dtype)dtype;
        span->ndim = (int)ndim;
        is_valid = span->data && dtype >= 0 && dtype < DTYPE_COUNT;
    }
    for (int i = 0; is_valid && i < ndim; i++) {
        span->dims[i].size = PyLong_AsLongLong(PyTuple_GetItem(PyTuple_GetItem(item, 2), i));
        span->dims[i].stride = PyLong_AsLongLong(PyTuple_GetItem(PyTuple_GetItem(item, 3), i));
        is_valid = span->dims[i].size >= 0 && span->dims[i].stride >= 0;
    }
    if (is_valid && !PyErr_Occurred())
        return FOUND;
    PyErr_SetString(PyExc_ValueError, "a span is (address, dtype, sizes, strides), in at most 64 dimensions");
    return FAILED;
}

static Dtype dtype_of(const DLTensor *view)
{
    switch (view->lanes == 1 ? view->code << 8 | view->bits : 0) {
    case DL_FLOAT << 8 | 32: return FLOAT32;
    case DL_BFLOAT << 8 | 16: return BFLOAT16;
    case DL_FLOAT << 8 | 16: return FLOAT16;
    case DL_FLOAT << 8 | 64: return FLOAT64;
    case DL_INT << 8 | 64: return INT64;
    case DL_INT << 8 | 32: return INT32;
    case DL_INT << 8 | 16: return INT16;
    case DL_INT << 8 | 8: return INT8;
    case DL_UINT << 8 | 8:
    case DL_BOOL << 8 | 8: return UINT8;
    default: return DTYPE_COUNT;
    }
}

/* -1 on failure. */
static long long ask(PyObject *method, PyObject *tensor)
{
    PyObject *answer = PyObject_CallFunctionObjArgs(method, tensor, NULL);
    const long long number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* Turns away what span_of in native.py does, for the reasons given there. Without `device`, it has to be the CPU. */
static int read_view(PyObject *tensor, Span *span, int64_t *device)
{
    DLTensor view;
    if ((PyObject *)Py_TYPE(tensor) != tensor_type && (PyObject *)Py_TYPE(tensor) != parameter_type)
        return NO_SPAN;
    if (view_of(tensor, &view) < 0) {
        PyErr_Clear();
        return NO_SPAN;
    }
    span->dtype = dtype_of(&view);
    span->ndim = view.ndim;
    if (device)
        *device = (int64_t)view.device_type << 32 | (uint32_t)view.device_id;
    if ((!device && view.device_type != DL_CPU) || span->dtype == DTYPE_COUNT || view.ndim > MAX_DIMS || !view.data)
        return NO_SPAN;
    span->data = (const char *)view.data + view.byte_offset;
    for (int i = 0; i < view.ndim; i++)
        span->dims[i] = (Dim){view.shape[i], view.strides[i]};
    /* No view lies 16 TiB into its storage, so most addresses need no second question. */
    const uint64_t address = (uintptr_t)span->data;
    const long long offset = address >> 44 ? 0 : ask(storage_offset, tensor);
    const long long is_negated = offset < 0 ? -1 : ask(is_neg, tensor);
    if (is_negated < 0)
        return FAILED;
    return is_negated || address <= (uint64_t)offset * ITEM_BYTES[span->dtype] ? NO_SPAN : FOUND;
}

static int read_item(PyObject *item, Span *span)
{
    if (PyTuple_Check(item) || !span_of)
        return read_tuple(item, span);
    if (view_of)
        return read_view(item, span, NULL);
    PyObject *described = PyObject_CallFunctionObjArgs(span_of, item, NULL);
    const int status = !described ? FAILED : described == Py_None ? NO_SPAN : read_tuple(described, span);
    Py_XDECREF(described);
    return status;
}

int read_span(PyObject *tensor, Span *span, Dim *dims)
{
    span->dims = dims;
    const int status = read_item(tensor, span);
    if (status == FOUND)
        simplify_span(span);
    return status;
}

int read_location(PyObject *tensor, Location *location)
{
    Dim dims[MAX_DIMS];
    Span span = {.dims = dims};
    int64_t device;
    *location = (Location){0};
    const int status = view_of ? read_view(tensor, &span, &device) : NO_SPAN;
    if (status != FOUND)
        return status;
    simplify_span(&span);
    if (span.ndim > 1 || dims[0].stride != 1)
        return NO_SPAN;
    *location = (Location){device, (intptr_t)span.data, span.dtype, span.count, span.count * span.repeats};
    return FOUND;
}

PyObject *locate(PyObject *self, PyObject *list)
{
    const Py_ssize_t count = PyList_Size(list);
    PyObject *result = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Location));
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *tensor = PyList_GetItem(list, i);
        if (!tensor || read_location(tensor, (Location *)PyBytes_AsString(result) + i) == FAILED)
            Py_CLEAR(result);
    }
    return result;
}

static int add_item(Batch *batch, PyObject *item, Py_ssize_t position, int64_t sample_limit)
{
    Dim dims[MAX_DIMS];
    Span *span = &batch->spans[batch->count];
    const int status = read_span(item, span, dims);
    if (status == FAILED)
        return -1;
    if (status == NO_SPAN || (sample_limit > 0 && !narrow_to_sample(span, sample_limit))) {
        PyObject *number = PyLong_FromSsize_t(position);
        const int appended = number ? PyList_Append(batch->others, number) : -1;
        Py_XDECREF(number);
        return appended;
    }
    span->dims = span->ndim == 1 ? &span->only_dim : malloc((size_t)span->ndim * sizeof(Dim));
    if (!span->dims) {
        PyErr_NoMemory();
        return -1;
    }
    memcpy(span->dims, dims, (size_t)span->ndim * sizeof(Dim));
    batch->offsets[batch->count + 1] = batch->offsets[batch->count] + span->count;
    batch->count++;
    return 0;
}

int read_batch(PyObject *list, int64_t sample_limit, Batch *batch)
{
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0 || !(batch->others = PyList_New(0)))
        return -1;
    batch->count = 0;
    batch->spans = malloc((size_t)count * sizeof(Span) + (size_t)(count + 1) * sizeof(int64_t));
    if (!batch->spans) {
        free_batch(batch);
        PyErr_NoMemory();
        return -1;
    }
    batch->offsets = (int64_t *)(batch->spans + count);
    batch->offsets[0] = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!item || add_item(batch, item, i, sample_limit) < 0) {
            free_batch(batch);
            return -1;
        }
    }
    return 0;
}

void free_batch(Batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->spans[i].ndim > 1)
            free(batch->spans[i].dims);
    }
    free(batch->spans);
    Py_DECREF(batch->others);
}
