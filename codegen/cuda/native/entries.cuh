// The kernels around a tensor-core matmul, which run its generated code. They keep few registers, so that many warps
// hide that code's latency.
//
// One runs each entry's prologue, and for a gathered matmul another groups the entries by their matrix. After the
// multiplication, the last adds up the splits and runs the epilogue.
#pragma once
#include "fragments.cuh"
#include "streamed.cuh"

template <class K> constexpr int LC_PREPARED = (K::INPUTS + LC_DEPTH - 1) / LC_DEPTH * LC_DEPTH;

// As `lc_begin`, and gives the entries of this launch's slab. They count from its first, except in `visit`.
template <class K, class Launch> LC_INLINE int lc_begin_slab(const Launch &launch) {
    return max(0, min(lc_begin(launch) * K::ITEMS - launch.first, launch.most));
}

// Writes inputs[entry][piece][LC_PREPARED] as 16-bit floats in the order that the weights are unpacked in, scaled by a
// power of two so that none overflows.
template <class K, class Launch> LC_INLINE void lc_prepare_inputs(const Launch &launch) {
    constexpr int PAIRS = LC_PREPARED<K> / 2;
    const int entries = lc_begin_slab<K>(launch);
    const lc_thread_block<K::THREADS> threads = {(int)threadIdx.x};
    char *const memory = lc_memory<K>(launch);
    float *const x = (float *)(memory + K::AT_INPUTS);
    lc_site site = {launch.args};
    site.locals = memory + K::AT_LOCALS;
    site.ports[0] = x;
    for (int entry = blockIdx.x; entry < entries; entry += gridDim.x) {
        site.visit<K::ITEMS>(launch.rows, launch.first + entry);
        K::vector(threads, site);
        threads.sync();
        float largest = 0;
        for (int k = threads.id; k < K::INPUTS; k += K::THREADS) largest = fmaxf(largest, fabsf(x[k]));
        const lc_range range(threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); }));
        if (threads.id == 0) ((float *)launch.areas[LC_AREA_SCALES])[entry] = range.up;
        uint32_t *const out = (uint32_t *)launch.areas[LC_AREA_DATA] + (int64_t)entry * K::PIECES * PAIRS;
        auto scaled = [&](int k) { return k < K::INPUTS ? x[k] * range.down : 0.0f; };
        for (int pair = threads.id; pair < PAIRS; pair += K::THREADS) {
            const int k = pair / 16 * 32 + lc_paired_input<K::NATIVE>(pair % 16);
            float low = scaled(k), high = scaled(k + LC_PAIR_APART<K::NATIVE>);
#pragma unroll
            for (int piece = 0; piece < K::PIECES; piece++)
                out[piece * PAIRS + pair] = lc_take_piece<typename K::Half>(low, high);
        }
        threads.sync();
    }
}

// One thread block sorts the entries by their choice, and lists batches of up to `launch.batch`. The list starts with
// their number. An entry's place varies from run to run, but its sums do not depend on that.
template <class K, class Launch> LC_INLINE void lc_group_entries(const Launch &launch) {
    constexpr int EACH = lc_pieces(K::CHOICES, K::THREADS); // consecutive choices that a thread lists
    const int entries = lc_begin_slab<K>(launch), size = launch.batch;
    int32_t *const ends = (int32_t *)launch.areas[LC_AREA_SORTING], *const chosen = ends + K::CHOICES;
    lc_batch *const batches = (lc_batch *)launch.areas[LC_AREA_BATCHES];
    __shared__ int taken[K::THREADS], needed[K::THREADS]; // entries and batches, by thread
    lc_site site = {launch.args};
    for (int choice = threadIdx.x; choice < K::CHOICES; choice += K::THREADS) ends[choice] = 0;
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += K::THREADS) {
        site.visit<K::ITEMS>(launch.rows, launch.first + entry);
        atomicAdd(&ends[chosen[entry] = lc_choice<K>(site)], 1);
    }
    __syncthreads();
    const int own = threadIdx.x * EACH, own_end = min(own + EACH, K::CHOICES);
    taken[threadIdx.x] = needed[threadIdx.x] = 0;
    for (int choice = own; choice < own_end; choice++) {
        const int count = __ldcg(&ends[choice]);
        taken[threadIdx.x] += count, needed[threadIdx.x] += lc_pieces(count, size);
    }
    __syncthreads();
    int first = 0, made = 0;
    for (int other = 0; other < (int)threadIdx.x && own < K::CHOICES; other++)
        first += taken[other], made += needed[other];
    for (int choice = own; choice < own_end; choice++) {
        const int end = first + __ldcg(&ends[choice]);
        for (ends[choice] = first; first < end; first = min(end, first + size))
            batches[++made] = {first, min(size, end - first), choice};
        if (choice == K::CHOICES - 1) batches[0].count = made;
    }
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += K::THREADS)
        ((int32_t *)launch.areas[LC_AREA_ORDER])[atomicAdd(&ends[chosen[entry]], 1)] = entry;
}

