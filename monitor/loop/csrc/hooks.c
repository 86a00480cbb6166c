/* The usual case of the four methods that run for every module call. shortcuts.py says how they are used.
 *
 * They keep no state, and change their object just as its Python method would. Each `try_` function returns 0,
 * having changed nothing, for any case but the usual one.
 */
#include <string.h>
#include <time.h>

#include "../../kernels/csrc/moments.h"
#include "../../kernels/csrc/objects.h"

#define EACH_NAME(X)                                                                                                  \
    X(_account) X(_attachers) X(_base) X(_blocks) X(_dtype) X(_follow_gradient) X(_forward_hooks) X(_gradients)       \
    X(_own_ids) X(_measure_value) X(_name) X(_origins) X(_recorder) X(_report) X(_running) X(_schedule)               \
    X(_sequence_nr) X(_sole_view) X(_watched) X(_whole_views) X(__call__) X(append) X(args) X(calls) X(dtype) X(due)  \
    X(enter) X(exit) X(first_node) X(grad_fn) X(inspectors) X(is_listening) X(is_recomputed) X(kernels) X(last_step)  \
    X(late_hook) X(measure_plain) X(module) X(on_enter) X(on_exit) X(output_nr) X(owns_base) X(receive) X(recorder)   \
    X(gpu) X(measure_usual) X(rows) X(scale) X(scaling) X(seconds) X(spans) X(step) X(suspect) X(watched)

static struct {
    EACH_NAME(DECLARE_NAME)
} names;

/* From torch, in the order of `connect`. */
static PyObject *tensor_type, *graph_task_id, *next_node_number, *is_in_function_transform, *is_grad_enabled;
static PyObject *unscaled;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void charge(Scope *scope, PyObject *self, double started)
{
    PyObject *account = GET(self, _account), *seconds = GET(account, seconds);
    PyObject *total = MAKE(PyFloat_FromDouble(PyFloat_AsDouble(seconds) + now() - started));
    SET(account, seconds, total);
}

