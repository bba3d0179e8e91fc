/* The driver calls a kernel's function for each row, on PyTorch's threads.
 *
 * Threads take whole blocks of rows. A total is summed within each block, and then over the blocks
 * in order, so it does not depend on the number of threads. `launch.py` mirrors the structures. */

#include <stdlib.h>
#include <string.h>

#define MOST_DIMS 8

typedef void row_function(void *const *rows, const int *widths, const float *numbers,
                          float *buffers, int64_t pitch);
/* This is GOMP_parallel, from the OpenMP library that PyTorch has loaded. */
typedef void parallel_function(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    int64_t itemsize, is_total;
    /* A row has so many elements, which lie `step` bytes apart. */
    int64_t width, step;
    /* These are the dims that number the rows, innermost first, with their strides in bytes. */
    int64_t dims, sizes[MOST_DIMS], strides[MOST_DIMS];
} operand;

typedef struct {
    row_function *function;
    const operand *operands;
    const int *widths;
    const float *numbers;
    int64_t count, buffers, pitch;
    /* A flat kernel splits a long row into pieces of at most `pitch`, which count as rows. */
    int64_t rows, pieces, length, rows_per_block;
} geometry;

typedef struct {
    const geometry *shape;
    char *const *tensors;
    /* For each operand that is a total, these are the blocks' sums. */
    float **sums;
    int64_t blocks, next_block;
} launch;

/* A cursor is at one row of an operand, and can take so many steps along the innermost dim. */
typedef struct {
    char *row;
    int64_t steps;
} cursor;

static cursor cursor_at(const operand *x, char *tensor, int64_t row) {
    cursor found = {tensor, x->sizes[0] - row % x->sizes[0]};
    for (int dim = 0; dim < x->dims; row /= x->sizes[dim++])
        found.row += row % x->sizes[dim] * x->strides[dim];
    return found;
}

static void gather(const operand *x, const char *row, int width, void *into) {
#define GATHER(type)                                                                               \
    if (x->itemsize == sizeof(type) && x->step == 0) {                                             \
        const type value = *(const type *)row;                                                     \
        EACH(j, width)((type *)into)[j] = value;                                                   \
    } else if (x->itemsize == sizeof(type)) {                                                      \
        for (int j = 0; j < width; j++) ((type *)into)[j] = *(const type *)(row + j * x->step);    \
    }
    GATHER(float32) GATHER(bfloat16) GATHER(boolean)
}

static void run_block(const launch *job, int64_t block, float *buffers) {
    const geometry *shape = job->shape;
    const int64_t first = block * shape->rows_per_block, after = first + shape->rows_per_block;
    cursor cursors[shape->count];
    void *rows[shape->count];
    memset(cursors, 0, sizeof cursors);
    for (int64_t row = first; row < after && row < shape->rows; row++) {
        const int is_split = shape->pieces > 1;
        const int64_t start = is_split ? row % shape->pieces * shape->pitch : 0;
        const int piece = shape->length - start < shape->pitch ? shape->length - start : shape->pitch;
        for (int k = 0; k < shape->count; k++) {
            const operand *x = &shape->operands[k];
            if (x->is_total) {
                rows[k] = job->sums[k] + block * x->width;
                continue;
            }
            if (cursors[k].steps-- > 1)
                cursors[k].row += x->strides[0];
            else
                cursors[k] = cursor_at(x, job->tensors[k], row);
            rows[k] = cursors[k].row;
            if (x->width > 1 && x->step != x->itemsize) {
                rows[k] = buffers + (shape->buffers + k) * shape->pitch;
                gather(x, cursors[k].row, is_split ? piece : x->width, rows[k]);
            }
        }
        shape->function(rows, is_split ? &piece : shape->widths, shape->numbers, buffers,
                        shape->pitch);
    }
}

/* A thread that gets no memory leaves the blocks to the others. */
static void take_blocks(void *data) {
    launch *job = data;
    const geometry *shape = job->shape;
    float *buffers = aligned_alloc(64, (shape->buffers + shape->count) * shape->pitch * sizeof(float));
    for (int64_t block; buffers;) {
        if ((block = __atomic_fetch_add(&job->next_block, 1, __ATOMIC_RELAXED)) >= job->blocks) break;
        run_block(job, block, buffers);
    }
    free(buffers);
}

static void finish_total(const operand *x, float *sums, int64_t blocks, void *into) {
    for (int64_t block = 1; block < blocks; block++) {
        EACH(j, x->width) sums[j] += sums[block * x->width + j];
    }
    if (x->itemsize == sizeof(float32))
        memcpy(into, sums, x->width * sizeof(float32));
    else
        for (int j = 0; j < x->width; j++)
            ((bfloat16 *)into)[j] = to_bfloat16(rounded_to_bfloat16(sums[j]));
}

/* Return whether there was memory for it. */
int run(const geometry *shape, char *const *tensors, parallel_function *parallel, int threads) {
    float *sums[shape->count];
    launch job = {shape, tensors, sums, (shape->rows - 1) / shape->rows_per_block + 1, 0};
    int has_memory = 1;
    for (int k = 0; k < shape->count; k++) {
        const operand *x = &shape->operands[k];
        sums[k] = x->is_total ? calloc(job.blocks * x->width, sizeof(float)) : NULL;
        has_memory &= sums[k] || !x->is_total;
    }
    if (has_memory && parallel && threads > 1 && job.blocks > 1)
        parallel(take_blocks, &job, threads, 0);
    else if (has_memory)
        take_blocks(&job);
    const int is_done = job.next_block >= job.blocks;
    for (int k = 0; k < shape->count; k++) {
        if (sums[k] && is_done) finish_total(&shape->operands[k], sums[k], job.blocks, tensors[k]);
        free(sums[k]);
    }
    return is_done;
}
