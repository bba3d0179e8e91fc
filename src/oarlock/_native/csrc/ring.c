#include "ring.h"

#include <string.h>

/* Progress is announced this often, so that the two ends copy at the same time. */
enum { STRIDE_BYTES = 64 * 1024 };

static void announce(_Atomic uint64_t *cursor, uint64_t position, station *peer) {
    if (position == atomic_load_explicit(cursor, memory_order_relaxed)) return;
    atomic_store_explicit(cursor, position, memory_order_release);
    bell_ring(&peer->mail);
}

/* How much can be copied in one go at `position`, a ring's capacity being a power of two. */
static size_t next_stride(uint64_t position, size_t capacity, size_t available, size_t wanted) {
    size_t before_wrap = capacity - (position & (capacity - 1));
    return min_size(min_size(available, wanted), min_size(before_wrap, STRIDE_BYTES));
}

size_t ring_write(const channel *c, int receiver, const span *parts, int part_count) {
    ring *r = ring_between(c, c->rank, receiver);
    size_t capacity = ring_capacity(c->size);
    uint64_t first = atomic_load_explicit(&r->written, memory_order_relaxed), position = first;
    for (int i = 0; i < part_count; i++) {
        for (size_t done = 0; done < parts[i].bytes;) {
            if (done) announce(&r->written, position, &c->stations[receiver]);
            size_t used = position - atomic_load_explicit(&r->read, memory_order_acquire);
            size_t stride = next_stride(position, capacity, capacity - used, parts[i].bytes - done);
            if (!stride) goto full;
            memcpy(r->data + (position & (capacity - 1)), parts[i].start + done, stride);
            position += stride;
            done += stride;
        }
    }
full:
    announce(&r->written, position, &c->stations[receiver]);
    return position - first;
}

size_t ring_readable(const channel *c, int sender) {
    ring *r = ring_between(c, sender, c->rank);
    return atomic_load_explicit(&r->written, memory_order_acquire) -
           atomic_load_explicit(&r->read, memory_order_relaxed);
}

size_t ring_read(const channel *c, int sender, span into) {
    ring *r = ring_between(c, sender, c->rank);
    size_t capacity = ring_capacity(c->size), done = 0, stride;
    uint64_t position = atomic_load_explicit(&r->read, memory_order_relaxed);
    while ((stride = next_stride(position, capacity, ring_readable(c, sender), into.bytes - done))) {
        memcpy(into.start + done, r->data + (position & (capacity - 1)), stride);
        position += stride;
        done += stride;
        announce(&r->read, position, &c->stations[sender]);
    }
    return done;
}
