// The weight formats: for each, a row of traits and a function that unpacks a panel's block.
//
// A panel's block holds one block of each of 16 rows, field by field as `ir/formats.py` lists them. A field of
// n bytes takes 16 n: each unit of it (a byte, an f16 or a 4-byte word) stands beside that unit of the other rows.
#pragma once
#include "vector.h"

typedef struct {
    int bias;      // what each level has added to it, up to 32; or LC_SIGNED, for any bytes plus LC_WIDE_BIAS
    int halves;    // whether each 16 weights have a scale and any minimum of their own, rather than each 32
    int minimums;  // if not 0, a weight is scale * level + minimums * minimum
    int row_scale; // whether the panel ends with an f32 for each row, which multiplies all of its weights
} lc_traits;

enum { LC_SIGNED = -1 };

// Four consecutive weights of each of the 16 rows.
typedef struct {
    vi levels;
    vf scale, minimum;
    vi multipliers; // see mixed_halves.h
} lc_quad;

// Float formats have blocks of two weights, and give weight k of each row.

LC_INLINE vf unpack_f32(const uint8_t *block, int k) { return vf_load((const float *)block + 16 * k); }
LC_INLINE vf unpack_f16(const uint8_t *block, int k) { return vf_load_half(block + 32 * k); }

LC_INLINE vf unpack_bf16(const uint8_t *block, int k) {
    return vf_from_bits(k ? vi_and(vi_load(block), vi_splat((int32_t)0xffff0000u)) : vi_left(vi_load(block), 16));
}

// Quantised formats give weights 4 j to 4 j + 3 of group g, a group being 32 weights.

LC_INLINE const uint8_t *field(const uint8_t *block, int offset) { return block + 16 * offset; }
LC_INLINE vf half_at(const uint8_t *block, int offset) { return vf_load_half(field(block, offset)); }
LC_INLINE vi word_at(const uint8_t *block, int offset) { return vi_load(field(block, offset)); }

// `count` bits of each byte, from bit `from`, moved to bit `to`.
LC_INLINE vi bits_of(vi word, int from, int count, int to) {
    vi moved = from > to ? vi_right(word, from - to) : from < to ? vi_left(word, to - from) : word;
    return vi_and(moved, vi_splat((((1 << count) - 1) << to) * 0x01010101));
}

// Sixteen bytes hold the first 16 weights in their low halves, and the rest in their high halves.
LC_INLINE vi nibbles(const uint8_t *block, int offset, int j) {
    return bits_of(word_at(block, offset + 4 * (j % 4)), 4 * (j / 4), 4, 0);
}

// Packing has moved the fifth bit of weight 4 j + b to bit j of byte b.
LC_INLINE vi five_bits(const uint8_t *block, int offset, int j) {
    return vi_or(nibbles(block, offset + 4, j), bits_of(word_at(block, offset), j, 1, 4));
}

// Five-bit levels are centred, so that their sums fit 16 bits. The minimum makes up for it.
LC_INLINE lc_quad centred(vi levels, vf scale, vf minimum, int sign) {
    return (lc_quad){levels, scale, vf_fma(scale, vf_splat(16.0f * sign), minimum)};
}

static const lc_traits traits_q8_0 = {LC_SIGNED};
LC_INLINE lc_quad unpack_q8_0(const uint8_t *block, int g, int j) {
    return (lc_quad){vi_wide(word_at(block, 2 + 4 * j)), half_at(block, 0)};
}

static const lc_traits traits_q4_0 = {8};
LC_INLINE lc_quad unpack_q4_0(const uint8_t *block, int g, int j) {
    return (lc_quad){nibbles(block, 2, j), half_at(block, 0)};
}

static const lc_traits traits_q4_1 = {0, .minimums = 1};
LC_INLINE lc_quad unpack_q4_1(const uint8_t *block, int g, int j) {
    return (lc_quad){nibbles(block, 4, j), half_at(block, 0), half_at(block, 2)};
}

