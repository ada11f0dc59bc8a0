// The vector layer. Kernels are written once over it, and each instruction set defines it in a file of its own.
//
// `vf` is 16 f32 lanes and `vi` is 16 lanes of 32 bits, whatever the hardware's width. Loads need no alignment.
//
//   vf_splat(x) vf_load(p) vf_store(p, a) vf_load_half(p)   the last widens 16 f16 values
//   vf_load_fp8(p)                      widens 16 E4M3 values, over 256: their bits as f16
//   vf_add vf_mul vf_fma(a, b, c) vf_abs
//   vf_max(a, b)                        either operand, where one is NaN
//   vf_max_across(a) vf_sum_across(a)   in one fixed order
//   vf_from_int(a) vf_from_bits(a)
//   vf_store_levels(p, a)               rounds to 16 signed bytes, which must fit; gives `lc_sums` of them
//   vi_splat(x) vi_load(p) vi_store(p, a) vi_load_unsigned(p) vi_load_signed(p)   the last two widen 16 bytes
//   vi_and vi_or vi_xor vi_add vi_left(a, bits) vi_right(a, bits)                  shifts are logical
//   vi_lookup(table, a)                 replaces each byte, 0..15, by one of 16
//   vi_zip(low, high, half)             of each 16 bytes, joins the first or last 8 of both into 16-bit values; not in plain C
//   vi_gather(table, p)                 the words of a table that 16 indices name
//
// A dot product adds to each lane its four bytes of `w` times the four signed bytes at `x`.
//
//   vi_dot(sums, w, x)     for weights in 0..63. `sums` starts as vi_splat(lc_bias(...)) and ends through
//   vi_total(sums)         vi_total. Between, it may be two 16-bit halves that wrap, each with two of the four
//                          products, so each half's total must fit 16 bits once the bias is taken off.
//   lc_bias(sums, bias)    the start that takes `bias` off every weight, given the inputs' `lc_sums`
//   vi_dot_wide(sums, w, x)   for any signed weights, to which vi_wide has added LC_WIDE_BIAS. `sums` has 32 bits,
//                             unless the layer defines LC_SHORT_SUMS: then see short_levels.h, and end through
//                             vi_total_times(sums, factors), which weighs each half by 16 bits of `factors`.
//   vi_dot_once(sums, w, x)   if the layer defines it: both of those, for inputs that no other dot product shares
//   vi_add_halves(a, b) vi_join_halves(low, high)   only with LC_SHORT_SUMS; the second takes that half of each
//
// Another adds to each lane its two signed bytes times the two 16-bit integers at `x`. Its lanes may lie in any order.
//
//   vi_load_pairs(first, second)    lane i has first[i] and second[i]
//   vi_dot_pairs(sums, pairs, x)    `sums` starts as vi_splat(0), and ends through vf_from_pair_sums(sums)
//
// Each layer also has sizes that suit its CPUs. None of them changes a result's bits.
//
//   LC_REGISTERS                          how many vectors the registers hold
//   LC_FLOAT_ROWS x LC_FLOAT_PANELS       the tile of a matmul with float weights,
//   LC_LEVEL_ROWS x LC_LEVEL_PANELS       and with quantised ones
//   LC_STREAMED_ROWS                      up to this many rows use the weights as they come from memory,
//   LC_STREAMS, LC_LEVEL_STREAMS          from this many places at once, for float and for quantised weights;
//   LC_STREAM_AHEAD                       each is fetched this many bytes ahead
//   LC_BATCH_BYTES                        of a matmul's inputs, which should stay in the second cache
//   LC_BATCH_ROWS, LC_BATCH_STEP          the most rows in such a batch, and the multiple that it is cut at
#pragma once
#include "scalars.h"

// Of some signed bytes: the sum of the first two of every four, and the sum of the last two.
typedef struct {
    int16_t low, high;
} lc_sums;

LC_INLINE int32_t lc_join_halves(int low, int high) { return (int32_t)((uint32_t)high << 16 | (uint16_t)low); }

LC_INLINE int32_t lc_word(const int8_t *four_bytes) {
    int32_t word;
    memcpy(&word, four_bytes, 4);
    return word;
}

#if defined(LC_AVX512)
#include "vector_avx512.h"
#elif defined(LC_AVX2)
#include "vector_avx2.h"
#elif defined(LC_NEON)
#include "vector_neon.h"
#else
#include "vector_plain.h"
#endif

#if defined(LC_AVX512) || defined(LC_AVX2)
// Written out, since compilers choose their own orders for _mm512_reduce_add_ps.
#define LC_ACROSS(name, op)                                                                                            \
    LC_INLINE float name(vf x) {                                                                                       \
        __m256 eight = _mm256_##op##_ps(vf_low(x), vf_high(x));                                                        \
        __m128 four = _mm_##op##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));                   \
        __m128 two = _mm_##op##_ps(four, _mm_movehl_ps(four, four));                                                   \
        return _mm_cvtss_f32(_mm_##op##_ss(two, _mm_movehdup_ps(two)));                                                \
    }

LC_ACROSS(vf_max_across, max)
LC_ACROSS(vf_sum_across, add)

// On Zen 3, plain loads take little over half the time of the gather instruction.
LC_INLINE __m256i lc_gather(const uint32_t *table, const uint32_t *indices) {
    __m256 v[4];
    LC_UNROLL for (int i = 0; i < 4; i++) {
        uint64_t two;
        memcpy(&two, indices + 2 * i, 8);
        v[i] = _mm256_blend_ps(_mm256_broadcast_ss((const float *)table + (uint32_t)two),
                               _mm256_broadcast_ss((const float *)table + (two >> 32)), 0xaa);
    }
    return (__m256i)_mm256_blend_ps(_mm256_blend_ps(v[0], v[1], 0xcc), _mm256_blend_ps(v[2], v[3], 0xcc), 0xf0);
}

LC_INLINE vi vi_gather(const uint32_t *table, const uint32_t *p) {
    return vi_from_eights(lc_gather(table, p), lc_gather(table, p + 8));
}
#endif

LC_INLINE const uint8_t *lc_stream_start(const uint8_t *reading) { return reading + LC_STREAM_AHEAD; }

// Fetches the start of several streams, which fetching ahead would leave out.
LC_INLINE void lc_start_streams(const uint8_t *first, int64_t gap, int32_t streams) {
    for (int line = 0; line < LC_STREAM_AHEAD; line += 64)
        for (int32_t s = 0; s < streams; s++) __builtin_prefetch(first + s * gap + line);
}

// Fetches lines until a stream is far enough ahead of its reading, and gives the next one. Groups are not whole lines,
// and a line fetched twice, or several in a burst, costs bandwidth.
LC_INLINE const uint8_t *lc_stream_on(const uint8_t *fetched, const uint8_t *reading) {
    for (; LC_STREAM_AHEAD && fetched < reading + LC_STREAM_AHEAD; fetched += 64) __builtin_prefetch(fetched);
    return fetched;
}
