// The formats that `codegen/octets.py` lays out, for all kernels. `T` has a format's traits, `levels` and `grid`.
#pragma once
#include "fragments.cuh"
#include "level_dots.cuh"

// A group of 32 weights, still packed. A STAGED one leaves its words in shared memory, where any lane can index them.
template <class T, bool STAGED = false> struct lc_octet_group {
    static constexpr int SIDE_IN_SIGNS = T::SIGN_BITS == 7 ? 4 : 0, HIGH_BITS = T::INDEX_BITS - 8;
    static constexpr int MINIMUMS_AT = T::SCALES * T::SCALE_BITS, HIGH_AT = MINIMUMS_AT + T::MINIMUMS * T::SCALE_BITS;
    static constexpr int BIAS = T::LISTED ? 128 : T::OFFSET; // of the levels, as unsigned bytes
    uint32_t words[T::WORDS], side_bits, factors;
    const uint32_t *stored;

    // `at` has the group's factors, the 16 bits in which its side bits start, from bit `first`, and its words.
    LC_INLINE void load(lc_fields at, uint32_t first) {
        auto read = [](auto address) { return STAGED ? *address : __ldg(address); };
        if constexpr (STAGED) {
            stored = (const uint32_t *)at.c;
        } else if constexpr (T::WORDS == 4) {
            const uint4 four = lc_load_streaming(at.c);
            words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
        } else if constexpr (T::WORDS == 2) {
            const uint2 two = read((const uint2 *)at.c);
            words[0] = two.x, words[1] = two.y;
        } else {
#pragma unroll
            for (int i = 0; i < T::WORDS; i++) words[i] = read((const uint32_t *)at.c + i);
        }
        constexpr int LATEST = 16 - lc_least(16, T::SIDE_BITS & -T::SIDE_BITS); // that `first` can be
        uint64_t bits = 0;
#pragma unroll
        for (int i = 0; T::SIDE_BITS && 16 * i < LATEST + T::SIDE_BITS; i++)
            bits |= (uint64_t)read((const uint16_t *)at.b + i) << 16 * i;
        side_bits = (uint32_t)(bits >> first);
        if constexpr (T::ROW_SCALE || T::FACTOR_BYTES == 4) factors = read((const uint32_t *)at.a);
        else factors = T::FACTOR_BYTES ? read((const uint16_t *)at.a) : 0;
    }

    LC_INLINE uint32_t word(uint32_t index) const { return STAGED ? stored[index] : words[index]; }

    LC_INLINE uint32_t side(uint32_t from, int count) const {
        const uint32_t all = SIDE_IN_SIGNS ? side_bits << 4 | word(T::WORDS - 1) >> 28 : side_bits;
        return all >> from & ((1u << count) - 1);
    }

    LC_INLINE uint32_t grid_entry(uint32_t i) const {
        uint32_t index = STAGED ? ((const uint8_t *)stored)[i] : lc_byte(word(i / 4), i % 4);
        index |= side(HIGH_AT + i * HIGH_BITS, HIGH_BITS) << 8;
        index |= side(HIGH_AT + T::INDICES * HIGH_BITS, T::SHARED_BITS) << T::INDEX_BITS;
        return __ldg(T::grid() + index);
    }

    LC_INLINE uint32_t signs() const {
        if constexpr (T::SIGN_BITS == 8) return word(T::WORDS - 1);
        const uint32_t sevens = word(T::WORDS - 1) & 0x0fffffffu;
        uint32_t parity = sevens ^ sevens << 16;
        parity ^= parity << 8;
        return sevens | ((parity ^ parity << 4) & 0xf0000000u);
    }

    // Codes of under four bits come with other bits above them.
    LC_INLINE uint32_t octet(uint32_t i) const {
        if constexpr (T::INDICES > 0) {
            const uint32_t codes = T::INDICES == 8 ? grid_entry(2 * i) | grid_entry(2 * i + 1) << 4 : grid_entry(i);
            return T::SIGN_BITS ? codes | (signs() >> i & 0x11111111u) << (T::CODE_BITS - 1) : codes;
        } else if constexpr (T::WORDS == 3) {
            const uint32_t tops = lc_mask_or(word(0) >> 3, 0x11111111u, word(1) >> 2 & 0x22222222u);
            return i < 3 ? word(i) : lc_mask_or(word(2) >> 1, 0x44444444u, tops);
        } else {
            return word(i * T::WORDS / 4) >> i * T::WORDS % 4;
        }
    }

    // The levels that four codes pick, each with `flip` applied.
    static LC_INLINE uint32_t picked(uint32_t four, uint32_t flip) {
        lc_words table = T::levels();
#pragma unroll
        for (int i = 0; i < 4; i++) table.at[i] ^= flip;
        return T::CODE_BITS < 4 ? __byte_perm(table.at[0], table.at[1], four) : lc_picked(table, four);
    }

    // The levels of weights 4 j to 4 j + 3, a byte each, for a lane that takes both quads of the octet.
    // Listed ones are signed, unless `flip` makes them unsigned.
    LC_INLINE uint32_t quad(uint32_t j, uint32_t flip = 0) const {
        const uint32_t codes = octet(j / 2) & (T::INDICES ? 15 : (1 << T::WORDS) - 1) * 0x11111111u;
        if constexpr (!T::LISTED) return codes >> j % 2 * 4 & 0x0f0f0f0fu;
        return __byte_perm(picked(codes, flip), picked(codes >> 16, flip), 0x6420 + j % 2 * 0x1111);
    }

    // The same, unsigned, for a lane that takes only one.
    LC_INLINE uint32_t lone_quad(uint32_t j) const {
        uint32_t codes;
        if constexpr (T::INDICES == 8) codes = grid_entry(j) | (signs() >> (j / 2 + j % 2 * 4) & 0x01010101u) << 3;
        else codes = octet(j / 2) >> j % 2 * 4 & (T::INDICES ? 15 : (1 << T::WORDS) - 1) * 0x01010101u;
        return T::LISTED ? picked(__byte_perm(codes | codes >> 4, 0, 0x4420), 0x80808080u) : codes;
    }

    LC_INLINE float scale(int half) const {
        const uint32_t bits = side(T::SCALES == 2 ? half * T::SCALE_BITS : 0, T::SCALE_BITS);
        const float number = T::FLOAT_SCALES ? __uint_as_float(bits << 20) : (float)bits;
        const float own = !T::SCALES ? 1 : T::START ? fmaf(number, T::STEP, T::START) : number * T::STEP;
        return own * (T::ROW_SCALE ? __uint_as_float(factors) : T::FACTOR_BYTES ? lc_format_f16::low(factors) : 1);
    }

    LC_INLINE float minimum(int half) const {
        if constexpr (!T::MINIMUMS) return 0;
        return -lc_format_f16::high(factors) * (float)side(MINIMUMS_AT + half * T::SCALE_BITS, T::SCALE_BITS);
    }
};

