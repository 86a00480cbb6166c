/* Puts off the default action of SIGTERM for a moment, and wakes a thread.

   A handler in Python would not do. It runs only when the main thread comes back from C, so a rank that is stuck in a
   collective would no longer die. Scripts and frameworks would also see it, and take it for one to pass the signal to. */
#include <Python.h>

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

static sem_t wake_up;
static volatile sig_atomic_t has_arrived;
static pid_t owner;

static void die(void)
{
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
}

/* A repeat changes nothing: a scheduler and a launcher both send one. */
static void on_sigterm(int number)
{
    const int saved = errno;
    if (getpid() != owner) /* a forked child */
        die();
    has_arrived = 1;
    sem_post(&wake_up);
    errno = saved;
}

static int is_handled_by(void (*handler)(int))
{
    struct sigaction current;
    return !sigaction(SIGTERM, NULL, &current) && current.sa_handler == handler;
}

static PyObject *install(PyObject *module, PyObject *unused)
{
    /* Process 1 is deaf to a signal that it has no handler for, so it could not die afterwards. */
    if (getpid() == 1 || !is_handled_by(SIG_DFL) || sem_init(&wake_up, 0, 0))
        Py_RETURN_FALSE;
    struct sigaction action = {.sa_handler = on_sigterm, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    owner = getpid();
    has_arrived = 0;
    return PyBool_FromLong(!sigaction(SIGTERM, &action, NULL));
}

static PyObject *uninstall(PyObject *module, PyObject *unused)
{
    if (is_handled_by(on_sigterm))
        signal(SIGTERM, SIG_DFL);
    /* A library in C may have saved the handler, to pass the signal on to it. */
    owner = 0;
    sem_post(&wake_up);
    Py_RETURN_NONE;
}

static void *die_later(void *seconds)
{
    for (unsigned left = (unsigned)(size_t)seconds; left;)
        left = sleep(left);
    die();
    return NULL;
}

static PyObject *await_sigterm(PyObject *module, PyObject *argument)
{
    const size_t seconds = PyLong_AsSize_t(argument);
    if (PyErr_Occurred())
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (sem_wait(&wake_up) && errno == EINTR) {}
    /* Before asking for the GIL, which may never come free. */
    pthread_t thread;
    if (has_arrived && pthread_create(&thread, NULL, die_later, (void *)seconds))
        die();
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(has_arrived);
}

static PyObject *die_now(PyObject *module, PyObject *unused)
{
    die();
    Py_RETURN_NONE;
}

static PyMethodDef METHODS[] = {
    {"install", install, METH_NOARGS, "False, and nothing is changed, unless SIGTERM would end the process."},
    {"uninstall", uninstall, METH_NOARGS, "Also ends the wait."},
    {"wait", await_sigterm, METH_O, "wait(seconds): true once the signal has come. The process dies that much later."},
    {"die", die_now, METH_NOARGS, "By the signal's default action."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_sigterm", .m_size = -1, .m_methods = METHODS,
};

PyMODINIT_FUNC PyInit__sigterm(void)
{
    return PyModule_Create(&MODULE);
}
