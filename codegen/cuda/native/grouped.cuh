// The formats that give each group of weights a scale, and perhaps a zero point: see `Grouped` in `ir/formats.py`.
// A row has its blocks' scales, then any zero points, and then their codes.
#pragma once
#include "fragments.cuh"
#include "level_dots.cuh"

enum lc_codes { lc_codes_uint4, lc_codes_int8, lc_codes_uint8, lc_codes_fp8 };
enum lc_scales { lc_scales_f16, lc_scales_bf16, lc_scales_f32 };

template <lc_codes CODES, int WEIGHTS, lc_scales SCALES> struct lc_grouped_fields {
    static constexpr int A = SCALES == lc_scales_f32 ? 4 : 2, B = CODES == lc_codes_uint4 || CODES == lc_codes_uint8;
    static constexpr int CHUNK_BYTES = CODES == lc_codes_uint4 ? 16 : 32, C = WEIGHTS / 32 * CHUNK_BYTES;
    using Blocks = lc_blocks<WEIGHTS, A, B, C>;

    static LC_INLINE uint32_t scale_bits(const uint8_t *at) {
        return A == 4 ? *(const uint32_t *)at : *(const uint16_t *)at;
    }
    static LC_INLINE float scale(uint32_t bits) {
        return SCALES == lc_scales_f16 ? lc_from_half((uint16_t)bits) : __uint_as_float(A == 4 ? bits : bits << 16);
    }
};

template <lc_codes CODES, int WEIGHTS, lc_scales SCALES>
struct lc_grouped_format : lc_grouped_fields<CODES, WEIGHTS, SCALES>::Blocks {
    using F = lc_grouped_fields<CODES, WEIGHTS, SCALES>;

    LC_FETCH {
        const auto at = F::Blocks::find(row, INPUTS, chunk);
        const uint8_t *const codes = at.c + chunk % (WEIGHTS / 32) * F::CHUNK_BYTES;
        const float scale = F::scale(F::scale_bits(at.a)), zero = F::B ? *at.b : 128;
        if constexpr (CODES == lc_codes_uint4) {
            lc_nibbles(codes, 0, zero, scale, 0, w);
        } else {
            const lc_words halves[2] = {lc_load_words(codes), lc_load_words(codes + 16)};
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const uint32_t four = halves[j / 4].at[j % 4];
                if constexpr (CODES == lc_codes_fp8) lc_spread_fp8(four, 256 * scale, w + 4 * j);
                else lc_spread(F::B ? four : four ^ 0x80808080u, zero, scale, 0, w + 4 * j);
            }
        }
    }
};

// A lane has 16 bytes of codes: 32 weights of four bits, or 16 of eight.
template <class F, int BLOCK>
struct lc_grouped_chunk : lc_block_lanes<F::C / 16, BLOCK, F::A, F::B, F::C> {
    static constexpr int WEIGHTS = 16 * 32 / F::CHUNK_BYTES, PIECES = 1, AT_ONCE = 4;
    lc_words codes;
    uint32_t factor, zero;

    template <int INPUTS> static LC_INLINE lc_fields start(const uint8_t *row, int lane) {
        return lc_grouped_chunk::template block_of<INPUTS>(row, lane, 0, 0, lane % (F::C / 16) * 16);
    }

    LC_INLINE void load(lc_fields at, int) {
        codes = lc_stream_words(at.c);
        factor = F::A == 4 ? lc_load_field<uint32_t>(at.a) : lc_load_field<uint16_t>(at.a);
        if constexpr (F::B) zero = lc_load_field<uint8_t>(at.b);
    }

    LC_INLINE float add(int, const lc_levels *x, int lane, float sum) const {
        const int unit = lane * (WEIGHTS / 16); // of 16 inputs
        const lc_levels &own = x[unit / 8];
        const lc_level_group group = own.groups[unit % 8 / 2];
        int32_t dot;
        if constexpr (F::B) {
            dot = lc_dp2a(group.sums, (-zero & 0xff) * 0x0101u, 0);
#pragma unroll
            for (int high = 0; high < 2; high++) dot = lc_dot_nibbles(codes, high, own.sixteen(unit % 8 + high), dot);
        } else {
            dot = lc_dot16<true>([&](int j) { return codes.at[j]; }, own.sixteen(unit % 8), 0);
        }
        return fmaf(F::scale(factor) * group.scale, (float)dot, sum);
    }
};

template <int WEIGHTS, lc_scales SCALES>
struct lc_level_chunk<lc_grouped_format<lc_codes_uint4, WEIGHTS, SCALES>>
    : lc_grouped_chunk<lc_grouped_fields<lc_codes_uint4, WEIGHTS, SCALES>, WEIGHTS> {};

template <int WEIGHTS, lc_scales SCALES>
struct lc_level_chunk<lc_grouped_format<lc_codes_int8, WEIGHTS, SCALES>>
    : lc_grouped_chunk<lc_grouped_fields<lc_codes_int8, WEIGHTS, SCALES>, WEIGHTS> {};

// A step has its codes, and then the words that cover its scales and its zero points.
template <lc_codes CODES, int WEIGHTS, lc_scales SCALES> struct lc_staged<lc_grouped_format<CODES, WEIGHTS, SCALES>> {
    using F = lc_grouped_fields<CODES, WEIGHTS, SCALES>;
    static constexpr bool QUANTISED = true, TWO_SCALES = false;
    static constexpr int BIAS = CODES == lc_codes_fp8 ? LC_FP8 : CODES == lc_codes_uint4 ? 8 : 128;
    static constexpr int BLOCKS = 128 / WEIGHTS, SCALE_BYTES = lc_round_up(BLOCKS * F::A, 4);
    static constexpr int AT_SCALES = 4 * F::CHUNK_BYTES, AT_ZEROS = AT_SCALES + SCALE_BYTES;

    LC_RUNS {
        constexpr int START_B = F::Blocks::span(INPUTS, F::A), START_C = START_B + F::Blocks::span(INPUTS, F::B);
        visit(lc_bytes<0, AT_SCALES>{}, START_C + AT_SCALES * step);
        visit(lc_bytes<AT_SCALES, SCALE_BYTES>{}, BLOCKS * F::A * step / 4 * 4);
        if constexpr (F::B) visit(lc_bytes<AT_ZEROS, 4>{}, START_B + BLOCKS * step / 4 * 4);
    }

    LC_FACTORS {
        const int block = chunk / (WEIGHTS / 32);
        const float scale = F::scale(F::scale_bits(row + AT_SCALES + BLOCKS * F::A * step % 4 + block * F::A));
        if constexpr (F::B) return make_float2(scale, scale * (float)(BIAS - row[AT_ZEROS + BLOCKS * step % 4 + block]));
        else return make_float2(BIAS == LC_FP8 ? 256 * scale : scale, 0);
    }

    LC_QUAD {
        if constexpr (CODES == lc_codes_uint4) return {word(chunk), 0x0fu << 4 * half};
        else return {word(2 * chunk + half) ^ (CODES == lc_codes_int8 ? 0x80808080u : 0), 0xff};
    }
};
