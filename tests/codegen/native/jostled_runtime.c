// The runtime, for ThreadSanitizer, which sees only what threads really do. Here several threads get some of a launch's
// tasks even on a busy machine, threads are shed and taken back, a batch pauses after most waves, and experts keep
// seeming to be out of memory.
#define _GNU_SOURCE
#include <string.h>

#include "host.h"
#include "shedding.h"

static void fickle_review(shedding *s, double time) {
    static atomic_uint calls; // relaxed operations order nothing, so they hide no race
    s->wanted = s->threads - (s->threads > 1 && atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed) % 8 == 7);
}

#define review fickle_review
#include "pool.h"

// With its first tasks of a launch in hand, a thread waits for another to take some.
static tasks shared_tasks(worker *self, int64_t total, int32_t most) {
    static atomic_long arrivals;
    static _Thread_local int working;
    tasks own = next_tasks(self, total, most);
    if (!working) {
        long seen = atomic_fetch_add_explicit(&arrivals, 1, memory_order_relaxed) + 1;
        for (int nap = 0; nap < 100 && own.first == 0 && own.end < total && self->pool->active > 1; nap++)
            if (atomic_load_explicit(&arrivals, memory_order_relaxed) == seen) usleep(20);
    }
    working = own.first >= 0;
    return own;
}

static int fickle_mincore(void *start, size_t bytes, unsigned char *resident) {
    static atomic_uint calls;
    memset(resident, atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed) % 5 == 4, bytes / getpagesize());
    return 0;
}

#define next_tasks shared_tasks
#define next_task(self, total) shared_tasks(self, total, 1).first
#define mincore fickle_mincore
#define PAUSE_SECONDS 1e-4
#include "runtime.c"
