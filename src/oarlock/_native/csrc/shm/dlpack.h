/* This declares as much of version 1 of DLPack's C ABI as it takes to look at a tensor. */
#ifndef OARLOCK_DLPACK_H
#define OARLOCK_DLPACK_H

#include <stdint.h>

enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1, DLPACK_COMPLEX = 5 };

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

/* A tensor type offers this table in the capsule `__dlpack_c_exchange_api__`. */
typedef struct {
    uint32_t major, minor;
    void *unused[4];
    /* This returns 0, or sets an exception. The view lasts only until Python runs again. */
    int (*view)(void *tensor, dlpack_tensor *out);
} dlpack_exchange_api;

#endif
