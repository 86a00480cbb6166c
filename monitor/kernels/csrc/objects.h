/* Lets the hooks and the launcher read and call Python objects in about as many words as Python does.
 *
 * Each hook has a scope, which owns every object that these functions give it. After a failure they do nothing more,
 * and give NULL or false. So a hook can ask several questions in a row, and look for a failure once.
 */
#ifndef TRAINERMON_OBJECTS_H
#define TRAINERMON_OBJECTS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* No hook makes objects in a loop. */
enum { SCOPE_SIZE = 80 };

typedef struct {
    int count, has_failed;
    PyObject *owned[SCOPE_SIZE];
} Scope;

static inline void open_scope(Scope *scope) { scope->count = scope->has_failed = 0; }

/* Returns what a hook gives back to Python. */
static inline PyObject *close_scope(Scope *scope)
{
    while (scope->count) {
        PyObject *last = scope->owned[--scope->count];
        Py_DECREF(last);
    }
    return scope->has_failed ? NULL : Py_NewRef(Py_None);
}

PyObject *own(Scope *scope, PyObject *object);
PyObject *get(Scope *scope, PyObject *object, PyObject *name);
int holds(Scope *scope, PyObject *object);
/* NULL, and no failure, for a key that is missing. */
PyObject *look_up(Scope *scope, PyObject *dict, PyObject *key);
Py_ssize_t length(Scope *scope, PyObject *list);
PyObject *item(Scope *scope, PyObject *list, Py_ssize_t index);

/* A file lists the attributes that it uses in EACH_NAME, and keeps them in `names`. INTERN_NAMES is false on failure. */
#define DECLARE_NAME(name) PyObject *name;
#define INTERN_NAME(name) (names.name = PyUnicode_InternFromString(#name)) &&
#define INTERN_NAMES (EACH_NAME(INTERN_NAME) 1)

/* `expression` gives a new reference, or NULL. */
#define MAKE(expression) (scope->has_failed ? NULL : own(scope, (expression)))
/* `expression` is negative on failure. */
#define DO(expression) ((void)(scope->has_failed = scope->has_failed || (expression) < 0))

#define GET(object, name) get(scope, object, names.name)
#define SET(object, name, value) DO(PyObject_SetAttr(object, names.name, value))
#define IS(object, name) holds(scope, GET(object, name))
#define ASK(function) MAKE(PyObject_CallNoArgs(function))
#define CALL(function, ...) MAKE(PyObject_CallFunctionObjArgs(function, __VA_ARGS__, NULL))
#define ID(object) MAKE(PyLong_FromVoidPtr(object))

#endif
