/* Passes over scattered rows of floats. In a large table each row misses the cache and the TLB, so
 * a pass does all that it can while it is there. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A table's row begins with these, and its values follow. */
enum { SHOWS, CLICKS, AGE, COUNTS };

typedef struct {
    char *first;
    ptrdiff_t stride; /* in bytes */
    size_t count, width;
} rows;

/* Each returns false, having changed nothing, if a shape or a position does not fit. */

/* target[positions[i]] += scale * source[i] */
bool rows_add(rows target, const int64_t *positions, size_t count, rows source, float scale);

/* Copies those rows' values out, adds `seen` to their shows and clicks, and zeroes their ages. */
bool rows_visit(rows table, const int64_t *positions, size_t count, rows seen, rows values);
