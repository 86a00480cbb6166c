/* The Python face of the kernel. A function of a list gives its result, and the positions that it left out. */
#include "batch.h"
#include "launch.h"

#include <string.h>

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

static PyThreadState *begin_work(int64_t elements)
{
    return elements >= GIL_FREE_ELEMENTS ? PyEval_SaveThread() : NULL;
}

static void end_work(PyThreadState *state)
{
    if (state)
        PyEval_RestoreThread(state);
}

static PyObject *finish(Batch *batch, PyObject *result)
{
    PyObject *pair = result ? PyTuple_Pack(2, result, batch->others) : NULL;
    Py_XDECREF(result);
    free_batch(batch);
    return pair;
}

static PyObject *rows_of(const Span *spans, size_t count, int64_t elements, double eps, double divisor, int threads)
{
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Row)));
    if (!result)
        return NULL;
    Row *rows = (Row *)PyBytes_AsString(result);
    PyThreadState *state = begin_work(elements);
    const int status = measure_spans(spans, count, (Settings){chosen, eps * divisor, threads}, rows);
    end_work(state);
    if (status < 0) {
        Py_DECREF(result);
        return PyErr_NoMemory();
    }
    for (Row *row = rows; divisor != 1 && row < rows + count; row++) {
        row->min /= divisor;
        row->max /= divisor;
        row->mean /= divisor;
        row->std /= divisor;
    }
    return result;
}

/* Called from every hook, so it makes no list or tuple, and asks for the number of threads only if it needs it. */
static PyObject *measure_one(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "measure_one takes eps, count_threads, tensor and divisor");
    if (!PyFloat_Check(args[0]) || !PyFloat_Check(args[3]))
        Py_RETURN_NONE;
    Dim dims[MAX_DIMS];
    Span span;
    const int status = read_span(args[2], &span, dims);
    if (status <= 0)
        return status < 0 ? NULL : Py_NewRef(Py_None);
    long threads = 1;
    if (span.count >= PARALLEL_ELEMENTS) {
        PyObject *answer = PyObject_CallNoArgs(args[1]);
        threads = answer ? PyLong_AsLong(answer) : -1;
        Py_XDECREF(answer);
        if (PyErr_Occurred())
            return NULL;
    }
    return rows_of(&span, 1, span.count, PyFloat_AsDouble(args[0]), PyFloat_AsDouble(args[3]), (int)threads);
}

static PyObject *measure(PyObject *self, PyObject *args)
{
    PyObject *list;
    double eps, divisor;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "Oddi", &list, &eps, &divisor, &threads) || read_batch(list, 0, &batch) < 0)
        return NULL;
    return finish(&batch, rows_of(batch.spans, batch.count, batch.offsets[batch.count], eps, divisor, threads));
}

static PyObject *copy(PyObject *self, PyObject *args)
{
    PyObject *list;
    long long limit;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "OLi", &list, &limit, &threads) || read_batch(list, limit, &batch) < 0)
        return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.offsets[batch.count] * sizeof(double)));
    if (result) {
        double *out = (double *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(batch.offsets[batch.count]);
        copy_spans(batch.spans, batch.offsets, batch.count, threads, out);
        end_work(state);
    }
    return finish(&batch, result);
}

static PyObject *measure_change(PyObject *self, PyObject *args)
{
    PyObject *list, *before, *result = NULL;
    double eps;
    long long limit;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "OLSdi", &list, &limit, &before, &eps, &threads) || read_batch(list, limit, &batch) < 0)
        return NULL;
    if ((size_t)PyBytes_Size(before) != batch.offsets[batch.count] * sizeof(double))
        PyErr_SetString(PyExc_ValueError, "the copy was taken from tensors of other sizes");
    else
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.count * sizeof(Row)));
    if (result) {
        const double *copies = (const double *)PyBytes_AsString(before);
        Row *rows = (Row *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(batch.offsets[batch.count]);
        measure_changes(batch.spans, batch.offsets, batch.count, copies, (Settings){chosen, eps, threads}, rows);
        end_work(state);
    }
    return finish(&batch, result);
}

