/* A repeater makes a blocking call again without running any Python; comm/shm/repeats.py says how it
 * learns one. Whatever is not exactly as it was then goes back to Python, which decides. */
#include "arguments.h"
#include "binding.h"

#include <structmember.h>
#include <time.h>

enum { RECENT_CALLS = 16 };

/* The order is that of `RepeaterParts` in repeats.py. */
enum {
    CHANNEL, TRANSPORT, RECIPES, LEARN, TENSOR_TYPE, PARAMETER_TYPE, OP_TYPE, INCREMENT_VERSIONS,
    ACQUIRE, RELEASE, QUEUED, MEMBERSHIP, ON_STALL, ON_MISMATCH, ON_FAILURE, PARTS
};

/* The order is that of `_COLLECTIVES` in repeats.py. */
enum { BARRIER, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, EXCHANGE };

/* A place is a span within one of a side's tensors. */
typedef struct {
    uint64_t tensor, offset, bytes;
} place;

typedef struct {
    uint64_t collective, element_type, op, signature, balance, inputs, outputs;
    place places[]; /* the inputs', and then the outputs' */
} recipe;

typedef struct {
    long long number;
    PyObject *call;
    struct timespec start;
    bool is_running;
} record;

typedef struct {
    PyObject_HEAD
    PyObject *parts;
    PyObject *current;
    long long calls;
    size_t repeats;
    record recent[RECENT_CALLS];
} Repeater;

static PyObject *failure_name;

#define PART(name) PyTuple_GetItem(parts, name)

/* Call `function` for its effect, and keep the exception that is being raised, if there is one. */
static bool call_aside(PyObject *function, bool with_error) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (type) PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *result = PyObject_CallFunctionObjArgs(function, with_error ? error : NULL, NULL);
    Py_XDECREF(result);
    if (type) PyErr_Restore(type, error, traceback);
    return result && !type;
}

/* Turn places into spans, and return how many bytes they have, or -1 if a tensor has no memory. */
static int64_t locate(const place *places, uint64_t count, const side *from, span *out) {
    int64_t total = 0;
    for (uint64_t i = 0; i < count; i++) {
        place each = places[i];
        out[i] = (span){NULL, 0};
        if (!each.bytes) continue;
        if (each.tensor >= (uint64_t)from->count || !from->addresses[each.tensor]) return -1;
        out[i] = (span){from->addresses[each.tensor] + each.offset, each.bytes};
        total += (int64_t)each.bytes;
    }
    return total;
}

static outcome run(call *c, const recipe *r, span *inputs, span *outputs) {
    reduction how = {(element_type)r->element_type, (reduce_op)r->op};
    switch (r->collective) {
    case ALL_REDUCE: return all_reduce(c, how, outputs[0]);
    case ALL_GATHER: return all_gather(c, inputs[0], outputs);
    case REDUCE_SCATTER: return reduce_scatter(c, how, inputs, outputs[0]);
    case EXCHANGE: return exchange(c, inputs, outputs);
    default: return barrier(c);
    }
}

/* This is `ShmTransport._run`. It returns false with an exception set. */
static bool run_recorded(Repeater *self, PyObject *parts, PyObject *spec, const recipe *r, span *inputs,
                         span *outputs) {
    record *entry = &self->recent[self->repeats++ % RECENT_CALLS];
    Py_XDECREF(entry->call);
    *entry = (record){.number = ++self->calls, .call = Py_NewRef(spec), .is_running = true};
    clock_gettime(CLOCK_MONOTONIC, &entry->start);
    self->current = Py_NewRef(spec);

    python_call c = start_call((Channel *)PART(CHANNEL), (claim){r->signature, r->balance, 0}, PART(ON_STALL));
    PyObject *matched = finish_call(&c, run(&c.call, r, inputs, outputs));
    if (matched == Py_False) call_aside(PART(ON_MISMATCH), false);
    if (matched != Py_True) call_aside(PART(ON_FAILURE), true);
    Py_XDECREF(matched);

    entry->is_running = false;
    Py_CLEAR(self->current);
    return matched == Py_True;
}

/* Earlier calls must be done, the group alive, and the caller no signal handler within a call. */
static bool is_idle(const Repeater *self, PyObject *parts) {
    PyObject *failure = PyObject_GetAttr(PART(MEMBERSHIP), failure_name);
    Py_XDECREF(failure);
    return failure == Py_None && !self->current && PyObject_Size(PART(QUEUED)) == 0;
}

/* Return whether the call has been made. If not, an exception may be set. */
static bool repeat(Repeater *self, PyObject *parts, PyObject *learned, const side *output, const side *input) {
    const recipe *r = (const recipe *)PyBytes_AsString(PyTuple_GetItem(learned, 1));
    span inputs[MAX_RANKS], outputs[MAX_RANKS];
    int64_t written = locate(r->places + r->inputs, r->outputs, output, outputs);
    if (written < 0 || locate(r->places, r->inputs, input, inputs) < 0) return false;
    if (written) {
        PyObject *none = PyObject_CallFunctionObjArgs(PART(INCREMENT_VERSIONS), output->tensors, NULL);
        if (!none) return false;
        Py_DECREF(none);
    }
    if (!call_aside(PART(ACQUIRE), false)) return false;
    bool is_made = is_idle(self, parts) &&
                   run_recorded(self, parts, PyTuple_GetItem(learned, 0), r, inputs, outputs);
    return call_aside(PART(RELEASE), false) && is_made;
}

