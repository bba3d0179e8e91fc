/* This is the Python binding of the draws; philox.pyi documents it. A draw runs without the GIL. */
#include <Python.h>

#include "fill.h"

static bool read_windows(PyObject *given, shard *target) {
    Py_ssize_t count = PySequence_Size(given);
    if (count > MOST_WINDOWS) PyErr_SetString(PyExc_ValueError, "there are too many windows");
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        long long period, start, length;
        PyObject *each = PySequence_GetItem(given, i);
        if (each && PyArg_ParseTuple(each, "LLL", &period, &start, &length)) {
            target->windows[target->window_count++] = (philox_window){period, start, length};
            if (start < 0 || length < (target->count > 0) || start > period - length)
                PyErr_SetString(PyExc_ValueError, "a window does not lie within its period");
        }
        Py_XDECREF(each);
    }
    return !PyErr_Occurred();
}

static PyObject *filled(fill_kind kind, PyObject *args) {
    unsigned long long address, seed, draw, pattern = 0;
    long long count;
    PyObject *windows;
    shard target;
    target.kind = kind, target.itemsize = 4, target.threshold = 0, target.window_count = 0;
    if (!PyArg_ParseTuple(args, kind == MASK ? "KLKKOIKi" : "KLKKO", &address, &count, &seed, &draw,
                          &windows, &target.threshold, &pattern, &target.itemsize))
        return NULL;
    target.memory = (char *)(uintptr_t)address, target.count = count;
    target.seed = seed, target.draw = draw, target.pattern = pattern;
    if (target.itemsize < 1 || 8 % target.itemsize)
        return PyErr_Format(PyExc_ValueError, "an element has 1, 2, 4 or 8 bytes");
    if (!read_windows(windows, &target)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    fill(&target);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *words(PyObject *Py_UNUSED(module), PyObject *args) { return filled(WORDS, args); }

static PyObject *uniform(PyObject *Py_UNUSED(module), PyObject *args) {
    return filled(UNIFORM, args);
}

static PyObject *mask(PyObject *Py_UNUSED(module), PyObject *args) { return filled(MASK, args); }

static PyObject *select_kernels(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(fill_select_kernels(name)) : NULL;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.philox",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"words", words, METH_VARARGS, NULL},
        {"uniform", uniform, METH_VARARGS, NULL},
        {"mask", mask, METH_VARARGS, NULL},
        {"select_kernels", select_kernels, METH_VARARGS, NULL},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit_philox(void) {
    if (!fill_select_kernels("avx512")) fill_select_kernels("avx2");
    return PyModule_Create(&definition);
}
