// What attention on tensor cores shares: an f16 cache's way through shared memory, and operands in two pieces.
#pragma once
#include "attention_run.cuh"

LC_INLINE bool lc_is_finite_half(uint16_t x) { return (x & 0x7c00) != 0x7c00; }

// Rows are padded, so that eight of them lie in different banks.
template <int ROWS, int COLUMNS> struct lc_half_tile {
    uint16_t at[ROWS][COLUMNS + LC_KV_PADDING];

    // Rows outside low..high - 1 become zeros.
    template <int THREADS> LC_INLINE void load(const uint16_t *from, int stride, int low = 0, int high = ROWS) {
#pragma unroll
        for (int first = 0; first < ROWS * COLUMNS; first += 8 * THREADS) {
            constexpr bool EVEN = 8 * THREADS % COLUMNS == 0; // then all of a thread's addresses follow from one
            const uint32_t own = 8 * (threadIdx.x % THREADS), column = (EVEN ? own : first + own) % COLUMNS;
            const int row = EVEN ? first / COLUMNS + own / COLUMNS : (first + own) / COLUMNS;
            if (row >= ROWS) break;
            if (low <= row && row < high) lc_copy_async(&at[row][column], from + row * stride + column);
            else *(uint4 *)&at[row][column] = make_uint4(0, 0, 0, 0);
        }
    }

    // For a whole warp, with a lane for each row. An exponent of all ones carries into the sign's place.
    LC_INLINE bool is_finite() const {
        static_assert(ROWS == 32);
        const auto carried = [](uint32_t pair) { return (pair & 0x7c007c00) + 0x04000400; };
        uint32_t carries = 0;
#pragma unroll 1
        for (int column = 0; column < COLUMNS; column += 8) {
            const uint4 x = *(const uint4 *)&at[threadIdx.x % 32][column];
            carries |= carried(x.x) | carried(x.y) | carried(x.z) | carried(x.w);
        }
        return !__any_sync(LC_ALL_LANES, carries & 0x80008000);
    }

    template <int THREADS> LC_INLINE void keep_finite() {
#pragma unroll 1
        for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS)
            if (uint16_t &x = at[i / COLUMNS][i % COLUMNS]; !lc_is_finite_half(x)) x = 0;
    }

    // The `b` operands of rows 16k to 16k + 15: for 8 columns from 16n, and for the next 8.
    LC_INLINE void operands(int k, int n, uint32_t (&b)[2][2]) const {
        lc_load_transposed(&at[16 * k + threadIdx.x % 16][16 * n + threadIdx.x % 32 / 16 * 8], b);
    }
};

// The blocks of keys and values before `end`, of which K::STAGES are in shared memory or on their way there.
template <class K> struct lc_kv_pipeline {
    using Keys = lc_half_tile<K::FEATURES, LC_KEY_BLOCK>;
    using Values = lc_half_tile<LC_KEY_BLOCK, K::WIDTH>;
    static_assert(K::STAGES * sizeof(Keys) <= K::AT_VALUES - K::AT_KEYS);
    static_assert(K::STAGES * sizeof(Values) <= K::AT_EXTENTS - K::AT_VALUES);

    lc_run<K> &run;
    const lc_extent seen;
    const int end;

    LC_INLINE Keys &keys(uint32_t block) const { return ((Keys *)run.floats(K::AT_KEYS))[block % K::STAGES]; }
    LC_INLINE Values &values(uint32_t block) const { return ((Values *)run.floats(K::AT_VALUES))[block % K::STAGES]; }

    // A value that no query sees may be infinite, which a weight of zero would not cancel.
    LC_INLINE void load(int block) const {
        if (block < end) {
            run.visit_block(block);
            const uint16_t *k = K::keys(run.site), *v = K::values(run.site);
            const int first = block * LC_KEY_BLOCK;
            keys(block).template load<K::THREADS>(k, K::KEYS_APART);
            values(block).template load<K::THREADS>(v, K::VALUES_APART, seen.first - first, seen.end - first);
        }
        lc_copy_commit();
    }

    LC_INLINE void start(int block) const {
#pragma unroll 1
        for (int n = 0; n < K::STAGES - 1; n++) load(block + n);
    }

    // After the barrier this block has landed, and the stage of the one before it is free.
    LC_INLINE void await(int block) const {
        lc_copy_wait<K::STAGES - 2>();
        __syncthreads();
        load(block + K::STAGES - 1);
    }
};

// Two floats as the sum of two pairs of f16, which has 22 of their 24 bits.
struct lc_half_pieces {
    uint32_t high, low;

    LC_INLINE lc_half_pieces(float x, float y) : high(lc_pack_halves(x, y)) {
        low = lc_pack_halves(x - lc_format_f16::low(high), y - lc_format_f16::high(high));
    }
};

// `exp` in two instructions. Results below 2^-126 are zeros, as they would be in f16 anyway.
LC_INLINE float lc_weight(float x) { return lc_exp2_flushed(x * 1.44269504f); }

// Weights are at most 1. In two pieces they are first raised by this, so that the low piece stays in f16's range.
constexpr float LC_WEIGHT_SCALE = 16384.0f;

LC_INLINE float lc_quad_max(float x) {
    return lc_across_lanes<4>(x, [](float a, float b) { return fmaxf(a, b); });
}
LC_INLINE float lc_quad_sum(float x) {
    return lc_across_lanes<4>(x, [](float a, float b) { return a + b; });
}