/* Return the key of `(function, sync, output, input, *settings)`, or NULL if the call has none. */
static PyObject *key_of(PyObject *parts, PyObject *const *args, Py_ssize_t count, side *output, side *input) {
    call_key key;
    key.length = 0;
    PyObject *const types[2] = {PART(TENSOR_TYPE), PART(PARAMETER_TYPE)};
    bool in_place = args[3] == args[2];
    bool has_key = add_word(&key, (uintptr_t)args[0]) && add_word(&key, in_place) &&
                   add_side(&key, args[2], types, output) &&
                   (in_place || add_side(&key, args[3], types, input));
    for (Py_ssize_t i = 4; has_key && i < count; i++) has_key = add_setting(&key, args[i], PART(OP_TYPE));
    if (has_key) return PyBytes_FromStringAndSize((char *)key.words, (Py_ssize_t)(key.length * sizeof(uint64_t)));
    /* Python's own checks will meet the same fault, and explain it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return NULL;
}

/* Return `function(first, *rest)`. */
static PyObject *call_with(PyObject *function, PyObject *first, PyObject *const *rest, Py_ssize_t count) {
    PyObject *arguments = PyTuple_New(count + 1);
    if (!arguments) return NULL;
    for (Py_ssize_t i = 0; i <= count; i++) PyTuple_SetItem(arguments, i, Py_NewRef(i ? rest[i - 1] : first));
    PyObject *result = PyObject_CallObject(function, arguments);
    Py_DECREF(arguments);
    return result;
}

static PyObject *Repeater_call(Repeater *self, PyObject *const *args, Py_ssize_t count) {
    if (count < 4 || !self->parts) {
        PyErr_SetString(PyExc_TypeError, "takes an open repeater, and at least 4 arguments");
        return NULL;
    }
    /* Another thread may close the repeater, or forget the recipe, while this one waits. */
    PyObject *parts = Py_NewRef(self->parts), *result = NULL;
    side output, input;
    output.tensors = input.tensors = NULL;
    PyObject *key = args[1] == Py_True ? key_of(parts, args, count, &output, &input) : NULL;
    PyObject *learned = key ? Py_XNewRef(PyDict_GetItemWithError(PART(RECIPES), key)) : NULL;
    bool is_recipe = learned && learned != Py_None;
    if (is_recipe && repeat(self, parts, learned, &output, args[3] == args[2] ? &output : &input))
        result = Py_NewRef(PyTuple_GetItem(learned, 2));
    else if (!PyErr_Occurred())
        result = key && !learned ? call_with(PART(LEARN), key, args, count)
                                 : call_with(args[0], PART(TRANSPORT), args + 1, count - 1);
    Py_XDECREF(learned);
    Py_XDECREF(key);
    Py_XDECREF(input.tensors);
    Py_XDECREF(output.tensors);
    Py_DECREF(parts);
    return result;
}

static PyObject *Repeater_recent(Repeater *self, PyObject *Py_UNUSED(none)) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < RECENT_CALLS && self->recent[i].call; i++) {
        record each = self->recent[i];
        double start = (double)each.start.tv_sec + 1e-9 * (double)each.start.tv_nsec;
        /* Building the tuple may run a finalizer, and so let a call replace the record. */
        Py_INCREF(each.call);
        PyObject *item = Py_BuildValue("LOdO", each.number, each.call, start, each.is_running ? Py_True : Py_False);
        Py_DECREF(each.call);
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *Repeater_set_parts(Repeater *self, PyObject *parts) {
    if (parts != Py_None && !(PyTuple_Check(parts) && PyTuple_Size(parts) == PARTS)) {
        PyErr_SetString(PyExc_TypeError, "takes None, or a tuple of all parts");
        return NULL;
    }
    if (parts != Py_None && !prepare_for_tensors(PART(TENSOR_TYPE))) return NULL;
    PyObject *old = self->parts;
    self->parts = parts == Py_None ? NULL : Py_NewRef(parts);
    Py_XDECREF(old);
    return Py_NewRef(Py_None);
}

static PyObject *Repeater_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    if (!failure_name) failure_name = PyUnicode_InternFromString("failure");
    return failure_name ? PyType_GenericAlloc(type, 0) : NULL;
}

static void Repeater_dealloc(Repeater *self) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    Py_XDECREF(self->parts);
    Py_XDECREF(self->current);
    for (int i = 0; i < RECENT_CALLS; i++) Py_XDECREF(self->recent[i].call);
    PyObject_Free(self);
    Py_DECREF(type);
}

PyType_Spec repeater_spec = {
    .name = "oarlock._native.shm.Repeater",
    .basicsize = sizeof(Repeater),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Repeater_new},
        {Py_tp_dealloc, Repeater_dealloc},
        {Py_tp_methods, (PyMethodDef[]){
            {"call", (PyCFunction)(void (*)(void))Repeater_call, METH_FASTCALL, NULL},
            {"recent", (PyCFunction)Repeater_recent, METH_NOARGS, NULL},
            {"set_parts", (PyCFunction)Repeater_set_parts, METH_O, NULL},
            {NULL},
        }},
        {Py_tp_members, (PyMemberDef[]){
            {"current", T_OBJECT, offsetof(Repeater, current), 0, NULL},
            {"calls", T_LONGLONG, offsetof(Repeater, calls), 0, NULL},
            {NULL},
        }},
        {0},
    },
};