static const lc_traits traits_q5_0 = {16};
LC_INLINE lc_quad unpack_q5_0(const uint8_t *block, int g, int j) {
    return (lc_quad){five_bits(block, 2, j), half_at(block, 0)};
}

static const lc_traits traits_q5_1 = {16, .minimums = 1};
LC_INLINE lc_quad unpack_q5_1(const uint8_t *block, int g, int j) {
    return centred(five_bits(block, 4, j), half_at(block, 0), half_at(block, 2), 1);
}

// K-quants are read as `reordering.py` has left them.

// The 6-bit scale (which = 0) or minimum (1) of a group, times its f16 factor.
LC_INLINE vf six_bit_factor(const uint8_t *block, int g, int which) {
    const int index = 8 * which + g;
    vi value = index < 15 ? vi_and(vi_right(word_at(block, 4 + index / 5 * 4), index % 5 * 6), vi_splat(63)) : vi_splat(0);
    if (index == 15)
        LC_UNROLL for (int i = 0; i < 3; i++) value = vi_or(value, vi_left(vi_right(word_at(block, 4 + 4 * i), 30), 2 * i));
    return vf_mul(vf_from_int(value), half_at(block, 2 * which));
}

static const lc_traits traits_q4_k = {0, .minimums = -1};
LC_INLINE lc_quad unpack_q4_k(const uint8_t *block, int g, int j) {
    return (lc_quad){nibbles(block, 16 + 16 * g, j), six_bit_factor(block, g, 0), six_bit_factor(block, g, 1)};
}

static const lc_traits traits_q5_k = {16, .minimums = -1};
LC_INLINE lc_quad unpack_q5_k(const uint8_t *block, int g, int j) {
    return centred(five_bits(block, 16 + 20 * g, j), six_bit_factor(block, g, 0), six_bit_factor(block, g, 1), -1);
}

static const lc_traits traits_q6_k = {32, .halves = 1};
LC_INLINE lc_quad unpack_q6_k(const uint8_t *block, int g, int j) {
    const int half = 2 * g + j / 4, words = 18 + 12 * half;
    vi levels = j % 4 < 3 ? bits_of(word_at(block, words + 4 * (j % 4)), 0, 6, 0) : vi_splat(0);
    if (j % 4 == 3)
        LC_UNROLL for (int i = 0; i < 3; i++) levels = vi_or(levels, bits_of(word_at(block, words + 4 * i), 6, 2, 2 * i));
    return (lc_quad){levels, vf_mul(vf_from_int(vi_load_signed(field(block, 2 + half))), half_at(block, 0))};
}

static const lc_traits traits_iq4_nl = {LC_SIGNED};
LC_INLINE lc_quad unpack_iq4_nl(const uint8_t *block, int g, int j) {
    static const int8_t values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return (lc_quad){vi_wide(vi_lookup(values, nibbles(block, 2, j))), half_at(block, 0)};
}

// Levels are the E2M1 values doubled, plus 16, and the scale is 2^(e - 128). e = 0, below 1e-37, counts as zero.
static const lc_traits traits_mxfp4 = {16};
LC_INLINE lc_quad unpack_mxfp4(const uint8_t *block, int g, int j) {
    static const int8_t values[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    vf scale = vf_mul(vf_from_bits(vi_left(vi_load_unsigned(block), 23)), vf_splat(0.5f));
    return (lc_quad){vi_lookup(values, nibbles(block, 1, j)), scale};
}

// The toolchain defines FORMAT, and the sizes of one row's block: BLOCK_WEIGHTS and ROW_BLOCK_BYTES.
#define PASTE(a, b) a##b
#define NAMED(a, b) PASTE(a, b)
#define TRAITS NAMED(traits_, FORMAT)
#define unpack NAMED(unpack_, FORMAT)
#define BLOCK_BYTES (LC_PANEL * ROW_BLOCK_BYTES)
