#include "bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    SPIN_NS = 20 * 1000,
    YIELD_NS = 1000 * 1000,
    CROWDED_YIELDS = 32,
    SLEEP_NS = 50 * 1000 * 1000,
    PAUSES_PER_CLOCK_READ = 32,
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void pause_cpu(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool spin(const bell *b, uint32_t seen) {
    int64_t start = now_ns();
    for (int64_t waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < PAUSES_PER_CLOCK_READ; i++) {
            if (bell_rings(b) != seen) return true;
            pause_cpu();
        }
        /* Even with a core for each rank, the scheduler sometimes puts two on one. */
        if (waited > SPIN_NS) sched_yield();
    }
    return false;
}

static bool yield(const bell *b, uint32_t seen) {
    for (int i = 0; i < CROWDED_YIELDS; i++) {
        sched_yield();
        if (bell_rings(b) != seen) return true;
    }
    return false;
}

void bell_ring(bell *b) {
    /* This is sequentially consistent, as in bell_await: either the ringer sees the sleeper, or the
     * sleeper's futex call sees the new count. */
    atomic_fetch_add(&b->rings, 1);
    if (atomic_load(&b->sleepers)) syscall(SYS_futex, &b->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

bool bell_await(bell *b, uint32_t seen, wait_style style) {
    if (bell_rings(b) != seen) return true;
    if (style == WAIT_SPIN && spin(b, seen)) return true;
    if (style == WAIT_YIELD && yield(b, seen)) return true;

    struct timespec limit = {.tv_nsec = SLEEP_NS};
    atomic_fetch_add(&b->sleepers, 1);
    syscall(SYS_futex, &b->rings, FUTEX_WAIT, seen, &limit, NULL, 0);
    atomic_fetch_sub(&b->sleepers, 1);
    return bell_rings(b) != seen;
}