template <class K, class Launch> LC_INLINE int lc_entry_of(const Launch &launch, lc_batch batch, int index) {
    return K::CHOICES ? ((const int32_t *)launch.areas[LC_AREA_ORDER])[batch.first + index] : batch.first + index;
}

// COUNT neighbouring lanes of a warp, as threads that run generated code.
template <int COUNT> struct lc_lanes {
    static constexpr int SIZE = COUNT, WARP = COUNT;
    int id;
    static LC_INLINE unsigned mask() { return LC_ALL_LANES >> (32 - COUNT) << threadIdx.x % 32 / COUNT * COUNT; }
    LC_INLINE void sync() const { __syncwarp(mask()); }
    template <class T, class Join> LC_INLINE T reduce_warp(T value, Join join) const {
#pragma unroll
        for (int apart = COUNT / 2; apart; apart /= 2) value = join(value, __shfl_xor_sync(mask(), value, apart));
        return value;
    }
    template <class T, class Join> LC_INLINE T reduce(T value, Join join) const { return reduce_warp(value, join); }
};

// A matrix's sums start at COLUMN, and the WIDTH of them that one part takes start at OFFSET in its tile.
template <int PORT_, int OUTPUTS_, int WIDTH_, int OFFSET_, int COLUMN_> struct lc_port {
    static constexpr int PORT = PORT_, OUTPUTS = OUTPUTS_, WIDTH = WIDTH_, OFFSET = OFFSET_, COLUMN = COLUMN_;
};

// Each group of K::Threads takes one part of one entry at a time. Splits are added in order, so results repeat.
template <class K, class Launch> LC_INLINE void lc_finish_outputs(const Launch &launch) {
    using Threads = typename K::Threads;
    constexpr int GROUPS = K::THREADS / Threads::SIZE;
    const int64_t tasks = (int64_t)lc_begin_slab<K>(launch) * K::PARTS;
    const Threads threads = {(int)(threadIdx.x % Threads::SIZE)};
    const int group = threadIdx.x / Threads::SIZE;
    char *const memory = lc_memory<K>(launch) + group * (K::BYTES / GROUPS);
    lc_site site = {launch.args};
    site.locals = memory + K::AT_LOCALS;
#pragma unroll 1
    for (int64_t task = blockIdx.x * GROUPS + group; task < tasks; task += gridDim.x * GROUPS) {
        const int entry = (int)(task / K::PARTS);
        const float scale = ((const float *)launch.areas[LC_AREA_SCALES])[entry];
        const float *const sums =
            (const float *)launch.areas[LC_AREA_SUMS] + (int64_t)entry * launch.splits * K::COLUMNS;
        site.visit<K::ITEMS>(launch.rows, launch.first + entry);
        lc_find_task<K>((int)(task % K::PARTS), [&](auto section, int part) {
            section.ports([&](auto port) {
                float *const tile = (float *)(memory + K::AT_SUMS) + port.OFFSET;
                site.ports[port.PORT] = tile;
                const auto merged = [&](uint32_t at) {
                    const float *const first = sums + port.COLUMN + min(part * port.WIDTH + (int)at, port.OUTPUTS - 1);
                    float total = *first;
#pragma unroll 4
                    for (int split = 1; split < launch.splits; split++) total += first[(int64_t)split * K::COLUMNS];
                    return scale * total;
                };
                lc_map<decltype(port)::WIDTH>(threads, merged, [&](uint32_t at, float total) { tile[at] = total; });
            });
            threads.sync();
            site.part = part;
            section.epilogue(threads, site);
        });
        threads.sync();
    }
}
