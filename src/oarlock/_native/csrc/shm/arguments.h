/* A call's key holds all that can decide how it is checked and run, but not where its tensors lie.
 * Tensors are read through DLPack, so nothing here depends on PyTorch's ABI. */
#ifndef OARLOCK_ARGUMENTS_H
#define OARLOCK_ARGUMENTS_H

#include <Python.h>

#include "channel.h"

enum { MAX_KEY_WORDS = 4096 };

typedef struct {
    uint64_t words[MAX_KEY_WORDS];
    size_t length;
} call_key;

/* A side is a call's output or its input: None, a tensor, or a list of tensors. */
typedef struct {
    PyObject *tensors; /* a tuple, which keeps them alive even if the caller's list changes */
    Py_ssize_t count;
    char *addresses[MAX_RANKS];
} side;

/* Prepare to read tensors of this type and of its subclasses. */
bool prepare_for_tensors(PyObject *tensor_type);

/* These add to a key. They return false for an argument that has no key, and then may have set an
 * exception. */

bool add_word(call_key *key, uint64_t word);

/* A tensor has a key if it is of one of the two `types`, and is plain, contiguous CPU memory. The
 * caller releases `out->tensors`, even after a failure. */
bool add_side(call_key *key, PyObject *argument, PyObject *const types[2], side *out);

/* A setting has a key if it is None, a member of `enumeration`, an int, or a list of ints. */
bool add_setting(call_key *key, PyObject *setting, PyObject *enumeration);

#endif
