/* The index numbers 64-bit ids 0, 1, 2... in the order in which they are added.
 *
 * It uses open addressing with linear probing. A slot holds a position and 24 bits of its id's
 * hash, so a probe seldom reads an id that is not the one sought. An id takes 18 to 23 bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t *slots;
    size_t capacity;
    uint64_t *ids; /* by position */
    size_t count;
} id_index;

/* Reserve room for this many more ids. If memory runs out, change nothing and return false. */
bool index_reserve(id_index *index, size_t more);

/* Write each id's position. An absent id gets -1, or with `adds` the next position, for which there
 * must be room. */
void index_find(id_index *index, const uint64_t *ids, size_t count, int64_t *positions, bool adds);

void index_free(id_index *index);
