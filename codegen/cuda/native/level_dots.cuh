// Each quantised format's weights times 8-bit inputs, through dp4a. Sums are exact within a group of inputs.
//
// An `lc_level_chunk` is the `WEIGHTS` weights that one lane holds, still packed; `AT_ONCE` of them fit its registers.
// `start` gives the fields of a row's chunk `lane`, `after` those of the chunk that is a multiple of 8 further on, and
// `load` reads them; neighbouring lanes read whole 32-byte sectors. `add` gives `sum` plus the products of one of
// its `PIECES`, where `x` has the inputs of lane 0.
#pragma once
#include "levels.cuh"

template <class Format> struct lc_level_chunk {
    static constexpr int WEIGHTS = 0; // a float format has none
    static constexpr bool CROWDED = false;
};

struct lc_fields {
    const uint8_t *a, *b, *c;
};

// `LANES` lanes share a block of `WEIGHTS` weights, whose fields have A, B and C bytes.
template <int LANES, int WEIGHTS, int A, int B, int C = 0> struct lc_block_lanes {
    static constexpr bool CROWDED = false; // if no registers are left to keep a lane's offsets from row to row

    // The fields of a lane's block, from `a`, `b` and `c` bytes into each.
    template <int INPUTS> static LC_INLINE lc_fields block_of(const uint8_t *row, int lane, int a, int b, int c) {
        const auto at = lc_blocks<WEIGHTS, A, B, C>::find(row, INPUTS, lane / LANES * (WEIGHTS / 32));
        return {lc_opaque(at.a + a), lc_opaque(at.b + b), lc_opaque(at.c + c)};
    }

    static LC_INLINE lc_fields after(lc_fields at, int chunks) {
        return {at.a + chunks / LANES * A, at.b + chunks / LANES * B, at.c + chunks / LANES * C};
    }
};

LC_INLINE lc_words lc_stream_words(const uint8_t *address) { return lc_words_of(lc_load_streaming(address)); }
template <class T> LC_INLINE uint32_t lc_load_field(const uint8_t *address) { return __ldg((const T *)address); }
LC_INLINE uint32_t lc_byte(uint32_t word, int which) { return __byte_perm(word, 0, 0x4440 + which); }

// `sum` plus 16 products. `weights(j)` gives the bytes for the inputs' word j.
template <bool SIGNED, class Weights> LC_INLINE int32_t lc_dot16(Weights weights, lc_words x, int32_t sum) {
#pragma unroll
    for (int j = 0; j < 4; j++) sum = lc_dp4a<SIGNED>(weights(j), x.at[j], sum);
    return sum;
}

// The same for the low (0) or the high (1) nibbles of 16 bytes. High ones stay in place, and their sum is shifted.
LC_INLINE int32_t lc_dot_nibbles(lc_words bytes, int high, lc_words x, int32_t sum) {
    auto nibbles = [&](int j) { return bytes.at[j] & 0x0f0f0f0fu << 4 * high; };
    return high ? sum + (lc_dot16<false>(nibbles, x, 0) >> 4) : lc_dot16<false>(nibbles, x, sum);
}

template <> struct lc_level_chunk<lc_format_q8_0> : lc_block_lanes<2, LC_BLOCK_q8_0> {
    static constexpr int WEIGHTS = 16, PIECES = 1, AT_ONCE = 4;
    lc_words levels;
    uint32_t factor;

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        return block_of<INPUTS>(row, lane, 0, lane % 2 * 16, 0);
    }

    LC_INLINE void load(lc_fields at, int) { levels = lc_stream_words(at.b), factor = lc_load_field<uint16_t>(at.a); }

    LC_INLINE float add(int, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 8];
        const int32_t dot = lc_dot16<true>([&](int j) { return levels.at[j]; }, own.sixteen(lane % 8), 0);
        return fmaf(lc_from_half((uint16_t)factor) * own.groups[lane % 8 / 2].scale, (float)dot, sum);
    }
};

// A lane has a whole block of 32 weights.
template <int... BLOCK> struct lc_whole_block : lc_block_lanes<1, BLOCK...> {
    static constexpr int WEIGHTS = 32, PIECES = 1;

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        return lc_whole_block::template block_of<INPUTS>(row, lane, 0, 0, 0);
    }
};

