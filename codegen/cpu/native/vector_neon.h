// The vector layer on 64-bit NEON: four registers make a vector. LC_DOTPROD adds its dot products of bytes.
#pragma once
#include <arm_neon.h>

// The tiles keep 20 and 24 registers of sums, which leaves room for weights and inputs.
enum { LC_REGISTERS = 8, LC_FLOAT_ROWS = 5, LC_FLOAT_PANELS = 1, LC_LEVEL_ROWS = 3, LC_LEVEL_PANELS = 1 };
enum { LC_STREAMS = 4, LC_LEVEL_STREAMS = 4, LC_STREAM_AHEAD = 0, LC_STREAMED_ROWS = 2, LC_WIDE_BIAS = 0 };
enum { LC_BATCH_BYTES = 192 << 10, LC_BATCH_ROWS = 192, LC_BATCH_STEP = 12 };

typedef struct {
    float32x4_t a, b, c, d;
} vf;

typedef struct {
    int32x4_t a, b, c, d;
} vi;

#define LC_MAP(type, op, x, ...)                                                                                       \
    ((type){op(x.a, ##__VA_ARGS__), op(x.b, ##__VA_ARGS__), op(x.c, ##__VA_ARGS__), op(x.d, ##__VA_ARGS__)})
#define LC_ZIP(type, op, x, y, ...)                                                                                    \
    ((type){op(x.a, y.a, ##__VA_ARGS__), op(x.b, y.b, ##__VA_ARGS__), op(x.c, y.c, ##__VA_ARGS__),                     \
            op(x.d, y.d, ##__VA_ARGS__)})

LC_INLINE vf vf_splat(float x) { return (vf){vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x)}; }
LC_INLINE vf vf_load(const float *p) {
    return (vf){vld1q_f32(p), vld1q_f32(p + 4), vld1q_f32(p + 8), vld1q_f32(p + 12)};
}
LC_INLINE vf vf_add(vf x, vf y) { return LC_ZIP(vf, vaddq_f32, x, y); }
LC_INLINE vf vf_mul(vf x, vf y) { return LC_ZIP(vf, vmulq_f32, x, y); }
LC_INLINE vf vf_max(vf x, vf y) { return LC_ZIP(vf, vmaxq_f32, x, y); }
LC_INLINE vf vf_abs(vf x) { return LC_MAP(vf, vabsq_f32, x); }
LC_INLINE vf vf_from_int(vi x) { return LC_MAP(vf, vcvtq_f32_s32, x); }
LC_INLINE vf vf_from_bits(vi x) { return LC_MAP(vf, vreinterpretq_f32_s32, x); }
LC_INLINE float vf_max_across(vf x) { return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.a, x.c), vmaxq_f32(x.b, x.d))); }
LC_INLINE float vf_sum_across(vf x) { return vaddvq_f32(vaddq_f32(vaddq_f32(x.a, x.c), vaddq_f32(x.b, x.d))); }

LC_INLINE void vf_store(float *p, vf x) {
    vst1q_f32(p, x.a), vst1q_f32(p + 4, x.b), vst1q_f32(p + 8, x.c), vst1q_f32(p + 12, x.d);
}

LC_INLINE vf vf_fma(vf x, vf y, vf z) {
    return (vf){vfmaq_f32(z.a, x.a, y.a), vfmaq_f32(z.b, x.b, y.b), vfmaq_f32(z.c, x.c, y.c), vfmaq_f32(z.d, x.d, y.d)};
}

LC_INLINE vf vf_load_half(const void *p) {
    float16x8_t low = vreinterpretq_f16_u8(vld1q_u8(p)), high = vreinterpretq_f16_u8(vld1q_u8((const uint8_t *)p + 16));
    return (vf){vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low), vcvt_f32_f16(vget_low_f16(high)),
                vcvt_high_f32_f16(high)};
}

LC_INLINE vf vf_load_fp8(const uint8_t *p) {
    int8x16_t bytes = vld1q_s8((const int8_t *)p);
    int16x8_t copy_of_sign = vdupq_n_s16(0x4000);
    int16x8_t halves[2] = {vbicq_s16(vshll_n_s8(vget_low_s8(bytes), 7), copy_of_sign),
                           vbicq_s16(vshll_high_n_s8(bytes, 7), copy_of_sign)};
    return vf_load_half(halves);
}

LC_INLINE lc_sums vf_store_levels(int8_t *p, vf x) {
    vi words = LC_MAP(vi, vcvtnq_s32_f32, x);
    int16x8_t low = vmovn_high_s32(vmovn_s32(words.a), words.b), high = vmovn_high_s32(vmovn_s32(words.c), words.d);
    vst1q_s8(p, vmovn_high_s16(vmovn_s16(low), high));
    int32x4_t sums = vaddq_s32(vaddq_s32(words.a, words.b), vaddq_s32(words.c, words.d));
    return (lc_sums){(int16_t)vaddv_s32(vget_low_s32(sums)), (int16_t)vaddv_s32(vget_high_s32(sums))};
}

LC_INLINE int32x4_t lc_load_16(const void *p, int index) {
    return vreinterpretq_s32_s8(vld1q_s8((const int8_t *)p + 16 * index));
}

LC_INLINE int32x4_t lc_right(int32x4_t x, int bits) { return (int32x4_t)((uint32x4_t)x >> bits); }
LC_INLINE int32x4_t lc_left(int32x4_t x, int bits) { return (int32x4_t)((uint32x4_t)x << bits); }

LC_INLINE vi vi_splat(int32_t x) { return (vi){vdupq_n_s32(x), vdupq_n_s32(x), vdupq_n_s32(x), vdupq_n_s32(x)}; }
LC_INLINE vi vi_load(const void *p) {
    return (vi){lc_load_16(p, 0), lc_load_16(p, 1), lc_load_16(p, 2), lc_load_16(p, 3)};
}
LC_INLINE vi vi_and(vi x, vi y) { return LC_ZIP(vi, vandq_s32, x, y); }
LC_INLINE vi vi_or(vi x, vi y) { return LC_ZIP(vi, vorrq_s32, x, y); }
LC_INLINE vi vi_xor(vi x, vi y) { return LC_ZIP(vi, veorq_s32, x, y); }
LC_INLINE vi vi_add(vi x, vi y) { return LC_ZIP(vi, vaddq_s32, x, y); }
LC_INLINE vi vi_left(vi x, int bits) { return LC_MAP(vi, lc_left, x, bits); }
LC_INLINE vi vi_right(vi x, int bits) { return LC_MAP(vi, lc_right, x, bits); }

LC_INLINE void vi_store(void *p, vi x) {
    int8_t *bytes = p;
    vst1q_s8(bytes, vreinterpretq_s8_s32(x.a)), vst1q_s8(bytes + 16, vreinterpretq_s8_s32(x.b));
    vst1q_s8(bytes + 32, vreinterpretq_s8_s32(x.c)), vst1q_s8(bytes + 48, vreinterpretq_s8_s32(x.d));
}

LC_INLINE vi lc_widen(int16x8_t low, int16x8_t high) {
    return (vi){vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)};
}

LC_INLINE vi vi_load_unsigned(const uint8_t *p) {
    uint8x16_t bytes = vld1q_u8(p);
    return lc_widen(vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes))), vreinterpretq_s16_u16(vmovl_high_u8(bytes)));
}

