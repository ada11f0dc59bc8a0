// Attention, a block of 32 keys at a time, with an online softmax.
//
// An entry is one query position, and a line is one of its heads. A thread block takes up to K::RUN entries and one
// key head, so all of their lines use each block of keys. With one entry a run, the keys are also split along the
// grid's y axis, and the thread block that finishes a query's last KV split merges them all.
#pragma once
#include "attention_decode.cuh"
#include "attention_plain.cuh"
#include "attention_tiled.cuh"

// The blocks of keys in a KV split. One thread block reads all splits' results, so many splits must each be worth that.
LC_INLINE int lc_split_blocks(int blocks) {
    constexpr int FEW_SPLITS = 32, WORTH_A_SPLIT = 4;
    return max(max(1, lc_pieces(blocks, gridDim.y)), min(WORTH_A_SPLIT, lc_pieces(blocks, FEW_SPLITS)));
}

// Publishes this KV split of one entry's keys. The last of `splits` merges them all, in their order, and gives true.
template <class K> LC_INLINE bool lc_merge_splits(lc_run<K> &run, float *partials, int32_t *counter, int splits) {
    constexpr int MIXED = K::GROUP * K::WIDTH, SPLIT = K::PARTIAL; // the mixed values, the largest, the totals
    constexpr int EACH = K::WIDTH % 2 ? 1 : 2;                     // columns for a thread
    static_assert(MIXED + 2 * K::GROUP <= SPLIT && SPLIT % EACH == 0);
    __shared__ int arrived;
    float *const own = partials + blockIdx.y * SPLIT;
#pragma unroll 4
    for (int i = threadIdx.x; i < MIXED; i += K::THREADS) own[i] = run.mixed()[i];
#pragma unroll 1
    for (int line = threadIdx.x; line < K::GROUP; line += K::THREADS)
        own[MIXED + line] = run.largest()[line], own[MIXED + K::GROUP + line] = run.totals()[line];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) arrived = atomicAdd(counter, 1) + 1, __threadfence();
    __syncthreads();
    if (arrived < splits) return false;
    if (threadIdx.x == 0) *counter = 0;
    float *const weights = run.floats(K::AT_SPLIT_WEIGHTS); // [line][split]
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int line = threadIdx.x / 32; line < K::GROUP; line += lc_run<K>::WARPS) {
        constexpr int ROUNDS = lc_pieces(K::MOST_SPLITS, 32);
        float seen[ROUNDS], totals[ROUNDS], largest = -INFINITY, total = 0;
#pragma unroll
        for (int n = 0; n < ROUNDS; n++) {
            const float *theirs = partials + min(32 * n + lane, splits - 1) * SPLIT + MIXED + line;
            seen[n] = __ldcg(theirs), totals[n] = __ldcg(theirs + K::GROUP), largest = fmaxf(largest, seen[n]);
        }
        largest = lc_warp_max(largest);
#pragma unroll
        for (int n = 0; n < ROUNDS; n++) {
            if (32 * n + lane >= splits) break;
            const float weight = __expf(seen[n] - lc_shift(largest));
            weights[line * K::MOST_SPLITS + 32 * n + lane] = weight, total = fmaf(weight, totals[n], total);
        }
        total = lc_warp_sum(total);
        if (lane == 0) run.largest()[line] = largest, run.totals()[line] = total;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = EACH * threadIdx.x; i < MIXED; i += EACH * K::THREADS) {
        constexpr int AT_ONCE = 12; // loads that wait together
        float2 sum = {};
#pragma unroll 1
        for (int first = 0; first < splits; first += AT_ONCE) {
            float2 values[AT_ONCE] = {};
#pragma unroll
            for (int s = 0; s < AT_ONCE; s++) {
                const float *theirs = partials + first * SPLIT + i + s * SPLIT;
                if (first + s >= splits) continue;
                if constexpr (EACH == 2) values[s] = __ldcg((const float2 *)theirs);
                else values[s].x = __ldcg(theirs);
            }
#pragma unroll
            for (int s = 0; s < AT_ONCE; s++) {
                const float weight = first + s < splits ? weights[i / K::WIDTH * K::MOST_SPLITS + first + s] : 0.0f;
                sum.x = fmaf(values[s].x, weight, sum.x), sum.y = fmaf(values[s].y, weight, sum.y);
            }
        }
        run.mixed()[i] = sum.x;
        if constexpr (EACH == 2) run.mixed()[i + 1] = sum.y;
    }
    __syncthreads();
    return true;
}

// `task` numbers the run and the key head.
template <class K, class Launch> LC_INLINE void lc_attend_run(const Launch &launch, lc_run<K> &run, int64_t task) {
    const lc_extent all = run.begin();
    const int from = all.first / LC_KEY_BLOCK, blocks = lc_pieces(all.end, LC_KEY_BLOCK) - from;
    const int each = K::RUN == 1 ? lc_split_blocks(blocks) : blocks, split = K::RUN == 1 ? blockIdx.y : 0;
    if (split && split * each >= blocks) return;
    const int low = from + split * each, high = from + min(blocks, (split + 1) * each);
    if constexpr (!K::STAGES) lc_attend_plain(run, low, high);
    else if constexpr (K::RUN == 1) lc_attend_decode(run, all, low, high);
    else lc_attend_tiled(run, all, low, high);
    if constexpr (K::RUN == 1) {
        float *const partials = (float *)launch.areas[LC_AREA_DATA] + task * gridDim.y * K::PARTIAL;
        if (each < blocks && !lc_merge_splits(run, partials, launch.counters + task, lc_pieces(blocks, each))) return;
    }
    run.finish();
}

// The last entries come first, since they see the most keys. Unless its tiles are in the scratch area, a thread block
// has one task: a loop over tasks costs registers.
template <class K, class Launch> LC_INLINE void lc_attend_entries(const Launch &launch, lc_run<K> &run, int entries) {
    for (uint32_t task = blockIdx.x; task / K::KEY_HEADS < entries; task += gridDim.x) {
        run.first = entries - 1 - task / K::KEY_HEADS, run.count = 1, run.site.part = task % K::KEY_HEADS;
        lc_attend_run(launch, run, task);
        if constexpr (K::ON_CHIP) break;
        else __syncthreads();
    }
}

// Runs start at each multiple of K::RUN, and wherever the keys change. The tasks of the first kind come first, the
// longest first; most of the others find that they start nothing.
template <class K, class Launch> LC_INLINE void lc_attend_runs(const Launch &launch, lc_run<K> &run, int entries) {
    const int runs = lc_pieces(entries, K::RUN);
    for (int64_t task = blockIdx.x; task < (int64_t)runs * K::RUN * K::KEY_HEADS; task += gridDim.x) {
        const int order = (int)(task / K::KEY_HEADS), start = (runs - 1 - order % runs) * K::RUN;
        const int end = min(start + K::RUN, entries);
        run.site.part = task % K::KEY_HEADS;
        run.first = start + order / runs;
        if (run.first >= end || (run.first > start && run.same_keys(run.first - 1))) continue;
        for (run.count = end - run.first; !run.same_keys(run.first + run.count - 1);) run.count--;
        lc_attend_run(launch, run, task);
        __syncthreads();
    }
}

template <class K, class Launch> LC_INLINE void lc_attention(const Launch &launch) {
    const int entries = lc_begin(launch) * K::ITEMS;
    lc_run<K> run = {launch.rows, lc_memory<K>(launch), {launch.args}};
    if constexpr (K::RUN == 1) lc_attend_entries(launch, run, entries);
    else lc_attend_runs(launch, run, entries);
}
