/* This is the Python binding of the MultiSlot parser; slots.pyi documents it. It releases the
 * GIL. */
#include <Python.h>

#include <stdlib.h>

#include "parser.h"

static const char *const FAULTS[] = {
    [LINE_TOO_LONG] = "line too long", [LINE_ENDS_EARLY] = "line ends early",
    [LINE_GOES_ON] = "line goes on",   [BAD_COUNT] = "bad count",
    [WRONG_WIDTH] = "wrong width",     [BAD_VALUE] = "bad value",
};

static bool set_columns(parser *parser, PyObject *layout) {
    Py_ssize_t count = PyList_Size(layout), width;
    if (!(parser->columns = calloc(count + 1, sizeof(column)))) return PyErr_NoMemory();
    parser->column_count = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        int kind;
        if (!PyArg_ParseTuple(PyList_GetItem(layout, i), "Cn", &kind, &width)) return false;
        if ((kind != IDS && kind != FLOATS && kind != WORD) || width < 0)
            return PyErr_Format(PyExc_ValueError, "column %zd has no such kind or width", i);
        parser->columns[i] = (column){.kind = kind, .width = width};
    }
    return true;
}

static PyObject *copy_of(const vector *vector) {
    return PyBytes_FromStringAndSize(vector->bytes, vector->size);
}

static PyObject *result_of(const parser *parser) {
    PyObject *columns = PyList_New(parser->column_count);
    for (size_t i = 0; columns && i < parser->column_count; i++) {
        const column *each = &parser->columns[i];
        PyObject *pair = Py_BuildValue("NN", copy_of(&each->values), copy_of(&each->lengths));
        if (!pair || PyList_SetItem(columns, i, pair)) Py_CLEAR(columns);
    }
    return Py_BuildValue("nN", (Py_ssize_t)parser->lines, columns);
}

static PyObject *raise_fault(const parser *parser, outcome fault) {
    if (fault == OUT_OF_MEMORY) return PyErr_NoMemory();
    PyObject *word = PyBytes_FromStringAndSize(parser->at, word_end(parser) - parser->at);
    PyObject *arguments = Py_BuildValue("snnN", FAULTS[fault], (Py_ssize_t)parser->lines,
                                        (Py_ssize_t)parser->column, word);
    if (arguments) PyErr_SetObject(PyExc_ValueError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static PyObject *module_parse(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer text;
    PyObject *layout, *result = NULL;
    int drops_zeros;
    if (!PyArg_ParseTuple(args, "y*O!p", &text, &PyList_Type, &layout, &drops_zeros)) return NULL;
    parser parser = {.drops_zeros = drops_zeros};
    if (set_columns(&parser, layout)) {
        outcome fault;
        Py_BEGIN_ALLOW_THREADS
        fault = parse(&parser, text.buf, text.len);
        Py_END_ALLOW_THREADS
        result = fault ? raise_fault(&parser, fault) : result_of(&parser);
    }
    parser_free(&parser);
    PyBuffer_Release(&text);
    return result;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.slots",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"parse", module_parse, METH_VARARGS, NULL}, {NULL}},
};

PyMODINIT_FUNC PyInit_slots(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    if (PyModule_AddIntMacro(module, MAX_COUNT) || PyModule_AddIntMacro(module, MAX_LINE))
        Py_CLEAR(module);
    return module;
}
