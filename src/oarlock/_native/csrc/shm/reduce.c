/* The kernels are written once, as plain loops that are inlined into one entry point for each
 * instruction set; the compiler vectorises each copy. */
#include "reduce.h"

#include "half.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define KERNEL static inline __attribute__((always_inline)) void

/* Work goes block by block through an accumulator. A small one keeps all the buffers streaming. */
enum { BLOCK_BYTES = 256, BLOCK_HALVES = BLOCK_BYTES / sizeof(uint16_t) };

/* This computes out = a op b, where `out` may be `a`. Integers are added and multiplied as
 * `Wrapping`, an unsigned type, because signed overflow is undefined. MAX and MIN propagate a NaN,
 * as torch's do. */
#define EACH _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)
#define DEFINE_KERNELS(name, T, Wrapping)                                                          \
    KERNEL combine_##name(reduce_op op, T *out, const T *a, const T *b, size_t count) {            \
        if (op == OP_MAX) {                                                                        \
            EACH out[i] = (a[i] > b[i]) | (a[i] != a[i]) ? a[i] : b[i];                            \
        } else if (op == OP_MIN) {                                                                 \
            EACH out[i] = (a[i] < b[i]) | (a[i] != a[i]) ? a[i] : b[i];                            \
        } else if (op == OP_PROD) {                                                                \
            EACH out[i] = (T)((Wrapping)a[i] * (Wrapping)b[i]);                                    \
        } else {                                                                                   \
            EACH out[i] = (T)((Wrapping)a[i] + (Wrapping)b[i]);                                    \
        }                                                                                          \
    }                                                                                              \
    KERNEL fold_##name(reduce_op op, T *out, char *const *sources, int n, size_t at, size_t bytes) { \
        size_t count = bytes / sizeof(T);                                                          \
        const T *so_far = (const T *)(sources[0] + at);                                            \
        for (int k = 1; k < n; k++, so_far = out)                                                  \
            combine_##name(op, out, so_far, (const T *)(sources[k] + at), count);                  \
    }

DEFINE_KERNELS(float32, float, float)
DEFINE_KERNELS(float64, double, double)
DEFINE_KERNELS(int8, int8_t, uint32_t)
DEFINE_KERNELS(uint8, uint8_t, uint32_t)
DEFINE_KERNELS(int16, int16_t, uint32_t)
DEFINE_KERNELS(int32, int32_t, uint32_t)
DEFINE_KERNELS(int64, int64_t, uint64_t)

/* Multiplying is faster than dividing, and gives the same bits when n is a power of two. */
#define DEFINE_AVERAGE(name, T)                                                                    \
    KERNEL average_##name(T *sums, int n, size_t count) {                                          \
        if (n & (n - 1)) {                                                                         \
            EACH sums[i] /= (T)n;                                                                  \
        } else {                                                                                   \
            EACH sums[i] *= 1 / (T)n;                                                              \
        }                                                                                          \
    }

DEFINE_AVERAGE(float32, float)
DEFINE_AVERAGE(float64, double)

typedef struct {
    void (*widen)(float *out, const uint16_t *in, size_t count);
    void (*narrow)(uint16_t *out, const float *in, size_t count);
} half_format;

KERNEL widen_bfloat16s(float *out, const uint16_t *in, size_t count) {
    EACH out[i] = widen_bfloat16(in[i]);
}

KERNEL narrow_bfloat16s(uint16_t *out, const float *in, size_t count) {
    EACH out[i] = narrow_bfloat16(in[i]);
}

static void widen_float16s(float *out, const uint16_t *in, size_t count) {
    EACH out[i] = widen_float16(in[i]);
}

static void narrow_float16s(uint16_t *out, const float *in, size_t count) {
    EACH out[i] = narrow_float16(in[i]);
}

KERNEL fold_halves(reduction how, half_format float16, uint16_t *out, char *const *sources, int n,
                   size_t at, size_t bytes) {
    _Alignas(64) float so_far[BLOCK_HALVES], next[BLOCK_HALVES];
    size_t count = bytes / sizeof(uint16_t);
    for (int k = 0; k < n; k++) {
        const uint16_t *in = (const uint16_t *)(sources[k] + at);
        if (how.type == BFLOAT16) widen_bfloat16s(k ? next : so_far, in, count);
        else float16.widen(k ? next : so_far, in, count);
        if (k) combine_float32(how.op, so_far, so_far, next, count);
    }
    if (how.op == OP_AVG) average_float32(so_far, n, count);
    if (how.type == BFLOAT16) narrow_bfloat16s(out, so_far, count);
    else float16.narrow(out, so_far, count);
}

