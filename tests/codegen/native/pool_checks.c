// The thread pool alone, with made-up waves. The first argument names a check, and `test_pool.py` reads what it prints.
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static atomic_int holding, held; // whether threads that yield are kept off their cores, and how many are
static _Thread_local int is_caller;

static void held_yield(void) {
    if (holding && !is_caller) {
        for (held++; holding;) usleep(200);
        held--;
    }
    sched_yield();
}

#define sched_yield held_yield
#include "pool.h"

enum { CELLS = 200, LAUNCHES = 3 };

// Plain memory, so that ThreadSanitizer sees whether the gate orders it. A task reads what another wrote a wave before.
static long cells[2][LAUNCHES][CELLS], runs[LAUNCHES][CELLS], wave, last_wave, faults;
static int fickle, naps;

static uint32_t mixed(uint64_t x) { return (uint32_t)((x + 1) * 0x9e3779b97f4a7c15u >> 35); }
static int64_t tasks_in(long wave, int slot) { return 1 + mixed(wave * LAUNCHES + slot) % (wave % 3 ? CELLS : 4); }

static void run_cells(worker *self) {
    for (int slot = 0; slot < LAUNCHES; slot++) {
        begin_launch(self, slot);
        for (tasks own; (own = next_tasks(self, tasks_in(wave, slot), 1 + 3 * slot)).first >= 0;) {
            if (naps && mixed(wave * CELLS + own.first) % naps == 0) usleep(wave % 16 ? 30 : 3000);
            for (int64_t task = own.first; task < own.end; task++) {
                cells[wave % 2][slot][task] = cells[1 - wave % 2][slot][(task * 7 + 3) % tasks_in(wave - 1, slot)] + 1;
                runs[slot][task]++;
            }
        }
    }
}

static int check_cells(lc_pool *pool, double time) {
    if (pool->cut) return 0;
    for (int slot = 0; slot < LAUNCHES; slot++)
        for (int task = 0; task < CELLS; runs[slot][task++] = 0)
            faults += task < tasks_in(wave, slot) ? runs[slot][task] != 1 || cells[wave % 2][slot][task] != wave
                                                  : runs[slot][task];
    if (fickle && wave % 5 == 0) pool->shedding.wanted = 1 + mixed(wave) % pool->threads;
    begin_wave(pool);
    return ++wave < last_wave;
}

static void run_waves(lc_pool *pool, long count) {
    for (last_wave = wave + count; wave < last_wave;) {
        pool->cut = 0, pool->many_rows = fickle && wave % 2, pool->deadline = now() + 1e-4;
        run_job(pool, (wave_job){run_cells, check_cells});
    }
}

static lc_pool *started(int32_t threads) {
    static lc_pool pool;
    static worker workers[64];
    pool.threads = threads, pool.workers = workers, wave = is_caller = 1;
    if (!start_threads(&pool)) exit(2);
    begin_wave(&pool);
    return &pool;
}

// Short jobs with naps, cut waves and shedding, across the wrap of the stamps.
static void stress(int32_t threads, long waves) {
    lc_pool *pool = started(threads);
    pool->stamp = UINT32_MAX - (uint32_t)waves / 2, fickle = 1, naps = 400;
    while (wave < waves) run_waves(pool, 1 + mixed(wave) % 40);
    stop_threads(pool, threads);
    printf("%ld %ld\n", wave, faults);
}

// All other threads lose their cores while they wait, and come back many waves later.
static void late(int32_t threads, long waves) {
    lc_pool *pool = started(threads);
    for (holding = 1; held < threads - 1; usleep(100)) run_waves(pool, 1);
    run_waves(pool, waves);
    holding = 0, naps = 100;
    run_waves(pool, waves);
    stop_threads(pool, threads);
    printf("%ld %ld\n", wave, faults);
}

// On a made-up clock: the threads that work in each tenth of a second, if only `cores` are free for the first 4 s.
// With more threads than that, one is off its core for 4 ms of each 8.
static void shed(int32_t threads, long cores) {
    shedding s = all_of(threads);
    for (int ms = 1, total = 0; ms <= 8000; ms++) {
        if (ms < 4000 && ms % 8 == 0 && s.wanted > cores) note_stall(&s, ms * 1e-3, 4e-3);
        if (ms % 1000 == 500) note_stall(&s, ms * 1e-3, 3e-3); // as on any machine
        review(&s, ms * 1e-3);
        total += s.wanted;
        if (ms % 100 == 0) printf("%g\n", total / 100.0), total = 0;
    }
}

// On a made-up clock: the mean time of a wave with 48 tasks a thread, if the last thread takes `slowness` for each.
static void unequal(int32_t threads, long slowness) {
    static worker workers[64];
    lc_pool pool = {.threads = threads, .active = threads, .workers = workers};
    for (int id = 0; id < threads; id++) workers[id] = (worker){.pool = &pool, .id = id, .pace = FULL_PACE};
    long total = 0;
    for (int round = 0; round < 100; round++) {
        long clocks[64] = {0}, done[64] = {0}, end = 0;
        renew_tasks(&pool);
        for (int id = 0; id < threads; id++) begin_part(&workers[id]), begin_launch(&workers[id], 0);
        for (int left = threads, id; left;) {
            for (int other = 0, found = 0; other < threads; other++)
                if (!done[other] && (!found++ || clocks[other] < clocks[id])) id = other;
            tasks own = next_tasks(&workers[id], 48 * threads, 64);
            if (own.first < 0) done[id] = left--;
            end = lc_most(end, clocks[id] += (own.end - own.first) * (id == threads - 1 ? slowness : 1));
        }
        total += end;
    }
    printf("%g\n", total / 100.0);
}

int main(int count, char **words) {
#define CHECK(name) if (!strcmp(words[1], #name)) name(atoi(words[2]), atol(words[3]));
    CHECK(stress) CHECK(late) CHECK(shed) CHECK(unequal)
}
