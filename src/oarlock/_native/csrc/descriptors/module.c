/* This module makes a property look like an attribute that is written in C.
 *
 * torch.compile skips the setter of a Python property on a tensor, but leaves the compiled graph
 * to run that of a getset descriptor. Python code cannot create such a descriptor. */

#include <Python.h>

static PyObject *get(PyObject *self, void *property) {
    return PyObject_CallMethod(property, "__get__", "(O)", self);
}

static int set(PyObject *self, PyObject *value, void *property) {
    PyObject *result = value ? PyObject_CallMethod(property, "__set__", "(OO)", self, value)
                             : PyObject_CallMethod(property, "__delete__", "(O)", self);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *getset(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *owner, *name, *property;
    if (!PyArg_ParseTuple(args, "O!UO!", &PyType_Type, &owner, &name, &PyProperty_Type, &property))
        return NULL;
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) return NULL;
    PyGetSetDef *definition = PyMem_Malloc(sizeof *definition);
    if (!definition) return PyErr_NoMemory();
    /* A descriptor only borrows its definition, so that and what it points to are never freed. */
    Py_INCREF(name);
    *definition = (PyGetSetDef){text, get, set, NULL, Py_NewRef(property)};
    return PyDescr_NewGetSet((PyTypeObject *)owner, definition);
}

static PyMethodDef methods[] = {{"getset", getset, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef module = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.descriptors",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_descriptors(void) { return PyModuleDef_Init(&module); }