KERNEL fold(reduction how, half_format float16, void *out, char *const *sources, int n, size_t at,
            size_t bytes) {
    switch (how.type) {
    case FLOAT32:
        fold_float32(how.op, out, sources, n, at, bytes);
        if (how.op == OP_AVG) average_float32(out, n, bytes / sizeof(float));
        break;
    case FLOAT64:
        fold_float64(how.op, out, sources, n, at, bytes);
        if (how.op == OP_AVG) average_float64(out, n, bytes / sizeof(double));
        break;
    case INT8: fold_int8(how.op, out, sources, n, at, bytes); break;
    case UINT8: fold_uint8(how.op, out, sources, n, at, bytes); break;
    case INT16: fold_int16(how.op, out, sources, n, at, bytes); break;
    case INT32: fold_int32(how.op, out, sources, n, at, bytes); break;
    case INT64: fold_int64(how.op, out, sources, n, at, bytes); break;
    default: fold_halves(how, float16, out, sources, n, at, bytes);
    }
}

typedef struct {
    reduction how;
    char *const *sources, *const *targets;
    int source_count, target_count;
    size_t bytes;
} task;

/* A full block has a constant size, so its loops unroll. `volatile` keeps its copy as vector moves:
 * the compiler would pick `rep movs`, which is slow to start. */
KERNEL reduce_block(const task *t, half_format float16, size_t at, size_t bytes) {
    typedef char vector __attribute__((vector_size(32), aligned(1)));
    _Alignas(64) char block[BLOCK_BYTES];
    fold(t->how, float16, block, t->sources, t->source_count, at, bytes);
    for (int k = 0; k < t->target_count; k++) {
        volatile vector *target = (volatile vector *)(t->targets[k] + at);
        if (bytes < BLOCK_BYTES) memcpy(t->targets[k] + at, block, bytes);
        else for (size_t i = 0; i < BLOCK_BYTES / sizeof(vector); i++) target[i] = ((vector *)block)[i];
    }
}

/* Adding two ranks' float32 is most of training's work, and needs no accumulator. */
KERNEL add_float32_pair(const task *t) {
    const float *a = (const float *)t->sources[0], *b = (const float *)t->sources[1];
    float *first = (float *)t->targets[0], *last = (float *)t->targets[t->target_count - 1];
    float scale = t->how.op == OP_AVG ? 0.5f : 1.0f;
    size_t count = t->bytes / sizeof(float);
    EACH first[i] = last[i] = (a[i] + b[i]) * scale;
}

KERNEL reduce_blocks(const task *t, half_format float16) {
    bool adds = t->how.op == OP_SUM || t->how.op == OP_AVG;
    if (adds && t->how.type == FLOAT32 && t->source_count == 2 && t->target_count <= 2) {
        add_float32_pair(t);
        return;
    }
    size_t at = 0;
    for (; at + BLOCK_BYTES <= t->bytes; at += BLOCK_BYTES) reduce_block(t, float16, at, BLOCK_BYTES);
    if (at < t->bytes) reduce_block(t, float16, at, t->bytes - at);
}

static void reduce_portable(const task *t) {
    reduce_blocks(t, (half_format){widen_float16s, narrow_float16s});
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 static void widen_float16s_avx2(float *out, const uint16_t *in, size_t count) {
    size_t whole = count - count % 8;
    for (size_t i = 0; i < whole; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + i))));
    for (size_t i = whole; i < count; i++) out[i] = _cvtsh_ss(in[i]);
}

AVX2 static void narrow_float16s_avx2(uint16_t *out, const float *in, size_t count) {
    size_t whole = count - count % 8;
    for (size_t i = 0; i < whole; i += 8)
        _mm_storeu_si128((__m128i *)(out + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    for (size_t i = whole; i < count; i++) out[i] = _cvtss_sh(in[i], _MM_FROUND_TO_NEAREST_INT);
}

AVX2 static void reduce_avx2(const task *t) {
    reduce_blocks(t, (half_format){widen_float16s_avx2, narrow_float16s_avx2});
}
#endif

static void (*selected)(const task *) = reduce_portable;

const char *reduce_select_kernels(bool portable) {
#if defined(__x86_64__)
    /* Every CPU with AVX2 also has F16C. */
    if (!portable && __builtin_cpu_supports("avx2")) {
        selected = reduce_avx2;
        return "avx2";
    }
#endif
    selected = reduce_portable;
    return "portable";
}

void reduce(reduction how, char *const *sources, int source_count, char *const *targets,
            int target_count, size_t bytes) {
    if (source_count > 1) {
        selected(&(task){how, sources, targets, source_count, target_count, bytes});
        return;
    }
    for (int k = 0; k < target_count && bytes; k++) memmove(targets[k], sources[0], bytes);
}
