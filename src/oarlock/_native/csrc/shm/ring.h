/* A stream of bytes from each rank to each other. Nothing here waits. */
#ifndef OARLOCK_RING_H
#define OARLOCK_RING_H

#include "channel.h"

/* Each moves as much as it can, and returns how much that was. */
size_t ring_write(const channel *c, int receiver, const span *parts, int part_count);
size_t ring_read(const channel *c, int sender, span into);

size_t ring_readable(const channel *c, int sender);

#endif
