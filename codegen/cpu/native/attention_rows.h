// The arithmetic of attention over keys that a query has chosen: each key and value is one row, read where it lies.
#pragma once
#include "attention_tiles.h"

// A span's keys or values, as f32 or f16. Their length is a multiple of 16.
typedef struct {
    const char *at[SPAN];
    int32_t half, length;
} span_rows;

LC_INLINE vf row_piece(const int half, const char *row, int64_t at) {
    return half ? vf_load_half(row + 2 * at) : vf_load((const float *)row + at);
}

LC_INLINE void fetch_row(const span_rows *rows, int32_t key) {
    for (int32_t at = 0; at < rows->length * (rows->half ? 2 : 4); at += 64) __builtin_prefetch(rows->at[key] + at);
}

// One or two lines, against two keys at a time.
LC_INLINE void dot_rows(const int lines, const int half, const float *queries, const span_rows *keys, int32_t first,
                        int32_t end, float *scores) {
    const int64_t features = keys->length;
    for (int32_t key = first / 2 * 2; key < end; key += 2) {
        vf sums[2][2] = {{vf_splat(0), vf_splat(0)}, {vf_splat(0), vf_splat(0)}};
        const char *const own[2] = {keys->at[key], keys->at[key + 1]};
        for (int64_t j = 0; j < features; j += 16)
            LC_UNROLL for (int k = 0; k < 2; k++) {
                const vf piece = row_piece(half, own[k], j);
                LC_UNROLL for (int l = 0; l < lines; l++)
                    sums[l][k] = vf_fma(piece, vf_load(queries + l * features + j), sums[l][k]);
            }
        LC_UNROLL for (int l = 0; l < lines; l++)
            LC_UNROLL for (int k = 0; k < 2; k++) scores[l * SPAN + key + k] = vf_sum_across(sums[l][k]);
    }
}

// One or two lines, and `panels` times 16 columns of the values from `j` on.
LC_INLINE void weigh_rows(const int lines, const int panels, const int half, const float *weights,
                          const span_rows *values, int32_t first, int32_t end, int64_t j, float *out, int64_t stride) {
    vf sums[2][4];
    LC_UNROLL for (int l = 0; l < lines; l++) LC_UNROLL for (int p = 0; p < panels; p++) sums[l][p] = vf_splat(0);
    for (int32_t key = first; key < end; key++)
        LC_UNROLL for (int p = 0; p < panels; p++) {
            const vf piece = row_piece(half, values->at[key], j + 16 * p);
            LC_UNROLL for (int l = 0; l < lines; l++)
                sums[l][p] = vf_fma(piece, vf_splat(weights[l * SPAN + key]), sums[l][p]);
        }
    LC_UNROLL for (int l = 0; l < lines; l++)
        LC_UNROLL for (int p = 0; p < panels; p++) vf_store(out + l * stride + j + 16 * p, sums[l][p]);
}

static void score_rows(int32_t lines, const float *queries, const span_rows *keys, int32_t first, int32_t end,
                       float *scores) {
    for (; lines > 0; lines -= 2, queries += 2 * keys->length, scores += 2 * SPAN) {
        if (lines > 1 && keys->half) dot_rows(2, 1, queries, keys, first, end, scores);
        else if (lines > 1) dot_rows(2, 0, queries, keys, first, end, scores);
        else if (keys->half) dot_rows(1, 1, queries, keys, first, end, scores);
        else dot_rows(1, 0, queries, keys, first, end, scores);
    }
}

static void mix_rows(int32_t lines, const float *weights, const span_rows *values, int32_t first, int32_t end,
                     float *out, int64_t stride) {
#define TRY(l, p)                                                                                                      \
    if (lines >= l && j + 16 * p <= values->length) {                                                                  \
        if (values->half) weigh_rows(l, p, 1, weights, values, first, end, j, out, stride);                            \
        else weigh_rows(l, p, 0, weights, values, first, end, j, out, stride);                                         \
        j += 16 * p;                                                                                                   \
        continue;                                                                                                      \
    }
    for (; lines > 0; lines -= 2, weights += 2 * SPAN, out += 2 * stride)
        for (int64_t j = 0; j < values->length;) {
            TRY(2, 2) TRY(2, 1) TRY(1, 4) TRY(1, 1)
        }
#undef TRY
}
