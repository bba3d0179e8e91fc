/* This is the Python binding of the shared-memory core; shm.pyi documents it. It takes raw
 * addresses and trusts them, so it needs no libtorch. Every wait and long copy releases the GIL. */
#include "binding.h"
#include "ring.h"

enum { ENVELOPE_BYTES = 256 };

static _Thread_local bool in_background;

static wait_style style_for_thread(const Channel *self) {
    return in_background ? WAIT_SLEEP : self->style;
}

/* These functions read arguments. One that fails sets an exception and returns false. */

static bool expect_count(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, not %zd", wanted, given);
    return given == wanted;
}

static bool read_below(PyObject *object, long limit, int *out) {
    long value = PyLong_AsLong(object);
    if (value < 0 || value >= limit) {
        if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%ld is not in [0, %ld)", value, limit);
        return false;
    }
    *out = (int)value;
    return true;
}

static bool read_peer(const Channel *self, PyObject *object, int *out) {
    if (!read_below(object, self->channel.size, out)) return false;
    if (*out == self->channel.rank) PyErr_SetString(PyExc_ValueError, "no ring leads to oneself");
    return *out != self->channel.rank;
}

static bool read_reduction(PyObject *type, PyObject *op, reduction *out) {
    int type_code, op_code;
    if (!read_below(type, ELEMENT_TYPES, &type_code) || !read_below(op, REDUCE_OPS, &op_code))
        return false;
    *out = (reduction){(element_type)type_code, (reduce_op)op_code};
    return true;
}

static bool read_span(PyObject *pair, span *out) {
    PyObject *address = PyTuple_GetItem(pair, 0), *bytes = address ? PyTuple_GetItem(pair, 1) : NULL;
    if (!bytes) return false;
    *out = (span){PyLong_AsVoidPtr(address), PyLong_AsSize_t(bytes)};
    if (!out->start && out->bytes && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "a buffer that is not empty has no address");
    return !PyErr_Occurred();
}

static bool read_spans(const Channel *self, PyObject *list, span *out) {
    for (int rank = 0; rank < self->channel.size; rank++) {
        PyObject *pair = PyList_GetItem(list, rank);
        if (!pair || !read_span(pair, &out[rank])) return false;
    }
    return true;
}

/* Each collective takes (on_stall, signature, balance) and then its own arguments. */

static bool ask_python(call *c, int naps) {
    python_call *self = (python_call *)c;
    PyEval_RestoreThread(self->thread);
    PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(self->on_stall, "i", naps);
    bool carry_on = answer != NULL;
    Py_XDECREF(answer);
    self->thread = PyEval_SaveThread();
    return carry_on;
}

python_call start_call(Channel *self, claim mine, PyObject *on_stall) {
    call c = {&self->channel, mine, style_for_thread(self), ask_python};
    return (python_call){c, on_stall, PyEval_SaveThread()};
}

static bool begin(Channel *self, PyObject *const *args, python_call *out) {
    claim mine = {PyLong_AsUnsignedLongLongMask(args[1]), PyLong_AsUnsignedLongLongMask(args[2]), 0};
    if (PyErr_Occurred()) return false;
    *out = start_call(self, mine, args[0]);
    return true;
}

PyObject *finish_call(python_call *c, outcome result) {
    PyEval_RestoreThread(c->thread);
    if (result == OUT_OF_MEMORY) return PyErr_NoMemory();
    return result == ABANDONED ? NULL : PyBool_FromLong(result == DONE);
}

#define METHOD(name)                                                                               \
    static PyObject *Channel_##name(Channel *self, PyObject *const *args, Py_ssize_t count)

METHOD(barrier) {
    python_call c;
    if (!expect_count(count, 3) || !begin(self, args, &c)) return NULL;
    return finish_call(&c, barrier(&c.call));
}

