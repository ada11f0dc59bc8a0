// Scalar functions for generated code, under the names that `codegen/expressions.py` prints.
#pragma once
#include "ptx.cuh"

#include "abi.cuh"

#define LC_INLINE __device__ __forceinline__
#ifndef INFINITY
#define INFINITY __uint_as_float(0x7f800000u)
#define NAN __uint_as_float(0x7fc00000u)
#endif
#ifndef INT32_MAX
#define INT32_MAX 2147483647
#define INT32_MIN (-2147483647 - 1)
#endif
#ifndef INT64_MAX
#define INT64_MAX 9223372036854775807LL
#define INT64_MIN (-9223372036854775807LL - 1)
#endif

LC_INLINE float lc_exp(float x) { return expf(x); }
LC_INLINE float lc_log(float x) { return logf(x); }
LC_INLINE float lc_log1p(float x) { return log1pf(x); }
LC_INLINE float lc_tanh(float x) { return tanhf(x); }
LC_INLINE float lc_erf(float x) { return erff(x); }
LC_INLINE float lc_f16(float x) { return lc_from_half(lc_to_half(x)); }
LC_INLINE float lc_bf16(float x) { return __uint_as_float(lc_pack_bf16(0.0f, x) & 0xffff0000u); }

LC_INLINE constexpr int64_t lc_least(int64_t a, int64_t b) { return a < b ? a : b; }
LC_INLINE constexpr int64_t lc_most(int64_t a, int64_t b) { return a > b ? a : b; }
LC_INLINE constexpr int lc_pieces(int total, int size) { return (total + size - 1) / size; }
LC_INLINE constexpr int lc_round_up(int total, int size) { return lc_pieces(total, size) * size; }

#include "arithmetic.h"
