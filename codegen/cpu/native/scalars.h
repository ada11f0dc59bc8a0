// Scalar functions for generated code. They are branch-free and use only exactly rounded operations, so a loop
// gives the same bits whether or not the compiler vectorises it. Only sin, cos, pow and fmod come from libm.
#pragma once
#include <math.h>
#include <string.h>

#include "kernel.h"

#include "arithmetic.h"

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define lc_fma __builtin_fmaf
#else
LC_INLINE float lc_fma(float a, float b, float c) { return a * b + c; }
#endif

LC_INLINE float lc_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

LC_INLINE uint32_t lc_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

LC_INLINE float lc_from_half(uint16_t half) {
    uint32_t size = half & 0x7fffu, sign = (uint32_t)(half & 0x8000u) << 16;
    uint32_t normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    return lc_float(sign | (size < 0x400u ? lc_bits((float)(int32_t)size * 0x1p-24f) : normal));
}

LC_INLINE uint16_t lc_to_half(float x) {
    uint32_t size = lc_bits(x) & 0x7fffffffu, sign = lc_bits(x) >> 16 & 0x8000u;
    uint32_t normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    uint32_t tiny = lc_bits(lc_float(size) + 0.5f) - 0x3f000000u; // the addition rounds to a multiple of 2^-24
    uint32_t huge = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (uint16_t)(sign | (size >= 0x47800000u ? huge : size < 0x38800000u ? tiny : normal));
}

// Adding a power of two that is 2^13 times as large leaves only the bits that an f16 has.
LC_INLINE float lc_f16(float x) {
    int32_t power = lc_minimum_i32(lc_maximum_i32((int32_t)(lc_bits(x) & 0x7f800000u), 0x38800000), 0x47800000);
    float shifter = lc_float((uint32_t)power + (13u << 23)), size = fabsf(x) + shifter - shifter;
    return copysignf(size * 0x1p112f * 0x1p-112f, x); // from 2^16 on, the first product overflows
}

LC_INLINE float lc_from_brain(uint16_t brain) { return lc_float((uint32_t)brain << 16); }

LC_INLINE uint16_t lc_to_brain(float x) {
    return (uint16_t)(x != x ? 0x7fc0u : (lc_bits(x) + 0x7fffu + (lc_bits(x) >> 16 & 1)) >> 16);
}

LC_INLINE float lc_bf16(float x) { return lc_from_brain(lc_to_brain(x)); }

// Splits e^x into the result, which lies near 1, times 2^*power.
LC_INLINE float lc_exp_parts(float x, int32_t *power) {
    const float shifter = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    float shifted = lc_fma(x, 1.44269504f, shifter), n = shifted - shifter;
    float r = lc_fma(n, -1.42860677e-6f, lc_fma(n, -0.693145752f, x)); // ln 2, in two parts
    *power = (int32_t)(lc_bits(shifted) - lc_bits(shifter));
    float p = lc_fma(lc_fma(lc_fma(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
    return lc_fma(lc_fma(lc_fma(lc_fma(p, r, 1.0f / 6), r, 0.5f), r, 1.0f), r, 1.0f);
}

LC_INLINE float lc_two_to(int32_t power) { return lc_float(((uint32_t)power + 127) << 23); }

LC_INLINE float lc_exp(float x) {
    int32_t power;
    x = x < -104.0f ? -104.0f : x;
    float near_one = lc_exp_parts(x > 89.0f ? 89.0f : x, &power);
    return near_one * lc_two_to(power >> 1) * lc_two_to(power - (power >> 1));
}

// For x <= 0, with results below 1e-37 taken as 0: softmax's weights.
LC_INLINE float lc_decay(float x) {
    int32_t power;
    float near_one = lc_exp_parts(x, &power);
    return x < -85.0f ? 0.0f : near_one * lc_two_to(power);
}

LC_INLINE float lc_log(float x) {
    int32_t tiny = x < 0x1p-126f;
    uint32_t bits = lc_bits(tiny ? x * 0x1p24f : x);
    int32_t power = (int32_t)(bits - 0x3f3504f3u) >> 23; // leaves m between the square roots of 1/2 and 2
    float m = lc_float(bits - ((uint32_t)power << 23)), s = (m - 1.0f) / (m + 1.0f), t = s * s;
    float series = lc_fma(lc_fma(lc_fma(lc_fma(2.0f / 9, t, 2.0f / 7), t, 0.4f), t, 2.0f / 3), t, 2.0f);
    float result = lc_fma((float)(power - 24 * tiny), 0.693147181f, s * series);
    return x == 0.0f ? -INFINITY : x == INFINITY ? x : x > 0.0f ? result : NAN;
}

LC_INLINE float lc_log1p(float x) {
    float u = 1.0f + x;
    return u == 1.0f || u == INFINITY ? x : lc_log(u) * (x / (u - 1.0f));
}

LC_INLINE float lc_tanh(float x) {
    float t = x * x, e = lc_decay(-2.0f * fabsf(x));
    float series = lc_fma(lc_fma(lc_fma(lc_fma(62.0f / 2835, t, -17.0f / 315), t, 2.0f / 15), t, -1.0f / 3), t, 1.0f);
    return t < 0.09f ? x * series : copysignf((1.0f - e) / (1.0f + e), x);
}

// A Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun above.
LC_INLINE float lc_erf(float x) {
    float t = x * x, u = 1.0f / lc_fma(0.3275911f, fabsf(x), 1.0f);
    float s = lc_fma(lc_fma(lc_fma(1.0f / 76204800, t, -1.0f / 6894720), t, 1.0f / 685440), t, -1.0f / 75600);
    s = lc_fma(lc_fma(lc_fma(lc_fma(s, t, 1.0f / 9360), t, -1.0f / 1320), t, 1.0f / 216), t, -1.0f / 42);
    s = lc_fma(lc_fma(lc_fma(s, t, 0.1f), t, -1.0f / 3), t, 1.0f);
    float p = lc_fma(lc_fma(lc_fma(lc_fma(1.061405429f, u, -1.453152027f), u, 1.421413741f), u, -0.284496736f), u,
                     0.254829592f);
    return t < 1.0f ? 1.128379167f * x * s : copysignf(1.0f - p * u * lc_decay(-t), x);
}

// Records a failed check. The earliest call's earliest check wins, whichever thread comes first.
__attribute__((unused, cold)) static void lc_fail(const lc_row *row, int64_t check, int32_t value) {
    uint64_t call = (uint64_t)lc_least(row->pos - row->segment->pos, LC_LAST_CALL);
    uint64_t error = call << LC_CALL_SHIFT | (uint64_t)check << LC_CHECK_SHIFT | (uint32_t)value;
    uint64_t *slot = &row->segment->error, old = __atomic_load_n(slot, __ATOMIC_RELAXED);
    while (error < old && !__atomic_compare_exchange_n(slot, &old, error, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}
