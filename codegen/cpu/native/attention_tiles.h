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

// Up to four panels of columns, in two pairs that may lie apart, and as many bytes that will be read next.
typedef struct {
    const char *pairs[2], *ahead[2];
    int32_t half, stride;
} columns;

// How many panels fit the registers, beside the sums of this many rows.
LC_INLINE int most_panels(int rows) { return LC_REGISTERS >= 32 ? 4 : rows <= 2 ? 2 : 1; }

// out[rows][16 * panels] (+)= a[rows][depth] times b[depth][16 * panels], each output in order of depth.
LC_INLINE void small_matmul(const int rows, const int panels, const int half, const float *a, int64_t a_stride,
                             const columns *b, int32_t depth, float *out, int64_t out_stride, int accumulate) {
    const int size = half ? 2 : 4;
    const char *pairs[2] = {b->pairs[0], b->pairs[1]}, *ahead[2] = {b->ahead[0], b->ahead[1]};
    const int64_t stride = b->stride * size;
    vf sums[TILE_ROWS][4];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++)
            sums[r][p] = accumulate ? vf_load(out + r * out_stride + 16 * p) : vf_splat(0);
    for (int64_t k = 0; k < depth; k++) {
        vf column[4];
        LC_UNROLL for (int p = 0; p < panels; p++) {
            const char *place = pairs[p / 2] + k * stride + p % 2 * 16 * size;
            column[p] = half ? vf_load_half(place) : vf_load((const float *)place);
            if (p % 2 == 0) __builtin_prefetch(ahead[p / 2] + k * (panels > 1 ? 32 : 16) * size);
        }
        LC_UNROLL for (int r = 0; r < rows; r++)
            LC_UNROLL for (int p = 0; p < panels; p++)
                sums[r][p] = vf_fma(column[p], vf_splat(a[r * a_stride + k]), sums[r][p]);
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) vf_store(out + r * out_stride + 16 * p, sums[r][p]);
}

// The same, for as many of `panels` as fit the registers. Gives how many that is.
static int32_t tile_matmul(int32_t rows, int32_t panels, const float *a, int64_t a_stride, const columns *b,
                            int32_t depth, float *out, int64_t out_stride, int accumulate) {
#define TRY(r, p)                                                                                                      \
    if (p <= most_panels(r) && p <= panels) {                                                                          \
        if (b->half) small_matmul(r, p, 1, a, a_stride, b, depth, out, out_stride, accumulate);                       \
        else small_matmul(r, p, 0, a, a_stride, b, depth, out, out_stride, accumulate);                               \
        return p;                                                                                                      \
    }
#define CASE(r)                                                                                                        \
    if (r <= TILE_ROWS && rows == r) { TRY(r, 4) TRY(r, 2) TRY(r, 1) }
    LC_UP_TO_EIGHT(CASE)
#undef CASE
#undef TRY
    __builtin_unreachable();
}

// A softmax in progress: e^largest * total is the sum of the weights, and e^largest * mixed that of the values.
typedef struct {
    float largest, total, unused[14];
    float mixed[];
} partial;

// The steps of a softmax over scores[first..end). Each waits long for its own results, so a tile takes all of its
// lines through one step before the next.

LC_INLINE void mask_beyond(float *scores, int32_t first, int32_t end) {
    if ((first | end) % 16 == 0) return;
    const int32_t edges[2] = {first / 16 * 16, (end - 1) / 16 * 16};
    for (int i = 0; i < 2; i++) {
        float *own = scores + edges[i];
        const int32_t from = first - edges[i], to = end - edges[i];
        LC_SIMD for (int32_t key = 0; key < 16; key++) own[key] = (key >= from) & (key < to) ? own[key] : -INFINITY;
    }
}

LC_INLINE float largest_score(const float *scores, int32_t first, int32_t end) {
    vf most = vf_splat(-INFINITY);
    for (int32_t key = first / 16 * 16; key < end; key += 16) most = vf_max(most, vf_load(scores + key));
    return vf_max_across(most);
}

// Turns the scores into weights, and gives their total.
LC_INLINE float weigh(float *scores, int32_t first, int32_t end, float largest) {
    const float shift = largest == -INFINITY ? 0 : largest;
    vf total = vf_splat(0);
    for (float *own = scores + first / 16 * 16; own < scores + end; own += 16) {
        LC_SIMD for (int32_t key = 0; key < 16; key++) own[key] = lc_decay(own[key] - shift);
        total = vf_add(total, vf_load(own));
    }
    return vf_sum_across(total);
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
