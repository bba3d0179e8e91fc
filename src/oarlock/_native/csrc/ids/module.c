/* This is the Python binding of the index and the rows; ids.pyi documents it. Batches run without
 * the GIL. */
#include <Python.h>

#include <string.h>

#include "index.h"
#include "pages.h"
#include "rows.h"

typedef struct {
    PyObject_HEAD
    id_index index;
} Index;

static size_t count_of(const Py_buffer *numbers) { return (size_t)numbers->len / sizeof(int64_t); }

static PyObject *Index_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(named)) {
    Index *self = (Index *)PyType_GenericAlloc(type, 0);
    if (!self || index_reserve(&self->index, 0)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void Index_dealloc(Index *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    index_free(&self->index);
    PyObject_Free(self);
    Py_DECREF(type);
}

static Py_ssize_t Index_len(Index *self) { return (Py_ssize_t)self->index.count; }

static PyObject *Index_find(Index *self, PyObject *args) {
    Py_buffer ids, positions;
    int adds;
    if (!PyArg_ParseTuple(args, "y*w*p", &ids, &positions, &adds)) return NULL;
    bool fits = ids.len == positions.len, has_room = true;
    Py_BEGIN_ALLOW_THREADS
    if (fits && (!adds || (has_room = index_reserve(&self->index, count_of(&ids)))))
        index_find(&self->index, ids.buf, count_of(&ids), positions.buf, adds);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&ids);
    PyBuffer_Release(&positions);
    if (!fits) return PyErr_Format(PyExc_ValueError, "each id needs a position");
    return has_room ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *Index_read(Index *self, PyObject *args) {
    Py_ssize_t start;
    Py_buffer ids;
    if (!PyArg_ParseTuple(args, "nw*", &start, &ids)) return NULL;
    bool fits = start >= 0 && (size_t)start + count_of(&ids) <= self->index.count;
    if (fits && ids.len) memcpy(ids.buf, self->index.ids + start, count_of(&ids) * sizeof(int64_t));
    PyBuffer_Release(&ids);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "there are fewer ids");
}

static PyType_Spec index_spec = {
    .name = "oarlock._native.ids.Index",
    .basicsize = sizeof(Index),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Index_new},
        {Py_tp_dealloc, Index_dealloc},
        {Py_sq_length, Index_len},
        {Py_tp_methods, (PyMethodDef[]){
            {"find", (PyCFunction)Index_find, METH_VARARGS, NULL},
            {"read", (PyCFunction)Index_read, METH_VARARGS, NULL},
            {NULL},
        }},
        {0, NULL},
    },
};

/* This "O&" converter is called again, without an object, if a later argument is refused. */
static int as_floats(PyObject *given, Py_buffer *view) {
    if (given && PyObject_GetBuffer(given, view, PyBUF_RECORDS)) return 0;
    if (given && view->ndim == 2 && !strcmp(view->format, "f") &&
        (view->strides[1] == sizeof(float) || view->shape[1] < 2 || !view->len))
        return Py_CLEANUP_SUPPORTED;
    if (given) PyErr_SetString(PyExc_ValueError, "rows are contiguous runs of float32");
    PyBuffer_Release(view);
    return 0;
}

static rows rows_in(Py_buffer view) {
    return (rows){view.buf, view.strides[0], (size_t)view.shape[0], (size_t)view.shape[1]};
}

static PyObject *outcome(bool fits) {
    if (fits) return Py_NewRef(Py_None);
    return PyErr_Format(PyExc_ValueError, "the rows or their positions do not fit");
}

static PyObject *add_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer target, at, source;
    float scale;
    bool fits;
    if (!PyArg_ParseTuple(args, "O&y*O&f", as_floats, &target, &at, as_floats, &source, &scale))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    fits = rows_add(rows_in(target), at.buf, count_of(&at), rows_in(source), scale);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&target);
    PyBuffer_Release(&at);
    PyBuffer_Release(&source);
    return outcome(fits);
}

static PyObject *visit_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer table, at, seen, values;
    bool fits;
    if (!PyArg_ParseTuple(args, "O&y*O&O&", as_floats, &table, &at, as_floats, &seen, as_floats,
                          &values))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    fits = rows_visit(rows_in(table), at.buf, count_of(&at), rows_in(seen), rows_in(values));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&table);
    PyBuffer_Release(&at);
    PyBuffer_Release(&seen);
    PyBuffer_Release(&values);
    return outcome(fits);
}

static PyObject *rounded_to_pages(PyObject *Py_UNUSED(module), PyObject *given) {
    size_t bytes = PyLong_AsSize_t(given);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(pages_rounded(bytes));
}

static PyObject *prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *given) {
    Py_buffer block;
    if (PyObject_GetBuffer(given, &block, PyBUF_SIMPLE)) return NULL;
    pages_prefer_huge(block.buf, (size_t)block.len);
    PyBuffer_Release(&block);
    return Py_NewRef(Py_None);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.ids",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"add_rows", add_rows, METH_VARARGS, NULL},
        {"visit_rows", visit_rows, METH_VARARGS, NULL},
        {"rounded_to_pages", rounded_to_pages, METH_O, NULL},
        {"prefer_huge_pages", prefer_huge_pages, METH_O, NULL},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit_ids(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&index_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Index", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
