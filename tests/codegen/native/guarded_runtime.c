// The runtime, with a gap that AddressSanitizer watches after each piece of a thread's scratch memory.
#define _GNU_SOURCE
#include <sanitizer/asan_interface.h>
#include <string.h>

#include "pool.h"

enum { GAP = 4096 };

static _Thread_local struct {
    int64_t offset, bytes;
} pieces[32];
static _Thread_local int piece_count;

static int64_t guarded_carve(int64_t *used, int64_t bytes) {
    if (!*used) piece_count = 0;
    pieces[piece_count].bytes = bytes;
    return pieces[piece_count++].offset = carve(used, bytes + GAP);
}

// Old contents are overwritten with NaN, so that a result which depends on them is wrong.
static char *guarded_scratch(worker *self, int64_t used, int carved) {
    if (!carved) {
        int64_t bytes = used;
        used = 0;
        guarded_carve(&used, bytes);
    }
    ASAN_UNPOISON_MEMORY_REGION(self->scratch.data, self->scratch.size);
    char *base = scratch(self, used);
    memset(base, 0xff, used);
    ASAN_POISON_MEMORY_REGION(base, used);
    for (int i = 0; i < piece_count; i++) ASAN_UNPOISON_MEMORY_REGION(base + pieces[i].offset, pieces[i].bytes);
    return base;
}

#define scratch(self, used) guarded_scratch(self, used, 0)
#include "stages.h"
#undef scratch
#define scratch(self, used) guarded_scratch(self, used, 1)
#define carve guarded_carve
#include "runtime.c"
