// Attention on tensor cores, for one query over an f16 cache.
//
// The rows of a fragment are a key head's query heads, eight at a time: row g has the high piece of head g's query or
// weights, and row g + 8 the low piece. So the results are close to f32's, in any precision, for the same instructions.
// The warps first share out a block's keys, and then the columns of its values, so each keeps few sums.
#pragma once
#include "attention_halves.cuh"

// Lays the queries out as `a` operands: [tile of heads][16 features][lane]. Heads past the last are zeros.
template <class K> LC_INLINE void lc_cut_queries(lc_run<K> &run) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int line = threadIdx.x / 32; line < lc_round_up(K::GROUP, LC_DECODE_HEADS); line += lc_run<K>::WARPS) {
        float2 pairs[lc_pieces(K::FEATURES, 64)] = {};
        float most = 0;
#pragma unroll
        for (int n = 0; 64 * n < K::FEATURES; n++) {
            if (const int j = 32 * n + lane; line < K::GROUP && 2 * j < K::FEATURES)
                pairs[n] = ((const float2 *)(run.queries() + line * K::FEATURES))[j];
            most = fmaxf(most, fmaxf(fabsf(pairs[n].x), fabsf(pairs[n].y)));
        }
        const lc_range range(lc_warp_max(most));
        if (lane == 0) run.floats(K::AT_UNSCALES)[line] = range.up;
        uint2 *const operands = (uint2 *)run.floats(K::AT_OPERANDS) + line / 8 * (K::FEATURES / 16) * 64 + line % 8 * 8;
#pragma unroll
        for (int n = 0; 64 * n < K::FEATURES; n++) {
            const lc_half_pieces pieces(pairs[n].x * range.down, pairs[n].y * range.down);
            if (const int j = 32 * n + lane; 2 * j < K::FEATURES)
                operands[j / 8 * 64 + j % 4 * 2 + j / 4 % 2] = make_uint2(pieces.high, pieces.low);
        }
    }
}

