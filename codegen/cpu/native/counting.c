// The runtime, for `lanec explain --threads`: its drivers cut up and share the work as always, but none is done.
//
// Each round of a wave is gone through twice. First one thread is handed all tasks in order, and the kernels only say
// what each would cost. Then the threads take those tasks with the real `next_tasks`, each by a clock of its own.
#define _GNU_SOURCE
#define PAUSE_SECONDS INFINITY
#include "attention_spans.h"
#include "counting.h"

// Cycles of one core.
#define BYTE 0.25 // from memory
#define FLOAT_MAC (1 / 24.0)
#define INT8_MAC (1 / 64.0)
#define QUANTISED_INPUT 0.5
#define COPIED_INPUT 0.125
#define MERGED_FLOAT 1.0 // which another core wrote

typedef struct {
    double work;
    double preparation; // which a thread does when it comes to this task from another group
    int64_t group;
} task_cost;

typedef struct {
    double setup; // which every thread does
    task_cost *tasks;
    int64_t total, given;
    int32_t most;
} launch_cost;

enum { WORK, PREPARATION };
static _Thread_local double charged[2]; // generated blocks reach this through `site->io[0]`
static _Thread_local launch_cost launches[LC_WAVE_WIDTH];
static _Thread_local lc_counts counts;

static void copy_inputs(const float *x, int32_t inputs, int32_t index, int32_t count, void *rows) {
    charged[PREPARATION] += inputs * COPIED_INPUT;
}

static void quantise_inputs(const float *x, int32_t inputs, int32_t index, int32_t count, void *rows) {
    charged[PREPARATION] += inputs * QUANTISED_INPUT;
}

#define MULTIPLY(name, price)                                                                                          \
    static void name(const uint8_t *panels, int64_t panel_bytes, int32_t n, int32_t inputs, const void *rows,          \
                     int32_t count, float *out, int32_t out_stride) {                                                  \
        charged[WORK] += n * fmax(panel_bytes * BYTE, (double)count * inputs * LC_PANEL * price);                      \
    }
MULTIPLY(multiply_as_floats, FLOAT_MAC)
MULTIPLY(multiply_as_int8, INT8_MAC)

lc_format lc_counting_format(int32_t quantised) {
    if (quantised) return (lc_format){.prepare = quantise_inputs, .multiply = multiply_as_int8};
    return (lc_format){.prepare = copy_inputs, .multiply = multiply_as_floats};
}

static void charge_span(attention *a, int32_t span, extent all, int32_t line, int32_t end, float *keep) {
    const lc_attention *kernel = a->kernel;
    const int64_t keys = lc_least(all.end, (span + 1L) * SPAN) - lc_most(all.first, (int64_t)span * SPAN);
    const int bytes = kernel->keys.scales ? 1 : kernel->keys.half ? 2 : 4;
    charged[WORK] += (double)keys * (kernel->features + kernel->width) * fmax((end - line) * FLOAT_MAC, bytes * BYTE);
}

static tasks record_task(worker *self, int64_t total, int32_t most) {
    launch_cost *own = &launches[self->slot];
    if (!own->given) {
        *own = (launch_cost){charged[WORK] + charged[PREPARATION], calloc((size_t)total + 1, sizeof(task_cost)), total};
        own->most = most;
        if (!own->tasks) return self->pool->failed = 1, own->total = 0, NO_TASKS;
    } else {
        task_cost *last = &own->tasks[own->given - 1];
        *last = charged[PREPARATION] || own->given == 1 ? (task_cost){0, charged[PREPARATION], own->given} : last[-1];
        last->work = charged[WORK];
    }
    charged[WORK] = charged[PREPARATION] = 0;
    if (own->given == total) return NO_TASKS;
    own->given++;
    return (tasks){own->given - 1, own->given};
}

typedef struct {
    double time;
    int64_t group; // the last that it prepared
} thread_clock;

// Moves a thread on by the tasks that it takes next, or to the next launch.
static void step_thread(worker *self, thread_clock *own) {
    const launch_cost *cost = &launches[self->slot];
    const int32_t tried = self->tried;
    const tasks taken = cost->total ? next_tasks(self, cost->total, cost->most) : NO_TASKS;
    counts.steals += taken.first >= 0 && self->tried, counts.looks += lc_most(0, self->tried - lc_most(1, tried));
    for (const task_cost *task = cost->tasks + taken.first; task < cost->tasks + taken.end; task++)
        own->time += task->work + (task->group != own->group) * task->preparation, own->group = task->group;
    if (taken.first >= 0) return;
    begin_launch(self, self->slot + 1), own->group = 0;
    if (self->slot < LC_WAVE_WIDTH) own->time += launches[self->slot].setup;
}

// Gives the time that the round takes.
static double share_tasks(lc_pool *pool) {
    thread_clock clocks[pool->threads];
    double end = 0;
    for (int32_t id = 0; id < pool->threads; id++) {
        begin_part(&pool->workers[id]), begin_launch(&pool->workers[id], 0);
        clocks[id] = (thread_clock){launches[0].setup};
    }
    for (int32_t left = pool->threads; left;) {
        int32_t next = -1;
        for (int32_t id = 0; id < pool->threads; id++)
            if (pool->workers[id].slot < LC_WAVE_WIDTH && (next < 0 || clocks[id].time < clocks[next].time)) next = id;
        step_thread(&pool->workers[next], &clocks[next]);
        if (pool->workers[next].slot < LC_WAVE_WIDTH) continue;
        left--, counts.work += clocks[next].time, end = fmax(end, clocks[next].time);
    }
    return end;
}

static void count_job(lc_pool *pool, wave_job waves) {
    double longest = 0;
    counts = (lc_counts){0};
    do {
        begin_part(pool->workers), waves.run(pool->workers);
        const double elapsed = share_tasks(pool);
        int64_t total = 0;
        for (launch_cost *each = launches; each < launches + LC_WAVE_WIDTH; each++)
            total += each->total, free(each->tasks), *each = (launch_cost){0};
        if (elapsed >= longest) longest = elapsed, counts.tasks = total;
        counts.rounds++, counts.elapsed += elapsed;
    } while (waves.advance(pool, 0));
}

static int seat_threads(lc_pool *pool) {
    init_gate(&pool->gate);
    pool->shedding = all_of(pool->threads), pool->active = pool->threads;
    for (int32_t id = 0; id < pool->threads; id++) seat_worker(pool, id);
    return 1;
}

lc_counts lc_counted(void) { return counts; }
double *lc_charged(void) { return charged; }

#define attend_span charge_span
#define merge(into, span, width) (charged[WORK] += (width) * MERGED_FLOAT)
#define next_tasks record_task
#define next_task(self, total) record_task(self, total, 1).first
#define run_job count_job
#define start_threads seat_threads
#include "runtime.c"
