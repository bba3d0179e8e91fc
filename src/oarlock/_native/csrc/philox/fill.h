/* These functions fill a rank's shard with its elements of a draw. */
#ifndef OARLOCK_FILL_H
#define OARLOCK_FILL_H

#include <stdbool.h>

#include "philox.h"

enum { MOST_WINDOWS = 64 };

typedef enum { WORDS, UNIFORM, MASK } fill_kind;

typedef struct {
    fill_kind kind;
    char *memory;
    int64_t count;
    int itemsize;
    uint64_t seed, draw;
    int window_count;
    philox_window windows[MOST_WINDOWS];
    /* An element that a mask keeps gets the low bytes of `pattern`, and any other gets zeros. */
    uint32_t threshold;
    uint64_t pattern;
} shard;

void fill(const shard *target);

/* Use the kernels for "portable", "avx2" or "avx512" code, unless this processor lacks them. */
bool fill_select_kernels(const char *name);

#endif