METHOD(all_gather) {
    python_call c;
    span mine, theirs[MAX_RANKS];
    if (!expect_count(count, 5) || !read_span(args[3], &mine) || !read_spans(self, args[4], theirs) ||
        !begin(self, args, &c))
        return NULL;
    return finish_call(&c, all_gather(&c.call, mine, theirs));
}

METHOD(exchange) {
    python_call c;
    span sends[MAX_RANKS], receives[MAX_RANKS];
    if (!expect_count(count, 5) || !read_spans(self, args[3], sends) ||
        !read_spans(self, args[4], receives) || !begin(self, args, &c))
        return NULL;
    return finish_call(&c, exchange(&c.call, sends, receives));
}

METHOD(reduce_scatter) {
    python_call c;
    reduction how;
    span inputs[MAX_RANKS], output;
    if (!expect_count(count, 7) || !read_reduction(args[3], args[4], &how) ||
        !read_spans(self, args[5], inputs) || !read_span(args[6], &output) || !begin(self, args, &c))
        return NULL;
    return finish_call(&c, reduce_scatter(&c.call, how, inputs, output));
}

METHOD(all_reduce) {
    python_call c;
    reduction how;
    span data;
    if (!expect_count(count, 6) || !read_reduction(args[3], args[4], &how) ||
        !read_span(args[5], &data) || !begin(self, args, &c))
        return NULL;
    return finish_call(&c, all_reduce(&c.call, how, data));
}

METHOD(all_reduce_mapped) {
    python_call c;
    reduction how;
    span copies[MAX_RANKS];
    if (!expect_count(count, 6) || !read_reduction(args[3], args[4], &how) ||
        !read_spans(self, args[5], copies) || !begin(self, args, &c))
        return NULL;
    return finish_call(&c, all_reduce_mapped(&c.call, how, copies));
}

METHOD(is_late) {
    int rank;
    if (!expect_count(count, 1) || !read_below(args[0], self->channel.size, &rank)) return NULL;
    const channel *ch = &self->channel;
    return PyBool_FromLong(bell_rings(&ch->stations[rank].rounds) == ch->round - 1);
}

/* These methods send and receive messages. */

METHOD(write) {
    int peer;
    span parts[2];
    Py_ssize_t envelope_bytes;
    if (!expect_count(count, 3) || !read_peer(self, args[0], &peer) ||
        PyBytes_AsStringAndSize(args[1], &parts[0].start, &envelope_bytes) ||
        !read_span(args[2], &parts[1]))
        return NULL;
    parts[0].bytes = (size_t)envelope_bytes;
    size_t written;
    Py_BEGIN_ALLOW_THREADS
    written = ring_write(&self->channel, peer, parts, 2);
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(written);
}

METHOD(read) {
    int peer;
    span into;
    if (!expect_count(count, 2) || !read_peer(self, args[0], &peer) || !read_span(args[1], &into))
        return NULL;
    size_t received;
    Py_BEGIN_ALLOW_THREADS
    received = ring_read(&self->channel, peer, into);
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(received);
}

METHOD(read_envelope) {
    int peer;
    char envelope[ENVELOPE_BYTES];
    if (!expect_count(count, 1) || !read_peer(self, args[0], &peer)) return NULL;
    if (ring_readable(&self->channel, peer) < ENVELOPE_BYTES) return Py_NewRef(Py_None);
    ring_read(&self->channel, peer, (span){envelope, ENVELOPE_BYTES});
    return PyBytes_FromStringAndSize(envelope, ENVELOPE_BYTES);
}

static bell *own_mail(const Channel *self) { return &self->channel.stations[self->channel.rank].mail; }

static PyObject *Channel_mail_count(Channel *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLong(bell_rings(own_mail(self)));
}

static PyObject *Channel_wake(Channel *self, PyObject *Py_UNUSED(none)) {
    bell_ring(own_mail(self));
    return Py_NewRef(Py_None);
}