// Weights of four bits, or with FIFTHS of five. A weight is its level less BIAS, times a factor;
// with no BIAS, a minimum follows the factor, and is added.
template <int BIAS, bool FIFTHS, int... BLOCK> struct lc_nibble_chunk : lc_whole_block<BLOCK...> {
    static constexpr int AT_ONCE = 4;
    lc_words nibbles;
    uint32_t factors, fifths;

    LC_INLINE void load(lc_fields at, int) {
        nibbles = lc_stream_words(FIFTHS ? at.c : at.b);
        factors = BIAS ? lc_load_field<uint16_t>(at.a) : lc_load_field<uint32_t>(at.a);
        if constexpr (FIFTHS) fifths = lc_load_field<uint32_t>(at.b);
    }

    LC_INLINE float add(int, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 4];
        const lc_level_group group = own.groups[lane % 4];
        int32_t dot = BIAS ? lc_dp2a(group.sums, (uint8_t)-BIAS * 0x0101u, 0) : 0;
#pragma unroll
        for (int high = 0; high < 2; high++) {
            const lc_words inputs = own.sixteen(lane % 4 * 2 + high);
            auto five_bits = [&](int j) { // the product moves bit b of four to bit 4 of byte b
                const uint32_t fifth = (fifths >> (16 * high + 4 * j) & 15) * 0x02040810u & 0x10101010u;
                return (nibbles.at[j] >> 4 * high & 0x0f0f0f0fu) | fifth;
            };
            dot = FIFTHS ? lc_dot16<false>(five_bits, inputs, dot) : lc_dot_nibbles(nibbles, high, inputs, dot);
        }
        if constexpr (!BIAS) sum = fmaf(lc_format_f16::high(factors), own.totals[lane % 4], sum);
        return fmaf(lc_format_f16::low(factors) * group.scale, (float)dot, sum);
    }
};

template <> struct lc_level_chunk<lc_format_q4_0> : lc_nibble_chunk<8, false, LC_BLOCK_q4_0> {};
template <> struct lc_level_chunk<lc_format_q4_1> : lc_nibble_chunk<0, false, LC_BLOCK_q4_1> {};
template <> struct lc_level_chunk<lc_format_q5_0> : lc_nibble_chunk<16, true, LC_BLOCK_q5_0> {};
template <> struct lc_level_chunk<lc_format_q5_1> : lc_nibble_chunk<0, true, LC_BLOCK_q5_1> {};

// The bytes of a table that the four low nibbles pick.
LC_INLINE uint32_t lc_picked(lc_words table, uint32_t four) {
    return __byte_perm(__byte_perm(table.at[0], table.at[1], four), __byte_perm(table.at[2], table.at[3], four),
                       0x3210 | (four >> 1 & 0x4444));
}

// Each nibble picks one of the 16 signed bytes of `Own::table()`.
template <class Own, class Factor, int... BLOCK> struct lc_listed_chunk : lc_whole_block<BLOCK...> {
    static constexpr int AT_ONCE = 4;
    lc_words nibbles;
    uint32_t factor;

    LC_INLINE void load(lc_fields at, int) { nibbles = lc_stream_words(at.b), factor = lc_load_field<Factor>(at.a); }

    static LC_INLINE uint32_t picked(uint32_t four) { return lc_picked(Own::table(), four); }

    LC_INLINE float add(int, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 4];
        int32_t dot = 0;
#pragma unroll
        for (int high = 0; high < 2; high++) {
            auto weights = [&](int j) {
                return __byte_perm(picked(nibbles.at[j]), picked(nibbles.at[j] >> 16), high ? 0x7531 : 0x6420);
            };
            dot = lc_dot16<true>(weights, own.sixteen(lane % 4 * 2 + high), dot);
        }
        return fmaf(Own::scale(factor) * own.groups[lane % 4].scale, (float)dot, sum);
    }
};

template <>
struct lc_level_chunk<lc_format_iq4_nl> : lc_listed_chunk<lc_level_chunk<lc_format_iq4_nl>, uint16_t, LC_BLOCK_iq4_nl> {
    static LC_INLINE lc_words table() { return {{0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u}}; }
    static LC_INLINE float scale(uint32_t half) { return lc_from_half((uint16_t)half); }
};

// The E2M1 values are doubled, and the scale is 2^(e - 128).
template <>
struct lc_level_chunk<lc_format_mxfp4> : lc_listed_chunk<lc_level_chunk<lc_format_mxfp4>, uint8_t, LC_BLOCK_mxfp4> {
    static LC_INLINE lc_words table() { return {{0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu}}; }
    static LC_INLINE float scale(uint32_t e) { return 0.5f * __uint_as_float(e << 23); }
};

