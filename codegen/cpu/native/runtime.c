// Walks a step's plan: lists the rows of a batch, then runs its waves on the pool.
#define _GNU_SOURCE
#include "stages.h"

#ifdef LC_STAGES_ONLY // it builds ten times sooner
#define run_matmul(at, kernel) abort()
#define run_attention(at, kernel) abort()
#define end_requests(readers) abort()
#else
#include "attention.h"
#include "matmul.h"
#include "measure.h"
#endif

#ifndef PAUSE_SECONDS
#define PAUSE_SECONDS 0.1
#endif
enum { FEW_ROWS = 32 }; // in all domains; such a batch reads the clock only between waves

typedef struct {
    int32_t wave, time_step;
    int32_t begun; // some of the wave's tasks have been done
} cursor;

typedef struct forward {
    const lc_step *step;
    char **io;
    lc_segment *segments;
    int32_t segment_count, time_steps;
    lc_arena *arenas; // by domain; its `rows` is also the length of the list in `rows`
    lc_row **rows;    // by domain. Time steps follow one another; step t starts at time_starts[t].
    int32_t *time_starts;
    lc_row *takers; // for each thread, room for `row_count`: those of a launch that take its branch
    int64_t row_count; // in all domains
    region tables, activations;
    _Alignas(128) cursor next; // it changes with each wave, and would take the rest from the threads' caches
} forward;

static lc_row row_of(lc_segment *segment, int32_t call, int32_t index) {
    int32_t skipped = segment->counts[LC_CALLS] - segment->counts[LC_LOGITS_ROWS]; // the logits rows come last
    return (lc_row){segment, segment->starts[LC_CALLS] + call, index, segment->pos + call,
                    segment->starts[LC_LOGITS_ROWS] + call - skipped};
}

static void list_rows(forward *p) {
    lc_segment *end = p->segments + p->segment_count;
    for (lc_segment *segment = p->segments; segment < end; segment++) {
        for (int32_t domain = 0; domain < p->step->domains; domain++) {
            int32_t count = segment->counts[domain], skipped = segment->counts[LC_CALLS] - count;
            lc_row *out = p->rows[domain] + segment->starts[domain];
            for (int32_t i = 0; i < count && domain != LC_TIME_STEP; i++)
                out[i] = domain < LC_ROW_COUNTS ? row_of(segment, skipped + i, 0) : row_of(segment, 0, i);
        }
    }
    int32_t listed = 0;
    for (int32_t time_step = 0; time_step <= p->time_steps; time_step++) {
        p->time_starts[time_step] = listed;
        for (lc_segment *segment = p->segments; segment < end; segment++)
            if (time_step < segment->counts[LC_CALLS]) p->rows[LC_TIME_STEP][listed++] = row_of(segment, time_step, 0);
    }
}

// Gives 0 if there is no memory for the batch.
static int lay_out(forward *p, int32_t threads) {
    int32_t domains = p->step->domains;
    int64_t listed = 0, bytes = 0, used = 0;
    p->time_steps = 0;
    for (int32_t domain = 0; domain < domains; domain++) {
        int32_t total = 0;
        for (lc_segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
            segment->starts[domain] = total;
            total += segment->counts[domain];
            p->time_steps = (int32_t)lc_most(p->time_steps, segment->counts[LC_CALLS]);
        }
        listed += total;
        bytes += total * p->step->row_bytes[domain];
    }
    p->row_count = listed;
    int64_t arenas = carve(&used, domains * (int64_t)sizeof(lc_arena));
    int64_t lists = carve(&used, domains * (int64_t)sizeof(lc_row *));
    int64_t time_steps = carve(&used, 4 * (p->time_steps + 1)), rows = carve(&used, listed * (int64_t)sizeof(lc_row));
    int64_t takers = carve(&used, p->step->guarded * threads * listed * (int64_t)sizeof(lc_row));
    char *tables = reserve(&p->tables, used), *activations = reserve(&p->activations, bytes);
    if (!tables || !activations) return 0;
    p->arenas = (lc_arena *)(tables + arenas);
    p->rows = (lc_row **)(tables + lists);
    p->time_starts = (int32_t *)(tables + time_steps);
    p->takers = (lc_row *)(tables + takers);
    const lc_segment *last = p->segments + p->segment_count - 1;
    for (int32_t domain = 0; domain < domains; domain++) {
        int64_t total = last->starts[domain] + last->counts[domain];
        p->arenas[domain] = (lc_arena){activations, total};
        p->rows[domain] = (lc_row *)(tables + rows);
        activations += total * p->step->row_bytes[domain];
        rows += total * (int64_t)sizeof(lc_row);
    }
    list_rows(p);
    return 1;
}

