/* This is Adam's update of float32 weights, which writes their 16-bit copy in the same pass. */
#include <Python.h>

#include "../shm/half.h"

typedef struct {
    /* The gradient is multiplied by `scale`, and `l2` times the weight is added to it. */
    float scale, l2;
    /* Decoupled weight decay multiplies the weight by this. */
    float shrink;
    float beta1, rest1, beta2, rest2, eps;
    /* These hold the two bias corrections. */
    float step_size, root_of_correction;
} settings;

typedef struct {
    void *weights, *gradients, *means, *squares, *copies;
    size_t count;
    int is_bfloat16;
    settings with;
} task;

#define KERNEL static inline __attribute__((always_inline)) void

KERNEL loop(float *restrict weights, const float *restrict gradients, float *restrict means,
            float *restrict squares, uint16_t *restrict copies, size_t count, settings s,
            int is_bfloat16) {
    for (size_t i = 0; i < count; i++) {
        float gradient = gradients[i] * s.scale + s.l2 * weights[i];
        float mean = means[i] = s.beta1 * means[i] + s.rest1 * gradient;
        float square = squares[i] = s.beta2 * squares[i] + s.rest2 * gradient * gradient;
        float divisor = __builtin_sqrtf(square) / s.root_of_correction + s.eps;
        float weight = weights[i] = weights[i] * s.shrink - s.step_size * mean / divisor;
        copies[i] = is_bfloat16 ? narrow_bfloat16(weight) : narrow_float16(weight);
    }
}

KERNEL run(const task *t) {
    if (t->is_bfloat16)
        loop(t->weights, t->gradients, t->means, t->squares, t->copies, t->count, t->with, 1);
    else
        loop(t->weights, t->gradients, t->means, t->squares, t->copies, t->count, t->with, 0);
}

/* Every instruction set gives the same bits. */
static void run_portably(const task *t) { run(t); }
static void (*selected)(const task *) = run_portably;

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void run_with_avx2(const task *t) { run(t); }
#endif

static int address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *update(PyObject *Py_UNUSED(module), PyObject *args) {
    task t;
    settings *s = &t.with;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "(O&O&O&O&O&)np(ffffffffff)", address, &t.weights, address,
                          &t.gradients, address, &t.means, address, &t.squares, address, &t.copies,
                          &count, &t.is_bfloat16, &s->scale, &s->l2, &s->shrink, &s->beta1,
                          &s->rest1, &s->beta2, &s->rest2, &s->eps, &s->step_size,
                          &s->root_of_correction))
        return NULL;
    t.count = count > 0 ? (size_t)count : 0;
    Py_BEGIN_ALLOW_THREADS
    selected(&t);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"update", update, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef module = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.adam",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_adam(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) selected = run_with_avx2;
#endif
    return PyModuleDef_Init(&module);
}
