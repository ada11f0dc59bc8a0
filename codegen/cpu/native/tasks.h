// A pool's records, and how its threads share the tasks of a launch.
#pragma once
#include "gate.h"
#include "shedding.h"

enum { LEAST_PACE = 2, FULL_PACE = 12, PACE_UNIT = 16, MOST_THIEVES = 8 };

typedef struct {
    // For each launch of a wave, how many of this thread's tasks have been taken. The upper half holds the pool's
    // `stamp`, and an older one means none, so that nobody has to clear the counts of a thread that is away.
    _Alignas(128) _Atomic uint64_t taken[LC_WAVE_WIDTH];
    _Alignas(128) lc_pool *pool;
    int32_t id, slot, tried;
    uint32_t stamp, round; // copies of the pool's
    int32_t worked; // whether it has taken a task in this wave
    int32_t pace;   // in PACE_UNITs, how much it takes at once of what is left of its range
    int64_t spared; // what it last left of its range
    ticket ticket;
    double off_core; // `seconds_off_core`, when it last looked
    region scratch;
    pthread_t thread;
} worker;

typedef struct {
    region memory;
    _Atomic int64_t size; // follows the region's
} exchange_area;

// Waves that follow one another.
typedef struct {
    void (*run)(worker *); // takes tasks of the current wave until none is left
    int (*advance)(lc_pool *, double time); // at the closed gate: moves to the next wave, or gives 0 to end the job
} wave_job;

struct lc_pool {
    gate gate;
    _Alignas(128) atomic_uint drained[LC_WAVE_WIDTH]; // the `stamp`, once all of a launch's tasks have been taken
    _Alignas(128) atomic_uint entered[LC_WAVE_WIDTH]; // the `stamp`, once a thread has asked `is_first`
    _Alignas(128) _Atomic double idle_since;          // when a thread began a long wait for this wave; else 0
    _Alignas(128) shedding shedding;
    long major_faults;
    // A launch whose tasks depend on each other runs in rounds, for each of which the gate opens anew.
    _Alignas(128) uint32_t stamp; // of the current round's tasks
    uint32_t round, running;      // a bit for each launch that has this round
    _Alignas(128) atomic_uint unfinished; // and for each that has another
    _Alignas(128) exchange_area exchanges[LC_WAVE_WIDTH];
    _Alignas(128) int32_t threads;
    atomic_int active;         // the threads among which tasks are divided. Those after them have been shed.
    atomic_int over, stopping; // the job has ended; the threads are to end
    pid_t owner;               // the process in which the threads run; a forked child starts its own
    wave_job job;
    void (*share)(worker *); // of `run_on_all`
    void *context;
    worker *workers;
    atomic_int failed; // memory ran out
    double deadline;   // for the batch to pause
    int32_t many_rows; // whether the batch has enough rows for one wave to outlast the deadline
    atomic_int cut;    // the deadline has passed within this wave, so no more tasks are given out
    pthread_cond_t recalled;
    struct forward *forward;
};

// One launch, as a thread sees it.
typedef struct {
    worker *self;
    lc_site site;
    const lc_row *rows;
    int64_t count, locals;
    int32_t segments;
    const lc_launch *entry;
} launch;

