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
#define WIDE (TRAITS.bias == LC_SIGNED)

enum { AHEAD = 2048 }; // bytes to prefetch

// One group of a panel, unpacked once for many rows.
typedef struct {
    int8_t levels[8][64];
    float scales[2][LC_PANEL], minimums[LC_PANEL];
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
    return (lc_quad){vi_load(group->levels[j]), vf_load(group->scales[TRAITS.halves && j >= 4]),
                     vf_load(group->minimums)};
}

LC_INLINE vi start(const lc_group *x, int half) {
    if (WIDE) return vi_splat(LC_WIDE_BIAS ? x->bias_wide : 0);
    return vi_splat(TRAITS.bias == 8 ? x->bias_8 : TRAITS.bias == 16 ? x->bias_16 : TRAITS.bias ? x->bias_32[half] : 0);
}

// Adds one group to sums[rows].
LC_INLINE void add_group(const int rows, vf *sums, const void *w, int g, const lc_group *x, int64_t x_stride) {
    const int steps = TRAITS.halves ? 4 : 8;
    LC_UNROLL for (int first = 0; first < 8; first += steps) {
        vi dots[LC_LEVEL_ROWS];
        LC_UNROLL for (int r = 0; r < rows; r++) dots[r] = start(x + r * x_stride, first / 4);
        LC_UNROLL for (int step = 0; step < steps; step++) {
            int j = TRAITS.halves ? first + step : step / 2 + step % 2 * 4; // both halves of a word in turn
            vi levels = fetch(w, g, j).levels;
            LC_UNROLL for (int r = 0; r < rows; r++) {
                const int8_t *inputs = x[r * x_stride].levels + 4 * j;
                dots[r] = WIDE ? vi_dot_wide(dots[r], levels, inputs) : vi_dot(dots[r], levels, inputs);
            }
        }
        lc_quad quad = fetch(w, g, first);
        LC_UNROLL for (int r = 0; r < rows; r++) {
            vf scale = vf_mul(quad.scale, vf_splat(x[r * x_stride].scale));
            sums[r] = vf_fma(vf_from_int(WIDE ? dots[r] : vi_total(dots[r])), scale, sums[r]);
            if (TRAITS.minimums) sums[r] = vf_fma(quad.minimum, vf_splat(x[r * x_stride].sum), sums[r]);
        }
    }
}

// Few rows: the weights are unpacked in registers, as they stream from memory.
LC_INLINE void stream(const int rows, const uint8_t *w, int64_t panel_bytes, const lc_group *x, int64_t x_stride,
                      float *out, int32_t out_stride) {
    vf sums[LC_LEVEL_ROWS];
    LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = vf_splat(0);
    for (const uint8_t *end = w + panel_bytes; w < end; w += BLOCK_BYTES) {
        LC_UNROLL for (int g = 0; g < GROUPS; g++, x++) {
            const int share = BLOCK_BYTES / GROUPS;
            LC_UNROLL for (int line = 0; line < share; line += 64) __builtin_prefetch(w + AHEAD + g * share + line);
            add_group(rows, sums, w, g, x, x_stride);
        }
    }
    LC_UNROLL for (int r = 0; r < rows; r++) vf_store(out + r * out_stride, sums[r]);
}

static void unpack_panel(const uint8_t *w, int64_t panel_bytes, unpacked *group) {
    for (const uint8_t *end = w + panel_bytes; w < end; w += BLOCK_BYTES) {
        LC_UNROLL for (int g = 0; g < GROUPS; g++, group++) {
            LC_UNROLL for (int j = 0; j < 8; j++) vi_store(group->levels[j], ready(w, g, j).levels);
            vf_store(group->scales[0], ready(w, g, 0).scale);
            if (TRAITS.halves) vf_store(group->scales[1], ready(w, g, 4).scale);
            if (TRAITS.minimums) vf_store(group->minimums, ready(w, g, 0).minimum);
        }
    }
}

// Many rows. Each tile of rows fetches a share of the next panel.
LC_INLINE void reuse(const int rows, const unpacked *group, int32_t groups, const lc_group *x, int64_t x_stride,
                     float *out, int32_t out_stride, const uint8_t *ahead, int64_t ahead_step) {
    vf sums[LC_LEVEL_ROWS];
    LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = vf_splat(0);
    for (const unpacked *end = group + groups; group < end; group++, x++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        add_group(rows, sums, group, UNPACKED, x, x_stride);
    }
    LC_UNROLL for (int r = 0; r < rows; r++) vf_store(out + r * out_stride, sums[r]);
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const char *input,
                     int64_t stride_bytes, int32_t count, float *outputs, int32_t out_stride, char *spare) {
    const int64_t x_stride = stride_bytes / (int64_t)sizeof(lc_group);
    const int32_t groups = inputs / 32;
    for (; n > 0; n--, w += panel_bytes, outputs += LC_PANEL) {
        const lc_group *x = (const lc_group *)input;
        if (count <= 2) {
            if (count == 1) stream(1, w, panel_bytes, x, x_stride, outputs, out_stride);
            else stream(2, w, panel_bytes, x, x_stride, outputs, out_stride);
            continue;
        }
        unpack_panel(w, panel_bytes, (unpacked *)spare);
        float *out = outputs;
        int32_t left = count, tiles = (int32_t)lc_pieces(count, LC_LEVEL_ROWS);
        int64_t step = lc_least(64, lc_pieces(BLOCK_BYTES / GROUPS, tiles));
        for (const uint8_t *ahead = w + panel_bytes; left > 0; tiles--, ahead += step * groups) {
            int32_t rows = (int32_t)lc_pieces(left, tiles);
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= LC_LEVEL_ROWS) reuse(n, (const unpacked *)spare, groups, x, x_stride, out, out_stride, ahead, step);  \
        break;
            switch (rows) {
                CASE(1)
                CASE(2)
                CASE(3)
                CASE(4)
                CASE(5)
                CASE(6)
                CASE(7)
                CASE(8)
            }
            left -= rows, x += rows * x_stride, out += rows * out_stride;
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
        for (int b = 0; b < 4; b++)
            out[k + b] = scales[lane] * (float)(levels[4 * lane + b] - (WIDE ? 0 : TRAITS.bias)) + minimums[lane];
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {1, multiply, read_row};
    return &format;
}
