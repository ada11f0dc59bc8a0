// Attention on tensor cores, for many queries over f16 caches.
//
// A warp keeps 16 lines in registers, in the layout of `lc_mma_f16`: a lane has parts of the lines g and g + 8, which
// it shares with the rest of its quad. Queries and weights are the sum of K::PIECES f16 values.
#pragma once
#include "attention_halves.cuh"

// The `a` operands of 16 lines by COLUMNS.
template <int COLUMNS, int PIECES> struct lc_line_operands {
    uint32_t a[COLUMNS / 16][PIECES][4];

    // A lane's two of the 8 columns from 8n, in the line that `half` names. Gives their sum as it was rounded.
    LC_INLINE float set(int half, int n, float x, float y) {
        const lc_half_pieces pieces(x, y);
        a[n / 2][0][n % 2 * 2 + half] = pieces.high;
        if constexpr (PIECES == 1) return lc_format_f16::low(pieces.high) + lc_format_f16::high(pieces.high);
        else return a[n / 2][1][n % 2 * 2 + half] = pieces.low, x + y;
    }

    // Adds their product with the tile's 16 columns from 16n, for its rows from 16k.
    template <class Tile> LC_INLINE void multiply(const Tile &tile, int k, int n, float (&c)[2][4]) const {
        uint32_t b[2][2];
        tile.operands(k, n, b);
#pragma unroll
        for (int piece = PIECES - 1; piece >= 0; piece--) {
            lc_mma_f16(c[0], a[k][piece], b[0]);
            lc_mma_f16(c[1], a[k][piece], b[1]);
        }
    }

    LC_INLINE uint4 low(int k) const { return make_uint4(a[k][1][0], a[k][1][1], a[k][1][2], a[k][1][3]); }
    LC_INLINE void set_low(int k, uint4 x) { a[k][1][0] = x.x, a[k][1][1] = x.y, a[k][1][2] = x.z, a[k][1][3] = x.w; }
};

// One of a lane's two lines: `half` is 0 for g, and 1 for g + 8.
template <class K> struct lc_tiled_line {
    static constexpr float SCALE = K::PIECES > 1 ? LC_WEIGHT_SCALE : 1.0f;
    static_assert(16 * lc_run<K>::WARPS == LC_TILED_LINES);

    int line;
    lc_extent seen;
    float unscale, largest, total; // `total` is this lane's part

    LC_INLINE void begin(lc_run<K> &run, int half, lc_line_operands<K::FEATURES, K::PIECES> &q) {
        line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
        const int read = min(line, run.count * K::GROUP - 1);
        seen = line == read ? run.extents()[line / K::GROUP] : lc_extent{};
        const float *query = run.queries() + read * K::FEATURES + 2 * (threadIdx.x % 4);
        float most = 0;
#pragma unroll
        for (int j = 0; j < K::FEATURES; j += 8) most = fmaxf(most, fmaxf(fabsf(query[j]), fabsf(query[j + 1])));
        const lc_range range(lc_quad_max(most));
#pragma unroll
        for (int j = 0; j < K::FEATURES; j += 8) q.set(half, j / 8, query[j] * range.down, query[j + 1] * range.down);
        unscale = range.up, largest = -INFINITY, total = 0;
    }

    // Turns a block's dot products into weights. Gives the factor for what is mixed so far.
    LC_INLINE float weigh(lc_run<K> &run, int half, int block, const float (&dots)[2][2][4],
                          lc_line_operands<LC_KEY_BLOCK, K::PIECES> &weights) {
        float scores[8], most = largest, sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int key = block * LC_KEY_BLOCK + i / 2 * 8 + 2 * (threadIdx.x % 4) + i % 2;
            scores[i] = run.score(line, seen, key, dots[i / 4][i / 2 % 2][2 * half + i % 2] * unscale);
            most = fmaxf(most, scores[i]);
        }
        most = lc_quad_max(most);
        const float shift = lc_shift(most), kept = lc_weight(largest - shift);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const float x = lc_weight(scores[2 * n] - shift), y = lc_weight(scores[2 * n + 1] - shift);
            sum += weights.set(half, n, x * SCALE, y * SCALE);
        }
        largest = most, total = fmaf(total, kept, sum);
        return kept;
    }

    LC_INLINE void end(lc_run<K> &run, int half, const float (&mixed)[K::WIDTH / 8][4]) {
        total = lc_quad_sum(total);
        if (line >= run.count * K::GROUP) return;
        if (threadIdx.x % 4 == 0) run.largest()[line] = largest, run.totals()[line] = total / SCALE;
        float2 *out = (float2 *)(run.mixed() + line * K::WIDTH) + threadIdx.x % 4;
#pragma unroll
        for (int n = 0; n < K::WIDTH / 8; n++)
            out[4 * n] = make_float2(mixed[n][2 * half] / SCALE, mixed[n][2 * half + 1] / SCALE);
    }
};