// A row's scale takes the place of the blocks' factors.
template <class T> struct lc_octet_format {
    static constexpr int CHUNK = 32, GROUPS = T::BLOCK / 32, GROUP_BYTES = 4 * T::WORDS;

    static LC_INLINE constexpr int side_start(int inputs) {
        return lc_round_up(T::ROW_SCALE ? 4 : inputs / T::BLOCK * T::FACTOR_BYTES, LC_LOAD_BYTES);
    }
    static LC_INLINE constexpr int words_start(int inputs) {
        return side_start(inputs) + lc_round_up(inputs / 32 * T::SIDE_BITS / 8, LC_LOAD_BYTES);
    }
    static LC_INLINE constexpr int64_t row_bytes(int inputs) {
        return words_start(inputs) + lc_round_up(inputs / 32 * GROUP_BYTES, LC_LOAD_BYTES);
    }

    // From the first group's fields to those of another.
    static LC_INLINE lc_fields after(lc_fields at, uint32_t groups) {
        return {at.a + groups / GROUPS * T::FACTOR_BYTES, at.b + groups * T::SIDE_BITS / 16 * 2,
                at.c + groups * GROUP_BYTES};
    }

    template <int INPUTS> static LC_INLINE lc_fields find(const uint8_t *row, uint32_t group) {
        return after({row, row + side_start(INPUTS), row + words_start(INPUTS)}, group);
    }

    static LC_INLINE lc_octet_group<T> load(lc_fields at, uint32_t group) {
        lc_octet_group<T> loaded;
        loaded.load(at, group * T::SIDE_BITS % 16);
        return loaded;
    }

    LC_FETCH {
        const lc_octet_group<T> group = load(find<INPUTS>(row, chunk), chunk);
#pragma unroll
        for (int j = 0; j < 8; j++)
            lc_spread(group.quad(j, 0x80808080u), group.BIAS, group.scale(j / 4), group.minimum(j / 4), w + 4 * j);
    }
};

