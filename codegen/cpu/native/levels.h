// The input of a product with quantised weights: groups of 32 values, each as 8-bit levels and a scale.
#pragma once
#include "vector.h"

typedef struct {
    int8_t levels[32];
    float scale, sum; // the sum of the values that the levels stand for
    // What a dot product starts from, for each bias that weights can have. A bias of 32 is for each half.
    int32_t bias_8, bias_16, bias_32[2], bias_wide, unused;
} lc_group;

LC_INLINE void lc_quantise(const float *x, int32_t inputs, lc_group *out) {
    for (; inputs >= 32; inputs -= 32, x += 32, out++) {
        vf a = vf_load(x), b = vf_load(x + 16);
        float largest = vf_max_across(vf_max(vf_abs(a), vf_abs(b)));
        vf inverse = vf_splat(largest > 0x1p-120f ? 127.0f / largest : 0.0f);
        a = vf_mul(a, inverse), b = vf_mul(b, inverse);
        lc_sums first = vf_store_levels(out->levels, a), second = vf_store_levels(out->levels + 16, b);
        lc_sums both = {(int16_t)(first.low + second.low), (int16_t)(first.high + second.high)};
        // The maximum may have dropped a NaN, which must reach the result.
        out->scale = lc_fma(largest, 1.0f / 127, vf_sum_across(vf_add(a, b)) * 0.0f);
        out->sum = out->scale * (float)(both.low + both.high);
        out->bias_8 = lc_bias(both, 8);
        out->bias_16 = lc_bias(both, 16);
        out->bias_32[0] = lc_bias(first, 32);
        out->bias_32[1] = lc_bias(second, 32);
        out->bias_wide = lc_bias(both, LC_WIDE_BIAS);
    }
}
