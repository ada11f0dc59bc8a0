// The driver of generated stages and scans.
#pragma once
#include "pool.h"

enum { TASK_WORK = 4096 }; // less is not worth a task of its own

static void run_stages(launch *at, const lc_stages *kernel) {
    lc_site *site = &at->site;
    if (!(site->locals = scratch(at->self, at->locals))) return;
    // A scan's task is one part of all of a sequence's rows, in order.
    int64_t size = lc_pieces(TASK_WORK, kernel->work + 16);
    int64_t stretches = kernel->scan ? at->segments : lc_pieces(at->count, size);
    for (int64_t task; (task = next_task(at->self, stretches * kernel->parts)) >= 0;) {
        int64_t stretch = task / kernel->parts, first = stretch * size, end = lc_least(first + size, at->count);
        if (kernel->scan) {
            const lc_segment *segment = at->rows[0].segment + stretch;
            first = segment->starts[LC_CALLS];
            end = first + segment->counts[LC_CALLS];
        }
        site->part = task % kernel->parts;
        for (site->row = at->rows + first; site->row < at->rows + end; site->row++) kernel->block(site);
    }
}
