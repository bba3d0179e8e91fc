#include "arguments.h"

#include "dlpack.h"

/* Every argument starts with one of these, so different arguments never give the same words. */
enum { NOTHING, TENSOR, LIST, MEMBER, NUMBER };

static const dlpack_exchange_api *dlpack;
static PyObject *is_neg;

static void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject

bool prepare_for_tensors(PyObject *tensor_type) {
    if (is_neg) return true;
    OWNED *capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
    if (!capsule || !(dlpack = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"))) return false;
    if (dlpack->major != DLPACK_MAJOR || !dlpack->view) dlpack = NULL; /* no tensor then has a key */
    return (is_neg = PyObject_GetAttrString(tensor_type, "is_neg"));
}

static bool is_list(PyObject *object) { return PyList_CheckExact(object) || PyTuple_CheckExact(object); }

bool add_word(call_key *key, uint64_t word) {
    if (key->length == MAX_KEY_WORDS) return false;
    key->words[key->length++] = word;
    return true;
}

static bool add_number(call_key *key, PyObject *number) {
    if (!PyLong_CheckExact(number)) return false;
    long long value = PyLong_AsLongLong(number);
    return value >= 0 && add_word(key, (uint64_t)value);
}

static bool add_numbers(call_key *key, PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0 || !add_word(key, (uint64_t)count)) return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!add_number(key, PyTuple_GetItem(tuple, i))) return false;
    return true;
}

static bool add_contiguous_shape(call_key *key, const dlpack_tensor *view) {
    uint64_t stride = 1;
    for (int dim = view->ndim - 1; dim >= 0; stride *= (uint64_t)view->shape[dim--])
        if ((view->shape[dim] > 1 && (uint64_t)view->strides[dim] != stride) ||
            !add_word(key, (uint64_t)view->shape[dim]))
            return false;
    return true;
}

static bool add_tensor(call_key *key, PyObject *tensor, PyObject *const types[2], char **address) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!dlpack || (type != types[0] && type != types[1])) return false;
    /* DLPack shows neither a pending negation nor a pending conjugation. */
    OWNED *negated = PyObject_CallFunctionObjArgs(is_neg, tensor, NULL);
    dlpack_tensor view;
    if (negated != Py_False || dlpack->view(tensor, &view) || view.device_type != DLPACK_CPU ||
        view.type_code == DLPACK_COMPLEX || (view.ndim && !view.strides))
        return false;
    *address = view.data ? view.data + view.byte_offset : NULL;
    uint64_t dtype = (uint64_t)view.type_lanes << 16 | (uint64_t)view.type_bits << 8 | view.type_code;
    return add_word(key, (uint64_t)view.ndim << 32 | dtype) && add_contiguous_shape(key, &view);
}

bool add_side(call_key *key, PyObject *argument, PyObject *const types[2], side *out) {
    out->count = 0;
    if (argument == Py_None) return add_word(key, NOTHING);
    bool listed = is_list(argument);
    if (!(out->tensors = listed ? PySequence_Tuple(argument) : PyTuple_Pack(1, argument))) return false;
    out->count = PyTuple_Size(out->tensors);
    if (out->count > MAX_RANKS || !add_word(key, listed ? LIST : TENSOR) || !add_word(key, (uint64_t)out->count))
        return false;
    for (Py_ssize_t i = 0; i < out->count; i++)
        if (!add_tensor(key, PyTuple_GetItem(out->tensors, i), types, &out->addresses[i])) return false;
    return true;
}

bool add_setting(call_key *key, PyObject *setting, PyObject *enumeration) {
    if (setting == Py_None || (PyObject *)Py_TYPE(setting) == enumeration)
        return add_word(key, MEMBER) && add_word(key, (uintptr_t)setting);
    if (!is_list(setting)) return add_word(key, NUMBER) && add_number(key, setting);
    OWNED *numbers = PySequence_Tuple(setting);
    return numbers && add_word(key, LIST) && add_numbers(key, numbers);
}
