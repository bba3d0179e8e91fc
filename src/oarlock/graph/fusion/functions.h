/* The functions that generated kernels call.
 *
 * They use only the operations that IEEE 754 defines exactly, in a fixed order, so that every
 * processor and compiler gives the same bits. They have no branches, so that loops over them are
 * vectorised. */

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define INFINITE __builtin_inff()

typedef float float32;
typedef uint16_t bfloat16;
typedef uint8_t boolean;
typedef int64_t int64;

typedef union {
    float value;
    uint32_t bits;
} word;

INLINE uint32_t bits_of(float x) { return (word){.value = x}.bits; }
INLINE float with_bits(uint32_t bits) { return (word){.bits = bits}.value; }

INLINE float rounded_to_boolean(float x) { return x != 0 ? 1.0f : 0.0f; }

/* This keeps a NaN only if its low bits are clear, as they are if it comes from a bfloat16. */
INLINE float nearest_bfloat16(float x) {
    const uint32_t bits = bits_of(x);
    return with_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

INLINE float rounded_to_bfloat16(float x) { return x != x ? __builtin_nanf("") : nearest_bfloat16(x); }

INLINE float from_float32(float32 x) { return x; }
INLINE float from_bfloat16(bfloat16 x) { return with_bits((uint32_t)x << 16); }
INLINE float from_boolean(boolean x) { return x; }
INLINE float from_int64(int64 x) { return x; }

/* These take a value that has been rounded. */
INLINE float32 to_float32(float x) { return x; }
INLINE bfloat16 to_bfloat16(float x) { return bits_of(x) >> 16; }
INLINE boolean to_boolean(float x) { return (int32_t)x; }

/* These return NaN if either operand is. */
INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }
INLINE float smaller(float a, float b) { return (a < b) | (a != a) ? a : b; }

/* The logarithm of 2 is split so that a product with its first part is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* e^x is 2^power * (1 + rest). */
typedef struct {
    int32_t power;
    float rest;
} exponential;

INLINE exponential exponential_of(float x) {
    const float shift = 0x1.8p23f, shifted = x * 1.44269504f + shift, power = shifted - shift;
    const float r = x - power * LN2_HIGH - power * LN2_LOW, square = r * r;
    const float low = 1.0f / 2 + r * (1.0f / 6), middle = 1.0f / 24 + r * (1.0f / 120);
    const float high = 1.0f / 720 + r * (1.0f / 5040);
    const float rest = r + square * (low + square * (middle + square * high));
    return (exponential){(int32_t)(bits_of(shifted) - bits_of(shift)), rest};
}

INLINE float two_to_the(int32_t power) { return with_bits((uint32_t)(power + 127) << 23); }

/* Scaling takes two steps, to reach the largest floats and the subnormal ones. */
INLINE float scaled(float x, int32_t power) {
    return x * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
}

/* A select that the compiler cannot turn into a branch around what follows. */
INLINE float unless(int is_replaced, float x, float replacement) {
    const uint32_t mask = -(uint32_t)is_replaced;
    return with_bits((bits_of(x) & ~mask) | (bits_of(replacement) & mask));
}

INLINE float exp_of(float x) {
    /* Some processors underflow slowly, and masked scores would all do so. */
    const int is_zero = x < -104;
    const exponential e = exponential_of(unless(is_zero, unless(x > 89, x, 89), 0));
    return unless(is_zero, scaled(1 + e.rest, e.power), 0);
}

/* This holds for an x of at most 80. */
INLINE float bounded_expm1(float x) {
    const exponential e = exponential_of(unless(x < -20, x, -20));
    const float scale = two_to_the(e.power);
    return e.rest * scale + (scale - 1);
}

INLINE float expm1_of(float x) { return unless(x > 20, bounded_expm1(x), exp_of(x)); }

INLINE float tanh_of(float x) {
    const float twice = 2 * __builtin_fabsf(x), e = bounded_expm1(unless(twice > 20, twice, 20));
    return __builtin_copysignf(e / (e + 2), x);
}