static PyObject *checksum(PyObject *self, PyObject *args)
{
    unsigned long long address;
    int width, threads;
    PyObject *sizes, *strides;
    if (!PyArg_ParseTuple(args, "KiO!O!i", &address, &width, &PyTuple_Type, &sizes, &PyTuple_Type, &strides, &threads))
        return NULL;
    const Py_ssize_t ndim = PyTuple_Size(sizes);
    if (ndim > MAX_DIMS || ndim != PyTuple_Size(strides))
        return PyErr_Format(PyExc_ValueError, "a tensor has a stride for each size, and at most %d", MAX_DIMS);
    Dim dims[MAX_DIMS + 1];
    int64_t elements = 1;
    for (Py_ssize_t i = 0; i < ndim; i++) {
        Dim *dim = &dims[ndim - 1 - i];
        *dim = (Dim){PyLong_AsLongLong(PyTuple_GetItem(sizes, i)), PyLong_AsLongLong(PyTuple_GetItem(strides, i))};
        elements *= dim->size;
    }
    if (PyErr_Occurred())
        return NULL;
    const char *data = (const char *)(uintptr_t)address;
    PyThreadState *state = begin_work(elements);
    const uint64_t sum = checksum_of(data, (size_t)width, dims, (int)ndim, (Settings){chosen, 0, threads});
    end_work(state);
    return PyLong_FromUnsignedLongLong(sum);
}

static PyObject *sum_words(PyObject *self, PyObject *args)
{
    PyObject *list;
    int threads;
    Batch batch;
    if (!PyArg_ParseTuple(args, "Oi", &list, &threads) || read_batch(list, 0, &batch) < 0)
        return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(batch.count * sizeof(uint32_t)));
    int is_summed = 0;
    if (result && !PyList_Size(batch.others)) {
        uint32_t *sums = (uint32_t *)PyBytes_AsString(result);
        PyThreadState *state = begin_work(batch.offsets[batch.count]);
        is_summed = sum_spans(batch.spans, batch.offsets, batch.count, threads, sums);
        end_work(state);
    }
    free_batch(&batch);
    if (!result || is_summed)
        return result;
    Py_DECREF(result);
    Py_RETURN_NONE;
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

static PyObject *use_streams(PyObject *self, PyObject *args)
{
    const int before = reads_in_streams;
    return PyArg_ParseTuple(args, "p", &reads_in_streams) ? PyBool_FromLong(before) : NULL;
}

static PyObject *join_thread_pool(PyObject *self, PyObject *unused)
{
    return PyBool_FromLong(find_thread_pool());
}

static PyMethodDef METHODS[] = {
    {"measure", measure, METH_VARARGS, "measure(tensors, eps, divisor, threads): a row for each tensor / divisor."},
    {"measure_one", (PyCFunction)(void (*)(void))measure_one, METH_FASTCALL,
     "measure_one(eps, count_threads, tensor, divisor): its row, or None where measure would leave it out."},
    {"copy", copy, METH_VARARGS, "copy(tensors, limit, threads): at most `limit` elements of each, as doubles."},
    {"measure_change", measure_change, METH_VARARGS,
     "measure_change(tensors, limit, copy, eps, threads): a row for each one's change since the copy."},
    {"checksum", checksum, METH_VARARGS,
     "checksum(address, width, sizes, strides, threads): of the bits of all elements, in the order of their indices."},
    {"sum_words", sum_words, METH_VARARGS,
     "sum_words(tensors, threads): the bits of each, summed as int32. None unless all are dense float32."},
    {"locate", locate, METH_O,
     "locate(tensors): five int64 for each: a number for its device, address, dtype, distinct and all elements."},
    {"launch_one", (PyCFunction)(void (*)(void))launch_one, METH_FASTCALL,
     "launch_one(launchers, eps, tensor, scale, only_if): what GpuKernel.measure gives, or None if that has to do it."},
    {"describe_with", describe_with, METH_VARARGS,
     "describe_with(span_of, Tensor, Parameter, exchange): how to read tensors; true if through DLPack."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this processor has, best first."},
    {"instruction_set", instruction_set, METH_NOARGS, "The one in use."},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, "Switch to another, for tests and benchmarks."},
    {"use_streams", use_streams, METH_VARARGS, "Switch the order of reading, likewise. Returns the one before."},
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
#if defined(__x86_64__)
    reads_in_streams = __builtin_cpu_is("intel") != 0;
#endif
    prepare_checksums();
    return prepare_launches() < 0 ? NULL : PyModule_Create(&MODULE);
}
