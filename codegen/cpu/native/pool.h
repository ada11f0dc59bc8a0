// The thread pool: a barrier, shared tasks, and each thread's scratch memory.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

enum { EXCHANGE_BYTES = 16 << 20, HUGE_PAGE = 2 << 20 };
#define SPIN_SECONDS 20e-6 // then a waiting thread yields its core,
#define YIELD_SECONDS 2e-3 // and after this long, it sleeps

typedef struct {
    char *data;
    int64_t size;
} region;

typedef struct {
    // How many of this thread's tasks have been taken, for each launch of a wave. Waves alternate between the two
    // sets, which are padded to lie in cache lines of their own.
    _Alignas(128) atomic_int taken[2][2 * LC_WAVE_WIDTH];
    _Alignas(128) lc_pool *pool;
    int32_t id, parity, slot, tried;
    int32_t worked; // whether it has taken a task since the batch last paused
    region scratch;
    pthread_t thread;
} worker;

struct lc_pool {
    _Alignas(128) atomic_uint arrived;
    _Alignas(128) atomic_uint generation;
    atomic_int sleepers;
    _Alignas(128) int32_t threads;
    pid_t owner;           // the process in which the threads run; a forked child starts its own
    void (*job)(worker *); // none tells the threads to end
    void *context;
    worker *workers;
    atomic_int failed; // memory ran out
    double deadline;   // for the batch to pause
    int32_t many_rows; // whether the batch has enough rows for one wave to outlast the deadline
    atomic_int cut;    // the deadline has passed within this wave, so no more tasks are given out
    char *exchange;    // for each launch of a wave, memory through which its tasks can pass results
    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct forward *forward;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static char *map_memory(int64_t size) {
    void *data = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return data == MAP_FAILED ? NULL : data;
}

static void release(region *memory) {
    if (memory->data) munmap(memory->data, (size_t)memory->size);
    *memory = (region){0};
}

// At least `size` bytes, whose contents are lost when it grows; null if there is no memory.
static char *reserve(region *memory, int64_t size) {
    if (size >= memory->size) {
        release(memory);
        size = lc_round_up(size + 1, HUGE_PAGE);
        if ((memory->data = map_memory(size))) memory->size = size;
#ifdef MADV_HUGEPAGE
        if (memory->data) madvise(memory->data, (size_t)size, MADV_HUGEPAGE);
#endif
    }
    return memory->data;
}

// Lays out a thread's scratch memory: `carve` gives each piece's offset, and then `scratch` gives the base.
static int64_t carve(int64_t *used, int64_t bytes) {
    *used += lc_round_up(bytes, 64);
    return *used - lc_round_up(bytes, 64);
}

static char *scratch(worker *self, int64_t used) {
    char *base = reserve(&self->scratch, used);
    if (!base) self->pool->failed = 1;
    return base;
}

LC_INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void barrier(lc_pool *pool) {
    if (pool->threads == 1) return;
    unsigned seen = pool->generation;
    if (atomic_fetch_add(&pool->arrived, 1) + 1 == (unsigned)pool->threads) {
        atomic_store_explicit(&pool->arrived, 0, memory_order_relaxed);
        pool->generation = seen + 1;
        if (pool->sleepers) {
            pthread_mutex_lock(&pool->lock);
            pthread_cond_broadcast(&pool->wake);
            pthread_mutex_unlock(&pool->lock);
        }
        return;
    }
    for (double start = 0, waited = 0; waited < YIELD_SECONDS;) {
        for (int spin = 0; spin < 64; spin++, relax())
            if (pool->generation != seen) return;
        if (start == 0) start = now();
        else if ((waited = now() - start) > SPIN_SECONDS) sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (pool->generation == seen) pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

typedef struct {
    int64_t first, end;
} tasks;

// Each thread works through its own range of the tasks, and then helps with the others'. It takes up to `most` at
// once, and fewer as a range runs out. None when none is left, or when the wave is cut short: its launches are then
// run again for the tasks that remain, so no task may wait for another.
static tasks next_tasks(worker *self, int64_t total, int32_t most) {
    lc_pool *pool = self->pool;
    int32_t threads = pool->threads;
    if (pool->many_rows) {
        if (self->id == 0 && self->worked && now() > pool->deadline) pool->cut = 1;
        if (atomic_load_explicit(&pool->cut, memory_order_relaxed)) return (tasks){-1, -1};
    }
    for (; self->tried < threads; self->tried++) {
        int32_t owner = self->id + self->tried - (self->id + self->tried >= threads ? threads : 0);
        int64_t first = lc_pieces(total * owner, threads), count = lc_pieces(total * (owner + 1), threads) - first;
        atomic_int *taken = &pool->workers[owner].taken[self->parity][self->slot];
        int64_t left = count - atomic_load_explicit(taken, memory_order_relaxed);
        if (left <= 0) continue;
        int32_t asked = (int32_t)lc_least(most, lc_pieces(left * (self->tried ? 2 : 3), 4));
        int64_t task = atomic_fetch_add_explicit(taken, asked, memory_order_relaxed);
        if (task >= count) continue;
        self->worked = 1;
        return (tasks){first + task, first + lc_least(task + asked, count)};
    }
    return (tasks){-1, -1};
}

static int64_t next_task(worker *self, int64_t total) { return next_tasks(self, total, 1).first; }

// Every thread calls this as a wave starts. No other thread looks at the next wave's counts until the barrier.
static void begin_wave(worker *self) {
    self->parity ^= 1;
    for (int slot = 0; slot < LC_WAVE_WIDTH; slot++)
        atomic_store_explicit(&self->taken[self->parity ^ 1][slot], 0, memory_order_relaxed);
}

static void *serve(void *argument) {
    worker *self = argument;
    lc_pool *pool = self->pool;
    pthread_mutex_lock(&pool->lock); // held until the pool knows how many threads it has
    pthread_mutex_unlock(&pool->lock);
    for (barrier(pool); pool->job; barrier(pool)) {
        pool->job(self);
        barrier(pool);
    }
    return NULL;
}

static void stop_threads(lc_pool *pool) {
    pool->job = NULL;
    barrier(pool);
    for (int32_t id = 1; id < pool->threads; id++) pthread_join(pool->workers[id].thread, NULL);
    pool->owner = 0;
}

// Signals are left to the caller's threads.
static int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    int failed = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return !failed;
}

static int start_threads(lc_pool *pool) {
    int32_t threads = pool->threads, started = 1;
    pool->arrived = pool->sleepers = 0;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int32_t id = 0; id < threads; id++)
        pool->workers[id] = (worker){.pool = pool, .id = id, .scratch = pool->workers[id].scratch};
    pthread_mutex_lock(&pool->lock);
    while (started < threads && start_thread(&pool->workers[started].thread, serve, &pool->workers[started])) started++;
    pool->threads = started;
    pthread_mutex_unlock(&pool->lock);
    pool->owner = getpid();
    if (started == threads) return 1;
    stop_threads(pool);
    pool->threads = threads;
    return 0;
}

// Runs a job on every thread, the caller's too. Gives 0 if the threads cannot start.
static int run_on_all(lc_pool *pool, void (*job)(worker *), void *context) {
    if (pool->owner != getpid() && !start_threads(pool)) return 0;
    pool->job = job;
    pool->context = context;
    barrier(pool);
    job(pool->workers);
    barrier(pool);
    return 1;
}

// One launch, as a thread sees it.
typedef struct {
    worker *self;
    lc_site site;
    const lc_row *rows;
    int64_t count, locals;
    int32_t segments;
    const lc_launch *entry;
} launch;