LC_INLINE vi vi_load_signed(const uint8_t *p) {
    int8x16_t bytes = vld1q_s8((const int8_t *)p);
    return lc_widen(vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
}

LC_INLINE int32x4_t lc_entries(int32x4_t x, int8x16_t table) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(table, vreinterpretq_u8_s32(x)));
}

LC_INLINE vi vi_lookup(const int8_t *table, vi x) { return LC_MAP(vi, lc_entries, x, vld1q_s8(table)); }

LC_INLINE int32x4_t lc_zip(int32x4_t low, int32x4_t high, int half) {
    int8x16_t x = vreinterpretq_s8_s32(low), y = vreinterpretq_s8_s32(high);
    return vreinterpretq_s32_s8(half ? vzip2q_s8(x, y) : vzip1q_s8(x, y));
}

LC_INLINE vi vi_zip(vi low, vi high, int half) { return LC_ZIP(vi, lc_zip, low, high, half); }

LC_INLINE int32x4_t lc_gather(const uint32_t *table, const uint32_t *p) {
    return (int32x4_t)(uint32x4_t){table[p[0]], table[p[1]], table[p[2]], table[p[3]]};
}

LC_INLINE vi vi_gather(const uint32_t *table, const uint32_t *p) {
    return (vi){lc_gather(table, p), lc_gather(table, p + 4), lc_gather(table, p + 8), lc_gather(table, p + 12)};
}

// Both operands are signed and the sums have 32 bits, so one dot product serves all weights.
LC_INLINE int32x4_t lc_dot(int32x4_t sums, int32x4_t w, int32_t four_inputs) {
    int8x16_t weights = vreinterpretq_s8_s32(w), inputs = vreinterpretq_s8_s32(vdupq_n_s32(four_inputs));
#ifdef LC_DOTPROD
    return vdotq_s32(sums, weights, inputs);
#else
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
}

LC_INLINE vi vi_dot(vi sums, vi w, const int8_t *x) { return LC_ZIP(vi, lc_dot, sums, w, lc_word(x)); }

// The barrier stops the compiler from keeping a block's words for later groups, for which it has no registers.
LC_INLINE vi vi_total(vi sums) {
    __asm__ volatile("" : "+w"(sums.a), "+w"(sums.b), "+w"(sums.c), "+w"(sums.d) : : "memory");
    return sums;
}

LC_INLINE int32_t lc_bias(lc_sums sums, int bias) { return -bias * (sums.low + sums.high); }
LC_INLINE vi vi_wide(vi w) { return w; }
LC_INLINE vi vi_dot_wide(vi sums, vi w, const int8_t *x) { return vi_dot(sums, w, x); }

// Two registers have the first bytes, in 16 bits each, and two the second.
LC_INLINE vi vi_load_pairs(const int8_t *first, const int8_t *second) {
    int8x16_t x = vld1q_s8(first), y = vld1q_s8(second);
    return (vi){(int32x4_t)vmovl_s8(vget_low_s8(x)), (int32x4_t)vmovl_high_s8(x), (int32x4_t)vmovl_s8(vget_low_s8(y)),
                (int32x4_t)vmovl_high_s8(y)};
}

LC_INLINE vi lc_add_products(vi sums, int16x8_t low, int16x8_t high, int16_t x) {
    return (vi){vmlal_n_s16(sums.a, vget_low_s16(low), x), vmlal_high_n_s16(sums.b, low, x),
                vmlal_n_s16(sums.c, vget_low_s16(high), x), vmlal_high_n_s16(sums.d, high, x)};
}

LC_INLINE vi vi_dot_pairs(vi sums, vi pairs, const int16_t *x) {
    sums = lc_add_products(sums, (int16x8_t)pairs.a, (int16x8_t)pairs.b, x[0]);
    return lc_add_products(sums, (int16x8_t)pairs.c, (int16x8_t)pairs.d, x[1]);
}

LC_INLINE vf vf_from_pair_sums(vi sums) { return vf_from_int(sums); }