static void run_launch(worker *self, const forward *p, const lc_launch *entry, int32_t time_step) {
    const lc_kernel *kernel = &p->step->kernels[entry->kernel];
    lc_site site = {p->step, p->arenas, p->io, p->step->args + entry->args};
    launch at = {self, site, p->rows[entry->domain], p->arenas[entry->domain].rows, kernel->locals, p->segment_count};
    at.entry = entry;
    if (entry->domain == LC_TIME_STEP) {
        at.rows += p->time_starts[time_step];
        at.count = p->time_starts[time_step + 1] - p->time_starts[time_step];
    }
    const int scan = kernel->kind == LC_STAGES && ((const lc_stages *)kernel->detail)->scan; // it finds its own rows
    if (entry->guard_stride && !scan) keep_takers(&at, p->takers + self->id * p->row_count);
    if (!at.count) return;
    if (kernel->kind == LC_STAGES) run_stages(&at, kernel->detail);
    else if (kernel->kind == LC_MATMUL) run_matmul(&at, kernel->detail);
    else run_attention(&at, kernel->detail);
}

static void add_time(double *total, double seconds) {
    double old, sum;
    __atomic_load(total, &old, __ATOMIC_RELAXED);
    do sum = old + seconds;
    while (!__atomic_compare_exchange(total, &old, &sum, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

static cursor after(const forward *p, cursor at) {
    const lc_wave *wave = &p->step->waves[at.wave];
    if (at.wave + 1 != wave->loop_end || wave->loop_start < 0) return (cursor){at.wave + 1, at.time_step};
    return at.time_step + 1 < p->time_steps ? (cursor){wave->loop_start, at.time_step + 1} : (cursor){at.wave + 1, 0};
}

static void run_wave(worker *self) {
    lc_pool *pool = self->pool;
    const forward *p = pool->forward;
    const lc_step *step = p->step;
    const lc_wave *wave = &step->waves[p->next.wave];
    for (int32_t index = wave->first; index < wave->end; index++) {
        if (!(pool->running >> (index - wave->first) & 1)) continue;
        double start = step->seconds ? now() : 0;
        begin_launch(self, index - wave->first);
        run_launch(self, p, &step->launches[index], p->next.time_step);
        if (step->seconds) add_time(&step->seconds[index], (now() - start) / pool->active);
    }
}

static int advance(lc_pool *pool, double time) {
    forward *p = pool->forward;
    if (pool->cut || pool->failed) return p->next.begun = 1, 0;
    if (begin_round(pool)) return p->next.begun = 1, time <= pool->deadline;
    p->next = after(p, p->next);
    begin_wave(pool);
    return p->next.wave < p->step->wave_count && time <= pool->deadline;
}

int32_t lc_resume(lc_pool *pool) {
    forward *p = pool->forward;
    if (!start_threads(pool)) return LC_REFUSED;
    pool->deadline = now() + PAUSE_SECONDS, pool->many_rows = p->row_count > FEW_ROWS;
    pool->failed = pool->cut = 0;
    if (!p->next.begun) begin_wave(pool);
    if (p->next.wave < p->step->wave_count) run_job(pool, (wave_job){run_wave, advance});
    if (pool->failed) return LC_REFUSED;
    if (p->next.wave < p->step->wave_count) return LC_PAUSED;
    if (p->step->readers) end_requests(p->step->readers);
    return LC_DONE;
}

int32_t lc_run(lc_pool *pool, const lc_step *step, lc_segment *segments, int32_t count, char **io) {
    forward *p = pool->forward;
    p->step = step, p->segments = segments, p->segment_count = count, p->io = io, p->next = (cursor){0, 0};
    if (step->readers) end_requests(step->readers); // the last batch may have been dropped
    return lay_out(p, pool->threads) ? lc_resume(pool) : LC_REFUSED;
}

lc_pool *lc_pool_new(int32_t threads) {
    lc_pool *pool = (lc_pool *)map_memory(sizeof(lc_pool) + sizeof(worker) * (size_t)threads + sizeof(forward));
    if (!pool) return NULL;
    pool->threads = threads;
    pool->workers = (worker *)(pool + 1);
    pool->forward = (forward *)(pool->workers + threads);
    return pool;
}

void lc_pool_free(lc_pool *pool) {
    if (pool->owner == getpid()) stop_threads(pool, pool->threads);
    for (int32_t id = 0; id < pool->threads; id++) release(&pool->workers[id].scratch);
    release(&pool->forward->tables);
    release(&pool->forward->activations);
    for (int slot = 0; slot < LC_WAVE_WIDTH; slot++) release(&pool->exchanges[slot].memory);
    munmap(pool, (size_t)((char *)(pool->forward + 1) - (char *)pool));
}
