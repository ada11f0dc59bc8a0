// The scalar functions that C and CUDA C have in common. A target first defines LC_INLINE, lc_least and lc_most.
#pragma once

// NaN wins, as in NumPy.
LC_INLINE float lc_maximum_f32(float a, float b) { return (a > b) | (a != a) ? a : b; }
LC_INLINE float lc_minimum_f32(float a, float b) { return (a < b) | (a != a) ? a : b; }
LC_INLINE int32_t lc_maximum_i32(int32_t a, int32_t b) { return a > b ? a : b; }
LC_INLINE int32_t lc_minimum_i32(int32_t a, int32_t b) { return a < b ? a : b; }

LC_INLINE float lc_mod_f32(float a, float b) {
    float rest = fmodf(a, b);
    return rest == 0.0f ? copysignf(0.0f, b) : (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

// The quotient is whole but for rounding, and a tie goes down, as in NumPy.
LC_INLINE float lc_floordiv_f32(float a, float b) {
    float rest = fmodf(a, b), whole = (a - rest) / b - (float)(rest != 0.0f && (rest < 0.0f) != (b < 0.0f));
    if (b == 0.0f) return a / b;
    return whole == 0.0f ? copysignf(0.0f, a / b) : floorf(whole) + (float)(whole - floorf(whole) > 0.5f);
}

// Integers wrap. Division by zero gives 0 here; a check beside it fails the call.
LC_INLINE int32_t lc_add_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }
LC_INLINE int32_t lc_sub_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }
LC_INLINE int32_t lc_mul_i32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a * (uint32_t)b); }
LC_INLINE int32_t lc_abs_i32(int32_t a) { return a < 0 ? lc_sub_i32(0, a) : a; }
LC_INLINE int64_t lc_floordiv(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
LC_INLINE int64_t lc_mod(int64_t a, int64_t b) { return b ? a - lc_floordiv(a, b) * b : 0; }

#define LC_POW(name, type)                                                                                             \
    LC_INLINE type lc_pow_##name(type base, type exponent) {                                                           \
        type result = exponent >= 0;                                                                                   \
        for (; exponent > 0; exponent >>= 1, base = lc_mul_##name(base, base))                                         \
            if (exponent & 1) result = lc_mul_##name(result, base);                                                    \
        return result;                                                                                                 \
    }
LC_POW(i32, int32_t)

// The same in 64 bits, where the hardware would trap on INT64_MIN / -1.
LC_INLINE int64_t lc_i64(uint64_t bits) { return (int64_t)bits; }
#define lc_maximum_i64 lc_most
#define lc_minimum_i64 lc_least
LC_INLINE int64_t lc_add_i64(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
LC_INLINE int64_t lc_sub_i64(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
LC_INLINE int64_t lc_mul_i64(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
LC_INLINE int64_t lc_abs_i64(int64_t a) { return a < 0 ? lc_sub_i64(0, a) : a; }
LC_INLINE int64_t lc_floordiv_i64(int64_t a, int64_t b) { return b == -1 ? lc_sub_i64(0, a) : lc_floordiv(a, b); }
LC_INLINE int64_t lc_mod_i64(int64_t a, int64_t b) {
    return b ? lc_sub_i64(a, lc_mul_i64(lc_floordiv_i64(a, b), b)) : 0;
}

LC_POW(i64, int64_t)

// A count that is negative, or is the width or more, shifts all the bits out.
LC_INLINE int32_t lc_left_shift_i32(int32_t a, int32_t n) { return (uint32_t)n < 32 ? (int32_t)((uint32_t)a << n) : 0; }
LC_INLINE int64_t lc_left_shift_i64(int64_t a, int64_t n) { return (uint64_t)n < 64 ? (int64_t)((uint64_t)a << n) : 0; }
LC_INLINE int32_t lc_right_shift_i32(int32_t a, int32_t n) { return a >> ((uint32_t)n < 32 ? n : 31); }
LC_INLINE int64_t lc_right_shift_i64(int64_t a, int64_t n) { return a >> ((uint64_t)n < 64 ? n : 63); }

LC_INLINE int64_t lc_to_i64(float x) { return (int64_t)(fabsf(x) < 0x1p63f ? x : 0.0f); }

LC_INLINE int32_t lc_to_i32(float x) {
    int32_t inside = (int32_t)(fabsf(x) < 0x1p31f ? x : 0.0f);
    return x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : inside;
}

LC_INLINE int64_t lc_clamp(int64_t index, int64_t size) { return lc_most(0, lc_least(index, size - 1)); }
