// Matmuls with a quantised format, which FORMAT names.
//
// There is one arithmetic for any row count: each group's dot product of levels is an exact integer, and each
// output adds its groups in order.
#include "formats.h"
#include "levels.h"

#define GROUPS (BLOCK_WEIGHTS / 32) // in a block
#define GROUP_BYTES (BLOCK_BYTES / GROUPS)
#define PARTS (1 + TRAITS.halves) // of a group, each with its own scale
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

// octets.h may set each of the next three macros, and then defines what stands under it here.
#ifndef PAIRED // quads 2 i and 2 i + 1 come from one word, rather than i and i + 4
#define PAIRED 0
#define ready_pair(w, g, j, even, odd) (*(even) = unpack(w, g, j).levels, *(odd) = unpack(w, g, j + 1).levels)
#endif

#ifndef MIXED // the matmuls take a group's weights and inputs in another order
#define MIXED 0
#define ready unpack
#define in_order(x, room) (x)
#endif

#ifndef STAGED // a block is unpacked from what `stage` makes of it, one stream at a time
#define STAGED 0
#define stage(block, room) (block)
#define UNROLL_GROUPS LC_UNROLL
typedef char staged_block;
#else
#define UNROLL_GROUPS
#endif

enum { STREAMS = STAGED ? 1 : LC_LEVEL_STREAMS };
enum { ROWS = LC_LEVEL_ROWS, PANELS = LC_LEVEL_PANELS };
enum { MOST_GROUPS = PANELS > 1 ? 24 : 32 }; // in a k_block; whole blocks

#if MINIMUMS > 1
enum { FACTORS = 4 };
#else
enum { FACTORS = 2 };
#endif

typedef lc_group input;
typedef struct {
    _Alignas(64) int8_t levels[8][64];
    float factors[FACTORS][LC_PANEL]; // each part's scale, or with MIXED a scale and the multipliers; any minimums
} unpacked;

#include "k_blocks.h"

static void prepare(const float *x, int32_t inputs, int32_t index, int32_t count, void *tiles) {
    int32_t apart;
    input *out = row_in_tiles(tiles, inputs / 32, index, count, &apart);
    for (; inputs > 0; inputs -= 32, x += 32, out += apart) {
        float room[32];
        if (SHORT) lc_quantise_short(x, out);
        else lc_quantise(in_order(x, room), out, BIAS, TRAITS.halves, MIXED);
        for (int i = 0; i < PARTS && TRAITS.minimums < 0; i++) out->sums[i] = -out->sums[i];
    }
}

LC_INLINE vi dot(vi sums, vi levels, const int8_t *inputs, const int panels) {
#ifdef vi_dot_once
    if (panels == 1) return vi_dot_once(sums, levels, inputs);
#endif
    return WIDE ? vi_dot_wide(sums, levels, inputs) : vi_dot(sums, levels, inputs);
}

enum { UNPACKED = -1 };

// From group g of a packed block, or from an `unpacked` group.
LC_INLINE lc_quad fetch(const void *w, int g, int j) {
    if (g != UNPACKED) return ready(w, g, j);
    const unpacked *group = w;
    const int part = j / 4 % PARTS;
    const float *minimums = group->factors[TRAITS.minimums ? PARTS + part : 0];
    return (lc_quad){vi_load(group->levels[j]), vf_load(group->factors[part]), vf_load(minimums),
                     vi_load(group->factors[1])};
}