INLINE float log_of(float x) {
    /* x is 2^power * m, with m within a factor of the root of 2 from 1. */
    const int is_tiny = x < 0x1p-126f;
    const uint32_t root = 0x3f3504f3, above = bits_of(x * unless(is_tiny, 1, 0x1p24f)) - root;
    const float power = ((int32_t)above >> 23) - 24 * is_tiny;
    const float m = with_bits((above & 0x7fffff) + root), s = (m - 1) / (m + 1), q = s * s;
    const float series = q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
    const float finite = power * LN2_HIGH + (2 * s + (s * series + power * LN2_LOW));
    const float positive = unless(!(x < INFINITE), finite, x);
    return unless(x == 0, unless(x < 0, positive, __builtin_nanf("")), -INFINITE);
}

INLINE float log1p_of(float x) {
    const float sum = 1 + x;
    return unless((sum == 1) | (x == INFINITE), log_of(sum) * (x / (sum - 1)), x);
}

/* This is formula 7.1.26 of Abramowitz and Stegun, for an x that is not negative. */
INLINE float erfc_of(float x) {
    const float t = 1 / (1 + 0.3275911f * x);
    const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    return t * (0.254829592f + t * (-0.284496736f + t * high)) * exp_of(-x * x);
}

INLINE float erf_of(float x) {
    const float size = __builtin_fabsf(x), q = x * x;
    const float high = 1.0f / 42 - q * (1.0f / 216 - q * (1.0f / 1320));
    const float near = 1.12837917f * x * (1 - q * (1.0f / 3 - q * (1.0f / 10 - q * high)));
    return unless(size < 0.5f, __builtin_copysignf(1 - erfc_of(size), x), near);
}

INLINE float sigmoid(float x) { return 1 / (1 + exp_of(-x)); }

INLINE float silu_slope(float x) {
    const float s = sigmoid(x);
    return s * (1 + x * (1 - s));
}

INLINE float normal_cdf(float x) {
    return 0.5f + __builtin_copysignf(0.5f - 0.5f * erfc_of(__builtin_fabsf(x) * 0.70710678f), x);
}

INLINE float gelu(float x) { return x * normal_cdf(x); }

INLINE float gelu_slope(float x) {
    const float scaled = __builtin_fabsf(x) * 0.70710678f; /* as above, to share the exponential */
    return normal_cdf(x) + x * 0.39894228f * exp_of(-scaled * scaled);
}

INLINE float gelu_tanh(float x) { return tanh_of(0.79788456f * (x + 0.044715f * (x * x * x))); }
INLINE float tanh_gelu(float x) { return 0.5f * x * (1 + gelu_tanh(x)); }

INLINE float tanh_gelu_slope(float x) {
    const float t = gelu_tanh(x), inner = 0.79788456f * (1 + 3 * 0.044715f * (x * x));
    return 0.5f * (1 + t) + 0.5f * x * (1 - t * t) * inner;
}

INLINE float softplus(float x, float beta, float threshold) {
    return unless(x * beta > threshold, log1p_of(exp_of(x * beta)) / beta, x);
}

INLINE float softplus_slope(float x, float threshold) { return unless(x > threshold, sigmoid(x), 1); }

/* A reduction has this many lanes, however wide the processor's vectors are. */
#define LANES 32

#define REDUCTION(name, combine, neutral)                                                          \
    __attribute__((noinline, unused)) static float name(const float *row, int width) {             \
        if (width > 64 * LANES) { /* Halving keeps the error of a long sum small. */               \
            const int half = width / (2 * LANES) * LANES;                                          \
            return combine(name(row, half), name(row + half, width - half));                       \
        }                                                                                          \
        float lanes[LANES];                                                                        \
        EACH(j, LANES) lanes[j] = neutral;                                                         \
        for (; width >= LANES; width -= LANES, row += LANES) {                                     \
            EACH(j, LANES) lanes[j] = combine(lanes[j], row[j]);                                   \
        }                                                                                          \
        EACH(j, width) lanes[j] = combine(lanes[j], row[j]);                                       \
        EACH(j, 16) lanes[j] = combine(lanes[j], lanes[j + 16]);                                   \
        EACH(j, 8) lanes[j] = combine(lanes[j], lanes[j + 8]);                                     \
        EACH(j, 4) lanes[j] = combine(lanes[j], lanes[j + 4]);                                     \
        return combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]));                  \
    }
#define EACH(j, count) _Pragma("omp simd") for (int j = 0; j < count; j++)

INLINE float plus(float a, float b) { return a + b; }

REDUCTION(row_sum, plus, 0)
REDUCTION(row_max, larger, -INFINITE)
