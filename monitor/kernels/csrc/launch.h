#ifndef TRAINERMON_LAUNCH_H
#define TRAINERMON_LAUNCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *launch_one(PyObject *self, PyObject *const *args, Py_ssize_t count);
/* -1 on failure. */
int prepare_launches(void);

#endif
