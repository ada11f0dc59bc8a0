// The formats that give each group of weights a scale, and perhaps a zero point: see `Grouped` in `ir/formats.py`.
//
// The toolchain defines SCALE_f16, SCALE_bf16 or SCALE_f32, and likewise one of the CODES.
#pragma once
#include "formats.h"

#ifdef SCALE_f32
enum { SCALE_BYTES = 4 };
LC_INLINE vf scale_of(const uint8_t *block) { return vf_load((const float *)block); }
#elif defined(SCALE_f16)
enum { SCALE_BYTES = 2 };
LC_INLINE vf scale_of(const uint8_t *block) { return vf_load_half(block); }
#else
enum { SCALE_BYTES = 2 };
LC_INLINE vf scale_of(const uint8_t *block) { // packing has put the low bytes first, and then the high ones
    return vf_from_bits(vi_or(vi_left(vi_load_unsigned(block), 16), vi_left(vi_load_unsigned(field(block, 1)), 24)));
}
#endif

LC_INLINE vf bytes_at(const uint8_t *block, int offset) { return vf_from_int(vi_load_unsigned(field(block, offset))); }

#if defined(CODES_uint4)
static const lc_traits traits_grouped = {0, .minimums = -1};
LC_INLINE lc_quad unpack_grouped(const uint8_t *block, int g, int j) {
    const vf scale = scale_of(block);
    return (lc_quad){nibbles(block, SCALE_BYTES + 1 + 16 * g, j), scale, vf_mul(scale, bytes_at(block, SCALE_BYTES))};
}

#elif defined(CODES_int8)
static const lc_traits traits_grouped = {LC_SIGNED};
LC_INLINE lc_quad unpack_grouped(const uint8_t *block, int g, int j) {
    return (lc_quad){vi_wide(word_at(block, SCALE_BYTES + 32 * g + 4 * j)), scale_of(block)};
}

// The other two do not fit the dot products of bytes, and give weight k of each row, as the float formats do.
#elif defined(CODES_uint8)
LC_INLINE vf unpack_grouped(const uint8_t *block, int k) {
    const vf zeros = vf_mul(bytes_at(block, SCALE_BYTES), vf_splat(-1));
    return vf_mul(vf_add(bytes_at(block, SCALE_BYTES + 1 + k), zeros), scale_of(block));
}

#else
LC_INLINE vf unpack_grouped(const uint8_t *block, int k) {
    return vf_mul(vf_load_fp8(field(block, SCALE_BYTES + k)), vf_mul(scale_of(block), vf_splat(256)));
}
#endif
