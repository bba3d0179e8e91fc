/* This is softmax down the columns of a dense matrix of scores, in float32 or bfloat16.
 *
 * Threads take whole blocks of rows, and the blocks' sums are combined in order. So neither the
 * number of threads nor the instruction set changes a bit of a result. */
#include <Python.h>
#include <float.h>
#include <math.h>

#include "../shm/half.h"

#define INLINE static inline __attribute__((always_inline))
#define BLOCK 64

/* This is GOMP_parallel, from the OpenMP library that PyTorch has loaded. */
typedef void parallel_function(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    void *scores;
    Py_ssize_t rows, columns;
    int is_bfloat16;
    /* To sum, each block writes its own row of both. To normalize, all blocks read one row. */
    float *largest, *factors;
    int normalizes;
    Py_ssize_t next_block;
    parallel_function *parallel;
    int threads;
} task;

/* This is e^x for an x that is not positive, by Cephes's polynomial for a power of two. */
INLINE float exponential(float x) {
    const float shift = 0x1.8p23f + 127, power = x * 1.44269504f, shifted = power + shift;
    const float r = power - (shifted - shift);
    float fraction = fmaf(1.535336188e-4f, r, 1.339887440e-3f);
    fraction = fmaf(fmaf(fraction, r, 9.618437357e-3f), r, 5.550332471e-2f);
    fraction = fmaf(fmaf(fmaf(fraction, r, 2.402264791e-1f), r, 6.931472029e-1f), r, 1);
    /* A mask, since the compiler would turn a selection into a branch around all of the above. */
    const uint32_t mask = -(uint32_t)!(power < -126);
    const float result = fraction * float_from_bits(bits_of_float(shifted) << 23 & mask);
    return float_from_bits(bits_of_float(result) & mask);
}

INLINE float load(const void *scores, Py_ssize_t at, int is_bfloat16) {
    return is_bfloat16 ? widen_bfloat16(((const uint16_t *)scores)[at])
                       : ((const float *)scores)[at];
}

/* A NaN is never the largest, but it does reach the total. */
INLINE void sum(const void *restrict scores, Py_ssize_t rows, Py_ssize_t columns,
                float *restrict largest, float *restrict totals, int is_bfloat16) {
    for (Py_ssize_t j = 0; j < columns; j++) largest[j] = -FLT_MAX, totals[j] = 0;
    for (Py_ssize_t i = 0; i < rows; i++)
        for (Py_ssize_t j = 0; j < columns; j++) {
            const float score = load(scores, i * columns + j, is_bfloat16);
            largest[j] = score > largest[j] ? score : largest[j];
        }
    for (Py_ssize_t i = 0; i < rows; i++)
        for (Py_ssize_t j = 0; j < columns; j++)
            totals[j] += exponential(load(scores, i * columns + j, is_bfloat16) - largest[j]);
}

INLINE void normalize(void *restrict scores, Py_ssize_t rows, Py_ssize_t columns,
                      const float *restrict largest, const float *restrict factors,
                      int is_bfloat16) {
    for (Py_ssize_t i = 0; i < rows; i++)
        for (Py_ssize_t j = 0; j < columns; j++) {
            const Py_ssize_t at = i * columns + j;
            const float share = exponential(load(scores, at, is_bfloat16) - largest[j]) * factors[j];
            if (is_bfloat16)
                ((uint16_t *)scores)[at] = narrow_bfloat16(share);
            else
                ((float *)scores)[at] = share;
        }
}

INLINE void take_blocks(task *t, int is_bfloat16) {
    for (;;) {
        const Py_ssize_t block = __atomic_fetch_add(&t->next_block, 1, __ATOMIC_RELAXED);
        const Py_ssize_t left = t->rows - block * BLOCK, rows = left < BLOCK ? left : BLOCK;
        if (rows <= 0) return;
        const Py_ssize_t own = block * t->columns;
        void *scores = (char *)t->scores + own * BLOCK * (is_bfloat16 ? 2 : 4);
        if (t->normalizes)
            normalize(scores, rows, t->columns, t->largest, t->factors, is_bfloat16);
        else
            sum(scores, rows, t->columns, t->largest + own, t->factors + own, is_bfloat16);
    }
}

INLINE void work(task *t) { t->is_bfloat16 ? take_blocks(t, 1) : take_blocks(t, 0); }

static void work_portably(void *t) { work(t); }
static void (*selected)(void *) = work_portably;

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) static void work_with_avx2(void *t) { work(t); }
__attribute__((target("avx512f,avx512bw,avx512vl"))) static void work_with_avx512(void *t) {
    work(t);
}
#endif

static void run(task *t) {
    if (t->parallel && t->threads > 1 && t->rows > BLOCK)
        t->parallel(selected, t, (unsigned)t->threads, 0);
    else
        selected(t);
}

static void combine(const task *t, Py_ssize_t blocks, float *restrict largest,
                    float *restrict totals) {
    const Py_ssize_t columns = t->columns;
    for (Py_ssize_t j = 0; j < columns; j++) largest[j] = -FLT_MAX, totals[j] = 0;
    for (Py_ssize_t at = 0; at < blocks * columns; at += columns)
        for (Py_ssize_t j = 0; j < columns; j++)
            largest[j] = t->largest[at + j] > largest[j] ? t->largest[at + j] : largest[j];
    for (Py_ssize_t at = 0; at < blocks * columns; at += columns)
        for (Py_ssize_t j = 0; j < columns; j++)
            totals[j] += exponential(t->largest[at + j] - largest[j]) * t->factors[at + j];
}

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return !PyErr_Occurred();
}

static int parse(PyObject *args, task *t) {
    return PyArg_ParseTuple(args, "O&nnpO&O&O&i", address, &t->scores, &t->rows, &t->columns,
                            &t->is_bfloat16, address, &t->largest, address, &t->factors, address,
                            &t->parallel, &t->threads);
}

static PyObject *sums(PyObject *Py_UNUSED(module), PyObject *args) {
    task t = {0};
    if (!parse(args, &t)) return NULL;
    const Py_ssize_t blocks = (t.rows + BLOCK - 1) / BLOCK;
    float *largest = t.largest, *totals = t.factors;
    if (!(t.largest = PyMem_Malloc(2 * blocks * t.columns * sizeof(float)))) return PyErr_NoMemory();
    t.factors = t.largest + blocks * t.columns;
    Py_BEGIN_ALLOW_THREADS
    run(&t);
    combine(&t, blocks, largest, totals);
    Py_END_ALLOW_THREADS
    PyMem_Free(t.largest);
    Py_RETURN_NONE;
}

static PyObject *exponentiate(PyObject *Py_UNUSED(module), PyObject *args) {
    task t = {.normalizes = 1};
    if (!parse(args, &t)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    run(&t);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"sums", sums, METH_VARARGS, NULL},
    {"normalize", exponentiate, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {
    PyModuleDef_HEAD_INIT,
    .m_name = "oarlock._native.softmax",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_softmax(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) selected = work_with_avx2;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        selected = work_with_avx512;
#endif
    return PyModuleDef_Init(&module);
}
