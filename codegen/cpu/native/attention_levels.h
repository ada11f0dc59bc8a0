// Attention's two matmuls over a q8_0 cache, in integers. Queries and weights are rounded to 16 bits, and meet the
// levels where they lie. Each integer sum is exact, so its bits depend on nothing but the line's own numbers.
#pragma once
#include "attention_tiles.h"

enum { SCALE_BLOCK = 32, LARGEST_SHORT = 32767 };

// A block of keys [features][32] or values [32][width]. The f16 scales of its 32 positions lie together: those of
// elements 32 i and on start at scales + i * scale_step.
typedef struct {
    const int8_t *levels;
    const uint16_t *scales;
    int32_t stride, scale_step;
} level_block;

// The step that makes x[first..end), which are whole vectors, fit 16 bits. It is NaN unless all of them are finite.
LC_INLINE float short_step(const float *x, int32_t first, int32_t end) {
    vf most = vf_splat(0x1p-100f), zeros = vf_splat(0);
    for (int32_t i = first; i < end; i += 16)
        most = vf_max(most, vf_abs(vf_load(x + i))), zeros = vf_add(zeros, vf_mul(vf_load(x + i), vf_splat(0)));
    return vf_max_across(most) * (1.0f / LARGEST_SHORT) + vf_sum_across(zeros);
}

LC_INLINE void round_to_shorts(const float *x, int32_t first, int32_t end, float inverse_step, int16_t *out) {
    for (int32_t i = first; i < end; i += 16) // the addition leaves the nearest integer in the low bits
        LC_SIMD for (int32_t j = i; j < i + 16; j++) out[j] = (int16_t)lc_bits(lc_fma(x[j], inverse_step, 0x1.8p23f));
}

// Some lines' queries in 16 bits, [lines][32 * blocks], with a step for each 32.
typedef struct {
    int16_t *shorts;
    float *steps;
} short_queries;

static void round_queries(const float *queries, int32_t lines, int32_t features, short_queries out) {
    for (int32_t line = 0; line < lines; line++)
        for (int32_t first = 0; first < features; first += SCALE_BLOCK, out.shorts += SCALE_BLOCK) {
            float padded[SCALE_BLOCK] = {0};
            memcpy(padded, queries + line * features + first, 4 * (size_t)lc_least(SCALE_BLOCK, features - first));
            *out.steps = short_step(padded, 0, SCALE_BLOCK);
            round_to_shorts(padded, 0, SCALE_BLOCK, 1 / *out.steps++, out.shorts);
        }
}

// sums[rows] += a[rows][depth] times levels[depth][16], where 4 divides `depth`. It fetches as many bytes from `ahead`.
LC_INLINE void add_level_products(const int rows, vi *sums, const int16_t *a, int64_t a_stride, const int8_t *levels,
                                  int64_t stride, int64_t depth, const char *ahead) {
    for (int64_t k = 0; k < depth; k += 4) {
        __builtin_prefetch(ahead + 16 * k);
        LC_UNROLL for (int pair = 0; pair < 4; pair += 2, levels += 2 * stride) {
            vi both = vi_load_pairs(levels, levels + stride);
            LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = vi_dot_pairs(sums[r], both, a + r * a_stride + k + pair);
        }
    }
}

// The scores of some lines for the span's keys first..end - 1, in whole vectors. It fetches `ahead`'s blocks meanwhile.
LC_INLINE void score_levels_of(const int rows, short_queries queries, int32_t features, const level_block *keys,
                               int32_t first, int32_t end, const char *const *ahead, float *scores) {
    const int64_t blocks = lc_pieces(features, SCALE_BLOCK);
    for (int64_t key = first & -16; key < end; key += 16) {
        const level_block *own = keys + (uint64_t)key / LC_KEY_BLOCK;
        const int64_t skipped = key & (LC_KEY_BLOCK - 1);
        for (int64_t block = 0, from = 0; block < blocks; block++, from += SCALE_BLOCK) {
            vi sums[TILE_ROWS];
            LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = vi_splat(0);
            const int8_t *levels = own->levels + from * LC_KEY_BLOCK + skipped;
            const char *next = ahead[own - keys] + skipped * features + 16 * from;
            add_level_products(rows, sums, queries.shorts + from, blocks * SCALE_BLOCK, levels, LC_KEY_BLOCK,
                               lc_least(SCALE_BLOCK, features - from), next);
            const vf scales = vf_load_half(own->scales + block * own->scale_step + skipped);
            LC_UNROLL for (int r = 0; r < rows; r++) {
                float *out = scores + r * SPAN + key;
                vf part = vf_mul(vf_from_pair_sums(sums[r]), vf_splat(queries.steps[r * blocks + block]));
                vf_store(out, block ? vf_fma(part, scales, vf_load(out)) : vf_mul(part, scales));
            }
        }
    }
}

