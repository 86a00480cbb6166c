/* The usual case of GpuKernel.measure, straight to the CUDA driver. Python and Triton take several times as long.
 *
 * It reads and changes a Launcher and its workspace just as cuda/launcher.py does, which says what is right and gets
 * every other case. tests/test_triton_kernel.py holds the two to the same launches.
 */
#include "launch.h"

#include <string.h>

#include "batch.h"
#include "objects.h"

#define EACH_NAME(X)                                                                                            \
    X(_parts) X(_rows) X(_scratch) X(_scratch_at) X(_slab) X(_slab_at) X(_taken) X(_taking) X(_workspaces)      \
    X(address) X(count) X(direct) X(first) X(key) X(locked) X(slab) X(stream)

static struct {
    EACH_NAME(DECLARE_NAME)
} names;

/* The order is that of Direct, and of its `numbers`, in cuda/direct.py. */
enum { NUMBERS, CURRENT_DEVICE, CURRENT_STREAM, IS_CAPTURING, WRITTEN_ON, ROWS_TYPE };

typedef struct {
    int64_t launch_kernel, function, threads, shared_bytes, programs, tile, max_tiles, row_bytes;
} Plan;

/* cuLaunchKernel in cuda.h */
typedef int (*LaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                            void **extra);

/* Those of measure_tensor in cuda/programs.py. */
typedef struct {
    int64_t address, code, count, whole, size0, stride0, size1, stride1, stride2, only_if, part_size;
    double eps, scale;
    int64_t scale_at, row, partials, tickets;
    /* Triton appends pointers to scratch memory, which this program has no use for. */
    int64_t appended[8];
} Arguments;

enum { ARGUMENT_COUNT = sizeof(Arguments) / sizeof(int64_t) };

static int64_t number(Scope *scope, PyObject *object)
{
    const int64_t value = scope->has_failed ? 0 : PyLong_AsLongLong(object);
    DO(value == -1 && PyErr_Occurred() ? -1 : 0);
    return value;
}

static int64_t divided_up(int64_t count, int64_t size) { return count > size ? (count - 1) / size + 1 : 1; }

static int read_scale(Scope *scope, PyObject *scale, int64_t device, Arguments *arguments)
{
    Location location;
    if (PyFloat_CheckExact(scale)) {
        arguments->scale = PyFloat_AsDouble(scale);
        return 1;
    }
    DO(read_location(scale, &location));
    arguments->scale_at = location.address;
    return !scope->has_failed && location.device == device && location.dtype == FLOAT64;
}

/* _Workspace.take, if there is room. No Python code runs in it, so no other thread comes between. */
static int64_t take_row(Scope *scope, PyObject *workspace, int64_t parts, const Plan *plan, Arguments *arguments)
{
    if (holds(scope, MAKE(PyObject_CallMethodObjArgs(GET(workspace, _taking), names.locked, NULL))))
        return -1;
    const int64_t first = number(scope, GET(workspace, _taken)), room = number(scope, GET(workspace, _parts));
    if (first >= number(scope, GET(workspace, _rows)) || parts > room)
        return -1;
    arguments->row = number(scope, GET(workspace, _slab_at)) + plan->row_bytes * first;
    arguments->partials = number(scope, GET(workspace, _scratch_at));
    arguments->tickets = arguments->partials + (int64_t)sizeof(Row) * room;
    GET(workspace, _scratch); /* the scope keeps it until the launch */
    PyObject *taken = MAKE(PyLong_FromLongLong(first + 1));
    SET(workspace, _taken, taken);
    return scope->has_failed ? -1 : first;
}

static int launch(const Plan *plan, int64_t parts, int64_t stream, Arguments *arguments)
{
    void *pointers[ARGUMENT_COUNT];
    for (int i = 0; i < ARGUMENT_COUNT; i++)
        pointers[i] = (int64_t *)arguments + i;
    int status;
    /* The driver waits here while the stream's queue is full. */
    Py_BEGIN_ALLOW_THREADS
    status = ((LaunchKernel)plan->launch_kernel)((void *)plan->function, (unsigned)parts, 1, 1, (unsigned)plan->threads,
                                                 1, 1, (unsigned)plan->shared_bytes, (void *)stream, pointers, NULL);
    Py_END_ALLOW_THREADS
    return status == 0;
}

