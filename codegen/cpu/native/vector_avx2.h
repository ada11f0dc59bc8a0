// The vector layer on AVX2, with FMA and F16C: two registers make a vector.
#pragma once
#include <immintrin.h>

// Tuned on Zen 3. It reads four streams a fifth faster than one, and software prefetching slows it. Ice Lake needs that.
#ifdef LC_INTEL
enum { LC_STREAMS = 4, LC_LEVEL_STREAMS = 4, LC_STREAM_AHEAD = 1024 };
#else
enum { LC_STREAMS = 4, LC_LEVEL_STREAMS = 4, LC_STREAM_AHEAD = 0 };
#endif
enum { LC_REGISTERS = 8, LC_FLOAT_ROWS = 6, LC_FLOAT_PANELS = 1, LC_LEVEL_ROWS = 4, LC_LEVEL_PANELS = 1 };
enum { LC_STREAMED_ROWS = 2, LC_WIDE_BIAS = 128 };
enum { LC_BATCH_BYTES = 192 << 10, LC_BATCH_ROWS = 192, LC_BATCH_STEP = 12 };
#define LC_SHORT_SUMS

typedef struct {
    __m256 a, b;
} vf;

typedef struct {
    __m256i a, b;
} vi;

#define LC_BINARY(type, name, op)                                                                                      \
    LC_INLINE type name(type x, type y) { return (type){op(x.a, y.a), op(x.b, y.b)}; }

LC_BINARY(vf, vf_add, _mm256_add_ps)
LC_BINARY(vf, vf_mul, _mm256_mul_ps)
LC_BINARY(vf, vf_max, _mm256_max_ps)
LC_BINARY(vi, vi_and, _mm256_and_si256)
LC_BINARY(vi, vi_or, _mm256_or_si256)
LC_BINARY(vi, vi_xor, _mm256_xor_si256)
LC_BINARY(vi, vi_add, _mm256_add_epi32)

LC_INLINE __m128i lc_load_16(const void *p) { return _mm_loadu_si128((const __m128i *)p); }
LC_INLINE __m128i lc_load_8(const void *p) { return _mm_loadl_epi64((const __m128i *)p); }

LC_INLINE vf vf_splat(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
LC_INLINE vf vf_load(const float *p) { return (vf){_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
LC_INLINE void vf_store(float *p, vf x) { _mm256_storeu_ps(p, x.a), _mm256_storeu_ps(p + 8, x.b); }
LC_INLINE vf vf_fma(vf x, vf y, vf z) { return (vf){_mm256_fmadd_ps(x.a, y.a, z.a), _mm256_fmadd_ps(x.b, y.b, z.b)}; }
LC_INLINE vf vf_from_int(vi x) { return (vf){_mm256_cvtepi32_ps(x.a), _mm256_cvtepi32_ps(x.b)}; }
LC_INLINE vf vf_from_bits(vi x) { return (vf){_mm256_castsi256_ps(x.a), _mm256_castsi256_ps(x.b)}; }

LC_INLINE vf vf_load_half(const void *p) {
    return (vf){_mm256_cvtph_ps(lc_load_16(p)), _mm256_cvtph_ps(lc_load_16((const char *)p + 16))};
}

LC_INLINE vf vf_load_fp8(const uint8_t *p) {
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(lc_load_16(p)), 7);
    __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), wide);
    return (vf){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

LC_INLINE vf vf_abs(vf x) {
    __m256 sign = _mm256_set1_ps(-0.0f);
    return (vf){_mm256_andnot_ps(sign, x.a), _mm256_andnot_ps(sign, x.b)};
}

LC_INLINE __m256 vf_low(vf x) { return x.a; }
LC_INLINE __m256 vf_high(vf x) { return x.b; }
LC_INLINE vi vi_from_eights(__m256i low, __m256i high) { return (vi){low, high}; }

LC_INLINE lc_sums vf_store_levels(int8_t *p, vf x) {
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(x.a), _mm256_cvtps_epi32(x.b));
    __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((__m128i *)p, _mm_shuffle_epi32(bytes, 0xd8));
    __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), bytes);
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0x4e));
    int32_t both = _mm_cvtsi128_si32(_mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xb1)));
    return (lc_sums){(int16_t)both, (int16_t)(both >> 16)};
}

