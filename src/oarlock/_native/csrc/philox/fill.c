#include "fill.h"

#include <string.h>

/* So many words are made at a time, which stay in the first cache. */
enum { BATCH = 2048 };

#define WRITE_MASK(type)                                                                          \
    for (int64_t i = 0; i < count; i++)                                                           \
    ((type *)out)[i] = philox_keeps(words[i], threshold) ? (type)pattern : 0

PHILOX_INLINE void convert(const shard *target, char *restrict out, const uint32_t *restrict words,
                           int64_t count) {
    uint32_t threshold = target->threshold;
    uint64_t pattern = target->pattern;
    if (target->kind == WORDS)
        memcpy(out, words, (size_t)count * sizeof *words);
    else if (target->kind == UNIFORM)
        for (int64_t i = 0; i < count; i++) ((float *)out)[i] = philox_uniform(words[i]);
    else if (target->itemsize == 1)
        WRITE_MASK(uint8_t);
    else if (target->itemsize == 2)
        WRITE_MASK(uint16_t);
    else if (target->itemsize == 4)
        WRITE_MASK(uint32_t);
    else
        WRITE_MASK(uint64_t);
}

PHILOX_INLINE void fill_runs(const shard *target, __typeof__(philox_blocks) *write_blocks) {
    _Alignas(64) uint32_t words[BATCH + 4 * PHILOX_LANES];
    for (int64_t done = 0, run; done < target->count; done += run) {
        run = target->count - done < BATCH ? target->count - done : BATCH;
        int64_t first = philox_locate(target->windows, target->window_count, done, &run);
        int64_t skipped = first % 4, blocks = (skipped + run + 3) / 4;
        write_blocks(words, target->seed, target->draw, (uint64_t)first / 4, blocks);
        convert(target, target->memory + done * target->itemsize, words + skipped, run);
    }
}

static void fill_portable(const shard *target) { fill_runs(target, philox_blocks); }

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void fill_avx2(const shard *target) {
    fill_runs(target, philox_blocks_avx2);
}

__attribute__((target("avx512f,avx512bw,avx512vl"))) static void fill_avx512(const shard *target) {
    fill_runs(target, philox_blocks_avx512);
}
#endif

static void (*selected)(const shard *) = fill_portable;

bool fill_select_kernels(const char *name) {
    if (!strcmp(name, "portable")) selected = fill_portable;
#if defined(__x86_64__)
    else if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2"))
        selected = fill_avx2;
    else if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512vl"))
        selected = fill_avx512;
#endif
    else
        return false;
    return true;
}

void fill(const shard *target) { selected(target); }
