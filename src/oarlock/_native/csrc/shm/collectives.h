/* These collectives run over a channel. Each blocks until this rank's outputs are complete. Arrays
 * of spans have one entry for each rank. */
#ifndef OARLOCK_COLLECTIVES_H
#define OARLOCK_COLLECTIVES_H

#include "channel.h"
#include "reduce.h"

typedef enum {
    DONE,
    MISMATCHED, /* every rank gets this, before any output is written */
    ABANDONED,  /* `keep_waiting` said no; the channel is out of step for good */
    OUT_OF_MEMORY,
} outcome;

typedef struct call {
    channel *channel;
    claim claim;
    wait_style style;
    /* This is called about every 50 ms while a peer is late. `naps` counts from 0 in each wait. */
    bool (*keep_waiting)(struct call *self, int naps);
} call;

outcome barrier(call *c);

/* Everyone gets `mine`, in `theirs[rank]`. With one span that is not empty, it is a broadcast. */
outcome all_gather(call *c, span mine, span *theirs);

/* `sends[j]` on rank i arrives in `receives[i]` on rank j. Empty spans make gather and scatter. */
outcome exchange(call *c, span *sends, span *receives);

/* Rank j's `output` becomes the reduction of everyone's `inputs[j]`. */
outcome reduce_scatter(call *c, reduction how, span *inputs, span output);

outcome all_reduce(call *c, reduction how, span data);

/* This is all_reduce for data that every rank has mapped, so no copy passes through the slots. */
outcome all_reduce_mapped(call *c, reduction how, const span *copies);

#endif
