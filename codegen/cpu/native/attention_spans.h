// Some queries against one span of keys.
//
// An entry is one query position, and a line is one of its heads. The lines of one key head form a small matrix.
#pragma once
#include "attention_levels.h"
#include "attention_rows.h"
#include "attention_tiles.h"
#include "pool.h"
#include "transpose.h"

typedef struct {
    int32_t pos, first, end; // the keys first..end - 1 are seen
} extent;

typedef struct {
    launch *at;
    const lc_attention *kernel;
    int32_t width, partial_floats; // the values' width in whole vectors
    int64_t first_entry;
    extent *extents; // by entry, from `first_entry`
    float *queries, *sinks, *scores, *key_tiles, *value_tiles, *key_rows, *running, *spans;
    operand keys[SPAN_BLOCKS], values[SPAN_BLOCKS];
    const char *next_keys[SPAN_BLOCKS], *own_values[SPAN_BLOCKS]; // what is fetched ahead
    level_block key_levels[SPAN_BLOCKS], value_levels[SPAN_BLOCKS]; // in a q8_0 cache
    short_queries rounded;
    span_rows chosen_keys, chosen_values;
} attention;

LC_INLINE partial *partial_at(const attention *a, float *list, int64_t index) {
    return (partial *)(list + index * a->partial_floats);
}

LC_INLINE lc_site *site_of(const attention *a, int64_t entry) {
    a->at->site.row = a->at->rows + entry / a->kernel->items;
    a->at->site.item = entry % a->kernel->items;
    return &a->at->site;
}

static extent extent_of(const attention *a, int64_t entry) {
    int32_t pos, length;
    lc_site *site = site_of(a, entry);
    site->ports[0] = &pos, site->ports[1] = &length;
    a->kernel->extent(site);
    int64_t window = a->kernel->window, first = 0, end = length;
    if (a->kernel->causal) end = lc_least(end, (int64_t)pos + 1);
    if (window) first = lc_most(0, pos - window + 1), end = lc_least(end, pos + window);
    return first < end ? (extent){pos, (int32_t)first, (int32_t)end} : (extent){pos, 0, 0};
}

// Loads the queries of some entries, for the site's key head. Gives the keys that any of them sees.
static extent begin_queries(attention *a, int64_t first, int32_t count) {
    const lc_attention *kernel = a->kernel;
    extent all = {0, INT32_MAX, 0};
    a->first_entry = first;
    for (int32_t i = 0; i < count; i++) {
        extent seen = a->extents[i] = extent_of(a, first + i);
        if (seen.end) all = (extent){0, (int32_t)lc_least(all.first, seen.first), (int32_t)lc_most(all.end, seen.end)};
        a->at->site.ports[0] = a->queries + i * kernel->group * kernel->features;
        a->at->site.ports[1] = a->sinks + i * kernel->group;
        kernel->query(&a->at->site);
    }
    for (int32_t line = 0; line < count * kernel->group; line++) {
        partial *sum = partial_at(a, a->running, line);
        sum->largest = a->sinks[line], sum->total = a->sinks[line] != -INFINITY;
        memset(sum->mixed, 0, sizeof(float) * (size_t)a->width);
    }
    LC_SIMD for (int32_t i = 0; i < count * kernel->group * kernel->features; i++) a->queries[i] *= kernel->scale;
    if (kernel->keys.scales) round_queries(a->queries, count * kernel->group, kernel->features, a->rounded);
    return all;
}

static operand find_block(const attention *a, const lc_keys *source, float *tile) {
    lc_site *site = &a->at->site;
    if (source->direct) return (operand){source->direct(site), source->half, source->stride};
    site->ports[0] = source->by_rows ? a->key_rows : tile;
    source->fill(site);
    if (source->by_rows) transpose_keys(a->key_rows, a->kernel->features, tile);
    return (operand){(const char *)tile, 0, source->stride};
}

// It fetches the scales, which lie apart from the levels, of the block that is `later` blocks on.
LC_INLINE level_block find_levels(lc_site *site, const lc_keys *source, operand found, int32_t size, int32_t later) {
    level_block block = {(const int8_t *)found.data, source->scales(site), source->stride, source->scale_step};
    site->block += later;
    const uint16_t *next = source->scales(site);
    for (int32_t i = 0; i < lc_pieces(size, SCALE_BLOCK); i++) __builtin_prefetch(next + i * source->scale_step);
    site->block -= later;
    return block;
}

