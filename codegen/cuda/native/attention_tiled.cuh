// Attention on tensor cores, for many queries over f16 caches.
//
// A warp keeps 16 lines in registers, in the layout of `lc_mma_f16`: a lane has parts of the lines g and g + 8, which
// it shares with the rest of its quad. Blocks of keys and values pass through two stages of shared memory.
#pragma once
#include "attention_run.cuh"

// Rows are 16 bytes longer than their values, so that eight of them lie in different banks.
template <int ROWS, int COLUMNS> struct lc_half_tile {
    uint16_t at[ROWS][COLUMNS + 8];

    template <int THREADS> LC_INLINE void load(const uint16_t *from, int stride) {
#pragma unroll
        for (int first = 0; first < ROWS * COLUMNS; first += 8 * THREADS)
            if (const int i = first + 8 * threadIdx.x; i < ROWS * COLUMNS)
                lc_copy_async(&at[i / COLUMNS][i % COLUMNS], from + i / COLUMNS * stride + i % COLUMNS);
    }

    // c[16][COLUMNS] += a[16][ROWS] times this tile.
    LC_INLINE void multiply(const uint32_t (&a)[ROWS / 16][4], float (&c)[COLUMNS / 8][4]) const {
#pragma unroll
        for (int k = 0; k < ROWS / 16; k++) {
#pragma unroll
            for (int n = 0; n < COLUMNS / 16; n++) {
                uint32_t b[2][2];
                lc_load_transposed(&at[16 * k + threadIdx.x % 16][16 * n + threadIdx.x % 32 / 16 * 8], b);
                lc_mma_f16(c[2 * n], a[k], b[0]);
                lc_mma_f16(c[2 * n + 1], a[k], b[1]);
            }
        }
    }
};

template <class Join> LC_INLINE float lc_across_quad(float x, Join join) {
    x = join(x, __shfl_xor_sync(LC_ALL_LANES, x, 1));
    return join(x, __shfl_xor_sync(LC_ALL_LANES, x, 2));
}

// One of a lane's two lines: `half` is 0 for g, and 1 for g + 8.
template <class K> struct lc_tiled_line {
    int line;
    lc_extent seen;
    float unscale, largest, total; // `total` is this lane's part

    LC_INLINE void begin(lc_run<K> &run, int half, uint32_t (&q)[K::FEATURES / 16][4]) {
        line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
        const int read = min(line, run.count * K::GROUP - 1);
        seen = line == read ? run.extents()[line / K::GROUP] : lc_extent{};
        const float *query = run.queries() + read * K::FEATURES + 2 * (threadIdx.x % 4);
        float most = 0;
#pragma unroll
        for (int j = 0; j < K::FEATURES; j += 8) most = fmaxf(most, fmaxf(fabsf(query[j]), fabsf(query[j + 1])));
        const lc_range range(lc_across_quad(most, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll
        for (int j = 0; j < K::FEATURES; j += 8)
            q[j / 16][j / 8 % 2 * 2 + half] = lc_pack_halves(query[j] * range.down, query[j + 1] * range.down);
        unscale = range.up, largest = -INFINITY, total = 0;
    }

    // Turns a block's dot products into weights, and rescales what is mixed so far.
    LC_INLINE void weigh(lc_run<K> &run, int half, int block, const float (&dots)[4][4], uint32_t (&weights)[2][4],
                         float (&mixed)[K::WIDTH / 8][4]) {
        float scores[8], most = largest;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int key = block * LC_KEY_BLOCK + i / 2 * 8 + 2 * (threadIdx.x % 4) + i % 2;
            scores[i] = run.score(line, seen, key, dots[i / 2][2 * half + i % 2] * unscale);
            most = fmaxf(most, scores[i]);
        }
        most = lc_across_quad(most, [](float a, float b) { return fmaxf(a, b); });
        const float shift = lc_shift(most), kept = __expf(largest - shift);
        largest = most, total *= kept;
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const uint32_t pair = lc_pack_halves(__expf(scores[2 * n] - shift), __expf(scores[2 * n + 1] - shift));
            weights[n / 2][n % 2 * 2 + half] = pair;
            total += lc_format_f16::low(pair) + lc_format_f16::high(pair);
        }
#pragma unroll
        for (int n = 0; n < K::WIDTH / 8; n++) mixed[n][2 * half] *= kept, mixed[n][2 * half + 1] *= kept;
    }

    LC_INLINE void end(lc_run<K> &run, int half, const float (&mixed)[K::WIDTH / 8][4]) {
        total = lc_across_quad(total, [](float a, float b) { return a + b; });
        if (line >= run.count * K::GROUP) return;
        if (threadIdx.x % 4 == 0) run.largest()[line] = largest, run.totals()[line] = total;
        float2 *out = (float2 *)(run.mixed() + line * K::WIDTH) + threadIdx.x % 4;
#pragma unroll
        for (int n = 0; n < K::WIDTH / 8; n++) out[4 * n] = make_float2(mixed[n][2 * half], mixed[n][2 * half + 1]);
    }
};

template <class K> LC_INLINE void lc_attend_tiled(lc_run<K> &run, int from, int end) {
    auto *const keys = (lc_half_tile<K::FEATURES, LC_KEY_BLOCK> *)run.floats(K::AT_KEYS);
    auto *const values = (lc_half_tile<LC_KEY_BLOCK, K::WIDTH> *)run.floats(K::AT_VALUES);
    auto load = [&](int block) {
        if (block < end) {
            run.visit_block(block);
            const uint16_t *k = K::keys(run.site), *v = K::values(run.site);
            keys[block % 2].template load<K::THREADS>(k, K::KEYS_APART);
            values[block % 2].template load<K::THREADS>(v, K::VALUES_APART);
        }
        lc_copy_commit();
    };
    load(from);
    uint32_t q[K::FEATURES / 16][4];
    float mixed[K::WIDTH / 8][4] = {};
    lc_tiled_line<K> top, bottom;
    top.begin(run, 0, q), bottom.begin(run, 1, q);
#pragma unroll 1
    for (int block = from; block < end; block++) {
        lc_copy_wait<0>();
        __syncthreads(); // this block has landed, and the other stage is free
        load(block + 1);
        if (threadIdx.x / 32 * 16 >= run.count * K::GROUP) continue;
        float dots[4][4] = {};
        uint32_t weights[2][4];
        keys[block % 2].multiply(q, dots);
        top.weigh(run, 0, block, dots, weights, mixed), bottom.weigh(run, 1, block, dots, weights, mixed);
        values[block % 2].multiply(weights, mixed);
    }
    __syncthreads(); // the results take the place of the queries
    top.end(run, 0, mixed), bottom.end(run, 1, mixed);
    __syncthreads();
}
