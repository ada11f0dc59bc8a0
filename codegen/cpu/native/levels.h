// The input of a matmul with quantised weights: groups of 32 values, each as 8-bit levels and a scale.
#pragma once
#include "vector.h"

typedef struct {
    int8_t levels[32];
    float scale;
    int32_t starts[2]; // of the dot products: one for the group, or one for each 16 levels
    union {
        float sums[2];      // likewise, of the values that the levels stand for
        int32_t factors[2]; // see short_levels.h
    };
} lc_group;

// For weights that have `bias` added, and a scale for each 32 or, with `halves`, for each 16. If those are `mixed`,
// one has the first two of every four inputs, and they share a dot product.
LC_INLINE void lc_quantise(const float *x, lc_group *out, const int bias, const int halves, const int mixed) {
    vf a = vf_load(x), b = vf_load(x + 16);
    float largest = vf_max_across(vf_max(vf_abs(a), vf_abs(b)));
    vf inverse = vf_splat(largest > 0x1p-120f ? 127.0f / largest : 0.0f);
    a = vf_mul(a, inverse), b = vf_mul(b, inverse);
    lc_sums first = vf_store_levels(out->levels, a), second = vf_store_levels(out->levels + 16, b);
    lc_sums both = {(int16_t)(first.low + second.low), (int16_t)(first.high + second.high)};
    // The maximum may have dropped a NaN, which must reach the result.
    out->scale = lc_fma(largest, 1.0f / 127, vf_sum_across(vf_add(a, b)) * 0.0f);
    const lc_sums parts[2] = {halves && !mixed ? first : both, second};
    LC_UNROLL for (int i = 0; i <= halves; i++) {
        out->sums[i] = out->scale * (float)(!mixed ? parts[i].low + parts[i].high : i ? both.high : both.low);
        out->starts[i] = lc_bias(parts[i], bias);
    }
}
