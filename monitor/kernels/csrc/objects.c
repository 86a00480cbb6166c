#include "objects.h"

PyObject *own(Scope *scope, PyObject *object)
{
    if (object && scope->count < SCOPE_SIZE)
        return scope->owned[scope->count++] = object;
    if (object) {
        Py_DECREF(object);
        PyErr_SetString(PyExc_SystemError, "a hook has more objects than its scope has room for");
    }
    scope->has_failed = 1;
    return NULL;
}

PyObject *get(Scope *scope, PyObject *object, PyObject *name)
{
    return MAKE(PyObject_GetAttr(object, name));
}

int holds(Scope *scope, PyObject *object)
{
    if (scope->has_failed || object == Py_False || object == Py_None)
        return 0;
    int answer = 1;
    if (object != Py_True)
        DO(answer = PyObject_IsTrue(object));
    return answer > 0;
}

PyObject *look_up(Scope *scope, PyObject *dict, PyObject *key)
{
    PyObject *value = scope->has_failed ? NULL : PyDict_GetItemWithError(dict, key);
    if (!value)
        DO(PyErr_Occurred() ? -1 : 0);
    return value ? own(scope, Py_NewRef(value)) : NULL;
}

Py_ssize_t length(Scope *scope, PyObject *list)
{
    Py_ssize_t count = 0;
    DO(count = PyList_Size(list));
    return count < 0 ? 0 : count;
}

PyObject *item(Scope *scope, PyObject *list, Py_ssize_t index)
{
    return MAKE(Py_XNewRef(PyList_GetItem(list, index)));
}
