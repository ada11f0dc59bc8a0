// The drivers of scans whose state stays in registers. K::LANES neighbouring threads hold one column of it.
//
// The grid's x axis covers the columns, and its y axis cuts the batch's rows into spans.
#pragma once
#include "lines.cuh"

// Where a thread works. It has its own copy of a row's record, so that moving to another row loads nothing.
struct lc_place {
    const int64_t *args;
    uint32_t part, column, lane;
    lc_row row;

    // `rows` further on in the same sequence.
    LC_INLINE lc_place after(int rows) const {
        lc_place place = *this;
        place.row.call += rows, place.row.pos += rows, place.row.out += rows;
        return place;
    }
};

// With several lanes for a column, the columns fill whole warps, so a warp is either all past the last part or not.
template <class K> LC_INLINE lc_place lc_own_place(const int64_t *args) {
    const uint32_t column = blockIdx.x * (K::THREADS / K::LANES) + threadIdx.x / K::LANES;
    return {args, column / K::COLUMNS, column % K::COLUMNS, threadIdx.x % K::LANES};
}

// `from` is aligned to 16 bytes.
template <int COUNT> LC_INLINE void lc_fetch_fours(float (&to)[COUNT], const float *from) {
#pragma unroll
    for (int n = 0; n < COUNT; n += 4) {
        const float4 four = *(const float4 *)(from + n);
        to[n] = four.x, to[n + 1] = four.y, to[n + 2] = four.z, to[n + 3] = four.w;
    }
}

// All of a column's lanes read before its first writes: a result may take the place of an input.
template <class K>
LC_INLINE void lc_scan_step(const lc_place &place, typename K::Held &held, const typename K::Inputs &inputs) {
    if constexpr (K::LANES > 1) __syncwarp();
    K::step(place, held, inputs, true);
}

// Each row is of another sequence.
template <class K, class Launch> LC_INLINE void lc_scan_row(const Launch &launch) {
    const int rows = lc_begin(launch);
    lc_place place = lc_own_place<K>(launch.args);
    if (place.part >= K::PARTS) return;
#pragma unroll 1
    for (int at = blockIdx.y; at < rows; at += gridDim.y) {
        typename K::Held held;
        typename K::Inputs inputs;
        place.row = launch.rows[at];
        K::begin(place, held), K::load(place, held), K::fetch(place, inputs);
        lc_scan_step<K>(place, held, inputs);
        K::store(place, held);
    }
}

// Runs `count` rows. Their inputs are asked for K::AHEAD rows early, so that no row waits for memory.
template <class K> LC_INLINE void lc_scan_rows(const lc_place &place, typename K::Held &held, int count) {
    typename K::Inputs inputs[K::AHEAD];
#pragma unroll
    for (int n = 0; n < K::AHEAD; n++) K::fetch(place.after(min(n, count - 1)), inputs[n]);
#pragma unroll 1
    for (int first = 0; first < count; first += K::AHEAD) {
#pragma unroll
        for (int n = 0; n < K::AHEAD; n++) {
            if (first + n >= count) return;
            lc_scan_step<K>(place.after(first + n), held, inputs[n]);
            if (first + n + K::AHEAD < count) K::fetch(place.after(first + n + K::AHEAD), inputs[n]);
        }
    }
}

// Makes the state what it is before the place's row, from the inputs of the K::MEMORY rows before that.
template <class K> LC_INLINE void lc_recall(const lc_place &place, typename K::Held &held) {
#pragma unroll
    for (int n = -K::MEMORY; n < 0; n++) {
        typename K::Inputs inputs;
        K::fetch(place.after(n), inputs);
        K::step(place.after(n), held, inputs, false);
    }
}

// A thread runs the chunks that start in its span. A chunk is all of a sequence's rows, unless the state forgets all
// but its last K::MEMORY rows: then it is K::CHUNK rows, which is no fewer. Only the first chunk of a sequence then
// needs the old state, and the same thread stores the new one, so chunks need no order.
template <class K, class Launch> LC_INLINE void lc_scan(const Launch &launch) {
    static_assert(K::CHUNK >= K::MEMORY);
    const int rows = lc_begin(launch), span = lc_pieces(rows, gridDim.y), end = min(rows, (int)(blockIdx.y + 1) * span);
    lc_place place = lc_own_place<K>(launch.args);
    if (place.part >= K::PARTS) return;
#pragma unroll 1
    for (int at = blockIdx.y * span, count; at < end; at += count) {
        place.row = launch.rows[at];
        const int done = place.row.time_step, left = place.row.counts[LC_CALLS] - done;
        int into = done; // the chunk
        count = left;
        if constexpr (K::MEMORY > 0) into %= K::CHUNK, count = min(left, K::CHUNK - into);
        if (into) continue;
        typename K::Held held = {};
        K::begin(place, held);
        if (done) lc_recall<K>(place, held);
        else K::load(place, held);
        lc_scan_rows<K>(place, held, count);
        if (done) continue;
        if (count < left) lc_recall<K>(place.after(left), held);
        K::store(place, held);
    }
}