// A weight of zero would not cancel a value that is not finite. So where only some lines see a block, such values go
// straight into the sums of the lines that see them, and become zeros. All warps decide alike.
template <class K, class Values>
LC_INLINE void lc_set_infinities_apart(lc_run<K> &run, Values &values, int first, const lc_extent &top,
                                       const lc_extent &bottom, float (&mixed)[K::WIDTH / 8][4]) {
    bool is_cut = false;
    for (int i = threadIdx.x % 32; i < run.count; i += 32)
        is_cut |= run.extents()[i].first > first || run.extents()[i].end < first + LC_KEY_BLOCK;
    if (!__any_sync(LC_ALL_LANES, is_cut) || values.is_finite()) return;
#pragma unroll 1
    for (int key = first; key < first + LC_KEY_BLOCK; key++) {
        const bool sees[2] = {top.first <= key && key < top.end, bottom.first <= key && key < bottom.end};
#pragma unroll
        for (int i = 0; i < K::WIDTH / 2; i++) {
            const uint16_t value = values.at[key - first][i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2];
            if (sees[i / 2 % 2] && !lc_is_finite_half(value)) mixed[i / 4][i % 4] += lc_format_f16::low(value);
        }
    }
    __syncthreads();
    values.template keep_finite<K::THREADS>();
    __syncthreads();
}

template <class K> LC_INLINE void lc_attend_tiled(lc_run<K> &run, lc_extent seen, int from, int end) {
    const lc_kv_pipeline<K> cache = {run, seen, end};
    cache.start(from);
    lc_line_operands<K::FEATURES, K::PIECES> q;
    float mixed[K::WIDTH / 8][4] = {};
    lc_tiled_line<K> top, bottom;
    top.begin(run, 0, q), bottom.begin(run, 1, q);
    uint4 *const lows = (uint4 *)run.queries() + threadIdx.x; // registers have no room for the queries' low pieces
    if constexpr (K::PIECES > 1) {
        __syncthreads();
#pragma unroll
        for (int k = 0; k < K::FEATURES / 16; k++) lows[k * K::THREADS] = q.low(k);
    }
#pragma unroll 1
    for (int block = from; block < end; block++) {
        cache.await(block);
        lc_set_infinities_apart(run, cache.values(block), block * LC_KEY_BLOCK, top.seen, bottom.seen, mixed);
        if (threadIdx.x / 32 * 16 >= run.count * K::GROUP) continue;
        float dots[2][2][4] = {};
#pragma unroll
        for (int k = 0; k < K::FEATURES / 16; k++) {
            if constexpr (K::PIECES > 1) q.set_low(k, lows[k * K::THREADS]);
            q.multiply(cache.keys(block), k, 0, dots[0]), q.multiply(cache.keys(block), k, 1, dots[1]);
        }
        lc_line_operands<LC_KEY_BLOCK, K::PIECES> weights;
        const float kept[2] = {top.weigh(run, 0, block, dots, weights), bottom.weigh(run, 1, block, dots, weights)};
#pragma unroll
        for (int n = 0; n < K::WIDTH / 16; n++) {
            float sums[2][4] = {}; // tensor cores truncate their sums, so only one block's are theirs
            weights.multiply(cache.values(block), 0, n, sums), weights.multiply(cache.values(block), 1, n, sums);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float &sum = mixed[2 * n + i / 4][i % 4];
                sum = fmaf(sum, kept[i / 2 % 2], sums[i / 4][i % 4]);
            }
        }
    }
    __syncthreads(); // the results take the place of the queries
    top.end(run, 0, mixed), bottom.end(run, 1, mixed);
    __syncthreads();
}