LC_INLINE vi vi_splat(int32_t x) { return (vi){_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
LC_INLINE vi vi_left(vi x, int bits) { return (vi){_mm256_slli_epi32(x.a, bits), _mm256_slli_epi32(x.b, bits)}; }
LC_INLINE vi vi_right(vi x, int bits) { return (vi){_mm256_srli_epi32(x.a, bits), _mm256_srli_epi32(x.b, bits)}; }

LC_INLINE vi vi_load(const void *p) {
    return (vi){_mm256_loadu_si256((const __m256i *)p), _mm256_loadu_si256((const __m256i *)p + 1)};
}

LC_INLINE void vi_store(void *p, vi x) {
    _mm256_storeu_si256((__m256i *)p, x.a), _mm256_storeu_si256((__m256i *)p + 1, x.b);
}

LC_INLINE vi vi_load_unsigned(const uint8_t *p) {
    return (vi){_mm256_cvtepu8_epi32(lc_load_8(p)), _mm256_cvtepu8_epi32(lc_load_8(p + 8))};
}

LC_INLINE vi vi_load_signed(const uint8_t *p) {
    return (vi){_mm256_cvtepi8_epi32(lc_load_8(p)), _mm256_cvtepi8_epi32(lc_load_8(p + 8))};
}

LC_INLINE vi vi_lookup(const int8_t *table, vi x) {
    __m256i entries = _mm256_broadcastsi128_si256(lc_load_16(table));
    return (vi){_mm256_shuffle_epi8(entries, x.a), _mm256_shuffle_epi8(entries, x.b)};
}

LC_INLINE vi vi_zip(vi low, vi high, int half) {
    if (half) return (vi){_mm256_unpackhi_epi8(low.a, high.a), _mm256_unpackhi_epi8(low.b, high.b)};
    return (vi){_mm256_unpacklo_epi8(low.a, high.a), _mm256_unpacklo_epi8(low.b, high.b)};
}

// The float form of this broadcast needs no vector unit.
LC_INLINE __m256i lc_four_bytes(const int8_t *x) { return _mm256_castps_si256(_mm256_broadcast_ss((const float *)x)); }

// Makes a sum exist here. Otherwise gcc does all of a group's multiplications first, and spills the products.
LC_INLINE vi lc_pinned(vi sums) {
    __asm__ volatile("" : "+x"(sums.a), "+x"(sums.b));
    return sums;
}

LC_INLINE vi vi_dot(vi sums, vi w, const int8_t *x) {
    __m256i inputs = lc_four_bytes(x);
    return lc_pinned((vi){_mm256_add_epi16(sums.a, _mm256_maddubs_epi16(w.a, inputs)),
                          _mm256_add_epi16(sums.b, _mm256_maddubs_epi16(w.b, inputs))});
}

LC_BINARY(vi, vi_total_times, _mm256_madd_epi16)
LC_BINARY(vi, vi_add_halves, _mm256_add_epi16)

LC_INLINE vi vi_join_halves(vi low, vi high) {
    return (vi){_mm256_blend_epi16(low.a, high.a, 0xaa), _mm256_blend_epi16(low.b, high.b, 0xaa)};
}

LC_INLINE vi vi_total(vi sums) { return vi_total_times(sums, vi_splat(0x10001)); }
LC_INLINE int32_t lc_bias(lc_sums sums, int bias) { return lc_join_halves(-bias * sums.low, -bias * sums.high); }
LC_INLINE vi vi_dot_wide(vi sums, vi w, const int8_t *x) { return vi_dot(sums, w, x); }

LC_INLINE vi vi_wide(vi w) {
    return (vi){_mm256_xor_si256(w.a, _mm256_set1_epi8(-128)), _mm256_xor_si256(w.b, _mm256_set1_epi8(-128))};
}

// The first register has lanes 0 to 3 and 8 to 11.
LC_INLINE vi vi_load_pairs(const int8_t *first, const int8_t *second) {
    __m256i x = _mm256_cvtepi8_epi16(lc_load_16(first)), y = _mm256_cvtepi8_epi16(lc_load_16(second));
    return (vi){_mm256_unpacklo_epi16(x, y), _mm256_unpackhi_epi16(x, y)};
}

LC_INLINE vi vi_dot_pairs(vi sums, vi pairs, const int16_t *x) {
    __m256i inputs = vi_splat(lc_word((const int8_t *)x)).a;
    return lc_pinned(vi_add(sums, (vi){_mm256_madd_epi16(pairs.a, inputs), _mm256_madd_epi16(pairs.b, inputs)}));
}

LC_INLINE vf vf_from_pair_sums(vi x) {
    return vf_from_int((vi){_mm256_permute2x128_si256(x.a, x.b, 0x20), _mm256_permute2x128_si256(x.a, x.b, 0x31)});
}
