/* This is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the rule by which the elements
 * of a draw get their values from it. It needs no other file, so any kernel can inline it. */
#ifndef OARLOCK_PHILOX_H
#define OARLOCK_PHILOX_H

#include <stdint.h>

#define PHILOX_INLINE static inline __attribute__((always_inline))

/* Word i of a draw is word i % 4 of its block i / 4. The key is the seed, and the counter is the
 * block and then the draw. This turns a counter (a, b, c, d) into its block. Each of them is 64
 * bits wide, or a vector of such lanes, of which only the low halves matter. */
#define PHILOX_ROUNDS(seed, a, b, c, d, multiply_low_halves)                                       \
    _Pragma("GCC unroll 10") for (uint32_t round = 0; round < 10; round++) {                       \
        __typeof__(a) left = multiply_low_halves(a, 0xd2511f53);                                   \
        __typeof__(a) right = multiply_low_halves(c, 0xcd9e8d57);                                  \
        a = right >> 32 ^ b ^ ((uint32_t)(seed) + round * 0x9e3779b9);                             \
        c = left >> 32 ^ d ^ ((uint32_t)((seed) >> 32) + round * 0xbb67ae85);                      \
        b = right, d = left;                                                                       \
    }

#define PHILOX_MULTIPLY(x, factor) ((uint64_t)(uint32_t)(x) * (factor))

/* Write the words of `count` blocks, beginning at block `first`. */
static inline void philox_blocks(uint32_t *words, uint64_t seed, uint64_t draw, uint64_t first,
                                 int64_t count) {
    for (; count > 0; count--, first++) {
        uint64_t a = first, b = first >> 32, c = draw, d = draw >> 32;
        PHILOX_ROUNDS(seed, a, b, c, d, PHILOX_MULTIPLY)
        *words++ = (uint32_t)a, *words++ = (uint32_t)b;
        *words++ = (uint32_t)c, *words++ = (uint32_t)d;
    }
}

/* The vector versions round the count up to a multiple of at most this, so leave room. */
enum { PHILOX_LANES = 8 };

#if defined(__x86_64__)
#include <immintrin.h>

/* Compilers do not find the widening multiplication by themselves. The lanes take the blocks in
 * the order that unpacking turns into a sequence. */
#define PHILOX_VECTOR_BLOCKS(name, features, bits, ...)                                            \
    __attribute__((target(features))) static inline void name(                                     \
        uint32_t *words, uint64_t seed, uint64_t draw, uint64_t first, int64_t count) {            \
        typedef uint64_t lanes __attribute__((vector_size(bits / 8), aligned(4), may_alias));      \
        lanes blocks = (lanes){__VA_ARGS__} + first, *out = (lanes *)words;                        \
        for (; count > 0; count -= bits / 64, blocks += bits / 64) {                               \
            lanes a = blocks, b = blocks >> 32, c = (lanes){0} + draw, d = c >> 32;                \
            PHILOX_ROUNDS(seed, a, b, c, d, PHILOX_MULTIPLY_##bits)                                \
            __m##bits##i ab = (__m##bits##i)((a & UINT32_MAX) | b << 32);                          \
            __m##bits##i cd = (__m##bits##i)((c & UINT32_MAX) | d << 32);                          \
            *out++ = (lanes)_mm##bits##_unpacklo_epi64(ab, cd);                                    \
            *out++ = (lanes)_mm##bits##_unpackhi_epi64(ab, cd);                                    \
        }                                                                                          \
    }
#define PHILOX_MULTIPLY_256(x, factor) (lanes) _mm256_mul_epu32((__m256i)x, _mm256_set1_epi64x(factor))
#define PHILOX_MULTIPLY_512(x, factor) (lanes) _mm512_mul_epu32((__m512i)x, _mm512_set1_epi64(factor))

PHILOX_VECTOR_BLOCKS(philox_blocks_avx2, "avx2", 256, 0, 2, 1, 3)
PHILOX_VECTOR_BLOCKS(philox_blocks_avx512, "avx512f", 512, 0, 4, 1, 5, 2, 6, 3, 7)
#endif

/* This lies strictly between 0 and 1, and no step of it rounds. */
PHILOX_INLINE float philox_uniform(uint32_t word) {
    return (float)(int32_t)(word >> 8 | 1) * 0x1p-24f;
}

/* A mask keeps an element with chance `threshold` / 2^31, which may be 0 or 1. */
PHILOX_INLINE int philox_keeps(uint32_t word, uint32_t threshold) { return word >> 1 < threshold; }

/* Of every `period` consecutive elements, a window takes `length`, beginning at `start`. */
typedef struct {
    int64_t period, start, length;
} philox_window;

/* Return the index in the whole tensor of a shard's element, and shorten `run` to the number of
 * elements that are consecutive from there. Each window is taken of what the earlier ones leave. */
PHILOX_INLINE int64_t philox_locate(const philox_window *windows, int count, int64_t index,
                                    int64_t *run) {
    while (count--) {
        philox_window each = windows[count];
        int64_t within = index % each.length;
        if (*run > each.length - within) *run = each.length - within;
        index = index / each.length * each.period + each.start + within;
    }
    return index;
}

#endif
