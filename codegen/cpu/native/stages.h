// The driver of generated stages and scans.
#pragma once
#include "branches.h"

enum { TASK_WORK = 4096 }; // less is not worth a task of its own
enum { MOST_TASKS = 16 };  // that a thread takes at once
enum { SCAN_PARTS = 16, SCAN_ROWS = 16 };

// A task is one part of all of a sequence's rows, in order. A thread takes some parts through a few rows at a time,
// so that what they all read of those rows is still in the cache.
static void run_scan(launch *at, const lc_stages *kernel) {
    lc_site *site = &at->site;
    for (tasks own; (own = next_tasks(at->self, (int64_t)at->segments * kernel->parts, SCAN_PARTS)).first >= 0;) {
        for (int32_t done = 0, more = 1; more; done += SCAN_ROWS) {
            more = 0;
            for (int64_t task = own.first; task < own.end; task++) {
                const lc_segment *segment = at->rows[0].segment + task / kernel->parts;
                const lc_row *rows = at->rows + segment->starts[LC_CALLS];
                int64_t count = segment->counts[LC_CALLS];
                site->part = task % kernel->parts, more |= done + SCAN_ROWS < count;
                for (int64_t row = done; row < lc_least(done + SCAN_ROWS, count); row++)
                    if (takes(at, site->row = rows + row)) kernel->block(site);
            }
        }
    }
}

// A `top_k` sweep of too few rows for the threads. Its scores are worked out in parts, and ranked in a second round.
static void run_ranking(launch *at, const lc_stages *kernel) {
    lc_site *site = &at->site;
    int32_t parts = 1, own_parts;
    for (site->row = at->rows, site->ports[0] = &own_parts; site->row < at->rows + at->count; site->row++)
        kernel->extent(site), parts = (int32_t)lc_most(parts, own_parts);
    const int64_t keys = (int64_t)parts * kernel->part_keys, each = at->self->round ? 1 : parts;
    float *scores = (float *)exchange(at->self, 4 * at->count * keys);
    for (int64_t task; scores && (task = next_task(at->self, at->count * each)) >= 0;) {
        site->row = at->rows + task / each, site->part = task % each, site->ports[0] = scores + task / each * keys;
        if (!at->self->round && !task) ask_for_round(at->self);
        (at->self->round ? kernel->rank : kernel->fill)(site);
    }
}

static void run_stages(launch *at, const lc_stages *kernel) {
    lc_site *site = &at->site;
    if (!(site->locals = scratch(at->self, at->locals))) return;
    if (kernel->scan) return run_scan(at, kernel);
    const int32_t threads = at->self->pool->active;
    if (kernel->rank && threads > 1 && at->count < 2 * threads) return run_ranking(at, kernel);
    int64_t size = lc_pieces(TASK_WORK, kernel->work + 16), total = lc_pieces(at->count, size) * kernel->parts;
    for (tasks own; (own = next_tasks(at->self, total, MOST_TASKS)).first >= 0;) {
        for (int64_t task = own.first; task < own.end; task++) {
            // A sweep's rows read the same keys, so one part takes them all while those are in the cache.
            const int64_t runs = total / kernel->parts, run = kernel->sweep ? task % runs : task / kernel->parts;
            const int64_t first = run * size, end = lc_least(first + size, at->count);
            site->part = kernel->sweep ? task / runs : task % kernel->parts;
            for (site->row = at->rows + first; site->row < at->rows + end; site->row++) kernel->block(site);
        }
    }
}
