#include "ring.h"

#include <string.h>

/* Progress is announced this often, so that the two ends copy at the same time. */
enum { STRIDE_BYTES = 64 * 1024 };

static void announce(ring *r, uint64_t written, station *receiver) {
    if (written == atomic_load_explicit(&r->written, memory_order_relaxed)) return;
    atomic_store_explicit(&r->written, written, memory_order_release);
    bell_ring(&receiver->mail);
}

/* This is sequentially consistent, as in ring_read: either the second check finds room, or the
 * receiver finds the flag. */
static size_t room(ring *r, size_t capacity, uint64_t written) {
    if (written - atomic_load(&r->read) == capacity) atomic_store(&r->was_full, true);
    return capacity - (written - atomic_load(&r->read));
}

/* Return how much can be copied contiguously at `position`. The capacity is a power of two. */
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
            if (done) announce(r, position, &c->stations[receiver]);
            size_t available = room(r, capacity, position);
            size_t stride = next_stride(position, capacity, available, parts[i].bytes - done);
            if (!stride) goto full;
            memcpy(r->data + (position & (capacity - 1)), parts[i].start + done, stride);
            position += stride;
            done += stride;
        }
    }
full:
    announce(r, position, &c->stations[receiver]);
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
        atomic_store(&r->read, position);
        if (atomic_load(&r->was_full) && atomic_exchange(&r->was_full, false))
            bell_ring(&c->stations[sender].mail);
    }
    return done;
}