// Q4_K and Q5_K. Four lanes share a block of 8 groups, and read 64 bytes of nibbles twice. With p = lane % 4 / 2,
// a lane has half lane % 2 of the groups 2p and 2p + 1, and then of the groups 2p + 4 and 2p + 5.
template <int FIFTHS, int... BLOCK> struct lc_k_chunk : lc_block_lanes<4, BLOCK...> {
    static constexpr int WEIGHTS = 64, PIECES = 2, AT_ONCE = FIFTHS ? 2 : 3;
    static constexpr bool CROWDED = FIFTHS > 0;
    lc_words nibbles[2], fifths;
    uint32_t factors, packed[3]; // bytes 2p and 2p + 1 of each word of the 6-bit scales and minimums

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        return lc_k_chunk::template block_of<INPUTS>(row, lane, 0, lane & 2, lane % 4 * 16);
    }

    LC_INLINE void load(lc_fields at, int lane) {
#pragma unroll
        for (int i = 0; i < 2; i++) nibbles[i] = lc_stream_words(at.c + FIFTHS + 64 * i);
        if constexpr (FIFTHS) fifths = lc_stream_words(at.c - (lane & 2) * 16);
        factors = lc_load_field<uint32_t>(at.a);
#pragma unroll
        for (int i = 0; i < 3; i++) packed[i] = lc_load_field<uint16_t>(at.b + 4 * i);
    }

    LC_INLINE float add(int piece, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 4 * 2 + piece];
        const int pair = lane & 2, half = lane % 2;
        const uint32_t both = __byte_perm(packed[0], packed[1], 0x5410);
        const uint32_t nibble_bits = __byte_perm(packed[2], packed[2] >> 4, 0x5410) & 0x0f0f0f0fu;
        // The two groups' scales, and then their minimums.
        const uint32_t sixes = piece ? nibble_bits | (both >> 2 & 0x30303030u) : both & 0x3f3f3f3fu;
        float scaled = 0;
#pragma unroll
        for (int high = 0; high < 2; high++) {
            const lc_words inputs = own.sixteen(2 * (pair + high) + half);
            auto five_bits = [&](int j) {
                const uint32_t fifth = (fifths.at[j] >> pair >> (4 * piece + high) << 4) & 0x10101010u;
                return (nibbles[piece].at[j] >> 4 * high & 0x0f0f0f0fu) | fifth;
            };
            const int32_t dot =
                FIFTHS ? lc_dot16<false>(five_bits, inputs, 0) : lc_dot_nibbles(nibbles[piece], high, inputs, 0);
            scaled = fmaf(own.groups[pair + high].scale, (float)(dot * (int32_t)lc_byte(sixes, high)), scaled);
        }
        const float minimum = own.totals[lane % 4] * (float)lc_byte(sixes, 2 + half); // each lane takes one group's
        return fmaf(lc_format_f16::low(factors), scaled, fmaf(-lc_format_f16::high(factors), minimum, sum));
    }
};

template <> struct lc_level_chunk<lc_format_q4_k> : lc_k_chunk<0, LC_BLOCK_q4_k> {};
template <> struct lc_level_chunk<lc_format_q5_k> : lc_k_chunk<32, LC_BLOCK_q5_k> {};

// Two lanes share 128 weights, and each has half lane % 2 of their four groups. Each half has a scale of its own.
template <> struct lc_level_chunk<lc_format_q6_k> : lc_block_lanes<4, LC_BLOCK_q6_k> {
    static constexpr int WEIGHTS = 64, PIECES = 4, AT_ONCE = 2;
    static constexpr bool CROWDED = true;
    lc_words nibbles[2], tops;
    uint2 scales;
    uint32_t factor;

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        return block_of<INPUTS>(row, lane, (lane & 2) * 32 + lane % 2 * 16, (lane & 2) * 4, 0);
    }

    LC_INLINE void load(lc_fields at, int lane) {
#pragma unroll
        for (int i = 0; i < 2; i++) nibbles[i] = lc_stream_words(at.a + 32 * i);
        tops = lc_stream_words(at.a - (lane & 2) * 16 + 128);
        scales = __ldg((const uint2 *)at.b), factor = lc_load_field<uint16_t>(at.c);
    }

    LC_INLINE float add(int g, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 2];
        const int half = lane % 2;
        auto six_bits = [&](int j) {
            const uint32_t top = g < 2 ? tops.at[j] << (4 - 2 * g) : tops.at[j] >> (2 * g - 4);
            return (nibbles[g % 2].at[j] >> g / 2 * 4 & 0x0f0f0f0fu) | (top & 0x30303030u);
        };
        const lc_level_group group = own.groups[g];
        const int32_t bias = lc_dp2a(group.sums >> 16 * half, (uint8_t)-32, 0);
        const int8_t scale = (g < 2 ? scales.x : scales.y) >> 8 * half >> 16 * (g % 2);
        const int32_t dot = lc_dot16<false>(six_bits, own.sixteen(2 * g + half), bias);
        return fmaf(lc_from_half((uint16_t)factor) * group.scale, (float)(scale * dot), sum);
    }
};