static void seat_worker(lc_pool *pool, int32_t id) {
    pool->workers[id] = (worker){.pool = pool, .id = id, .pace = FULL_PACE, .scratch = pool->workers[id].scratch};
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

// Memory through which a launch's tasks pass results to its next round. Every thread must ask for the same size.
static char *exchange(worker *self, int64_t bytes) {
    lc_pool *pool = self->pool;
    exchange_area *area = &pool->exchanges[self->slot];
    if (bytes < area->size) return area->memory.data;
    pthread_mutex_lock(&pool->gate.lock);
    char *data = reserve(&area->memory, bytes);
    area->size = area->memory.size;
    pthread_mutex_unlock(&pool->gate.lock);
    if (!data) pool->failed = 1;
    return data;
}

// One of a launch's tasks calls this.
LC_INLINE void ask_for_round(worker *self) { self->pool->unfinished |= 1u << self->slot; }

// At the closed gate: no task of the next round has been taken.
static void renew_tasks(lc_pool *pool) {
    if (++pool->stamp) return;
    for (int slot = 0; slot < LC_WAVE_WIDTH; slot++) {
        pool->drained[slot] = pool->entered[slot] = 0;
        for (int32_t id = 0; id < pool->threads; id++) pool->workers[id].taken[slot] = 0;
    }
    pool->stamp = 1;
}

// At the closed gate. Gives 0 if no launch has asked for another round.
static int begin_round(lc_pool *pool) {
    if (!pool->unfinished) return 0;
    pool->running = atomic_exchange(&pool->unfinished, 0), pool->round++;
    renew_tasks(pool);
    return 1;
}

LC_INLINE void begin_part(worker *self) {
    self->stamp = self->pool->stamp, self->round = self->pool->round, self->worked = 0;
}

LC_INLINE void begin_launch(worker *self, int32_t slot) { self->slot = slot, self->tried = 0, self->spared = 0; }

// True for just one of the threads that ask within a round of a launch.
LC_INLINE int is_first(worker *self) {
    atomic_uint *entered = &self->pool->entered[self->slot];
    return atomic_load_explicit(entered, memory_order_relaxed) != self->stamp &&
           atomic_exchange_explicit(entered, self->stamp, memory_order_relaxed) != self->stamp;
}

typedef struct {
    int64_t first, end;
} tasks;
static const tasks NO_TASKS = {-1, -1};

// Takes up to `most` of the tasks in an owner's range, and no more than its pace in `unit` of what is left.
static tasks take(worker *self, int32_t owner, tasks range, int32_t most, int32_t unit) {
    _Atomic uint64_t *taken = &self->pool->workers[owner].taken[self->slot];
    const uint64_t none = (uint64_t)self->stamp << 32;
    for (uint64_t seen = atomic_load_explicit(taken, memory_order_relaxed);;) {
        const uint64_t count = seen < none ? none : seen;
        const int64_t first = range.first + (int64_t)(count - none);
        const int64_t asked = lc_least(most, lc_pieces((range.end - first) * self->pace, unit));
        if (!asked) return NO_TASKS;
        if (atomic_compare_exchange_weak_explicit(taken, &seen, count + (uint64_t)asked, memory_order_relaxed,
                                                  memory_order_relaxed))
            return (tasks){first, first + asked};
    }
}

// Once a thread's range has run out. If others finished much of it while the thread was at its last tasks, they may
// have had to wait for those: its core is slower, so it should hold fewer.
static void set_pace(worker *self, int64_t range) {
    if (!self->spared) self->pace = (int32_t)lc_least(FULL_PACE, self->pace + 1);
    else if (self->spared > lc_most(1, range / 6)) self->pace = (int32_t)lc_most(LEAST_PACE, self->pace * 2 / 3);
}

// Each thread works through its own range of the tasks, and then helps with the others'. It takes up to `most` at
// once, and fewer as a range runs out. None when none is left, or when the wave is cut short: its launches are then
// run again for the tasks that remain, so no task may wait for another.
static tasks next_tasks(worker *self, int64_t total, int32_t most) {
    lc_pool *pool = self->pool;
    const int32_t threads = pool->active;
    if (pool->many_rows) {
        if (self->worked && now() > pool->deadline) pool->cut = 1;
        if (atomic_load_explicit(&pool->cut, memory_order_relaxed)) return NO_TASKS;
    }
    atomic_uint *drained = &pool->drained[self->slot];
    for (; self->tried < threads; self->tried++) {
        // With two threads, reading the flag would cost what it saves.
        if (self->tried > 1 && atomic_load_explicit(drained, memory_order_relaxed) == self->stamp) return NO_TASKS;
        const int32_t owner = (self->id + self->tried) % threads;
        const tasks range = {lc_pieces(total * owner, threads), lc_pieces(total * (owner + 1), threads)};
        if (range.first == range.end) continue;
        const int32_t thieves = (int32_t)lc_least(threads, MOST_THIEVES); // that may share what is left of a range
        const tasks own = take(self, owner, range, most, self->tried ? FULL_PACE * thieves : PACE_UNIT);
        if (own.first >= 0) {
            self->worked = 1, self->spared = self->tried ? 0 : range.end - own.end;
            return own;
        }
        if (!self->tried) set_pace(self, range.end - range.first);
    }
    if (threads > 2) atomic_store_explicit(drained, self->stamp, memory_order_relaxed);
    return NO_TASKS;
}

static int64_t next_task(worker *self, int64_t total) { return next_tasks(self, total, 1).first; }
