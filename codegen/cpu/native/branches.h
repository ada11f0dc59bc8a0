// The rows that take a run-time branch. Every thread lists them for itself, which costs less than a barrier.
#pragma once
#include "pool.h"

LC_INLINE int takes(const launch *at, const lc_row *row) {
    const lc_arena *calls = &at->site.arenas[LC_CALLS];
    const int64_t stride = at->entry->guard_stride;
    return !stride || calls->base[at->entry->guard * calls->rows + row->call * stride];
}

// Narrows a launch to the rows that take its branch. `list` has room for all of its rows.
static void keep_takers(launch *at, lc_row *list) {
    int64_t count = 0;
    for (const lc_row *row = at->rows; row < at->rows + at->count; row++)
        if (takes(at, row)) list[count++] = *row;
    at->rows = list, at->count = count;
}
