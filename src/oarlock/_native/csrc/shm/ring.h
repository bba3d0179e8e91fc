/* A ring buffer carries bytes from each rank to each other rank. These functions never wait. */
#ifndef OARLOCK_RING_H
#define OARLOCK_RING_H

#include "channel.h"

/* Each function moves as many bytes as it can, and returns their number. */
size_t ring_write(const channel *c, int receiver, const span *parts, int part_count);
size_t ring_read(const channel *c, int sender, span into);

size_t ring_readable(const channel *c, int sender);

#endif
