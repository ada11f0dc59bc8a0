// The runtime, for AddressSanitizer. It is shown a gap after each piece of a thread's scratch memory, and a launch may
// touch only its own buffers among the activations, the state and the constants.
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
#include "attention.h"
#include "matmul.h"

// `support/guards.py` writes these. The list ends with a record of no rows.
typedef struct {
    int64_t launch; // -1 for an arena, which is closed but for the running launch's buffers
    int64_t domain; // of activations; -1 if `base` is given
    char *base;
    int64_t offset, rows, stride, bytes;
} permit;

extern const void *permits;

static void set_guards(const launch *at, int64_t number, int closed) {
    for (const permit *p = permits; p->rows; p++) {
        for (int64_t row = 0; row < p->rows && p->launch == number; row++) {
            char *start = (p->domain < 0 ? p->base : at->site.arenas[p->domain].base) + p->offset + row * p->stride;
            if (closed) ASAN_POISON_MEMORY_REGION(start, p->bytes);
            else ASAN_UNPOISON_MEMORY_REGION(start, p->bytes);
        }
    }
}

// Guards hold for all threads, so one runs at a time. The first to come takes all of a launch's tasks.
static void guard(const launch *at, int running) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    static int begun;
    if (running) pthread_mutex_lock(&turn);
    for (const permit *p = permits; p->rows && !begun; p++) // NaN, as in scratch memory
        if (p->launch < 0 && p->domain >= 0) memset(at->site.arenas[p->domain].base, 0xff, p->bytes);
    begun = 1;
    set_guards(at, -1, running);
    if (running) set_guards(at, at->entry - at->site.step->launches, 0);
    else pthread_mutex_unlock(&turn);
}

#define run_stages(at, kernel) (guard(at, 1), run_stages(at, kernel), guard(at, 0))
#define run_matmul(at, kernel) (guard(at, 1), run_matmul(at, kernel), guard(at, 0))
#define run_attention(at, kernel) (guard(at, 1), run_attention(at, kernel), guard(at, 0))
#include "runtime.c"
