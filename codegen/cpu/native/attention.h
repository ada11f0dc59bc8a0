// The driver of attention: how its work is cut into tasks.
//
// With many entries, a task is a run of them and one key head. With few, a task is one span of keys, for one unit: an
// entry and a key head. If those are still too few, it takes only a slice of the unit's lines. A second round then
// merges each line's spans, in order.
#pragma once
#include "attention_spans.h"

enum { RUN_LINES = 96, TASKS_A_THREAD = 8 };
enum { SPLIT_BYTES = 16 << 20 }; // for the spans' results; as much for each thread, if threads would else stay idle

static int same_keys(const attention *a, int64_t one, int64_t other) {
    const lc_row *first = a->at->rows + one / a->kernel->items, *second = a->at->rows + other / a->kernel->items;
    return a->kernel->shared ? first->segment == second->segment : first->call == second->call;
}

static void attend_runs(attention *a, int64_t entries, int64_t size) {
    int64_t runs = lc_pieces(entries, size);
    for (int64_t task; (task = next_task(a->at->self, runs * a->kernel->key_heads)) >= 0;) {
        a->at->site.part = task / runs;
        int64_t first = (runs - 1 - task % runs) * size, end = lc_least(first + size, entries); // the longest first
        for (int32_t count; first < end; first += count) {
            for (count = 1; first + count < end && same_keys(a, first, first + count);) count++;
            extent all = begin_queries(a, first, count);
            for (int32_t span = all.first / SPAN; (int64_t)span * SPAN < all.end; span++)
                attend_span(a, span, all, 0, count * a->kernel->group, NULL);
            finish_queries(a, count);
        }
    }
}

// What a unit's spans leave for the second round.
typedef struct {
    _Alignas(128) atomic_int merged; // lines
    extent seen;
    _Alignas(128) float partials[]; // [1 + spans][group]. The first hold the sinks, and at last the results.
} split_unit;

typedef struct {
    int64_t units, unit_bytes;
    int32_t spans, slices;
    char *data;
} key_split;

LC_INLINE int32_t spans_in(extent seen) { return seen.end ? (seen.end - 1) / SPAN - seen.first / SPAN + 1 : 0; }
LC_INLINE split_unit *unit_at(key_split split, int64_t unit) { return (void *)(split.data + unit * split.unit_bytes); }

// No spans, if runs of entries serve as well.
static key_split split_keys(const attention *a, int64_t entries, int32_t threads) {
    const int32_t group = a->kernel->group;
    key_split split = {entries * a->kernel->key_heads};
    for (int64_t entry = 0; entry < entries && split.units < TASKS_A_THREAD * threads; entry++)
        split.spans = (int32_t)lc_most(split.spans, spans_in(extent_of(a, entry)));
    if (!split.spans || threads == 1) return (key_split){0};
    split.slices = (int32_t)lc_least(lc_pieces(2 * threads, split.units * split.spans), lc_most(1, group / TILE_ROWS));
    split.unit_bytes = lc_round_up(sizeof(split_unit) + 4L * (1 + split.spans) * group * a->partial_floats, 128);
    const int64_t room = (int64_t)SPLIT_BYTES * (split.units < 2 * threads ? threads : 1);
    return split.spans * split.slices > 1 && split.units * split.unit_bytes <= room ? split : (key_split){0};
}

static void attend_spans(attention *a, key_split split) {
    const int32_t group = a->kernel->group, key_heads = a->kernel->key_heads, each = split.spans * split.slices;
    extent all = {0};
    for (int64_t task, begun = -1; (task = next_task(a->at->self, split.units * each)) >= 0;) {
        const int32_t index = (int32_t)(task % each) / split.slices, slice = (int32_t)(task % split.slices);
        split_unit *unit = unit_at(split, task / each);
        a->at->site.part = task / each % key_heads;
        if (task / each != begun) all = begin_queries(a, (begun = task / each) / key_heads, 1);
        if (task == 0) ask_for_round(a->at->self);
        if (task % each == 0) {
            atomic_store_explicit(&unit->merged, 0, memory_order_relaxed), unit->seen = all;
            memcpy(unit->partials, a->running, sizeof(float) * (size_t)(group * a->partial_floats));
        }
        if (index >= spans_in(all)) continue;
        const int32_t line = group * slice / split.slices, end = group * (slice + 1) / split.slices;
        float *keep = unit->partials + (1L + index) * group * a->partial_floats;
        attend_span(a, all.first / SPAN + index, all, line, end, keep);
    }
}