// In decoding, no other query has brought the rows into the cache, so they are fetched ahead.
static void locate_rows(attention *a, const lc_keys *source, span_rows *rows, int32_t first) {
    a->at->site.ports[0] = rows->at + first;
    source->locate(&a->at->site);
    for (int32_t key = first; key < first + LC_KEY_BLOCK; key++) {
        if (!rows->at[key]) rows->at[key] = (const char *)a->key_rows;
        if (a->at->count == a->at->segments) fetch_row(rows, key);
    }
}

static void load_span(attention *a, int32_t span, extent all) {
    const lc_attention *kernel = a->kernel;
    lc_site *site = site_of(a, a->first_entry);
    for (int b = 0; b < SPAN_BLOCKS; b++) {
        int64_t key = (int64_t)span * SPAN + b * LC_KEY_BLOCK;
        if (key + LC_KEY_BLOCK <= all.first || key >= all.end) continue;
        site->block = key / LC_KEY_BLOCK;
        if (kernel->keys.locate) {
            locate_rows(a, &kernel->keys, &a->chosen_keys, b * LC_KEY_BLOCK);
            locate_rows(a, &kernel->values, &a->chosen_values, b * LC_KEY_BLOCK);
            continue;
        }
        a->keys[b] = find_block(a, &kernel->keys, a->key_tiles + b * LC_KEY_BLOCK * kernel->features);
        a->values[b] = find_block(a, &kernel->values, a->value_tiles + b * LC_KEY_BLOCK * a->width);
        a->own_values[b] = a->values[b].data;
        const int32_t later = key + SPAN < all.end ? SPAN_BLOCKS : 0;
        if (kernel->keys.scales)
            a->key_levels[b] = find_levels(site, &kernel->keys, a->keys[b], kernel->features, later);
        if (kernel->values.scales)
            a->value_levels[b] = find_levels(site, &kernel->values, a->values[b], a->width, later);
        site->block += SPAN_BLOCKS;
        a->next_keys[b] = kernel->keys.direct && later ? kernel->keys.direct(site) : a->keys[b].data;
    }
}

// The scores of some lines for the span's keys first..end - 1, in whole panels. It fetches their values meanwhile.
static void score(const attention *a, int32_t lines, const float *queries, int32_t first, int32_t end) {
    const int32_t features = a->kernel->features, last = (end - 1) / LC_KEY_BLOCK;
    for (int32_t key = first / LC_KEY_BLOCK * LC_KEY_BLOCK; key < end;) {
        int32_t b = key / LC_KEY_BLOCK, next = (int32_t)lc_least(b + 1, last);
        operand keys = a->keys[b];
        int64_t skipped = key % LC_KEY_BLOCK * (keys.half ? 2 : 4);
        columns own = {{keys.data + skipped, a->keys[next].data},
                       {a->values[b].data + skipped * features, a->values[next].data}, keys.half, keys.stride};
        int32_t panels = skipped ? 1 : (int32_t)lc_pieces(end - key, 16);
        panels += panels == 3; // a whole block costs less than another call
        key += 16 * tile_matmul(lines, panels, queries, features, &own, features, a->scores + key, SPAN, 0);
    }
}

// Adds the values of the span's keys first..end - 1 to some lines' sums. It fetches the next span's keys meanwhile.
LC_INLINE void mix(const attention *a, int32_t lines, const float *weights, int32_t first, int32_t end, partial *out) {
    for (int32_t depth; first < end; first += depth) {
        int32_t b = first / LC_KEY_BLOCK;
        operand values = a->values[b];
        const int64_t size = values.half ? 2 : 4;
        depth = (int32_t)lc_least(end, (b + 1) * LC_KEY_BLOCK) - first;
        for (int32_t j = 0; j < a->width;) {
            const char *data = values.data + (first % LC_KEY_BLOCK * values.stride + j) * size;
            const char *ahead = a->next_keys[b] + j * depth * size;
            columns own = {{data, data + 32 * size}, {ahead, ahead + 32 * depth * size}, values.half, values.stride};
            j += 16 * tile_matmul(lines, (a->width - j) / 16, weights + first, SPAN, &own, depth, out->mixed + j,
                                   a->partial_floats, 1);
        }
    }
}

