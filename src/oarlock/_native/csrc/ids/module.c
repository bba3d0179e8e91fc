/* The Python face of the id index; ids.pyi documents it. Each batch is done without the GIL. */
#include <Python.h>

#include <string.h>

#include "index.h"

enum { ROWS_AHEAD = 8 };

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

static bool has_float_rows(const Py_buffer *matrix) {
    return matrix->ndim == 2 && !strcmp(matrix->format, "f") &&
           (matrix->strides[1] == sizeof(float) || matrix->shape[1] < 2 || !matrix->len);
}

static inline float *row_of(const Py_buffer *matrix, int64_t position) {
    return (float *)((char *)matrix->buf + position * matrix->strides[0]);
}

static bool add_rows(const Py_buffer *target, const int64_t *positions, const Py_buffer *source,
                     float scale) {
    Py_ssize_t count = source->shape[0], width = source->shape[1];
    for (Py_ssize_t i = 0; i < count; i++)
        if (positions[i] < 0 || positions[i] >= target->shape[0]) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count) __builtin_prefetch(row_of(target, positions[i + ROWS_AHEAD]), 1);
        float *restrict sum = row_of(target, positions[i]), *restrict term = row_of(source, i);
        for (Py_ssize_t j = 0; j < width; j++) sum[j] += scale * term[j];
    }
    return true;
}

static PyObject *module_add_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sums, *terms;
    Py_buffer target = {0}, positions, source = {0};
    float scale;
    if (!PyArg_ParseTuple(args, "Oy*Of", &sums, &positions, &terms, &scale)) return NULL;
    if (!PyObject_GetBuffer(sums, &target, PyBUF_RECORDS) &&
        !PyObject_GetBuffer(terms, &source, PyBUF_RECORDS_RO)) {
        bool fits = has_float_rows(&target) && has_float_rows(&source) &&
                    target.shape[1] == source.shape[1] &&
                    count_of(&positions) == (size_t)source.shape[0];
        Py_BEGIN_ALLOW_THREADS
        fits = fits && add_rows(&target, positions.buf, &source, scale);
        Py_END_ALLOW_THREADS
        if (!fits) PyErr_SetString(PyExc_ValueError, "the rows or their positions do not fit");
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&positions);
    PyBuffer_Release(&source);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.ids",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"add_rows", module_add_rows, METH_VARARGS, NULL}, {NULL}},
};

PyMODINIT_FUNC PyInit_ids(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&index_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Index", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
