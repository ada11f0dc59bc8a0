// The runtime, for ThreadSanitizer, which sees only what threads really do. Here every thread gets some of a launch's
// tasks even on a busy machine, a batch pauses after most waves, and experts keep seeming to be out of memory.
#define _GNU_SOURCE
#include <string.h>

#include "pool.h"

// Relaxed operations order nothing, so they hide no race.
static tasks shared_tasks(worker *self, int64_t total, int32_t most) {
    static atomic_long arrivals;
    static _Thread_local long rounds, working;
    tasks own = next_tasks(self, total, most);
    if (!working) {
        atomic_fetch_add_explicit(&arrivals, 1, memory_order_relaxed);
        long all = ++rounds * self->pool->threads;
        for (int nap = 0; nap < 1000 && atomic_load_explicit(&arrivals, memory_order_relaxed) < all; nap++) usleep(20);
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
