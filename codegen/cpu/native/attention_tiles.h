// The arithmetic of attention: a few queries against one span of keys.
#pragma once
#include "vector.h"

// Spans are aligned to absolute positions. Each one's softmax starts afresh, and spans are merged in order, so a
// query's result does not depend on the queries beside it, or on which thread took which span.
enum { SPAN_BLOCKS = 4, SPAN = SPAN_BLOCKS * LC_KEY_BLOCK, TILE_ROWS = 6 };

// A block of keys [features][32] or values [32][width], as f32 or f16.
typedef struct {
    const char *data;
    int32_t half, stride;
} operand;

// out[rows][16 * panels] (+)= a[rows][depth] times b[depth][16 * panels], each output in order of depth.
LC_INLINE void small_product(const int rows, const int panels, const int half, const float *a, int64_t a_stride,
                             const char *b, int64_t b_stride, int32_t depth, float *out, int64_t out_stride,
                             int accumulate, const char *ahead) {
    const int size = half ? 2 : 4;
    vf sums[TILE_ROWS][2];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++)
            sums[r][p] = accumulate ? vf_load(out + r * out_stride + 16 * p) : vf_splat(0);
    for (int32_t k = 0; k < depth; k++, b += b_stride * size, ahead += 16 * panels * size) {
        __builtin_prefetch(ahead);
        vf column[2];
        LC_UNROLL for (int p = 0; p < panels; p++)
            column[p] = half ? vf_load_half(b + 32 * p) : vf_load((const float *)b + 16 * p);
        LC_UNROLL for (int r = 0; r < rows; r++)
            LC_UNROLL for (int p = 0; p < panels; p++)
                sums[r][p] = vf_fma(column[p], vf_splat(a[r * a_stride + k]), sums[r][p]);
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) vf_store(out + r * out_stride + 16 * p, sums[r][p]);
}

// The same for any number of panels, from row `skip` of `b`. As many bytes as it reads are fetched from `ahead`.
static void tile_product(int32_t rows, int32_t panels, const float *a, int64_t a_stride, operand b, int32_t skip,
                         int32_t depth, float *out, int64_t out_stride, int accumulate, const char *ahead) {
    const int64_t size = b.half ? 2 : 4;
    const char *data = b.data + skip * b.stride * size;
    while (panels > 0) {
        int32_t taken = panels >= 2 && (rows <= 2 || LC_FLOAT_PANELS == 2) ? 2 : 1;
#define RUN(r, p, half)                                                                                                \
    small_product(r, p, half, a, a_stride, data, b.stride, depth, out, out_stride, accumulate, ahead)
#define CASE(r)                                                                                                        \
    case r:                                                                                                            \
        if (taken == 2 && (r <= 2 || LC_FLOAT_PANELS == 2)) b.half ? RUN(r, 2, 1) : RUN(r, 2, 0);                      \
        else b.half ? RUN(r, 1, 1) : RUN(r, 1, 0);                                                                     \
        break;
        switch (rows) {
            CASE(1)
            CASE(2)
            CASE(3)
            CASE(4)
            CASE(5)
            CASE(6)
        }
#undef CASE
#undef RUN
        panels -= taken, data += 16 * taken * size, out += 16 * taken, ahead += 16 * taken * size * depth;
    }
}

// A softmax in progress: e^largest * total is the sum of the weights, and e^largest * mixed that of the values.
typedef struct {
    float largest, total, unused[14];
    float mixed[];
} partial;

// Turns scores[first..end) into weights, and gives `out` their largest and their total.
static void soften(float *scores, int32_t first, int32_t end, partial *out) {
    int32_t from = first / 16 * 16, to = (int32_t)lc_round_up(end, 16);
    for (int32_t key = from; key < first; key++) scores[key] = -INFINITY;
    for (int32_t key = end; key < to; key++) scores[key] = -INFINITY;
    vf most = vf_splat(-INFINITY), total = vf_splat(0);
    for (int32_t key = from; key < to; key += 16) most = vf_max(most, vf_load(scores + key));
    out->largest = vf_max_across(most);
    float shift = out->largest == -INFINITY ? 0 : out->largest;
    LC_SIMD for (int32_t key = from; key < to; key++) scores[key] = lc_decay(scores[key] - shift);
    for (int32_t key = from; key < to; key += 16) total = vf_add(total, vf_load(scores + key));
    out->total = vf_sum_across(total);
}

static void merge(partial *into, const partial *span, int32_t width) {
    if (span->total == 0) return;
    float largest = lc_maximum_f32(into->largest, span->largest);
    float old = lc_decay(into->largest - largest), fresh = lc_decay(span->largest - largest);
    into->largest = largest;
    into->total = lc_fma(span->total, fresh, into->total * old);
    for (int32_t j = 0; j < width; j += 16) {
        vf kept = vf_mul(vf_load(into->mixed + j), vf_splat(old));
        vf_store(into->mixed + j, vf_fma(vf_load(span->mixed + j), vf_splat(fresh), kept));
    }
}
