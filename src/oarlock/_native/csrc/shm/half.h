/* These functions convert between float32 and the two 16-bit formats, rounding to nearest even.
 * They have no branches, so that loops over them vectorise. */
#ifndef OARLOCK_HALF_H
#define OARLOCK_HALF_H

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float widen_bfloat16(uint16_t half) { return float_from_bits((uint32_t)half << 16); }

static inline uint16_t narrow_bfloat16(float value) {
    uint32_t bits = bits_of_float(value);
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(value != value ? 0x7fc0 : rounded);
}

static inline float widen_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t normal = (magnitude << 13) + ((127u - 15) << 23);
    uint32_t not_finite = magnitude << 13 | 0x7f800000;
    return float_from_bits(sign | (magnitude < 0x0400 ? subnormal
                                   : magnitude < 0x7c00 ? normal
                                                        : not_finite));
}

static inline uint16_t narrow_float16(float value) {
    uint32_t bits = bits_of_float(value);
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    /* The last bit of 0.5 is worth 2^-24, so this sum rounds just as a float16 subnormal must. */
    uint32_t subnormal = bits_of_float(float_from_bits(magnitude) + 0.5f) - bits_of_float(0.5f);
    uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t not_finite = magnitude > 0x7f800000 ? 0x7e00 | (magnitude >> 13 & 0x3ff) : 0x7c00;
    return (uint16_t)(sign | (magnitude < bits_of_float(0x1p-14f)  ? subnormal
                              : magnitude < bits_of_float(0x1p16f) ? normal
                                                                   : not_finite));
}

#endif