static PyObject *try_launching(Scope *scope, PyObject *launchers, double eps, PyObject *tensor, PyObject *scale,
                               PyObject *only_if)
{
    Location at;
    DO(read_location(tensor, &at));
    const int64_t type = at.device >> 32, index = type == DL_CUDA ? (int32_t)at.device : -1;
    if (scope->has_failed || (type != DL_CUDA && type != DL_CPU))
        return NULL;
    PyObject *device = MAKE(PyLong_FromLongLong(index)), *launcher = look_up(scope, launchers, device);
    PyObject *direct = launcher ? GET(launcher, direct) : NULL;
    if (!direct)
        return NULL;
    Plan plan;
    memcpy(&plan, PyBytes_AsString(PyTuple_GetItem(direct, NUMBERS)), sizeof plan);
    Arguments arguments = {at.address, at.dtype, at.count, at.whole, at.count, 1, 1, 1, 1, .eps = eps};
    if (number(scope, ASK(PyTuple_GetItem(direct, CURRENT_DEVICE))) != index
        || holds(scope, ASK(PyTuple_GetItem(direct, IS_CAPTURING))) || !read_scale(scope, scale, at.device, &arguments))
        return NULL;
    PyObject *stream = CALL(PyTuple_GetItem(direct, CURRENT_STREAM), device), *workspaces = GET(launcher, _workspaces);
    PyObject *workspace = look_up(scope, workspaces, stream);
    const int64_t tiles = divided_up(at.count, plan.tile * plan.programs);
    arguments.part_size = plan.tile * (tiles < plan.max_tiles ? tiles : plan.max_tiles);
    const int64_t parts = divided_up(at.count, arguments.part_size), handle = number(scope, stream);
    const int64_t first = workspace ? take_row(scope, workspace, parts, &plan, &arguments) : -1;
    if (first < 0)
        return NULL;

    PyObject *slab = GET(workspace, _slab), *key = GET(workspace, key), *its_stream = GET(workspace, stream);
    if (only_if != Py_None && GET(only_if, slab) == slab)
        arguments.only_if = number(scope, GET(only_if, address));
    if (its_stream != Py_None)
        DO(PyDict_SetItem(PyTuple_GetItem(direct, WRITTEN_ON), key, its_stream));
    PyObject *position = MAKE(PyLong_FromLongLong(first)), *address = MAKE(PyLong_FromLongLong(arguments.row));
    PyObject *one = MAKE(PyLong_FromLong(1));
    PyObject *rows = MAKE(PyType_GenericAlloc((PyTypeObject *)PyTuple_GetItem(direct, ROWS_TYPE), 0));
    SET(rows, slab, slab);
    SET(rows, first, position);
    SET(rows, count, one);
    SET(rows, address, address);
    /* What the driver refuses goes to Triton, which gives a thread its context, and an error its words. */
    return !scope->has_failed && launch(&plan, parts, handle, &arguments) ? rows : NULL;
}

PyObject *launch_one(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 5 || !PyDict_Check(args[0]) || !PyFloat_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "launch_one takes launchers, eps, tensor, scale and only_if");
    if (!PyDict_Size(args[0]))
        Py_RETURN_NONE;
    Scope scope;
    open_scope(&scope);
    PyObject *rows = Py_XNewRef(try_launching(&scope, args[0], PyFloat_AsDouble(args[1]), args[2], args[3], args[4]));
    PyObject *otherwise = close_scope(&scope);
    if (!rows)
        return otherwise;
    Py_XDECREF(otherwise);
    return rows;
}

int prepare_launches(void) { return INTERN_NAMES ? 0 : -1; }
