// Inputs for 8-bit weights on x86 without VNNI, where bytes are multiplied in pairs into 16-bit sums.
//
// Widening each pair at once would double the multiplications. Instead, eight products share a 16-bit sum: those of
// the first two inputs of every four among 16, or of the last two. Each such eight has a step of its own, a whole
// multiple of the group's scale, so large that no weights can overflow the sum. The multiple is applied for free when
// the sums are widened. On real activations, this rounds about as finely as one step for 32 inputs does.
#pragma once
#include "levels.h"

// Rounding may add a half to each level. A pair, times weights of up to 255, must not saturate; eight, times weights
// of up to 128 in size once their bias is off, must not wrap.
#define LC_MOST_PAIR 127.0f
#define LC_MOST_EIGHT 251.0f
#define LC_MOST_FACTOR 256.0f

LC_INLINE __m256 lc_size(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }
LC_INLINE __m256 lc_neighbours(__m256 x) { return _mm256_permute_ps(x, 0xb1); }
LC_INLINE __m256 lc_peaks(__m256 x) { return _mm256_max_ps(lc_size(x), lc_size(_mm256_add_ps(x, lc_neighbours(x)))); }

// Reduces each eight of two sixteens. The lanes of the result hold their eights in the order 0 0 1 1 2 2 3 3.
#define LC_REDUCE_EIGHTS(name, op, term)                                                                               \
    LC_INLINE __m256 name(const __m256 *x) {                                                                           \
        __m256 first = op(term(x[0]), term(x[1])), second = op(term(x[2]), term(x[3]));                                \
        __m256 both = op(_mm256_permute2f128_ps(first, second, 0x20), _mm256_permute2f128_ps(first, second, 0x31));    \
        return op(both, lc_neighbours(both));                                                                          \
    }

LC_REDUCE_EIGHTS(lc_eight_totals, _mm256_add_ps, lc_size)
LC_REDUCE_EIGHTS(lc_eight_peaks, _mm256_max_ps, lc_peaks)

LC_INLINE void lc_store_ends(int32_t *out, __m256i words) {
    out[0] = _mm256_extract_epi32(words, 0), out[1] = _mm256_extract_epi32(words, 4);
}

LC_INLINE void lc_quantise_short(const float *values, lc_group *out) {
    __m256 x[4];
    LC_UNROLL for (int i = 0; i < 4; i++) x[i] = _mm256_loadu_ps(values + 8 * i);
    __m256 totals = lc_eight_totals(x), scaled = _mm256_mul_ps(totals, _mm256_set1_ps(LC_MOST_PAIR / LC_MOST_EIGHT));
    __m256 bounds = _mm256_max_ps(lc_eight_peaks(x), scaled); // the value that may have the highest level
    __m128 most = _mm_max_ps(_mm256_castps256_ps128(bounds), _mm256_extractf128_ps(bounds, 1));
    float largest = _mm_cvtss_f32(_mm_max_ss(most, _mm_movehl_ps(most, most)));
    __m256 inverse = _mm256_set1_ps(largest > 0x1p-110f ? LC_MOST_FACTOR / largest : 0.0f);
    __m256 factors = _mm256_max_ps(_mm256_ceil_ps(_mm256_mul_ps(bounds, inverse)), _mm256_set1_ps(1));
    inverse = _mm256_div_ps(_mm256_mul_ps(inverse, _mm256_set1_ps(LC_MOST_PAIR)), factors);

    __m256 own[2] = {_mm256_permute2f128_ps(inverse, inverse, 0), _mm256_permute2f128_ps(inverse, inverse, 0x11)};
    __m256i words[4];
    LC_UNROLL for (int i = 0; i < 4; i++) words[i] = _mm256_cvtps_epi32(_mm256_mul_ps(x[i], own[i / 2]));
    __m256i levels = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    levels = _mm256_permutevar8x32_epi32(levels, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)out->levels, levels);

    __m256i biases = _mm256_maddubs_epi16(_mm256_set1_epi8(-128), levels);
    biases = _mm256_add_epi16(biases, _mm256_shuffle_epi32(biases, 0x4e));
    biases = _mm256_add_epi16(biases, _mm256_shuffle_epi32(biases, 0xb1));
    lc_store_ends(out->starts, _mm256_sub_epi16(_mm256_setzero_si256(), biases));
    __m256i whole = _mm256_shuffle_epi32(_mm256_cvtps_epi32(factors), 0x08);
    lc_store_ends(out->factors, _mm256_packs_epi32(whole, whole));
    // The maximum may have dropped a NaN, which must reach the result.
    int finite = _mm256_movemask_ps(_mm256_cmp_ps(totals, _mm256_set1_ps(INFINITY), _CMP_LT_OQ)) == 0xff;
    out->scale = finite ? largest * (1 / (LC_MOST_FACTOR * LC_MOST_PAIR)) : NAN;
}
