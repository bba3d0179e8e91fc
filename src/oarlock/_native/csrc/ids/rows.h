/* These functions pass over scattered rows of floats. In a large table each row misses the cache
 * and the TLB, so one pass does all the work on a row. */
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

/* Compute target[positions[i]] += scale * source[i]. */
bool rows_add(rows target, const int64_t *positions, size_t count, rows source, float scale);

/* Copy the rows' values out, add `seen` to their shows and clicks, and reset their ages. */
bool rows_visit(rows table, const int64_t *positions, size_t count, rows seen, rows values);
