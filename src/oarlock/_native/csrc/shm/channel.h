/* A channel is one rank's view of the memory that a group shares, which starts as all zeros.
 *
 * The segment holds a `station` for each rank, then a `ring` for each ordered pair of ranks. */
#ifndef OARLOCK_CHANNEL_H
#define OARLOCK_CHANNEL_H

#include <stddef.h>

#include "bell.h"

enum {
    MAX_RANKS = 512,
    SLOT_BYTES = 256 * 1024, /* what a rank publishes in one round: half of a typical L2 cache */
    PAGE_BYTES = 4096,
};

/* A claim describes a rank's call. A collective goes ahead only if the signatures are equal and the
 * balances sum to zero; see comm/calls.py. */
typedef struct {
    uint64_t signature;
    uint64_t balance;
    uint64_t longest; /* its longest buffer, in bytes, from which all learn the number of rounds */
} claim;

typedef struct {
    /* This rings once a round. The claims share its cache line, so checking them costs no miss. */
    _Alignas(PAGE_BYTES) bell rounds;
    claim claims[2];
    /* A peer rings this when it has sent this rank something, or has made room in a full ring. */
    _Alignas(2 * CACHE_LINE) bell mail;
    _Alignas(PAGE_BYTES) char slots[2][SLOT_BYTES];
} station;

_Static_assert(offsetof(station, claims) + sizeof(claim[2]) <= CACHE_LINE, "claims left the line");

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t written;
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t read;
    _Atomic bool was_full; /* the sender wants to hear when there is room */
    _Alignas(2 * CACHE_LINE) char data[];
} ring;

typedef struct {
    station *stations;
    int rank, size;
    uint32_t round; /* how many rounds this rank has published */
} channel;

typedef struct {
    char *start;
    size_t bytes;
} span;

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

/* The rings into one rank share a fixed budget, so memory per rank does not grow with the group. */
static inline size_t ring_capacity(int size) {
    size_t capacity = 512 * 1024;
    while (capacity * (size_t)(size - 1) > 1024 * 1024) capacity /= 2;
    return capacity;
}

static inline size_t ring_bytes(int size) { return sizeof(ring) + ring_capacity(size); }

static inline size_t segment_bytes(int size) {
    return (size_t)size * (sizeof(station) + (size_t)(size - 1) * ring_bytes(size));
}

static inline ring *ring_between(const channel *c, int sender, int receiver) {
    size_t index = (size_t)(receiver * (c->size - 1) + sender - (sender > receiver));
    return (ring *)((char *)(c->stations + c->size) + index * ring_bytes(c->size));
}

#endif
