#include "rows.h"

#include <string.h>

enum { ROWS_AHEAD = 16 };

static inline float *row_of(rows matrix, int64_t position) {
    return (float *)(matrix.first + position * matrix.stride);
}

/* Return the row at positions[i], and prefetch both ends of a later row. */
static inline float *walk(rows matrix, const int64_t *positions, size_t i, size_t count) {
    if (i + ROWS_AHEAD < count && matrix.width) {
        float *later = row_of(matrix, positions[i + ROWS_AHEAD]);
        __builtin_prefetch(later, 1);
        __builtin_prefetch(later + matrix.width - 1, 1);
    }
    return row_of(matrix, positions[i]);
}

static bool are_within(rows matrix, const int64_t *positions, size_t count) {
    for (size_t i = 0; i < count; i++)
        if ((uint64_t)positions[i] >= matrix.count) return false;
    return true;
}

static bool has_shape(rows matrix, size_t count, size_t width) {
    return matrix.count == count && matrix.width == width;
}

bool rows_add(rows target, const int64_t *positions, size_t count, rows source, float scale) {
    if (!has_shape(source, count, target.width) || !are_within(target, positions, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        float *restrict sum = walk(target, positions, i, count), *restrict term = row_of(source, i);
        for (size_t j = 0; j < target.width; j++) sum[j] += scale * term[j];
    }
    return true;
}

bool rows_visit(rows table, const int64_t *positions, size_t count, rows seen, rows values) {
    if (table.width < COUNTS || !has_shape(values, count, table.width - COUNTS) ||
        !has_shape(seen, count, AGE) || !are_within(table, positions, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        float *row = walk(table, positions, i, count), *events = row_of(seen, i);
        row[SHOWS] += events[SHOWS];
        row[CLICKS] += events[CLICKS];
        row[AGE] = 0;
        memcpy(row_of(values, i), row + COUNTS, values.width * sizeof(float));
    }
    return true;
}