// Adds one group of some panels, which lie `apart` bytes apart, to sums[panels][rows].
LC_INLINE void add_group(const int rows, const int panels, vf *sums, const void *w, int64_t apart, int g,
                         const input *x) {
    const int steps = (TRAITS.halves && !MIXED) || SHORT ? 4 : 8;
    vi dots[PANELS * ROWS], totals[PANELS * ROWS], odd;
    LC_UNROLL for (int first = 0; first < 8; first += steps) {
        LC_UNROLL for (int i = 0; i < panels * rows; i++) dots[i] = vi_splat(BIAS ? x[i % rows].starts[first / 4] : 0);
        LC_UNROLL for (int step = 0; step < steps; step++) {
            int j = steps == 4 || PAIRED ? first + step : step / 2 + step % 2 * 4; // both halves of a word in turn
            vi levels[PANELS];
            if (g == UNPACKED || !PAIRED)
                LC_UNROLL for (int p = 0; p < panels; p++) levels[p] = fetch((const char *)w + p * apart, g, j).levels;
            else if (j % 2) levels[0] = odd;
            else ready_pair(w, g, j, &levels[0], &odd);
            LC_UNROLL for (int r = 0; r < rows; r++) {
                const int8_t *inputs = x[r].levels + 4 * j;
                LC_UNROLL for (int p = 0, i = r; p < panels; p++, i += rows)
                    dots[i] = dot(dots[i], levels[p], inputs, panels);
            }
        }
        LC_UNROLL for (int r = 0; r < rows; r++) {
            LC_UNROLL for (int p = 0, i = r; p < panels; p++, i += rows) {
                lc_quad quad = fetch((const char *)w + p * apart, g, first);
                vi total = SHORT   ? vi_total_times(dots[i], vi_splat(x[r].factors[first / 4]))
                           : MIXED ? vi_total_times(dots[i], quad.multipliers)
                           : WIDE  ? dots[i]
                                   : vi_total(dots[i]);
                totals[i] = first && !TRAITS.halves ? vi_add(totals[i], total) : total;
                if (first + steps < 8 && !TRAITS.halves) continue;
                sums[i] = vf_fma(vf_from_int(totals[i]), vf_mul(quad.scale, vf_splat(x[r].scale)), sums[i]);
                if (TRAITS.minimums) sums[i] = vf_fma(quad.minimum, vf_splat(x[r].sums[first / 4]), sums[i]);
                if (TRAITS.minimums && MIXED)
                    sums[i] = vf_fma(fetch((const char *)w + p * apart, g, 4).minimum, vf_splat(x[r].sums[1]), sums[i]);
            }
        }
    }
}

// For one of several streams, which cannot each keep count of their lines. A block's last line may be fetched twice.
LC_INLINE void fetch_group(const uint8_t *block, const int g) {
    LC_UNROLL for (int line = (g * GROUP_BYTES + 63) / 64; 64 * line < (g + 1) * GROUP_BYTES; line++)
        if (LC_STREAM_AHEAD) __builtin_prefetch(lc_stream_start(block) + 64 * line);
}

// Few rows: the weights are unpacked in registers, as they stream from memory. The streams lie `apart` panels apart.
LC_INLINE void stream(const int rows, int32_t streams, int64_t apart, const uint8_t *w, int64_t panel_bytes,
                      const input *x, float *out, int32_t out_stride) {
    staged_block room;
    vf sums[STREAMS][LC_STREAMED_ROWS];
    const uint8_t *fetched = lc_stream_start(w);
    for (int32_t s = 0; s < streams; s++)
        LC_UNROLL for (int r = 0; r < rows; r++) sums[s][r] = vf_splat(0);
    for (const uint8_t *end = w + panel_bytes; w + BLOCK_BYTES <= end; w += BLOCK_BYTES) {
        const uint8_t *staged = stage(w, &room);
        UNROLL_GROUPS for (int g = 0; g < GROUPS; g++, x += rows) {
            for (int32_t s = 0; s < streams; s++) {
                const uint8_t *block = w + s * apart * panel_bytes;
                __asm__ volatile("" : "+r"(x)::"memory"); // or loads and addresses are gathered at the top, and spilt
                vf own[LC_STREAMED_ROWS];                 // a store to `sums` would have the scales unpacked again
                LC_UNROLL for (int r = 0; r < rows; r++) own[r] = sums[s][r];
                if (STREAMS == 1) fetched = lc_stream_on(fetched, block + (g + 1) * GROUP_BYTES);
                else fetch_group(block, g);
                add_group(rows, 1, own, STAGED ? staged : block, 0, g, x);
                LC_UNROLL for (int r = 0; r < rows; r++) sums[s][r] = own[r];
            }
        }
    }
    for (int32_t s = 0; s < streams; s++)
        LC_UNROLL for (int r = 0; r < rows; r++) vf_store(out + r * out_stride + s * apart * LC_PANEL, sums[s][r]);
}

LC_INLINE void stream_panels(const int rows, const uint8_t *w, int64_t panel_bytes, int32_t n, const input *x,
                             float *out, int32_t out_stride) {
    const int32_t apart = (int32_t)lc_pieces(n, STREAMS);
    if (STREAMS > 1 && n) lc_start_streams(w, apart * panel_bytes, (int32_t)lc_pieces(n, apart));
    for (int32_t panel = 0; panel < apart; panel++, w += panel_bytes, out += LC_PANEL) {
        const int32_t streams = STREAMS > 1 ? (int32_t)lc_pieces(n - panel, apart) : 1;
        stream(rows, streams, apart, w, panel_bytes, x, out, out_stride);
    }
}