// A task is one line. The thread that merges a unit's last line stores the results of all.
static void merge_spans(attention *a, key_split split) {
    const int32_t group = a->kernel->group, key_heads = a->kernel->key_heads;
    const size_t bytes = sizeof(float) * (size_t)a->partial_floats;
    partial *sum = (partial *)a->spans; // neighbouring lines share cache lines, so the sum is kept apart
    for (tasks own; (own = next_tasks(a->at->self, split.units * group, group)).first >= 0;) {
        for (int32_t lines; own.first < own.end; own.first += lines) {
            const int64_t number = own.first / group, first = own.first % group;
            split_unit *unit = unit_at(split, number);
            lines = (int32_t)lc_least(own.end - own.first, group - first);
            for (int64_t line = first; line < first + lines; line++) {
                memcpy(sum, partial_at(a, unit->partials, line), bytes);
                for (int64_t span = 1; span <= spans_in(unit->seen); span++)
                    merge(sum, partial_at(a, unit->partials, span * group + line), a->width);
                memcpy(partial_at(a, unit->partials, line), sum, bytes);
            }
            if (atomic_fetch_add(&unit->merged, lines) + lines < group) continue;
            a->at->site.part = number % key_heads, a->first_entry = number / key_heads, a->running = unit->partials;
            finish_queries(a, 1);
        }
    }
}

static void run_attention(launch *at, const lc_attention *kernel) {
    attention a = {at, kernel, (int32_t)lc_round_up(kernel->width, 16)};
    a.partial_floats = a.width + (int32_t)(sizeof(partial) / sizeof(float));
    int64_t entries = at->count * kernel->items, units = entries * kernel->key_heads;
    int32_t threads = at->self->pool->active, enough = TASKS_A_THREAD * threads;
    int64_t size = lc_most(1, lc_least(lc_least(RUN_LINES / kernel->group, entries / at->segments), units / enough));
    int64_t lines = size * kernel->group, used = 0;
    int64_t locals = carve(&used, at->locals), extents = carve(&used, size * (int64_t)sizeof(extent));
    int64_t queries = carve(&used, 4 * lines * lc_most(kernel->features, a.width)), sinks = carve(&used, 4 * lines);
    int64_t scores = carve(&used, 4 * TILE_ROWS * SPAN), running = carve(&used, 4 * lines * a.partial_floats);
    int64_t spans = carve(&used, 4 * TILE_ROWS * a.partial_floats);
    int64_t keys = carve(&used, 4L * SPAN * kernel->features), values = carve(&used, 4L * SPAN * a.width);
    int64_t query_blocks = lines * lc_pieces(kernel->features, SCALE_BLOCK);
    int64_t shorts = carve(&used, 2 * SCALE_BLOCK * query_blocks), steps = carve(&used, 4 * query_blocks);
    int64_t key_rows = carve(&used, 4L * (LC_KEY_BLOCK * kernel->features + a.width));
    char *base = scratch(at->self, used);
    if (!base) return;
    at->site.locals = base + locals, a.extents = (extent *)(base + extents);
    a.queries = (float *)(base + queries), a.sinks = (float *)(base + sinks), a.scores = (float *)(base + scores);
    a.running = (float *)(base + running), a.spans = (float *)(base + spans);
    a.key_tiles = (float *)(base + keys), a.value_tiles = (float *)(base + values);
    a.key_rows = (float *)(base + key_rows);
    if (kernel->keys.locate) {
        memset(a.key_rows, 0, 4 * (size_t)lc_most(kernel->features, a.width));
        a.chosen_keys.half = kernel->keys.half, a.chosen_keys.length = kernel->features;
        a.chosen_values.half = kernel->values.half, a.chosen_values.length = a.width;
    }
    a.rounded = (short_queries){(int16_t *)(base + shorts), (float *)(base + steps)};

    key_split split = split_keys(&a, entries, threads);
    if (!split.spans) return attend_runs(&a, entries, size);
    if (!(split.data = exchange(at->self, split.units * split.unit_bytes))) return;
    if (at->self->round) merge_spans(&a, split);
    else attend_spans(&a, split);
}