static PyObject *Channel_await_mail(Channel *self, PyObject *count) {
    uint32_t seen = (uint32_t)PyLong_AsUnsignedLong(count);
    if (PyErr_Occurred()) return NULL;
    bool rang;
    Py_BEGIN_ALLOW_THREADS
    rang = bell_await(own_mail(self), seen, style_for_thread(self));
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(rang);
}

/* The rest defines the type and the module. */

static PyObject *Channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    channel *ch = &self->channel;
    int spin;
    if (PyArg_ParseTuple(args, "w*iip", &self->segment, &ch->rank, &ch->size, &spin)) {
        ch->stations = self->segment.buf;
        self->style = spin ? WAIT_SPIN : WAIT_YIELD;
        if (0 <= ch->rank && ch->rank < ch->size && ch->size <= MAX_RANKS &&
            (size_t)self->segment.len >= segment_bytes(ch->size) &&
            (uintptr_t)ch->stations % PAGE_BYTES == 0)
            return (PyObject *)self;
        PyErr_SetString(PyExc_ValueError, "the segment, rank and size do not fit each other");
    }
    Py_DECREF(self);
    return NULL;
}

static void Channel_dealloc(Channel *self) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    PyBuffer_Release(&self->segment);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define ENTRY(name, flags) {#name, (PyCFunction)(void (*)(void))Channel_##name, flags, NULL}

static PyMethodDef channel_methods[] = {
    ENTRY(barrier, METH_FASTCALL),
    ENTRY(all_gather, METH_FASTCALL),
    ENTRY(exchange, METH_FASTCALL),
    ENTRY(reduce_scatter, METH_FASTCALL),
    ENTRY(all_reduce, METH_FASTCALL),
    ENTRY(all_reduce_mapped, METH_FASTCALL),
    ENTRY(is_late, METH_FASTCALL),
    ENTRY(write, METH_FASTCALL),
    ENTRY(read, METH_FASTCALL),
    ENTRY(read_envelope, METH_FASTCALL),
    ENTRY(mail_count, METH_NOARGS),
    ENTRY(wake, METH_NOARGS),
    ENTRY(await_mail, METH_O),
    {NULL},
};

static PyType_Spec channel_spec = {
    .name = "oarlock._native.shm.Channel",
    .basicsize = sizeof(Channel),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Channel_new},
        {Py_tp_dealloc, Channel_dealloc},
        {Py_tp_methods, channel_methods},
        {0},
    },
};

static PyObject *module_segment_bytes(PyObject *Py_UNUSED(module), PyObject *ranks) {
    int size;
    return read_below(ranks, MAX_RANKS + 1, &size) ? PyLong_FromSize_t(segment_bytes(size)) : NULL;
}

static PyObject *module_select_kernels(PyObject *Py_UNUSED(module), PyObject *portable) {
    return PyUnicode_FromString(reduce_select_kernels(portable == Py_True));
}

static PyObject *module_mark_background(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    in_background = true;
    return Py_NewRef(Py_None);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.shm",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"segment_bytes", module_segment_bytes, METH_O, NULL},
        {"select_kernels", module_select_kernels, METH_O, NULL},
        {"mark_background_thread", module_mark_background, METH_NOARGS, NULL},
        {NULL},
    },
};

static bool add_type(PyObject *module, const char *name, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool is_added = type && !PyModule_AddObjectRef(module, name, type);
    Py_XDECREF(type);
    return is_added;
}

PyMODINIT_FUNC PyInit_shm(void) {
    reduce_select_kernels(false);
    PyObject *module = PyModule_Create(&definition);
    if (!module || !add_type(module, "Channel", &channel_spec) ||
        !add_type(module, "Repeater", &repeater_spec) || PyModule_AddIntMacro(module, MAX_RANKS) ||
        PyModule_AddIntMacro(module, SLOT_BYTES) || PyModule_AddIntMacro(module, ENVELOPE_BYTES))
        Py_CLEAR(module);
    return module;
}