/* The error of a hook that has failed, which it has then got over. NULL for one like KeyboardInterrupt. */
static PyObject *take_error(Scope *scope)
{
    if (!scope->has_failed || !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    scope->has_failed = 0;
    return own(scope, error);
}

static int is_finite(PyObject *bytes)
{
    Row row;
    if (!PyBytes_CheckExact(bytes) || PyBytes_Size(bytes) != sizeof row)
        return 0;
    memcpy(&row, PyBytes_AsString(bytes), sizeof row);
    return !row.nans && !row.infs;
}

/* Rows.measure, for a finite tensor that the C kernel takes as it is, or a usual one on a GPU. Gives its row. */
static PyObject *try_measuring(Scope *scope, PyObject *recorder, PyObject *rows, PyObject *key_id, PyObject *tensor,
                               PyObject *scale)
{
    if (IS(recorder, inspectors))
        return NULL;
    PyObject *kernels = GET(recorder, kernels), *measure = GET(kernels, measure_plain);
    PyObject *row = CALL(measure, tensor, scale), *gpu = row == Py_None ? GET(kernels, gpu) : Py_None;
    if (gpu != Py_None) {
        measure = GET(gpu, measure_usual);
        row = CALL(measure, tensor, scale, Py_None);
    }
    if (!row || row == Py_None || (gpu == Py_None && !is_finite(row)))
        return NULL;
    PyObject *key_ids = MAKE(PyTuple_Pack(1, key_id)), *block = MAKE(PyTuple_Pack(2, key_ids, row));
    PyObject *blocks = GET(rows, _blocks);
    DO(PyList_Append(blocks, block));
    return scope->has_failed ? NULL : row;
}

/* ModuleCalls.enter, for a call inside a training pass that nothing listens to the start of. */
static int try_entering(Scope *scope, PyObject *self, PyObject *module, PyObject *args)
{
    const double started = now();
    PyObject *all_watched = GET(self, _watched), *watched = look_up(scope, all_watched, ID(module));
    PyObject *calls = GET(GET(self, _running), calls);
    const Py_ssize_t depth = length(scope, calls);
    if (!watched || !depth || GET(item(scope, calls, 0), module) == module)
        return 0;
    PyObject *outer = item(scope, calls, depth - 1), *rows = GET(outer, rows), *outer_module = GET(outer, module);
    if (rows == Py_None || look_up(scope, all_watched, ID(outer_module)) == watched || IS(watched, on_enter)
        || IS(module, _forward_hooks) || holds(scope, ASK(is_in_function_transform)))
        return 0;
    PyObject *task = ASK(graph_task_id), *first_node = ASK(next_node_number), *step = GET(GET(self, _recorder), step);
    PyObject *call = MAKE(PyType_GenericAlloc(Py_TYPE(outer), 0));
    SET(call, module, module);
    SET(call, watched, watched);
    SET(call, rows, rows);
    SET(call, is_recomputed, PyLong_AsLong(task) >= 0 ? Py_True : Py_False);
    SET(call, first_node, first_node);
    SET(call, late_hook, Py_None);
    SET(call, args, args);
    SET(watched, last_step, step);
    charge(scope, self, started);
    DO(PyList_Append(calls, call));
    return !scope->has_failed;
}

/* ModuleCalls.exit, for an inner call that has returned, and that has at most one listener. */
static int try_exiting(Scope *scope, PyObject *self, PyObject *module, PyObject *output)
{
    const double started = now();
    PyObject *calls = GET(GET(self, _running), calls);
    const Py_ssize_t depth = length(scope, calls);
    if (depth < 2 || output == Py_None)
        return 0;
    PyObject *call = item(scope, calls, depth - 1), *watched = GET(call, watched);
    if (GET(call, module) != module || GET(call, late_hook) != Py_None)
        return 0;
    PyObject *listeners = watched == Py_None ? NULL : GET(watched, on_exit);
    const Py_ssize_t count = listeners ? length(scope, listeners) : 0;
    if (count > 1 || scope->has_failed)
        return 0;
    DO(PyList_SetSlice(calls, depth - 1, depth, NULL));
    if (count) {
        PyObject *listener = item(scope, listeners, 0);
        CALL(listener, call, output);
        PyObject *error = take_error(scope);
        if (error)
            MAKE(PyObject_CallMethodObjArgs(self, names._report, listener, error, NULL));
    }
    charge(scope, self, started);
    return 1;
}

/* GradientHooks.follow outside backward, for the first output of a node, or for the sole view of one. */
static int try_following(Scope *scope, PyObject *self, PyObject *tensor, PyObject *key_id, int owns_base)
{
    PyObject *attach = look_up(scope, GET(self, _attachers), key_id);
    PyObject *node = attach ? GET(tensor, grad_fn) : Py_None;
    if (node == Py_None || !holds(scope, ASK(is_grad_enabled)))
        return 0;
    PyObject *base = GET(tensor, _base), *base_node = base == Py_None ? Py_None : GET(base, grad_fn);
    if (base_node == Py_None) {
        if (IS(tensor, output_nr))
            return 0;
        CALL(attach, node);
        return 1;
    }
    PyObject *number = MAKE(PyObject_CallMethodObjArgs(node, names._sequence_nr, NULL)), *id = ID(tensor);
    PyObject *view = MAKE(PyTuple_Pack(2, id, number));
    if (!owns_base) {
        PyObject *sole_view = GET(self, _sole_view);
        if (!holds(scope, MAKE(PyObject_RichCompare(view, sole_view, Py_EQ))))
            return 0;
    }
    if (IS(base, output_nr))
        return 0;
    PyObject *whole_views = GET(self, _whole_views);
    SET(self, _sole_view, view);
    DO(PySet_Add(whole_views, number));
    CALL(attach, base_node);
    return 1;
}

/* Tap.__call__, for an output that is one plain tensor, from the second time on. */
static int try_tapping(Scope *scope, PyObject *self, PyObject *call, PyObject *tensor)
{
    if (!IS(GET(self, _schedule), due))
        return 1;
    PyObject *name = GET(self, _name), *key_ids = GET(self, _own_ids), *rows = GET(call, rows);
    if ((PyObject *)Py_TYPE(tensor) != tensor_type || key_ids == Py_None || rows == Py_None || IS(call, is_recomputed)
        || GET(call, late_hook) != Py_None)
        return 0;
    PyObject *key_id = MAKE(PySequence_GetItem(key_ids, 0)), *gradient_id = MAKE(PySequence_GetItem(key_ids, 1));
    const int is_as_before = GET(tensor, dtype) == GET(self, _dtype);
    PyObject *row = is_as_before ? try_measuring(scope, GET(self, _recorder), rows, key_id, tensor, unscaled) : NULL;
    if (row) {
        PyObject *first_node = GET(call, first_node), *end = ASK(next_node_number), *origins = GET(self, _origins);
        PyObject *span = MAKE(PyTuple_Pack(3, name, first_node, end)), *spans = GET(origins, spans);
        MAKE(PyObject_CallMethodObjArgs(spans, names.append, span, NULL));
        if (!PyBytes_CheckExact(row))
            MAKE(PyObject_CallMethodObjArgs(origins, names.suspect, call, tensor, row, NULL));
    } else {
        MAKE(PyObject_CallMethodObjArgs(self, names._measure_value, call, key_id, tensor, NULL));
    }
    PyObject *gradients = GET(self, _gradients);
    if (gradients != Py_None && !try_following(scope, gradients, tensor, gradient_id, IS(self, owns_base)))
        MAKE(PyObject_CallMethodObjArgs(self, names._follow_gradient, call, gradient_id, tensor, NULL));
    return 1;
}

/* GradientHooks.receive, for a key. */
static int try_receiving(Scope *scope, PyObject *self, PyObject *key_id, PyObject *gradient)
{
    const double started = now();
    if (gradient == Py_None || !IS(self, is_listening))
        return 0;
    PyObject *recorder = GET(self, recorder), *rows = GET(recorder, rows);
    if (!try_measuring(scope, recorder, rows, key_id, gradient, GET(GET(self, scaling), scale)))
        return 0;
    charge(scope, self, started);
    return 1;
}

typedef int (*Attempt)(Scope *scope, PyObject *self, PyObject *first, PyObject *second);

/* A question that has failed is left to the Python method too, which knows how to report it. */
static inline PyObject *run(Attempt attempt, PyObject *name, PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "%U takes 2 arguments", name);
    Scope own_scope, *scope = &own_scope;
    open_scope(scope);
    if (!attempt(scope, self, args[0], args[1])) {
        take_error(scope);
        PyObject *method = MAKE(PyObject_GetAttr((PyObject *)Py_TYPE(self), name));
        CALL(method, self, args[0], args[1]);
    }
    return close_scope(scope);
}

