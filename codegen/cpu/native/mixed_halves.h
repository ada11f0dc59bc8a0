// The part of octets.h for small levels with a whole-number scale for each 16, where a dot product is two 16-bit sums.
//
// A mixed quad has two weights of a group's first half, and then those two of its second. So each half has one of the
// sums, and their scales are applied for free when the sums are widened.
#pragma once

#define MIXED 1

// Puts a group's inputs in the order of the mixed quads.
LC_INLINE const float *in_order(const float *x, float *out) {
    LC_UNROLL for (int j = 0; j < 8; j++) {
        const int pair = j / 4 * 4 + j % 2 * 2 + j / 2 % 2;
        LC_UNROLL for (int half = 0; half < 2; half++) memcpy(out + 4 * j + 2 * half, x + 16 * half + 2 * pair, 8);
    }
    return out;
}

LC_INLINE vi mixed(vi first, vi second, int high) {
    return high ? vi_join_halves(vi_right(first, 16), second) : vi_join_halves(first, vi_left(second, 16));
}

LC_INLINE vi ready_octet(const uint8_t *block, int g, int i) {
    if (WORDS == 2) return shifted(mixed(group_word(block, g, 0), group_word(block, g, 1), i % 2), i / 2 * -2);
    return mixed(octet(block, g, i / 2), octet(block, g, 2 + i / 2), i % 2);
}

LC_INLINE lc_quad ready(const uint8_t *block, int g, int j) {
    const vi bits = vi_or(side(block, g, 0, SCALE_BITS, 0), side(block, g, SCALE_BITS, SCALE_BITS, 16));
    const vi multipliers = START ? vi_add_halves(bits, vi_splat(lc_join_halves(START, START))) : bits;
    const vi levels = levels_of(ready_octet(block, g, j / 2), j % 2);
    return (lc_quad){levels, half_at(block, 0), minimum_of(block, g, j / 4), multipliers};
}
