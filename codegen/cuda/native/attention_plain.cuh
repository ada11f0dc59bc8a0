// Attention in f32, for any keys that tensor cores cannot read in place.
#pragma once
#include "attention_run.cuh"

// ROWS rows of COLUMNS f16 values on their way to a tile of floats. Loading is apart from storing, so that the loads
// of keys and of values wait together.
template <int ROWS, int COLUMNS, int THREADS> struct lc_widening {
    static constexpr int WORDS = ROWS * COLUMNS / 8, EACH = lc_pieces(WORDS, THREADS);
    uint4 words[EACH];

    LC_INLINE lc_widening(const uint16_t *from, int stride) {
#pragma unroll
        for (int n = 0; n < EACH; n++) {
            const int i = 8 * min((int)threadIdx.x + n * THREADS, WORDS - 1);
            words[n] = *(const uint4 *)(from + i / COLUMNS * stride + i % COLUMNS);
        }
    }

    LC_INLINE void store(float *tile) const {
        using H = lc_format_f16;
#pragma unroll
        for (int n = 0; n < EACH; n++) {
            const int word = threadIdx.x + n * THREADS;
            const uint4 w = words[n];
            if (word >= WORDS) break;
            ((float4 *)tile)[2 * word] = make_float4(H::low(w.x), H::high(w.x), H::low(w.y), H::high(w.y));
            ((float4 *)tile)[2 * word + 1] = make_float4(H::low(w.z), H::high(w.z), H::low(w.w), H::high(w.w));
        }
    }
};

template <class K> LC_INLINE void lc_load_block(lc_run<K> &run, int block) {
    float *const keys = run.floats(K::AT_KEYS), *const values = run.floats(K::AT_VALUES);
    run.visit_block(block);
    if constexpr (K::HALVES) {
        const lc_widening<K::FEATURES, LC_KEY_BLOCK, K::THREADS> k(K::keys(run.site), K::KEYS_APART);
        const lc_widening<LC_KEY_BLOCK, K::WIDTH, K::THREADS> v(K::values(run.site), K::VALUES_APART);
        k.store(keys), v.store(values);
    } else {
        const lc_thread_block<K::THREADS> threads = {(int)threadIdx.x};
        run.site.ports[0] = keys;
        K::keys(threads, run.site);
        run.site.ports[0] = values;
        K::values(threads, run.site);
    }
}

// Each lane multiplies one key by the warp's lines.
template <class K, int TILE> LC_INLINE void lc_dot_keys(lc_run<K> &run, const int (&lines)[TILE], float (&dots)[TILE]) {
    const float *keys = run.floats(K::AT_KEYS) + threadIdx.x % 32;
    constexpr int STEP = K::FEATURES % 4 ? 1 : 4;
#pragma unroll 4
    for (int j = 0; j < K::FEATURES; j += STEP) {
#pragma unroll
        for (int t = 0; t < TILE; t++) {
            const float *q = run.queries() + lines[t] * K::FEATURES + j, *k = keys + 32 * j;
            if constexpr (STEP == 1) dots[t] = fmaf(*q, *k, dots[t]);
            else {
                const float4 v = *(const float4 *)q;
                dots[t] = fmaf(v.x, k[0], fmaf(v.y, k[32], fmaf(v.z, k[64], fmaf(v.w, k[96], dots[t]))));
            }
        }
    }
}

// A warp takes up to TILE lines, from `line` on, against the loaded block.
template <int TILE, class K> LC_INLINE void lc_attend_lines(lc_run<K> &run, int block, int line) {
    const int lane = threadIdx.x % 32, live = min(TILE, run.count * K::GROUP - line);
    float *const weights = run.floats(K::AT_WEIGHTS) + threadIdx.x / 32 * LC_PLAIN_TILE * LC_KEY_BLOCK; // [key][line]
    static_assert(LC_PLAIN_TILE == 4, "a key's weights are one float4");
    int lines[TILE];
    float dots[TILE] = {}, kept[TILE], largest[TILE], totals[TILE];
#pragma unroll
    for (int t = 0; t < TILE; t++) lines[t] = line + min(t, live - 1);
    lc_dot_keys(run, lines, dots);
#pragma unroll
    for (int t = 0; t < TILE; t++) {
        const float score =
            run.score(lines[t], run.extents()[lines[t] / K::GROUP], block * LC_KEY_BLOCK + lane, dots[t]);
        const float old = run.largest()[lines[t]];
        largest[t] = K::SOFTMAX ? fmaxf(old, lc_warp_max(score)) : 0.0f;
        const float weight = K::SOFTMAX ? __expf(score - lc_shift(largest[t])) : score;
        weights[4 * lane + t] = weight;
        kept[t] = __expf(old - lc_shift(largest[t]));
        totals[t] = fmaf(run.totals()[lines[t]], kept[t], lc_warp_sum(weight));
    }
    __syncwarp();
#pragma unroll
    for (int t = 0; t < TILE; t++)
        if (lane == 0 && t < live) run.largest()[line + t] = largest[t], run.totals()[line + t] = totals[t];
    for (int j = lane; j < K::WIDTH; j += 32) {
        float sums[TILE] = {};
#pragma unroll 8
        for (int k = 0; k < LC_KEY_BLOCK; k++) {
            const float value = run.floats(K::AT_VALUES)[k * K::VALUE_STRIDE + j];
            const float4 four = *(const float4 *)(weights + 4 * k);
            const float each[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int t = 0; t < TILE; t++) // a value that is not seen may be anything
                if (each[t] != 0) sums[t] = fmaf(each[t], value, sums[t]);
        }
#pragma unroll
        for (int t = 0; t < TILE; t++)
            if (float *mixed = run.mixed() + lines[t] * K::WIDTH + j; t < live) *mixed = fmaf(*mixed, kept[t], sums[t]);
    }
    __syncwarp();
}

template <class K> LC_INLINE void lc_attend_plain(lc_run<K> &run, int from, int end) {
    constexpr int LINES = lc_run<K>::LINES, WARPS = lc_run<K>::WARPS;
    constexpr int TILE = lc_least(LC_PLAIN_TILE, lc_pieces(LINES, WARPS));
    for (int i = threadIdx.x; i < LINES * K::WIDTH; i += K::THREADS) run.mixed()[i] = 0;
    for (int i = threadIdx.x; i < LINES; i += K::THREADS) run.largest()[i] = -INFINITY, run.totals()[i] = 0;
    __syncthreads();
    for (int block = from; block < end; block++) {
        lc_load_block(run, block);
        __syncthreads();
        for (int line = threadIdx.x / 32 * TILE; line < run.count * K::GROUP; line += WARPS * TILE)
            lc_attend_lines<TILE>(run, block, line);
        __syncthreads();
    }
}
