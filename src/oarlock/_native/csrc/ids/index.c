#include "index.h"

#include <stdlib.h>

#include "pages.h"

enum {
    POSITION_BITS = 40,
    /* A large index misses the cache twice for each id: on its slot, and then on the stored id. */
    SLOTS_AHEAD = 32,
    IDS_AHEAD = 16,
    /* A probe often runs on into the next cache line, so that is fetched too. */
    SLOTS_IN_A_LINE = 8,
    /* Below this size short probes are worth more than memory. */
    SMALL = 1 << 18,
};
static const uint64_t POSITION_MASK = ((uint64_t)1 << POSITION_BITS) - 1;

/* This is MurmurHash3's finaliser. Servers shard ids by another hash, or each server's ids would
 * cluster in its table. */
static inline uint64_t hash_of(uint64_t id) {
    id = (id ^ id >> 33) * 0xff51afd7ed558ccdULL;
    id = (id ^ id >> 33) * 0xc4ceb9fe1a85ec53ULL;
    return id ^ id >> 33;
}

static inline size_t home_of(const id_index *index, uint64_t hash) {
    return (size_t)((unsigned __int128)hash * index->capacity >> 64);
}

/* A slot is 0 while it is empty. */
static inline uint64_t slot_for(uint64_t hash, size_t position) {
    return hash << POSITION_BITS | (position + 1);
}

static inline size_t position_in(uint64_t slot) { return (slot & POSITION_MASK) - 1; }

static inline size_t after(const id_index *index, size_t at) {
    return at + 1 == index->capacity ? 0 : at + 1;
}

/* Return the first slot from `at` on that is empty or has this hash's bits. No id is read. */
static inline size_t candidate(const id_index *index, size_t at, uint64_t hash) {
    while (index->slots[at] && (index->slots[at] ^ hash << POSITION_BITS) > POSITION_MASK)
        at = after(index, at);
    return at;
}

/* Return the id's slot, or the empty slot where it belongs. */
static inline uint64_t *probe(const id_index *index, uint64_t id, uint64_t hash) {
    for (size_t at = home_of(index, hash);; at = after(index, at)) {
        uint64_t *slot = &index->slots[at = candidate(index, at, hash)];
        if (!*slot || index->ids[position_in(*slot)] == id) return slot;
    }
}

static inline uint64_t *first_slot(const id_index *index, uint64_t id) {
    return &index->slots[home_of(index, hash_of(id))];
}

/* Return the stored id that `probe` will read first, if there is one. */
static inline uint64_t *likely_id(const id_index *index, uint64_t id) {
    uint64_t hash = hash_of(id), slot = index->slots[candidate(index, home_of(index, hash), hash)];
    return &index->ids[slot ? position_in(slot) : 0];
}

bool index_reserve(id_index *index, size_t more) {
    size_t count = index->count + more;
    if (count >= POSITION_MASK) return false;
    if (count < index->capacity / 5 * (count < SMALL ? 2 : 4)) return true;
    size_t capacity = count < SMALL ? 4 * count + 16 : count / 8 * 15;
    /* Pages that are never touched cost nothing, so neither does the room for later ids, nor the
     * new slots until the old ones are gone. */
    size_t bytes = pages_rounded((capacity + SLOTS_IN_A_LINE) * sizeof(uint64_t));
    uint64_t *ids = realloc(index->ids, bytes);
    if (!ids) return false;
    index->ids = ids;
    uint64_t *slots = calloc(bytes, 1);
    if (!slots) return false;
    pages_prefer_huge(ids, bytes);
    pages_prefer_huge(slots, bytes);
    free(index->slots);
    index->slots = slots;
    index->capacity = capacity;
    for (size_t i = 0; i < index->count; i++) {
        if (i + SLOTS_AHEAD < index->count)
            __builtin_prefetch(first_slot(index, ids[i + SLOTS_AHEAD]));
        uint64_t hash = hash_of(ids[i]);
        *probe(index, ids[i], hash) = slot_for(hash, i);
    }
    return true;
}

void index_find(id_index *index, const uint64_t *ids, size_t count, int64_t *positions, bool adds) {
    size_t prefetched = index->count >= SMALL && count > SLOTS_AHEAD ? count - SLOTS_AHEAD : 0;
    for (size_t i = 0; i < count; i++) {
        if (i < prefetched) {
            uint64_t *later = first_slot(index, ids[i + SLOTS_AHEAD]);
            __builtin_prefetch(later);
            __builtin_prefetch(later + SLOTS_IN_A_LINE - 1);
            __builtin_prefetch(likely_id(index, ids[i + IDS_AHEAD]));
        }
        uint64_t hash = hash_of(ids[i]), *slot = probe(index, ids[i], hash);
        if (!*slot && adds) {
            index->ids[index->count] = ids[i];
            *slot = slot_for(hash, index->count++);
        }
        positions[i] = *slot ? (int64_t)position_in(*slot) : -1;
    }
}

void index_free(id_index *index) {
    free(index->slots);
    free(index->ids);
}
