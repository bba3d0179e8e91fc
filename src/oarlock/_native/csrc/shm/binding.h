/* The module's two types share these parts of the binding. */
#ifndef OARLOCK_BINDING_H
#define OARLOCK_BINDING_H

#include <Python.h>

#include "collectives.h"

typedef struct {
    PyObject_HEAD
    Py_buffer segment; /* held until deallocation, so no thread ever sees it unmapped */
    channel channel;
    wait_style style;
} Channel;

typedef struct {
    call call;
    PyObject *on_stall;
    PyThreadState *thread;
} python_call;

/* Release the GIL for a collective. While a peer is late, the call handles signals and calls
 * `on_stall`. */
python_call start_call(Channel *self, claim mine, PyObject *on_stall);

/* Take the GIL back. Return whether the ranks' calls matched, or NULL with an exception set. */
PyObject *finish_call(python_call *c, outcome result);

extern PyType_Spec repeater_spec;

#endif
