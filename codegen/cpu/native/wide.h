// The scalar functions of f64, which only traces of NumPy code use. The rest come from libm.
#pragma once
#include "scalars.h"

// A literal, from its bits.
LC_INLINE double lc_f64(uint64_t bits) {
    double x;
    memcpy(&x, &bits, 8);
    return x;
}

// NaN wins, as in NumPy.
LC_INLINE double lc_maximum_f64(double a, double b) { return (a > b) | (a != a) ? a : b; }
LC_INLINE double lc_minimum_f64(double a, double b) { return (a < b) | (a != a) ? a : b; }

LC_INLINE double lc_mod_f64(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0.0 ? copysign(0.0, b) : (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}

// The quotient is whole but for rounding, and a tie goes down, as in NumPy.
LC_INLINE double lc_floordiv_f64(double a, double b) {
    double rest = fmod(a, b), whole = (a - rest) / b - (rest != 0.0 && (rest < 0.0) != (b < 0.0));
    if (b == 0.0) return a / b;
    return whole == 0.0 ? copysign(0.0, a / b) : floor(whole) + (whole - floor(whole) > 0.5);
}

LC_INLINE int32_t lc_i32_of_f64(double x) {
    return x != x ? 0 : x > INT32_MAX ? INT32_MAX : x < INT32_MIN ? INT32_MIN : (int32_t)x;
}

LC_INLINE int64_t lc_i64_of_f64(double x) { return (int64_t)(fabs(x) < 0x1p63 ? x : 0.0); }
