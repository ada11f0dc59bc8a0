// Attention, a block of 32 keys at a time, with an online softmax.
//
// An entry is one query position, and a line is one of its heads. A thread block takes up to K::RUN entries and one
// key head, so all of their lines use each block of keys. With one entry a run, the keys are also split along the
// grid's y axis, and the thread block that finishes a query's last KV split merges them all.
#pragma once
#include "attention_plain.cuh"
#include "attention_tiled.cuh"

// Publishes this KV split of one entry's keys. The last of `splits`, at most 32, merges them all, and gives true.
template <class K> LC_INLINE bool lc_merge_splits(lc_run<K> &run, float *partials, int32_t *counter, int splits) {
    constexpr int MIXED = K::GROUP * K::WIDTH, SPLIT = K::PARTIAL; // the mixed values, the largest, the totals
    __shared__ int arrived;
    float *const own = partials + blockIdx.y * SPLIT;
    for (int i = threadIdx.x; i < MIXED; i += K::THREADS) own[i] = run.mixed()[i];
    for (int line = threadIdx.x; line < K::GROUP; line += K::THREADS)
        own[MIXED + line] = run.largest()[line], own[MIXED + K::GROUP + line] = run.totals()[line];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) arrived = atomicAdd(counter, 1) + 1, __threadfence();
    __syncthreads();
    if (arrived < splits) return false;
    if (threadIdx.x == 0) *counter = 0;
    const int lane = threadIdx.x % 32;
    for (int line = threadIdx.x / 32; line < K::GROUP; line += K::THREADS / 32) { // a lane weighs each split
        const float *theirs = partials + min(lane, splits - 1) * SPLIT + MIXED + line;
        const float seen = __ldcg(theirs), total = __ldcg(theirs + K::GROUP), largest = lc_warp_max(seen);
        const float weight = lane < splits ? __expf(seen - lc_shift(largest)) : 0.0f;
        const float all = lc_warp_sum(weight * total);
        if (lane == 0) run.largest()[line] = largest, run.totals()[line] = all;
        for (int j = lane; j < lc_round_up(K::WIDTH, 32); j += 32) {
            const float *column = partials + line * K::WIDTH + min(j, K::WIDTH - 1);
            float values[32], sum = 0;
#pragma unroll
            for (int s = 0; s < 32; s++) values[s] = s < splits ? __ldcg(column + s * SPLIT) : 0.0f;
#pragma unroll
            for (int s = 0; s < 32; s++) sum = fmaf(values[s], __shfl_sync(LC_ALL_LANES, weight, s), sum);
            if (j < K::WIDTH) run.mixed()[line * K::WIDTH + j] = sum;
        }
    }
    __syncthreads();
    return true;
}

// Runs start at each multiple of K::RUN, and wherever the keys change. The tasks of the first kind come first, the
// longest first; most of the others find that they start nothing.
template <class K, class Launch> LC_INLINE void lc_attention(const Launch &launch) {
    const int entries = lc_begin(launch) * K::ITEMS, runs = lc_pieces(entries, K::RUN);
    lc_run<K> run = {launch.rows, lc_memory<K>(launch), {launch.args}};
    for (int64_t task = blockIdx.x; task < (int64_t)runs * K::RUN * K::KEY_HEADS; task += gridDim.x) {
        const int order = (int)(task / K::KEY_HEADS), start = (runs - 1 - order % runs) * K::RUN;
        const int end = min(start + K::RUN, entries);
        run.site.part = task % K::KEY_HEADS;
        run.first = start + order / runs;
        if (run.first >= end || (run.first > start && run.same_keys(run.first - 1))) continue;
        for (run.count = end - run.first; !run.same_keys(run.first + run.count - 1);) run.count--;
        const lc_extent all = run.begin();
        const int from = all.first / LC_KEY_BLOCK, blocks = lc_pieces(all.end, LC_KEY_BLOCK) - from;
        const int each = max(1, lc_pieces(blocks, gridDim.y)), splits = max(1, lc_pieces(blocks, each));
        if (const int split = blockIdx.y; split < splits) {
            const int low = from + split * each, high = from + min(blocks, (split + 1) * each);
            if constexpr (K::TILED) lc_attend_tiled(run, low, high);
            else lc_attend_plain(run, low, high);
            bool whole = true;
            if constexpr (K::RUN == 1) {
                float *partials = (float *)launch.areas[LC_AREA_DATA] + task * gridDim.y * K::PARTIAL;
                whole = splits == 1 || lc_merge_splits(run, partials, launch.counters + task, splits);
            }
            if (whole) run.finish();
        }
        __syncthreads();
    }
}