// Rounds each line's weights of the keys from..to - 1, times those keys' scales for one block of columns. A key that a
// line does not see gets 0, whatever its scale holds. Finding a step has a long latency, so the lines overlap theirs.
static void round_weights(int32_t rows, const float *weights, const float *scales, const int32_t *firsts,
                          const int32_t *ends, int32_t from, int32_t to, int16_t *out, float *steps) {
    float scaled[TILE_ROWS][SPAN], inverses[TILE_ROWS];
    for (int32_t r = 0; r < rows; r++) {
        const int32_t first = firsts[r], end = ends[r];
        float *own = scaled[r];
        for (int32_t i = from; i < to; i += 16)
            vf_store(own + i, vf_mul(vf_load(weights + r * SPAN + i), vf_load(scales + i)));
        if (first > from || end < to)
            LC_SIMD for (int32_t i = from; i < to; i++) own[i] = (i >= first) & (i < end) ? own[i] : 0;
        steps[r] = short_step(own, from, to), inverses[r] = 1 / steps[r];
    }
    for (int32_t r = 0; r < rows; r++) round_to_shorts(scaled[r], from, to, inverses[r], out + r * SPAN);
}

// Each line's sum of the values of its keys firsts[line]..ends[line] - 1, which lie within first..end - 1.
LC_INLINE void mix_levels_of(const int rows, const float *weights, const int32_t *firsts, const int32_t *ends,
                             int32_t first, int32_t end, const level_block *values, int32_t width,
                             const char *const *ahead, float *out, int64_t out_stride) {
    const int32_t from = first & -16, to = (end + 15) & -16;
    int16_t shorts[TILE_ROWS * SPAN];
    float scales[SPAN], steps[TILE_ROWS];
    for (int64_t column = 0; column < width; column += 16) {
        if (column % SCALE_BLOCK == 0 && (!column || values[from / LC_KEY_BLOCK].scale_step)) {
            for (uint32_t key = (uint32_t)from; key < (uint32_t)to; key += 16) {
                const level_block *own = values + key / LC_KEY_BLOCK;
                const uint16_t *halves = own->scales + column / SCALE_BLOCK * own->scale_step + key % LC_KEY_BLOCK;
                vf_store(scales + key, vf_load_half(halves));
            }
            round_weights(rows, weights, scales, firsts, ends, from, to, shorts, steps);
        }
        vi sums[TILE_ROWS];
        LC_UNROLL for (int r = 0; r < rows; r++) sums[r] = vi_splat(0);
        for (int64_t key = from, depth; key < to; key += depth) {
            const level_block *own = values + (uint64_t)key / LC_KEY_BLOCK;
            const int64_t skipped = key & (LC_KEY_BLOCK - 1);
            depth = lc_least(to - key, LC_KEY_BLOCK - skipped);
            add_level_products(rows, sums, shorts + key, SPAN, own->levels + skipped * own->stride + column,
                               own->stride, depth, ahead[own - values] + column * LC_KEY_BLOCK);
        }
        LC_UNROLL for (int r = 0; r < rows; r++)
            vf_store(out + r * out_stride + column, vf_mul(vf_from_pair_sums(sums[r]), vf_splat(steps[r])));
    }
}

static void score_levels(int32_t rows, short_queries queries, int32_t features, const level_block *keys, int32_t first,
                         int32_t end, const char *const *ahead, float *scores) {
#define CASE(r)                                                                                                        \
    if (r <= TILE_ROWS && rows == r) score_levels_of(r, queries, features, keys, first, end, ahead, scores);
    LC_UP_TO_EIGHT(CASE)
#undef CASE
}

static void mix_levels(int32_t rows, const float *weights, const int32_t *firsts, const int32_t *ends, int32_t first,
                       int32_t end, const level_block *values, int32_t width, const char *const *ahead, float *out,
                       int64_t out_stride) {
#define CASE(r)                                                                                                        \
    if (r <= TILE_ROWS && rows == r)                                                                                   \
        mix_levels_of(r, weights, firsts, ends, first, end, values, width, ahead, out, out_stride);
    LC_UP_TO_EIGHT(CASE)
#undef CASE
}
