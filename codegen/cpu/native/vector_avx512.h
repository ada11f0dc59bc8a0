// The vector layer on AVX-512 F, BW, VL and DQ. LC_VNNI adds its dot products of bytes.
#pragma once
#include <immintrin.h>

// Tuned on Zen 4, Zen 5 and Ice Lake. Zen 5 reads one stream about 1.5 times as fast as it reads four, and Ice Lake
// reads eight about 1.3 times as fast as one. Quantised panels are dealt out unevenly, so nine at most are about eight.
#ifdef LC_INTEL
enum { LC_STREAMS = 8, LC_LEVEL_STREAMS = 9, LC_STREAM_AHEAD = 1024 };
#else
enum { LC_STREAMS = 1, LC_LEVEL_STREAMS = 1, LC_STREAM_AHEAD = 8192 };
#endif
enum { LC_REGISTERS = 32, LC_FLOAT_ROWS = 8, LC_FLOAT_PANELS = 2, LC_LEVEL_ROWS = 6, LC_LEVEL_PANELS = 2 };
enum { LC_STREAMED_ROWS = 6, LC_WIDE_BIAS = 128 };
enum { LC_BATCH_BYTES = 576 << 10, LC_BATCH_ROWS = 264, LC_BATCH_STEP = 8 };

typedef __m512 vf;
typedef __m512i vi;

LC_INLINE __m128i lc_load_16(const void *p) { return _mm_loadu_si128((const __m128i *)p); }

LC_INLINE vf vf_splat(float x) { return _mm512_set1_ps(x); }
LC_INLINE vf vf_load(const float *p) { return _mm512_loadu_ps(p); }
LC_INLINE void vf_store(float *p, vf x) { _mm512_storeu_ps(p, x); }
LC_INLINE vf vf_load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p)); }
LC_INLINE vf vf_add(vf x, vf y) { return _mm512_add_ps(x, y); }
LC_INLINE vf vf_mul(vf x, vf y) { return _mm512_mul_ps(x, y); }
LC_INLINE vf vf_max(vf x, vf y) { return _mm512_max_ps(x, y); }
LC_INLINE vf vf_fma(vf x, vf y, vf z) { return _mm512_fmadd_ps(x, y, z); }
LC_INLINE vf vf_abs(vf x) { return _mm512_abs_ps(x); }
LC_INLINE vf vf_from_int(vi x) { return _mm512_cvtepi32_ps(x); }
LC_INLINE vf vf_from_bits(vi x) { return _mm512_castsi512_ps(x); }

LC_INLINE vf vf_load_fp8(const uint8_t *p) {
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(lc_load_16(p)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), wide));
}

LC_INLINE __m256 vf_low(vf x) { return _mm512_castps512_ps256(x); }
LC_INLINE __m256 vf_high(vf x) { return _mm512_extractf32x8_ps(x, 1); }
LC_INLINE vi vi_from_eights(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

LC_INLINE lc_sums vf_store_levels(int8_t *p, vf x) {
    __m128i bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x));
    _mm_storeu_si128((__m128i *)p, bytes);
    __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), bytes);
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0x4e));
    int32_t both = _mm_cvtsi128_si32(_mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xb1)));
    return (lc_sums){(int16_t)both, (int16_t)(both >> 16)};
}

LC_INLINE vi vi_splat(int32_t x) { return _mm512_set1_epi32(x); }
LC_INLINE vi vi_load(const void *p) { return _mm512_loadu_si512(p); }
LC_INLINE void vi_store(void *p, vi x) { _mm512_storeu_si512(p, x); }
LC_INLINE vi vi_load_unsigned(const uint8_t *p) { return _mm512_cvtepu8_epi32(lc_load_16(p)); }
LC_INLINE vi vi_load_signed(const uint8_t *p) { return _mm512_cvtepi8_epi32(lc_load_16(p)); }
LC_INLINE vi vi_and(vi x, vi y) { return _mm512_and_si512(x, y); }
LC_INLINE vi vi_or(vi x, vi y) { return _mm512_or_si512(x, y); }
LC_INLINE vi vi_xor(vi x, vi y) { return _mm512_xor_si512(x, y); }
LC_INLINE vi vi_add(vi x, vi y) { return _mm512_add_epi32(x, y); }
LC_INLINE vi vi_left(vi x, int bits) { return _mm512_slli_epi32(x, bits); }
LC_INLINE vi vi_right(vi x, int bits) { return _mm512_srli_epi32(x, bits); }

