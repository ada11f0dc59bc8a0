// Routines that generated code calls on one whole axis.
#pragma once
#include "formats.cuh"
#include "fourier.cuh"
#include "kernel.cuh"

// Independent turns of a loop. A thread finds several values before it stores the first: the compiler cannot tell that
// a store leaves the next load alone, and would wait for each load in turn.
template <uint32_t TURNS, class Team, class Value, class Store>
LC_INLINE void lc_map(Team team, Value value, Store store) {
    constexpr uint32_t EACH = (TURNS + Team::SIZE - 1) / Team::SIZE, AT_ONCE = EACH < 8 ? EACH : 8;
#pragma unroll 1
    for (uint32_t first = team.id; first < TURNS; first += AT_ONCE * Team::SIZE) {
        auto exists = [&](uint32_t n) { return TURNS % (AT_ONCE * Team::SIZE) == 0 || first + n * Team::SIZE < TURNS; };
        decltype(value(0)) values[AT_ONCE];
#pragma unroll
        for (uint32_t n = 0; n < AT_ONCE; n++) values[n] = value(exists(n) ? first + n * Team::SIZE : first);
#pragma unroll
        for (uint32_t n = 0; n < AT_ONCE; n++)
            if (exists(n)) store(first + n * Team::SIZE, values[n]);
    }
}

// Folds along a strided axis. Neighbouring threads take neighbouring outputs, and if there are more threads than
// outputs, they share out the axis too.
template <uint32_t OUTPUTS, uint32_t LENGTH, int THREADS, class T, class Value, class Join, class Store>
LC_INLINE void lc_fold_across(lc_team<THREADS> team, T start, Value value, Join join, Store store) {
    constexpr uint32_t ACROSS = lc_least(OUTPUTS, THREADS), SHARES = THREADS / ACROSS;
    const uint32_t share = team.id / ACROSS;
    for (uint32_t first = 0; first < OUTPUTS; first += ACROSS) {
        const uint32_t turn = first + team.id % ACROSS;
        T total = start;
        if (turn < OUTPUTS && share < SHARES) {
#pragma unroll 16
            for (uint32_t at = 0; at < LENGTH; at += SHARES)
                if (LENGTH % SHARES == 0 || at + share < LENGTH) total = join(total, value(turn, at + share));
        }
        if constexpr (SHARES > 1) {
            T *const totals = lc_exchange<T, THREADS>();
            totals[team.id] = total;
            team.sync();
            for (uint32_t other = 1; other < SHARES && !share; other++) total = join(total, totals[other * ACROSS + turn]);
            team.sync();
        }
        if (turn < OUTPUTS && !share) store(turn, total);
    }
}

// Keys that order as the values do. NaN counts as the largest, and the two zeros are equal.
LC_INLINE int32_t lc_rank(int32_t x) { return x; }

LC_INLINE int32_t lc_rank(float x) {
    int32_t bits = __float_as_int(x == 0.0f ? 0.0f : x);
    return x != x ? INT32_MAX : bits < 0 ? bits ^ INT32_MAX : bits;
}

struct lc_ranked {
    int32_t rank, id;
    LC_INLINE bool before(lc_ranked other) const { return rank > other.rank || (rank == other.rank && id < other.id); }
};

// A gang finds the k largest in k sweeps, each for the first value after the one before.
template <class Team, class Value, class Store>
LC_INLINE void lc_top_k(Team team, int length, int k, Value value, Store store) {
    lc_ranked last = {INT32_MAX, -1};
    for (int place = 0; place < k; place++) {
        lc_ranked best = {INT32_MIN, INT32_MAX};
        for (int id = team.id % Team::GANG; id < length; id += Team::GANG) {
            lc_ranked offer = {lc_rank(value(id)), id};
            if (last.before(offer) && offer.before(best)) best = offer;
        }
        last.rank = team.fold_gang(best.rank, [](int32_t a, int32_t b) { return lc_maximum_i32(a, b); });
        last.id = team.fold_gang(best.rank == last.rank ? best.id : INT32_MAX,
                                 [](int32_t a, int32_t b) { return lc_minimum_i32(a, b); });
        if (team.id % Team::GANG == 0) store(place, last.id < length ? last.id : 0);
    }
}

template <class Format, int INPUTS, class Team>
LC_INLINE void lc_lookup(Team team, const uint8_t *table, int64_t row, float *out) {
    for (int chunk = team.id; chunk * Format::CHUNK < INPUTS; chunk += Team::SIZE) {
        float w[Format::CHUNK];
        Format::template fetch<INPUTS>(table + row * Format::row_bytes(INPUTS), chunk, w);
#pragma unroll
        for (int i = 0; i < Format::CHUNK; i++)
            if (chunk * Format::CHUNK + i < INPUTS) out[chunk * Format::CHUNK + i] = w[i];
    }
}
