/* A bell (doorbell) is a counter in shared memory that other processes can wait on with a futex. */
#ifndef OARLOCK_BELL_H
#define OARLOCK_BELL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define CACHE_LINE 64

typedef struct {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} bell;

/* This says what a waiter does before it sleeps. Waking costs ten times a small collective. */
typedef enum {
    WAIT_SLEEP, /* a background thread: the core is wanted for computing */
    WAIT_YIELD, /* ranks outnumber cores: the awaited rank may need this core */
    WAIT_SPIN,  /* every rank has a core */
} wait_style;

static inline uint32_t bell_rings(const bell *b) {
    return atomic_load_explicit(&b->rings, memory_order_acquire);
}

/* Increment the counter. A process that sees the new count also sees the caller's earlier
 * writes. */
void bell_ring(bell *b);

/* Wait until the count differs from `seen`. Return false after about 50 ms or on a signal, so that
 * the caller can check for dead peers and Ctrl-C. */
bool bell_await(bell *b, uint32_t seen, wait_style style);

#endif
