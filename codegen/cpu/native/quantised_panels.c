// Products with a quantised format, which -DFORMAT names.
//
// There is one arithmetic for any row count: each group's dot product of levels is an exact integer, and each
// output adds its groups in order.
#include "formats.h"
#include "levels.h"

#define PASTE(a, b) a##b
#define NAMED(a, b) PASTE(a, b)
#define TRAITS NAMED(traits_, FORMAT)
#define unpack NAMED(unpack_, FORMAT)
#define GROUPS (TRAITS.weights / 32) // in a block
#define BLOCK_BYTES (LC_PANEL * TRAITS.bytes)
#define GROUP_BYTES (BLOCK_BYTES / GROUPS)
#define WIDE (TRAITS.bias == LC_SIGNED)
#define BIAS (WIDE ? LC_WIDE_BIAS : TRAITS.bias)

#ifdef LC_SHORT_SUMS
#include "short_levels.h"
#define SHORT WIDE
#else
#define SHORT 0
#define lc_quantise_short(x, out)
#define vi_total_times(sums, factors) sums
#endif

enum { MOST_GROUPS = 32 }; // that are unpacked at once, so that they stay in the first cache

// Inputs lie in tiles of [groups][rows], so that a tile is read from front to back. Only the last has fewer rows.
static void prepare(const float *x, int32_t inputs, int32_t index, int32_t count, void *groups) {
    int32_t first = index / LC_LEVEL_ROWS * LC_LEVEL_ROWS, rows = (int32_t)lc_least(LC_LEVEL_ROWS, count - first);
    lc_group *out = (lc_group *)groups + (int64_t)first * (inputs / 32) + (index - first);
    for (; inputs > 0; inputs -= 32, x += 32, out += rows) {
        if (SHORT) lc_quantise_short(x, out);
        else lc_quantise(x, out, BIAS, TRAITS.halves);
        if (TRAITS.minimums < 0) out->sum = -out->sum;
    }
}

// One group of a panel, unpacked once for many rows.
typedef struct {
    _Alignas(64) int8_t levels[8][64];
    float scales[LC_PANEL], others[LC_PANEL]; // the second half's scales, or the minimums
} unpacked;

LC_INLINE lc_quad ready(const uint8_t *block, int g, int j) {
    lc_quad quad = unpack(block, g, j);
    if (WIDE) quad.levels = vi_wide(quad.levels);
    return quad;
}

enum { UNPACKED = -1 };

// From group g of a packed block, or from an `unpacked` group.
LC_INLINE lc_quad fetch(const void *w, int g, int j) {
    if (g != UNPACKED) return ready(w, g, j);
    const unpacked *group = w;
    return (lc_quad){vi_load(group->levels[j]), vf_load(TRAITS.halves && j >= 4 ? group->others : group->scales),
                     vf_load(group->others)};
}

// Adds one group to sums[rows].
LC_INLINE void add_group(const int rows, vf *sums, const void *w, int g, const lc_group *x) {
    const int steps = TRAITS.halves || SHORT ? 4 : 8;
    vi dots[LC_LEVEL_ROWS], totals[LC_LEVEL_ROWS];
    LC_UNROLL for (int first = 0; first < 8; first += steps) {
        LC_UNROLL for (int r = 0; r < rows; r++) dots[r] = vi_splat(BIAS ? x[r].starts[first / 4] : 0);
        LC_UNROLL for (int step = 0; step < steps; step++) {
            int j = steps == 4 ? first + step : step / 2 + step % 2 * 4; // both halves of a word in turn
            vi levels = fetch(w, g, j).levels;
            LC_UNROLL for (int r = 0; r < rows; r++) {
                const int8_t *inputs = x[r].levels + 4 * j;
                dots[r] = WIDE ? vi_dot_wide(dots[r], levels, inputs) : vi_dot(dots[r], levels, inputs);
            }
        }
        lc_quad quad = fetch(w, g, first);
        LC_UNROLL for (int r = 0; r < rows; r++) {
            vi total = SHORT ? vi_total_times(dots[r], x[r].factors[first / 4]) : WIDE ? dots[r] : vi_total(dots[r]);
            totals[r] = SHORT && first ? vi_add(totals[r], total) : total;
            if (SHORT && !first) continue;
            sums[r] = vf_fma(vf_from_int(totals[r]), vf_mul(quad.scale, vf_splat(x[r].scale)), sums[r]);
            if (TRAITS.minimums) sums[r] = vf_fma(quad.minimum, vf_splat(x[r].sum), sums[r]);
        }
    }
}

// Few rows: the weights are unpacked in registers, as they stream from memory. The streams lie `apart` panels apart.
LC_INLINE void stream(const int rows, int32_t streams, int64_t apart, const uint8_t *w, int64_t panel_bytes,
                      const lc_group *x, float *out, int32_t out_stride) {
    vf sums[LC_STREAMS][2];
    for (int32_t s = 0; s < streams; s++) sums[s][0] = sums[s][1] = vf_splat(0);
    for (const uint8_t *end = w + panel_bytes; w < end; w += BLOCK_BYTES) {
        LC_UNROLL for (int g = 0; g < GROUPS; g++, x += rows) {
            for (int32_t s = 0; s < streams; s++) {
                __asm__ volatile("" ::: "memory"); // else the inputs are loaded once, and spilt
                add_group(rows, sums[s], w + s * apart * panel_bytes, g, x);
            }
        }
    }
    for (int32_t s = 0; s < streams; s++)
        LC_UNROLL for (int r = 0; r < rows; r++) vf_store(out + r * out_stride + s * apart * LC_PANEL, sums[s][r]);
}