// A lane's share of one head of a tile: head g, of which its quad has the rest.
template <class K> struct lc_decode_head {
    static constexpr int WARPS = lc_run<K>::WARPS, STRIPS = lc_pieces(K::WIDTH / 16, WARPS); // of 16 columns, for a warp
    static_assert(8 * WARPS == LC_KEY_BLOCK && LC_DECODE_HEADS == 8);

    float largest = -INFINITY, total = 0; // `total` is this lane's part
    float2 mixed[STRIPS][2] = {};

    static LC_INLINE int line(int tile) { return 8 * tile + threadIdx.x % 32 / 4; }

    // [tile][warp][lane]: the scores that a lane makes are those that the same lane of each warp needs.
    static LC_INLINE float2 *scores(lc_run<K> &run, int tile, int warp) {
        return (float2 *)run.floats(K::AT_SCORES) + (tile * WARPS + warp) * 32 + threadIdx.x % 32;
    }

    // The warp's 8 keys of a block.
    static LC_INLINE void score(const lc_kv_pipeline<K> &cache, int tile, int block) {
        lc_run<K> &run = cache.run;
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        const uint4 *const operands = (const uint4 *)run.floats(K::AT_OPERANDS) + tile * (K::FEATURES / 16) * 32 + lane;
        float dots[4] = {};
#pragma unroll 2
        for (int first = 0; first < K::FEATURES; first += 32) {
            const bool both = K::FEATURES % 32 == 0 || first + 16 < K::FEATURES;
            uint32_t b[2][2];
            lc_load_transposed(&cache.keys(block).at[first + (both ? lane : lane % 16)][8 * warp], b);
#pragma unroll
            for (int k = 0; k < 2; k++) {
                if (k && !both) break;
                const uint4 q = operands[(first / 16 + k) * 32];
                const uint32_t a[4] = {q.x, q.y, q.z, q.w};
                lc_mma_f16(dots, a, b[k]);
            }
        }
        const int head = line(tile), key = block * LC_KEY_BLOCK + 8 * warp + 2 * (lane % 4);
        const float unscale = run.floats(K::AT_UNSCALES)[head];
        float2 pair = make_float2(-INFINITY, -INFINITY);
        if (head < K::GROUP) {
            pair.x = run.score(head, cache.seen, key, (dots[0] + dots[2]) * unscale);
            pair.y = run.score(head, cache.seen, key + 1, (dots[1] + dots[3]) * unscale);
        }
        *scores(run, tile, warp) = pair;
    }

    // All of a block's keys, into the warp's columns. Tensor cores truncate their sums, so only one block's are theirs.
    LC_INLINE void mix(const lc_kv_pipeline<K> &cache, int tile, int block) {
        float2 pairs[WARPS];
        float most = largest;
#pragma unroll
        for (int n = 0; n < WARPS; n++)
            pairs[n] = *scores(cache.run, tile, n), most = fmaxf(most, fmaxf(pairs[n].x, pairs[n].y));
        most = lc_quad_max(most);
        const float shift = lc_shift(most), kept = lc_weight(largest - shift);
        uint32_t weights[2][4];
        float sum = 0;
#pragma unroll
        for (int n = 0; n < WARPS; n++) {
            const float x = lc_weight(pairs[n].x - shift), y = lc_weight(pairs[n].y - shift);
            const lc_half_pieces pieces(x * LC_WEIGHT_SCALE, y * LC_WEIGHT_SCALE);
            weights[n / 2][n % 2 * 2] = pieces.high, weights[n / 2][n % 2 * 2 + 1] = pieces.low;
            sum += x + y;
        }
        largest = most, total = fmaf(total, kept, sum);
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            const int strip = i * WARPS + threadIdx.x / 32;
            if (K::WIDTH / 16 % WARPS && strip >= K::WIDTH / 16) break;
            float sums[2][4] = {};
#pragma unroll
            for (int k = 0; k < 2; k++) {
                uint32_t b[2][2];
                cache.values(block).operands(k, strip, b);
                lc_mma_f16(sums[0], weights[k], b[0]);
                lc_mma_f16(sums[1], weights[k], b[1]);
            }
#pragma unroll
            for (int n = 0; n < 2; n++) {
                mixed[i][n].x = fmaf(mixed[i][n].x, kept, sums[n][0] + sums[n][2]);
                mixed[i][n].y = fmaf(mixed[i][n].y, kept, sums[n][1] + sums[n][3]);
            }
        }
    }

    LC_INLINE void end(lc_run<K> &run, int tile) const {
        const int head = line(tile), warp = threadIdx.x / 32;
        const float all = lc_quad_sum(total);
        if (head >= K::GROUP) return;
        if (warp == 0 && threadIdx.x % 4 == 0) run.largest()[head] = largest, run.totals()[head] = all;
        float2 *const out = (float2 *)(run.mixed() + head * K::WIDTH) + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; i++) {
            const float2 pair = mixed[i / 2][i % 2];
            if (const int strip = i / 2 * WARPS + warp; strip < K::WIDTH / 16)
                out[8 * strip + 4 * (i % 2)] = make_float2(pair.x / LC_WEIGHT_SCALE, pair.y / LC_WEIGHT_SCALE);
        }
    }
};

template <class K> LC_INLINE void lc_attend_decode(lc_run<K> &run, lc_extent seen, int from, int end) {
    constexpr int TILES = lc_pieces(K::GROUP, LC_DECODE_HEADS);
    const lc_kv_pipeline<K> cache = {run, seen, end};
    cache.start(from);
    lc_cut_queries(run);
    lc_decode_head<K> heads[TILES];
#pragma unroll 1
    for (int block = from; block < end; block++) {
        cache.await(block);
#pragma unroll 1
        for (int tile = 0; tile < TILES; tile++) lc_decode_head<K>::score(cache, tile, block);
        __syncthreads();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) heads[tile].mix(cache, tile, block);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) heads[tile].end(run, tile);
    __syncthreads();
}
