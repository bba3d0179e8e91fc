#include "pages.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, LARGE = 2 * HUGE_PAGE, ROOM_FOR_MALLOC = 64 };

size_t pages_rounded(size_t bytes) {
    if (bytes < LARGE) return bytes;
    return (bytes + ROOM_FOR_MALLOC + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE - ROOM_FOR_MALLOC;
}

void pages_prefer_huge(void *block, size_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t start = (uintptr_t)block, offset = start % (uintptr_t)getpagesize();
    if (bytes >= LARGE) madvise((void *)(start - offset), offset + bytes, MADV_HUGEPAGE);
#else
    (void)block, (void)bytes;
#endif
}