// A lane has a group.
template <class T> struct lc_level_chunk<lc_octet_format<T>> {
    using Format = lc_octet_format<T>;
    static constexpr int WEIGHTS = 32, PIECES = 1, AT_ONCE = T::INDICES || T::WORDS > 2 ? 3 : 4;
    static constexpr bool CROWDED = T::INDICES > 0;
    lc_octet_group<T> group;

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        const lc_fields at = Format::template find<INPUTS>(row, lane);
        return {lc_opaque(at.a), lc_opaque(at.b), lc_opaque(at.c)};
    }

    static LC_INLINE lc_fields after(lc_fields at, int chunks) { return Format::after(at, chunks); }
    LC_INLINE void load(lc_fields at, int lane) { group = Format::load(at, lane); }

    LC_INLINE float add(int, const lc_levels *x, int lane, float sum) const {
        const lc_levels &own = x[lane / 4];
        const lc_level_group inputs = own.groups[lane % 4];
        int32_t dot = 0;
        float scaled = 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if constexpr (T::OFFSET > 0) dot = lc_dp2a(inputs.sums, (uint8_t)-T::OFFSET << 8 * half, dot);
            auto weights = [&](int j) { return group.quad(4 * half + j); };
            dot = lc_dot16<true>(weights, own.sixteen(lane % 4 * 2 + half), dot);
            if (T::SCALES < 2 && !half) continue;
            scaled = fmaf(group.scale(half), (float)dot, scaled), dot = 0;
            if constexpr (T::MINIMUMS > 0)
                scaled = fmaf(group.minimum(half), (float)(int16_t)(inputs.sums >> 16 * half), scaled);
        }
        return fmaf(inputs.scale, scaled, sum);
    }
};

// A step is four groups: their words, the words that cover their side bits, and the word that holds their factors.
template <class T> struct lc_staged<lc_octet_format<T>> {
    using Format = lc_octet_format<T>;
    using Group = lc_octet_group<T, true>;
    static constexpr bool QUANTISED = true, TWO_SCALES = T::SCALES == 2, TWO_MINIMUMS = T::MINIMUMS > 0;
    static constexpr int BIAS = Group::BIAS, SIDE_BYTES = T::SIDE_BITS > 16 ? 16 : 8;
    static constexpr int AT_SIDE = 16 * T::WORDS, AT_FACTORS = AT_SIDE + (T::SIDE_BITS ? SIDE_BYTES : 0);

    static LC_INLINE uint32_t factors_at(uint32_t step) { return 4 * step / Format::GROUPS * T::FACTOR_BYTES; }

    LC_RUNS {
        constexpr int EVEN = T::WORDS == 3 ? 32 : AT_SIDE; // a power of two of lanes copies a run
        visit(lc_bytes<0, EVEN>{}, Format::words_start(INPUTS) + AT_SIDE * step);
        if constexpr (EVEN < AT_SIDE) visit(lc_bytes<EVEN, 16>{}, Format::words_start(INPUTS) + AT_SIDE * step + EVEN);
        if constexpr (T::SIDE_BITS > 0)
            visit(lc_bytes<AT_SIDE, SIDE_BYTES, 4>{}, Format::side_start(INPUTS) + step * T::SIDE_BITS / 8 * 4);
        if constexpr (T::FACTOR_BYTES || T::ROW_SCALE) visit(lc_bytes<AT_FACTORS, 4>{}, factors_at(step) / 4 * 4);
    }

    static LC_INLINE Group group(const uint8_t *row, uint32_t step, int chunk) {
        const uint32_t bit = step * T::SIDE_BITS % 8 * 4 + chunk * T::SIDE_BITS;
        const lc_fields at = {row + AT_FACTORS + factors_at(step) % 4 + chunk / Format::GROUPS * T::FACTOR_BYTES,
                              row + AT_SIDE + bit / 16 * 2, row + chunk * Format::GROUP_BYTES};
        Group loaded;
        loaded.load(at, bit % 16);
        return loaded;
    }

    LC_FACTORS {
        const Group own = group(row, step, chunk);
        return make_float2(own.scale(0), TWO_SCALES ? own.scale(1) : 0);
    }

    static LC_INLINE float2 minimums(const uint8_t *row, uint32_t step, int chunk) {
        const Group own = group(row, step, chunk);
        return make_float2(own.minimum(0), own.minimum(1));
    }

    LC_QUAD { return {group(row, step, chunk).lone_quad(4 * half + threadIdx.x % 4), 0xff}; }
};