static void unpack_groups(const uint8_t *w, const uint8_t *end, int panel, k_block *out) {
    staged_block room;
    for (int32_t first = 0; first < out->count; first += GROUPS, w += BLOCK_BYTES) {
        const uint8_t *block = stage(w, &room);
        UNROLL_GROUPS for (int g = 0; g < GROUPS; g++) {
            unpacked *group = &out->groups[first + g][panel];
            LC_UNROLL for (int j = 0; j < 8; j += 2) {
                vi even, odd;
                ready_pair(block, g, j, &even, &odd);
                vi_store(group->levels[j], even), vi_store(group->levels[j + 1], odd);
            }
            if (MIXED) vi_store(group->factors[1], ready(block, g, 0).multipliers);
            LC_UNROLL for (int part = 0; part < PARTS; part++) {
                if (!part || !MIXED) vf_store(group->factors[part], ready(block, g, 4 * part).scale);
                if (TRAITS.minimums) vf_store(group->factors[PARTS + part], ready(block, g, 4 * part).minimum);
            }
        }
    }
}

LC_INLINE void reuse(const int rows, const int panels, const k_block *w, const input *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step) {
    vf sums[PANELS * ROWS];
    LC_UNROLL for (int i = 0; i < panels * rows; i++)
        sums[i] = w->first ? vf_load(out + i % rows * out_stride + i / rows * LC_PANEL) : vf_splat(0);
    for (int32_t g = 0; g < w->count; g++, x += rows) {
        ahead = fetch_on(ahead, step);
        add_group(rows, panels, sums, w->groups[g], sizeof(unpacked), UNPACKED, x);
    }
    LC_UNROLL for (int i = 0; i < panels * rows; i++)
        vf_store(out + i % rows * out_stride + i / rows * LC_PANEL, sums[i]);
}

static void multiply_blocks(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x,
                            int32_t count, float *out, int32_t out_stride) {
#define CASE(rows)                                                                                                     \
    if (rows <= LC_STREAMED_ROWS && count == rows) return stream_panels(rows, w, panel_bytes, n, x, out, out_stride);
    LC_UP_TO_EIGHT(CASE)
    const int32_t groups = inputs / 32, size = (int32_t)lc_even_piece(groups, MOST_GROUPS, GROUPS);
    multiply_k_blocks(w, panel_bytes, n, groups, size, x, count, out, out_stride);
}

LC_INLINE const float *row_scales(const uint8_t *w, int32_t inputs) {
    return (const float *)(w + (int64_t)inputs / BLOCK_WEIGHTS * BLOCK_BYTES);
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int32_t count,
                     float *out, int32_t out_stride) {
    multiply_blocks(w, panel_bytes, n, inputs, x, count, out, out_stride);
    for (; TRAITS.row_scale && n > 0; n--, w += panel_bytes, out += LC_PANEL)
        for (int32_t r = 0; r < count; r++)
            vf_store(out + r * out_stride, vf_mul(vf_load(out + r * out_stride), vf_load(row_scales(w, inputs))));
}

static void read_row(const uint8_t *w, int32_t lane, int32_t inputs, float *out) {
    staged_block room;
    int8_t levels[64];
    float scales[LC_PANEL], minimums[LC_PANEL];
    for (int32_t first = 0; first < inputs; first += BLOCK_WEIGHTS) {
        const uint8_t *block = stage(w + first / BLOCK_WEIGHTS * BLOCK_BYTES, &room);
        for (int k = 0; k < BLOCK_WEIGHTS; k += 4) {
            lc_quad quad = unpack(block, k / 32, k / 4 % 8);
            vi_store(levels, quad.levels);
            vf_store(scales, quad.scale);
            vf_store(minimums, quad.minimum);
            float minimum = (float)TRAITS.minimums * minimums[lane];
            for (int b = 0; b < 4; b++, out++) {
                *out = scales[lane] * (float)(int8_t)(levels[4 * lane + b] - BIAS) + minimum;
                if (TRAITS.row_scale) *out *= row_scales(w, inputs)[lane];
            }
        }
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {sizeof(input), prepare, multiply, read_row};
    return &format;
}