#define SHORTCUT(name, attempt)                                                        \
    static PyObject *run_##name(PyObject *self, PyObject *const *args, Py_ssize_t count) \
    {                                                                                  \
        return run(attempt, names.name, self, args, count);                            \
    }
SHORTCUT(enter, try_entering)
SHORTCUT(exit, try_exiting)
SHORTCUT(__call__, try_tapping)
SHORTCUT(receive, try_receiving)

#define ENTRY(name) {#name, (PyCFunction)(void (*)(void))run_##name, METH_FASTCALL, NULL}
static PyMethodDef SHORTCUTS[] = {ENTRY(enter), ENTRY(exit), ENTRY(__call__), ENTRY(receive)};

static PyObject *bind(PyObject *module, PyObject *args)
{
    PyObject *object;
    const char *name;
    if (!PyArg_ParseTuple(args, "Os", &object, &name))
        return NULL;
    for (size_t i = 0; tensor_type && i < sizeof SHORTCUTS / sizeof *SHORTCUTS; i++) {
        if (strcmp(SHORTCUTS[i].ml_name, name) == 0)
            return PyCFunction_NewEx(&SHORTCUTS[i], object, NULL);
    }
    return PyErr_Format(PyExc_ValueError, "no shortcut for %s is connected", name);
}

static PyObject *connect(PyObject *module, PyObject *args)
{
    if (!PyArg_UnpackTuple(args, "connect", 5, 5, &tensor_type, &graph_task_id, &next_node_number,
                           &is_in_function_transform, &is_grad_enabled))
        return NULL;
    Py_INCREF(args); /* they are needed for as long as the process lives */
    Py_RETURN_NONE;
}

static PyMethodDef METHODS[] = {
    {"bind", bind, METH_VARARGS, "bind(object, name): a function that does what the object's method does."},
    {"connect", connect, METH_VARARGS,
     "connect(Tensor, graph_task_id, next_node_number, is_in_function_transform, is_grad_enabled)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_hooks", .m_size = -1, .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__hooks(void)
{
    return INTERN_NAMES && (unscaled = PyFloat_FromDouble(1)) ? PyModule_Create(&MODULE) : NULL;
}
