// Routines that generated code calls on one whole axis.
#pragma once
#include "formats.cuh"
#include "fourier.cuh"
#include "kernel.cuh"

// Joins the values of each LANES neighbouring lanes, and gives all of them the result. The whole warp takes part.
template <int LANES, class T, class Join> LC_INLINE T lc_across_lanes(T value, Join join) {
#pragma unroll
    for (int apart = 1; apart < LANES; apart *= 2) value = join(value, __shfl_xor_sync(LC_ALL_LANES, value, apart));
    return value;
}

// COUNT independent iterations. A thread finds several values before it stores the first: the compiler cannot tell that
// a store leaves the next load alone, and would wait for one load after another.
template <uint32_t COUNT, class Threads, class Value, class Store>
LC_INLINE void lc_map(Threads threads, Value value, Store store) {
    constexpr uint32_t EACH = (COUNT + Threads::SIZE - 1) / Threads::SIZE, AT_ONCE = EACH < 8 ? EACH : 8;
#pragma unroll 1
    for (uint32_t first = threads.id; first < COUNT; first += AT_ONCE * Threads::SIZE) {
        auto exists = [&](uint32_t n) { return COUNT % (AT_ONCE * Threads::SIZE) == 0 || first + n * Threads::SIZE < COUNT; };
        decltype(value(0)) values[AT_ONCE];
#pragma unroll
        for (uint32_t n = 0; n < AT_ONCE; n++) values[n] = value(exists(n) ? first + n * Threads::SIZE : first);
#pragma unroll
        for (uint32_t n = 0; n < AT_ONCE; n++)
            if (exists(n)) store(first + n * Threads::SIZE, values[n]);
    }
}

// Reduces along a strided axis. Neighbouring threads take neighbouring outputs, and if there are more threads than
// outputs, they split the axis too.
template <uint32_t OUTPUTS, uint32_t LENGTH, int THREADS, class T, class Value, class Join, class Store>
LC_INLINE void lc_reduce_across(lc_thread_block<THREADS> threads, T start, Value value, Join join, Store store) {
    constexpr uint32_t ACROSS = lc_least(OUTPUTS, THREADS), SPLITS = THREADS / ACROSS;
    const uint32_t split = threads.id / ACROSS;
    for (uint32_t first = 0; first < OUTPUTS; first += ACROSS) {
        const uint32_t output = first + threads.id % ACROSS;
        T total = start;
        if (output < OUTPUTS && split < SPLITS) {
#pragma unroll 16
            for (uint32_t at = 0; at < LENGTH; at += SPLITS)
                if (LENGTH % SPLITS == 0 || at + split < LENGTH) total = join(total, value(output, at + split));
        }
        if constexpr (SPLITS > 1) {
            T *const totals = lc_exchange<T, THREADS>();
            totals[threads.id] = total;
            threads.sync();
            for (uint32_t other = 1; other < SPLITS && !split; other++)
                total = join(total, totals[other * ACROSS + output]);
            threads.sync();
        }
        if (output < OUTPUTS && !split) store(output, total);
    }
}

// Keys that order as the values do. NaN counts as the largest, and the two zeros are equal.
LC_INLINE int32_t lc_rank(int32_t x) { return x; }
LC_INLINE int64_t lc_rank(int64_t x) { return x; }

LC_INLINE int32_t lc_rank(float x) {
    int32_t bits = __float_as_int(x == 0.0f ? 0.0f : x);
    return x != x ? INT32_MAX : bits < 0 ? bits ^ INT32_MAX : bits;
}

template <class Rank> struct lc_ranked {
    Rank rank;
    int32_t id;
    LC_INLINE bool before(lc_ranked other) const { return rank > other.rank || (rank == other.rank && id < other.id); }
};

// A warp finds the k largest in k sweeps, each for the first value after the one before.
template <class Threads, class Value, class Store>
LC_INLINE void lc_top_k(Threads threads, int length, int k, Value value, Store store) {
    using Rank = decltype(lc_rank(value(0)));
    constexpr Rank HIGHEST = (Rank)(sizeof(Rank) == 8 ? INT64_MAX : INT32_MAX);
    lc_ranked<Rank> last = {HIGHEST, -1};
    for (int place = 0; place < k; place++) {
        lc_ranked<Rank> best = {-1 - HIGHEST, INT32_MAX};
        for (int id = threads.id % Threads::WARP; id < length; id += Threads::WARP) {
            lc_ranked<Rank> offer = {lc_rank(value(id)), id};
            if (last.before(offer) && offer.before(best)) best = offer;
        }
        last.rank = threads.reduce_warp(best.rank, [](Rank a, Rank b) { return a > b ? a : b; });
        last.id = threads.reduce_warp(best.rank == last.rank ? best.id : INT32_MAX,
                                 [](int32_t a, int32_t b) { return lc_minimum_i32(a, b); });
        if (threads.id % Threads::WARP == 0) store(place, last.id < length ? last.id : 0);
    }
}

// Offers `count` values to the best k so far: their number, and from word 4 on their entries, in order. Each entry, old
// or new, finds its place by counting those before it, so all threads work at once.
template <class Threads, class Value>
LC_INLINE void lc_offer(Threads threads, int32_t *best, int k, int64_t first_id, int64_t count, Value value) {
    using Entry = lc_ranked<int32_t>;
    Entry *const kept = (Entry *)(best + 4), *const next = kept + k, *const fresh = next + k;
    for (int from = 0; from < count; from += LC_KEY_BLOCK) {
        const int old = best[0], added = (int)lc_least(LC_KEY_BLOCK, count - from);
        for (int i = threads.id; i < added; i += Threads::SIZE)
            fresh[i] = {lc_rank(value(from + i)), (int32_t)(first_id + from + i)};
        threads.sync();
        for (int i = threads.id; i < old + added; i += Threads::SIZE) {
            const Entry own = i < old ? kept[i] : fresh[i - old];
            int place = i < old ? i : 0;
            for (int end = i < old ? i : old; place < end;) {
                const int middle = (place + end) / 2;
                if (kept[middle].before(own)) place = middle + 1;
                else end = middle;
            }
            for (int j = 0; j < added; j++) place += fresh[j].before(own);
            if (place < k) next[place] = own;
        }
        threads.sync();
        for (int i = threads.id; i < min(k, old + added); i += Threads::SIZE) kept[i] = next[i];
        if (threads.id == 0) best[0] = min(k, old + added);
        threads.sync();
    }
}

// The value (part 0) or the id in one place of those.
LC_INLINE float lc_ranking_result(const int32_t *best, int64_t part, int64_t place) {
    const int32_t word = best[4 + 2 * place + part];
    return part ? (float)word : __int_as_float(word < 0 ? word ^ INT32_MAX : word);
}

template <class Format, int INPUTS, class Threads>
LC_INLINE void lc_lookup(Threads threads, const uint8_t *table, int64_t row, float *out) {
    for (int chunk = threads.id; chunk * Format::CHUNK < INPUTS; chunk += Threads::SIZE) {
        float w[Format::CHUNK];
        Format::template fetch<INPUTS>(table + row * Format::row_bytes(INPUTS), chunk, w);
#pragma unroll
        for (int i = 0; i < Format::CHUNK; i++)
            if (chunk * Format::CHUNK + i < INPUTS) out[chunk * Format::CHUNK + i] = w[i];
    }
}