LC_INLINE vi vi_lookup(const int8_t *table, vi x) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(lc_load_16(table)), x);
}

LC_INLINE vi vi_zip(vi low, vi high, int half) {
    return half ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high);
}

#ifdef LC_BF16

// Rounds 32 values to bf16, two in each lane.
LC_INLINE vf vf_load_pairs(const float *p) { return (vf)_mm512_cvtne2ps_pbh(vf_load(p + 16), vf_load(p)); }
LC_INLINE vf vf_dot_pairs(vf x, vf y, vf z) { return _mm512_dpbf16_ps(z, (__m512bh)x, (__m512bh)y); }

#endif

#ifdef LC_VNNI

LC_INLINE vi vi_dot(vi sums, vi w, const int8_t *x) { return _mm512_dpbusd_epi32(sums, w, vi_splat(lc_word(x))); }
LC_INLINE vi vi_total(vi sums) { return sums; }

#ifdef __AVX512VNNI__ // not under emulation
// gcc would broadcast with an instruction of its own.
LC_INLINE vi lc_dot_from_memory(vi sums, vi w, const int8_t *x) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(w), "m"(*(const int8_t(*)[4])x));
    return sums;
}
#define vi_dot_once lc_dot_from_memory
#endif

LC_INLINE int32_t lc_bias(lc_sums sums, int bias) { return -bias * (sums.low + sums.high); }

#else
#define LC_SHORT_SUMS

// Makes a sum exist here. Otherwise gcc does all of a group's multiplications first, and spills the products.
LC_INLINE vi lc_pinned(vi sums) {
#ifdef __AVX512F__ // not under emulation
    __asm__ volatile("" : "+v"(sums));
#endif
    return sums;
}

LC_INLINE vi vi_dot(vi sums, vi w, const int8_t *x) {
    return lc_pinned(_mm512_add_epi16(sums, _mm512_maddubs_epi16(w, vi_splat(lc_word(x)))));
}

LC_INLINE vi vi_total_times(vi sums, vi factors) { return _mm512_madd_epi16(sums, factors); }
LC_INLINE vi vi_add_halves(vi x, vi y) { return _mm512_add_epi16(x, y); }
LC_INLINE vi vi_join_halves(vi low, vi high) { return _mm512_mask_blend_epi16(0xaaaaaaaa, low, high); }
LC_INLINE vi vi_total(vi sums) { return vi_total_times(sums, vi_splat(0x10001)); }
LC_INLINE int32_t lc_bias(lc_sums sums, int bias) { return lc_join_halves(-bias * sums.low, -bias * sums.high); }

#endif

LC_INLINE vi vi_wide(vi w) { return _mm512_xor_si512(w, _mm512_set1_epi8(-128)); }
LC_INLINE vi vi_dot_wide(vi sums, vi w, const int8_t *x) { return vi_dot(sums, w, x); }

LC_INLINE vi vi_load_pairs(const int8_t *first, const int8_t *second) {
    vi high = vi_left(vi_load_signed((const uint8_t *)second), 16);
    return _mm512_mask_blend_epi16(0xaaaaaaaa, vi_load_signed((const uint8_t *)first), high);
}

// VNNI's one instruction would make each sum wait four cycles for the last.
LC_INLINE vi vi_dot_pairs(vi sums, vi pairs, const int16_t *x) {
    return vi_add(sums, _mm512_madd_epi16(pairs, vi_splat(lc_word((const int8_t *)x))));
}

LC_INLINE vf vf_from_pair_sums(vi sums) { return vf_from_int(sums); }
