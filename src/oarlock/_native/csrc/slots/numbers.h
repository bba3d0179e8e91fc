/* These functions read decimal numbers several times faster than the C library, in any locale.
 *
 * Each reader takes the number at `at`, looks no further than `end`, and returns where the number
 * stops: NULL if there is none, or if its type cannot hold it. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { SAFE_DIGITS = 19, EXACT_POWERS = 22 };

/* This slower reader handles the floats that `read_float` cannot round with certainty. */
const char *read_float_slowly(const char *at, const char *end, float *number);

static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

static inline const char *after_sign(const char *at, const char *end) {
    return at + (at < end && (*at == '-' || *at == '+'));
}

/* The first character is the lowest byte. */
static inline uint64_t eight_characters(const char *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap64(word);
}

/* Combine neighbouring digits into pairs, those into fours, and those into one number. */
static inline uint64_t value_of_eight(uint64_t digits) {
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
    return (digits * 10000 + (digits >> 32)) & 0xffffffff;
}

/* Append digits to `number`, modulo 2^64. Taking eight at once spares a branch on each, which
 * numbers of mixed lengths would mispredict. */
static inline const char *append_digits(const char *at, const char *end, uint64_t *number) {
    static const uint32_t SCALES[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000};
    for (; end - at >= 8; at += 8) {
        uint64_t digits = eight_characters(at) ^ 0x3030303030303030;
        uint64_t above_nine = (digits | (digits + 0x7676767676767676)) & 0x8080808080808080;
        if (above_nine) {
            int count = __builtin_ctzll(above_nine) / 8;
            *number = *number * SCALES[count] + value_of_eight(digits << (56 - 8 * count) << 8);
            return at + count;
        }
        *number = *number * 100000000 + value_of_eight(digits);
    }
    for (; at < end && is_digit(*at); at++) *number = *number * 10 + (uint64_t)(*at - '0');
    return at;
}

static inline const char *read_unsigned(const char *at, const char *end, uint64_t *number) {
    *number = 0;
    const char *stop = append_digits(at, end, number);
    if (stop - at <= SAFE_DIGITS) return stop > at ? stop : NULL;
    while (stop - at > SAFE_DIGITS + 1 && *at == '0') at++;
    bool fits = stop - at == SAFE_DIGITS + 1 && memcmp(at, "18446744073709551615", 20) <= 0;
    return fits ? stop : NULL;
}

/* Read an integer from -2^63 to 2^64 - 1, as its 64 bits. */
static inline const char *read_id(const char *at, const char *end, uint64_t *id) {
    const char *stop = read_unsigned(after_sign(at, end), end, id);
    if (!stop || *at != '-') return stop;
    *id = -*id;
    return (int64_t)*id <= 0 ? stop : NULL;
}

/* Return whether a double that is a few units off might round to the wrong float. */
static inline bool is_near_a_tie(double number) {
    enum { DROPPED_BITS = DBL_MANT_DIG - FLT_MANT_DIG, MARGIN = 4 };
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    uint64_t dropped = bits & ((1u << DROPPED_BITS) - 1), tie = 1u << (DROPPED_BITS - 1);
    return dropped >= tie - MARGIN && dropped <= tie + MARGIN;
}

/* Read the nearest float, as `strtof` would. */
static inline const char *read_float(const char *at, const char *end, float *number) {
    static const double POWERS[EXACT_POWERS + 1] = {
        1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
        1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22,
    };
    uint64_t mantissa = 0, exponent = 0;
    const char *whole = after_sign(at, end), *stop = append_digits(whole, end, &mantissa);
    int64_t digits = stop - whole, power = 0;
    if (stop < end && *stop == '.') {
        const char *fraction = stop + 1;
        stop = append_digits(fraction, end, &mantissa);
        digits += stop - fraction;
        power = fraction - stop;
    }
    if (stop < end && (*stop == 'e' || *stop == 'E')) {
        const char *sign = stop + 1;
        stop = read_unsigned(after_sign(sign, end), end, &exponent);
        if (!stop || exponent > INT16_MAX) return read_float_slowly(at, end, number);
        power += *sign == '-' ? -(int64_t)exponent : (int64_t)exponent;
    }
    if (!digits || digits > SAFE_DIGITS || power < -EXACT_POWERS || power > EXACT_POWERS)
        return read_float_slowly(at, end, number);
    double size = power <= 0 ? mantissa / POWERS[-power] : mantissa * POWERS[power];
    if (size > FLT_MAX || is_near_a_tie(size)) return read_float_slowly(at, end, number);
    *number = (float)(*at == '-' ? -size : size);
    return stop;
}