// One tile of lines against the loaded span. A line never multiplies a value that it does not see.
static void attend_tile(attention *a, int32_t span, int32_t line, int32_t lines, float *out) {
    const lc_attention *kernel = a->kernel;
    int64_t base = (int64_t)span * SPAN;
    int32_t firsts[TILE_ROWS], ends[TILE_ROWS], any_first = SPAN, any_end = 0, all_first = 0, all_end = SPAN;
    for (int32_t i = 0; i < lines; i++) {
        extent seen = a->extents[(line + i) / kernel->group];
        firsts[i] = (int32_t)lc_clamp(seen.first - base, SPAN + 1);
        ends[i] = (int32_t)lc_clamp(seen.end - base, SPAN + 1);
        all_first = (int32_t)lc_most(all_first, firsts[i]), all_end = (int32_t)lc_least(all_end, ends[i]);
        if (firsts[i] < ends[i])
            any_first = (int32_t)lc_least(any_first, firsts[i]), any_end = (int32_t)lc_most(any_end, ends[i]);
        partial_at(a, out, i)->total = 0;
    }
    if (!any_end) return;
    if (kernel->keys.locate) {
        score_rows(lines, a->queries + line * kernel->features, &a->chosen_keys, any_first, any_end, a->scores);
    } else if (kernel->keys.scales) {
        const int64_t skipped = line * lc_pieces(kernel->features, SCALE_BLOCK);
        short_queries own = {a->rounded.shorts + skipped * SCALE_BLOCK, a->rounded.steps + skipped};
        score_levels(lines, own, kernel->features, a->key_levels, any_first, any_end, a->own_values, a->scores);
    } else score(a, lines, a->queries + line * kernel->features, any_first, any_end);
    for (int32_t i = 0; i < lines; i++) {
        if (firsts[i] == ends[i]) continue;
        float *scores = a->scores + i * SPAN;
        if (kernel->score) {
            int32_t entry = (line + i) / kernel->group;
            lc_site *site = site_of(a, a->first_entry + entry);
            site->head = site->part * kernel->group + (line + i) % kernel->group, site->query = a->extents[entry].pos;
            site->first = base + firsts[i], site->end = base + ends[i], site->ports[0] = scores + firsts[i];
            kernel->score(site);
        }
        mask_beyond(scores, firsts[i], ends[i]);
        partial_at(a, out, i)->largest = kernel->softmax ? largest_score(scores, firsts[i], ends[i]) : 0;
    }
    for (int32_t i = 0; i < lines; i++) {
        partial *sum = partial_at(a, out, i);
        if (firsts[i] == ends[i]) continue;
        sum->total = !kernel->softmax ? 1 : weigh(a->scores + i * SPAN, firsts[i], ends[i], sum->largest);
        for (int32_t j = 0; j < a->width; j += 16) vf_store(sum->mixed + j, vf_splat(0));
    }
    if (kernel->keys.locate) // the lines are one query's
        return mix_rows(lines, a->scores, &a->chosen_values, any_first, any_end, ((partial *)out)->mixed,
                        a->partial_floats);
    if (kernel->values.scales) {
        mix_levels(lines, a->scores, firsts, ends, any_first, any_end, a->value_levels, a->width, a->next_keys,
                   ((partial *)out)->mixed, a->partial_floats);
        return;
    }
    const int shared = all_first < all_end; // some keys are seen by every line
    for (int32_t i = 0; i < lines; i++)
        mix(a, 1, a->scores + i * SPAN, firsts[i], shared ? all_first : ends[i], partial_at(a, out, i));
    if (!shared) return;
    mix(a, lines, a->scores, all_first, all_end, (partial *)out);
    for (int32_t i = 0; i < lines; i++) mix(a, 1, a->scores + i * SPAN, all_end, ends[i], partial_at(a, out, i));
}

// For the lines from `line` to before `end`. Their results are left in `keep`, or else merged into the running ones.
static void attend_span(attention *a, int32_t span, extent all, int32_t line, int32_t end, float *keep) {
    load_span(a, span, all);
    for (int32_t tiles = (int32_t)lc_pieces(end - line, TILE_ROWS); line < end; tiles--) {
        int32_t size = (int32_t)lc_pieces(end - line, tiles);
        attend_tile(a, span, line, size, keep ? keep + line * a->partial_floats : a->spans);
        for (int32_t i = 0; i < size && !keep; i++)
            merge(partial_at(a, a->running, line + i), partial_at(a, a->spans, i), a->width);
        line += size;
    }
}

static void finish_queries(const attention *a, int32_t count) {
    const lc_attention *kernel = a->kernel;
    for (int32_t i = 0; i < count; i++) {
        for (int32_t head = 0; head < kernel->group; head++) {
            const partial *sum = partial_at(a, a->running, i * kernel->group + head);
            float inverse = !kernel->softmax ? 1 : sum->total == 0 ? 0 : 1 / sum->total;
            float *out = a->queries + head * kernel->width;
            LC_SIMD for (int32_t j = 0; j < kernel->width; j++) out[j] = sum->mixed[j] * inverse;
        }
        lc_site *site = site_of(a, a->first_entry + i);
        site->ports[0] = a->queries;
        kernel->result(site);
    }
}
