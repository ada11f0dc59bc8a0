// Finds the memory of the NumPy arrays in a Python tuple. Asking Python for it takes longer than a small kernel runs.
#pragma once
#include "kernel.h"

// What follows an array's object header. NumPy's own macros are compiled into extensions, so it cannot change.
typedef struct {
    char *data;
    int dimensions;
    const void *sizes, *strides, *base, *type;
    int flags;
} array_fields;

enum { C_CONTIGUOUS = 1 };

int32_t lc_run_arrays(lc_direct *call, uintptr_t tuple) {
    const char *const *items = (const char *const *)(tuple + call->tuple_header);
    for (int32_t index = 0; index < call->count; index++) {
        const array_fields *array = (const array_fields *)(items[index] + call->object_header);
        if (!(array->flags & C_CONTIGUOUS)) return -2;
        call->io[index] = array->data;
    }
    call->segment->error = UINT64_MAX;
    int32_t status = lc_run(call->pool, call->step, call->segment, 1, call->io);
    return status ? status : call->segment->error == UINT64_MAX ? 0 : -3;
}
