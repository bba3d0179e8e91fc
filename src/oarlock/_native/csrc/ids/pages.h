/* Huge pages for blocks that grow by realloc. In small ones, each id would also miss the TLB. */
#pragma once

#include <stddef.h>

/* The size to ask for, which is at least `bytes`. Linux keeps a block's huge pages whole when it
 * moves the block, but only if that fills a whole number of them. */
size_t pages_rounded(size_t bytes);

/* Only advice. A small block is left alone. */
void pages_prefer_huge(void *block, size_t bytes);
