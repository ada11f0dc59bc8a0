// Stands in for <immintrin.h> on a host with AVX2: SIMDe emulates AVX-512.
#pragma once
#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What SIMDe 0.7 lacks, lane by lane, as Intel's manual defines it.
#define LANEWISE(name, result, to, argument, from, count, value)                                                       \
    static inline result name(argument a) {                                                                            \
        from in[16];                                                                                                   \
        to out[count];                                                                                                 \
        result r;                                                                                                      \
        memcpy(in, &a, sizeof in);                                                                                     \
        for (int i = 0; i < count; i++) out[i] = value;                                                                \
        memcpy(&r, out, sizeof out);                                                                                   \
        return r;                                                                                                      \
    }

LANEWISE(gap_cvtepi32_ps, simde__m512, float, simde__m512i, int32_t, 16, (float)in[i])
LANEWISE(gap_cvtps_epi32, simde__m512i, int32_t, simde__m512, float, 16, _mm_cvtss_si32(_mm_set_ss(in[i])))
LANEWISE(gap_cvtepi8_epi32, simde__m512i, int32_t, __m128i, int8_t, 16, in[i])
LANEWISE(gap_cvtepu8_epi32, simde__m512i, int32_t, __m128i, uint8_t, 16, in[i])
LANEWISE(gap_cvtph_ps, simde__m512, float, __m256i, uint16_t, 16, _cvtsh_ss(in[i]))
LANEWISE(gap_upper_half, __m256, float, simde__m512, float, 8, in[8 + i])

#undef _mm512_madd_epi16 // its alias there takes the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_extractf32x8_ps
#define _mm512_cvtepi32_ps gap_cvtepi32_ps
#define _mm512_cvtps_epi32 gap_cvtps_epi32
#define _mm512_cvtepi8_epi32 gap_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 gap_cvtepu8_epi32
#define _mm512_cvtph_ps gap_cvtph_ps
#define _mm512_extractf32x8_ps(a, half) ((half) ? gap_upper_half(a) : _mm512_castps512_ps256(a))
