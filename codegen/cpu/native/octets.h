// Unpacks the formats that `codegen/octets.py` lays out. The toolchain defines their traits, LEVELS and GRID.
#pragma once
#include "formats.h"

enum { SIDE_BYTES = BLOCK_WEIGHTS / 32 * SIDE_BITS / 8, SIDE_IN_SIGNS = SIGN_BITS == 7 ? 4 : 0 };
enum { MINIMUMS_AT = SCALES * SCALE_BITS, HIGH_AT = MINIMUMS_AT + MINIMUMS * SCALE_BITS, HIGH_BITS = INDEX_BITS - 8 };

// Sixteen products of an input and a level of up to 16 fit 16 bits.
enum { LEVEL_BIAS = !LISTED ? OFFSET : LARGEST_LEVEL <= 16 ? LARGEST_LEVEL : LC_SIGNED };
static const lc_traits traits_octets = {LEVEL_BIAS, SCALES == 2, MINIMUMS ? -1 : 0, ROW_SCALE};

LC_INLINE vi shifted(vi x, int left) { return left > 0 ? vi_left(x, left) : left < 0 ? vi_right(x, -left) : x; }
LC_INLINE vi masked(vi x, uint32_t mask) { return vi_and(x, vi_splat((int32_t)mask)); }

LC_INLINE vi group_word(const uint8_t *block, int g, int i) {
    return word_at(block, FACTOR_BYTES + SIDE_BYTES + 4 * (WORDS * g + i));
}

// The side bits may end with two bytes that fill no word.
LC_INLINE vi side_word(const uint8_t *block, int i) {
    const int at = FACTOR_BYTES + 4 * i;
    if (i < SIDE_BYTES / 4) return word_at(block, at);
    return vi_or(vi_load_unsigned(field(block, at)), vi_left(vi_load_unsigned(field(block, at + 1)), 8));
}

// `count` of a group's side bits, from bit `from`, moved to bit `to`.
LC_INLINE vi side(const uint8_t *block, int g, int from, int count, int to) {
    if (from < SIDE_IN_SIGNS) return vi_right(group_word(block, g, WORDS - 1), 28); // a whole scale
    const int bit = g * SIDE_BITS + from - SIDE_IN_SIGNS;
    vi bits = shifted(side_word(block, bit / 32), to - bit % 32);
    if (bit % 32 + count > 32) bits = vi_or(bits, vi_left(side_word(block, bit / 32 + 1), to + 32 - bit % 32));
    return masked(bits, ((1u << count) - 1) << to);
}

// `part` is 0, or 1 for the second half where that has its own.
LC_INLINE vf scale_of(const uint8_t *block, int g, int part) {
    if (!SCALES) return half_at(block, 0);
    if (FLOAT_SCALES) return vf_mul(vf_from_bits(side(block, g, part * SCALE_BITS, SCALE_BITS, 20)), vf_splat(STEP));
    vf scale = vf_from_int(side(block, g, part * SCALE_BITS, SCALE_BITS, 0));
    if (START) scale = vf_add(scale, vf_splat(START / STEP));
    return vf_mul(scale, STEP == 1 ? half_at(block, 0) : vf_mul(half_at(block, 0), vf_splat(STEP)));
}

LC_INLINE vf minimum_of(const uint8_t *block, int g, int part) {
    if (!MINIMUMS) return vf_splat(0);
    return vf_mul(vf_from_int(side(block, g, MINIMUMS_AT + part * SCALE_BITS, SCALE_BITS, 0)), half_at(block, 2));
}

// Of an octet's first four weights, or its last.
LC_INLINE vi levels_of(vi octet, int last) {
    typedef uint8_t bytes __attribute__((vector_size(16)));
    const bytes table = (bytes){LEVELS} + (uint8_t)(LEVEL_BIAS == LC_SIGNED ? LC_WIDE_BIAS : LEVEL_BIAS);
    const vi codes = bits_of(octet, 4 * last, INDICES ? 4 : WORDS, 0);
    return LISTED ? vi_lookup((const int8_t *)&table, codes) : codes;
}

#if INDICES
#include "grids.h"
#else

// Codes of under four bits come with other bits above them.
LC_INLINE vi octet(const uint8_t *block, int g, int i) {
    if (WORDS != 3) return shifted(group_word(block, g, i * WORDS / 4), -(i * WORDS % 4));
    if (i < 3) return group_word(block, g, i);
    vi tops = vi_splat(0);
    LC_UNROLL for (int k = 0; k < 3; k++) tops = vi_right(vi_or(tops, masked(group_word(block, g, k), 0x88888888)), 1);
    return tops;
}

LC_INLINE lc_quad unpack_octets(const uint8_t *block, int g, int j) {
    const int part = SCALES == 2 ? j / 4 : 0;
    return (lc_quad){levels_of(octet(block, g, j / 2), j % 2), scale_of(block, g, part), minimum_of(block, g, part)};
}

#endif

#if defined(LC_SHORT_SUMS) && SCALES == 2 && !LISTED
#include "mixed_halves.h"
#else
#define ready_octet octet
#endif

#define PAIRED 1
LC_INLINE void ready_pair(const uint8_t *block, int g, int j, vi *even, vi *odd) {
    const vi both = ready_octet(block, g, j / 2);
    *even = levels_of(both, 0), *odd = levels_of(both, 1);
}
