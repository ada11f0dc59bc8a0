// Runs one pass outside Python: under qemu, or under a sanitiser. `support/driven.py` writes its input.
//
// In: the threads, the segments and the number of buffers; each buffer's size and bytes; then links, each of which
// stores a pointer in a buffer. The first three buffers are the step, the segments and the table of arguments.
// Out: the bytes of every buffer. Each has an allocation of its own, so that a sanitiser knows where it ends.
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

enum { TO_KERNELS = -1, TO_FORMAT = -2 };

const lc_kernel *lc_kernels(void);
const lc_format *format_numbered(int64_t index);

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return value;
}

int main(void) {
    int64_t threads = number(), segments = number(), count = number(), sizes[count];
    void *buffers[count];
    for (int64_t i = 0; i < count; i++) {
        sizes[i] = number();
        if (posix_memalign(&buffers[i], 64, sizes[i]) || fread(buffers[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    for (int64_t links = number(); links > 0; links--) {
        int64_t buffer = number(), place = number(), target = number(), offset = number();
        const void **pointer = (const void **)((char *)buffers[buffer] + place);
        if (target == TO_KERNELS) *pointer = lc_kernels();
        else if (target == TO_FORMAT) *pointer = format_numbered(offset);
        else *pointer = (char *)buffers[target] + offset;
    }
    lc_pool *pool = lc_pool_new(threads);
    int status = lc_run(pool, buffers[0], buffers[1], segments, buffers[2]);
    while (status == 1) status = lc_resume(pool);
    lc_pool_free(pool);
    for (int64_t i = 0; i < count; i++) {
        fwrite(buffers[i], 1, sizes[i], stdout);
        free(buffers[i]);
    }
    return status;
}
