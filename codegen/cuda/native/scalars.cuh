// Scalar functions for generated code, under the names that `codegen/expressions.py` prints.
#pragma once
#include "ptx.cuh"

#define LC_INLINE __device__ __forceinline__
#ifndef INFINITY
#define INFINITY __uint_as_float(0x7f800000u)
#define NAN __uint_as_float(0x7fc00000u)
#endif
#ifndef INT32_MAX
#define INT32_MAX 2147483647
#define INT32_MIN (-2147483647 - 1)
#endif

LC_INLINE float lc_fma(float a, float b, float c) { return fmaf(a, b, c); }
LC_INLINE float lc_exp(float x) { return expf(x); }
LC_INLINE float lc_log(float x) { return logf(x); }
LC_INLINE float lc_log1p(float x) { return log1pf(x); }
LC_INLINE float lc_tanh(float x) { return tanhf(x); }
LC_INLINE float lc_erf(float x) { return erff(x); }
LC_INLINE float lc_f16(float x) { return lc_from_half(lc_to_half(x)); }
LC_INLINE float lc_bf16(float x) { return __uint_as_float(lc_pack_bf16(0.0f, x) & 0xffff0000u); }

// NaN wins, as in NumPy.
LC_INLINE float lc_maximum_f32(float a, float b) { return a > b || a != a ? a : b; }
LC_INLINE float lc_minimum_f32(float a, float b) { return a < b || a != a ? a : b; }
LC_INLINE int32_t lc_maximum_i32(int32_t a, int32_t b) { return a > b ? a : b; }
LC_INLINE int32_t lc_minimum_i32(int32_t a, int32_t b) { return a < b ? a : b; }

LC_INLINE float lc_mod_f32(float a, float b) {
    float rest = fmodf(a, b);
    return rest == 0.0f ? copysignf(0.0f, b) : (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

LC_INLINE float lc_floordiv_f32(float a, float b) {
    float rest = fmodf(a, b);
    return b == 0.0f ? a / b : rintf((a - rest) / b) - (float)(rest != 0.0f && (rest < 0.0f) != (b < 0.0f));
}

// Integers wrap. Division by zero gives 0 here; a check beside it fails the call.
LC_INLINE int32_t lc_add_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }
LC_INLINE int32_t lc_sub_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }
LC_INLINE int32_t lc_mul_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a * (uint32_t)b); }
LC_INLINE int32_t lc_abs_i32(int32_t a) { return a < 0 ? lc_sub_i32(0, a) : a; }
LC_INLINE int64_t lc_floordiv(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
LC_INLINE int64_t lc_mod(int64_t a, int64_t b) { return b ? a - lc_floordiv(a, b) * b : 0; }

LC_INLINE int32_t lc_pow_i32(int32_t base, int32_t exponent) {
    int32_t result = exponent >= 0;
    for (; exponent > 0; exponent >>= 1, base = lc_mul_i32(base, base))
        if (exponent & 1) result = lc_mul_i32(result, base);
    return result;
}

LC_INLINE int32_t lc_to_i32(float x) {
    return x != x ? 0 : x >= 2147483648.0f ? INT32_MAX : x <= -2147483648.0f ? INT32_MIN : (int32_t)x;
}

LC_INLINE constexpr int64_t lc_least(int64_t a, int64_t b) { return a < b ? a : b; }
LC_INLINE constexpr int64_t lc_most(int64_t a, int64_t b) { return a > b ? a : b; }
LC_INLINE constexpr int lc_pieces(int total, int size) { return (total + size - 1) / size; }
LC_INLINE constexpr int lc_round_up(int total, int size) { return lc_pieces(total, size) * size; }
LC_INLINE int64_t lc_clamp(int64_t index, int64_t size) { return lc_most(0, lc_least(index, size - 1)); }
