/* Blocks that grow by realloc get huge pages. With small pages, each id would also miss the TLB. */
#pragma once

#include <stddef.h>

/* Return the size to allocate, which is at least `bytes`. Linux keeps a block's huge pages whole
 * when it moves the block, but only if the block fills a whole number of them. */
size_t pages_rounded(size_t bytes);

/* This only advises the kernel, and ignores a small block. */
void pages_prefer_huge(void *block, size_t bytes);
