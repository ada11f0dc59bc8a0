// The thread pool: how its threads pass from wave to wave, wait, and are shed. The caller is the first of them.
#pragma once
#include "tasks.h"

#define SPIN_SECONDS 20e-6   // then a waiting thread leaves the gate and yields its core,
#define YIELD_SECONDS 2e-3   // and after this long, it sleeps
#define SHORTEST_STALL 0.3e-3 // a shorter wait is not looked into

static void set_active(lc_pool *pool, int32_t active) {
    if (active == pool->active) return;
    pthread_mutex_lock(&pool->gate.lock);
    pool->active = active;
    pthread_mutex_unlock(&pool->gate.lock);
    pthread_cond_broadcast(&pool->recalled);
}

// At the closed gate. Tasks depend on `active`, so it changes only here, and not between rounds or after a cut.
static void begin_wave(lc_pool *pool) {
    if (pool->unfinished) pool->unfinished = 0; // of a batch that was dropped
    pool->round = 0, pool->running = ~0u;
    renew_tasks(pool);
    set_active(pool, pool->shedding.wanted);
}

// A wait was a stall as far as the last thread had no core, unless that may have been to read from storage.
static void look_into_wait(worker *self, double time, double waited) {
    lc_pool *pool = self->pool;
    const double before = self->off_core;
    const long faults = pool->major_faults;
    const double stalled = fmin(waited, (self->off_core = seconds_off_core()) - before);
    if (stalled > SHORTEST_STALL && (pool->major_faults = major_faults()) == faults)
        note_stall(&pool->shedding, time, stalled);
}

// By the thread that has closed the gate.
static void end_wave(worker *self) {
    lc_pool *pool = self->pool;
    const double time = now(), since = pool->idle_since;
    if (since) pool->idle_since = 0;
    if (since && time - since > SHORTEST_STALL) look_into_wait(self, time, time - since);
    review(&pool->shedding, time);
    if (pool->job.advance(pool, time)) return open_wave(&pool->gate);
    pool->over = 1;
    if (self->id) wake_sleepers(&pool->gate);
}

static void sit_out(worker *self) {
    lc_pool *pool = self->pool;
    pthread_mutex_lock(&pool->gate.lock);
    while (self->id >= pool->active && !pool->stopping) pthread_cond_wait(&pool->recalled, &pool->gate.lock);
    pthread_mutex_unlock(&pool->gate.lock);
}

// Waits until the thread is busy in a wave, and gives 1; or until `*stop` is set.
static int enter_wave(worker *self, atomic_int *stop) {
    lc_pool *pool = self->pool;
    gate *g = &pool->gate;
    ticket *own = &self->ticket;
    do {
        double start = own->member ? 0 : now();
        while (own->member) {
            for (int spin = 0; spin < 64; spin++, relax()) {
                if (has_moved_on(g, own)) return own->wave++, 1;
                if (*stop) return 0;
            }
            if (start == 0) start = now();
            if (now() - start < SPIN_SECONDS) continue;
            if (!leave(g, own)) return own->wave++, 1;
            if (!pool->idle_since) pool->idle_since = start;
        }
        if (self->id >= pool->active) {
            sit_out(self);
        } else {
            while (!has_moved_on(g, own) && !*stop) {
                if (now() - start < YIELD_SECONDS) sched_yield();
                else sleep_at(g, own, stop);
            }
        }
        if (*stop) return 0;
        self->off_core = seconds_off_core();
    } while (!join(g, own));
    return 1;
}

static void take_part(worker *self, atomic_int *stop) {
    lc_pool *pool = self->pool;
    while (enter_wave(self, stop)) {
        begin_part(self);
        pool->job.run(self);
        if (arrive(&pool->gate, &self->ticket, self->id >= pool->active)) end_wave(self);
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    take_part(self, &self->pool->stopping);
    return NULL;
}

static void stop_threads(lc_pool *pool, int32_t started) {
    pthread_mutex_lock(&pool->gate.lock);
    pool->stopping = 1;
    pthread_mutex_unlock(&pool->gate.lock);
    pthread_cond_broadcast(&pool->recalled);
    wake_sleepers(&pool->gate);
    for (int32_t id = 1; id < started; id++) pthread_join(pool->workers[id].thread, NULL);
    pool->owner = 0;
}

// Gives 0 if the system refuses a thread.
static int start_threads(lc_pool *pool) {
    if (pool->owner == getpid()) return 1;
    init_gate(&pool->gate);
    pthread_cond_init(&pool->recalled, NULL);
    pool->shedding = all_of(pool->threads), pool->active = pool->threads, pool->stopping = 0, pool->owner = getpid();
    for (int32_t id = 0; id < pool->threads; id++) {
        worker *each = &pool->workers[id];
        seat_worker(pool, id);
        if (id && !start_thread(&each->thread, serve, each)) return stop_threads(pool, id), 0;
    }
    return 1;
}

// Runs waves, from the one that has begun, until the job ends. The threads have been started.
static void run_job(lc_pool *pool, wave_job waves) {
    worker *self = pool->workers;
    if (pool->threads == 1) {
        do begin_part(self), waves.run(self);
        while (waves.advance(pool, now()));
        return;
    }
    pool->job = waves, pool->over = 0, pool->idle_since = 0, self->off_core = seconds_off_core();
    if (!self->ticket.member) join(&pool->gate, &self->ticket);
    open_wave(&pool->gate);
    take_part(self, &pool->over);
}

static void run_shares(worker *self) {
    lc_pool *pool = self->pool;
    begin_launch(self, 0);
    for (int64_t id; (id = next_task(self, pool->threads)) >= 0;) pool->share(&pool->workers[id]);
}

static int no_more(lc_pool *pool, double time) { return 0; }

// Calls `share` for each of the pool's workers, side by side. Gives 0 if the threads cannot start.
static int run_on_all(lc_pool *pool, void (*share)(worker *), void *context) {
    if (!start_threads(pool)) return 0;
    pool->share = share, pool->context = context, pool->many_rows = 0;
    begin_wave(pool);
    run_job(pool, (wave_job){run_shares, no_more});
    return 1;
}
