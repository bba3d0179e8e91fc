/* These kernels reduce several buffers elementwise, always in the order given. */
#ifndef OARLOCK_REDUCE_H
#define OARLOCK_REDUCE_H

#include <stdbool.h>
#include <stddef.h>

/* The order is that of `_ELEMENT_TYPES` in comm/shm/transport.py. */
typedef enum {
    FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT8, UINT8, INT16, INT32, INT64, ELEMENT_TYPES
} element_type;

/* The values are those of `ReduceOp`. */
typedef enum { OP_SUM, OP_MAX, OP_MIN, OP_PROD, OP_AVG, REDUCE_OPS } reduce_op;

typedef struct {
    element_type type;
    reduce_op op;
} reduction;

/* Reduce `bytes` of each source and store the result in every target. A target may be one of the
 * sources. Half-precision values are combined as float32 and rounded once. */
void reduce(reduction how, char *const *sources, int source_count, char *const *targets,
            int target_count, size_t bytes);

/* Select the widest kernels that this CPU runs, or the portable ones, and return their name. Both
 * give the same bits. */
const char *reduce_select_kernels(bool portable);

#endif