LC_INLINE void stream_panels(const int rows, const uint8_t *w, int64_t panel_bytes, int32_t n, const lc_group *x,
                             float *out, int32_t out_stride) {
    const int32_t apart = (int32_t)lc_pieces(n, LC_STREAMS);
    for (int32_t panel = 0; panel < apart; panel++, w += panel_bytes, out += LC_PANEL)
        stream(rows, (int32_t)lc_pieces(n - panel, apart), apart, w, panel_bytes, x, out, out_stride);
}

// Some groups of one panel, and the bytes that the next such stretch will read.
typedef struct {
    unpacked groups[MOST_GROUPS];
    int32_t first, count; // earlier groups have left their sums in the output
    const uint8_t *ahead;
} stretch;

static void unpack_stretch(const uint8_t *w, stretch *out) {
    for (unpacked *group = out->groups; group < out->groups + out->count; w += BLOCK_BYTES) {
        LC_UNROLL for (int g = 0; g < GROUPS; g++, group++) {
            LC_UNROLL for (int j = 0; j < 8; j++) vi_store(group->levels[j], ready(w, g, j).levels);
            vf_store(group->scales, ready(w, g, 0).scale);
            if (TRAITS.halves) vf_store(group->others, ready(w, g, 4).scale);
            if (TRAITS.minimums) vf_store(group->others, ready(w, g, 0).minimum);
        }
    }
}

// Many rows. Each tile of them fetches a share of the next stretch: `step` bytes for each group.
LC_INLINE void reuse(const int rows, const stretch *w, const lc_group *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step) {
    vf sums[LC_LEVEL_ROWS];
    LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = w->first ? vf_load(out + r * out_stride) : vf_splat(0);
    for (const unpacked *group = w->groups, *end = group + w->count; group < end; group++, x += rows, ahead += step) {
        for (int32_t line = 0; line < step; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        add_group(rows, sums, group, UNPACKED, x);
    }
    LC_UNROLL for (int r = 0; r < rows; r++) vf_store(out + r * out_stride, sums[r]);
}

static void sweep(const stretch *w, const lc_group *x, int32_t groups, int32_t count, float *out, int32_t out_stride) {
    const int32_t step = (int32_t)lc_pieces(GROUP_BYTES, lc_pieces(count, LC_LEVEL_ROWS));
    for (const uint8_t *ahead = w->ahead; count > 0; count -= LC_LEVEL_ROWS, ahead += step * w->count) {
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= LC_LEVEL_ROWS) reuse(n, w, x + n * w->first, out, out_stride, ahead, step);                           \
        break;
        switch (lc_least(count, LC_LEVEL_ROWS)) { LC_UP_TO_EIGHT(CASE) }
        x += LC_LEVEL_ROWS * groups, out += LC_LEVEL_ROWS * out_stride;
    }
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int32_t count,
                     float *out, int32_t out_stride) {
    if (count == 1) return stream_panels(1, w, panel_bytes, n, x, out, out_stride);
    if (count == 2) return stream_panels(2, w, panel_bytes, n, x, out, out_stride);
    const int32_t groups = inputs / 32, size = (int32_t)lc_even_piece(groups, MOST_GROUPS, GROUPS);
    stretch part;
    for (part.first = 0; part.first < groups; part.first += size) {
        part.count = (int32_t)lc_least(size, groups - part.first);
        const uint8_t *own = w + part.first * GROUP_BYTES;
        const uint8_t *after = part.first + size < groups ? own + size * GROUP_BYTES : w + n * panel_bytes;
        for (int32_t panel = 0; panel < n; panel++, own += panel_bytes) {
            part.ahead = panel + 1 < n ? own + panel_bytes : after;
            unpack_stretch(own, &part);
            sweep(&part, x, groups, count, out + panel * LC_PANEL, out_stride);
        }
    }
}

static void read_row(const uint8_t *w, int32_t lane, int32_t inputs, float *out) {
    int8_t levels[64];
    float scales[LC_PANEL], minimums[LC_PANEL];
    for (int32_t k = 0; k < inputs; k += 4) {
        lc_quad quad = unpack(w + k / TRAITS.weights * BLOCK_BYTES, k / 32 % GROUPS, k / 4 % 8);
        vi_store(levels, quad.levels);
        vf_store(scales, quad.scale);
        vf_store(minimums, quad.minimum);
        float minimum = (float)TRAITS.minimums * minimums[lane];
        for (int b = 0; b < 4; b++)
            out[k + b] = scales[lane] * (float)(levels[4 * lane + b] - (WIDE ? 0 : TRAITS.bias)) + minimum;
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {sizeof(lc_group), prepare, multiply, read_row};
    return &format;
}
