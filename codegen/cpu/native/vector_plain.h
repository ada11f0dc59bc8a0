// The vector layer in plain C, for any little-endian CPU. The compiler splits its vector types to suit the hardware.
#pragma once

enum { LC_REGISTERS = 4, LC_FLOAT_ROWS = 2, LC_FLOAT_PANELS = 1, LC_LEVEL_ROWS = 2, LC_LEVEL_PANELS = 1 };
enum { LC_STREAMS = 4, LC_LEVEL_STREAMS = 4, LC_STREAM_AHEAD = 0, LC_STREAMED_ROWS = 2, LC_WIDE_BIAS = 0 };
enum { LC_BATCH_BYTES = 192 << 10, LC_BATCH_ROWS = 192, LC_BATCH_STEP = 12 };

// Unrolled, the kernels take gcc ten times as long to build.
#undef LC_UNROLL
#define LC_UNROLL

typedef float vf __attribute__((vector_size(64)));
typedef uint32_t vi __attribute__((vector_size(64)));
typedef int32_t lc_signed_words __attribute__((vector_size(64)));
typedef uint16_t lc_halves __attribute__((vector_size(64)));
typedef int16_t lc_signed_halves __attribute__((vector_size(64)));

// Defines a function whose lane i is `value`. These stay out of line, which keeps builds quick.
#define LC_EACH_LANE(type, element, signature, value)                                                                  \
    __attribute__((unused)) static type signature {                                                                    \
        element lanes[64 / sizeof(element)];                                                                           \
        LC_SIMD for (size_t i = 0; i < 64 / sizeof(element); i++) lanes[i] = value;                                    \
        type result;                                                                                                   \
        memcpy(&result, lanes, 64);                                                                                    \
        return result;                                                                                                 \
    }

LC_EACH_LANE(vf, float, vf_load_half(const void *p), lc_from_half(((const uint16_t *)p)[i]))
LC_EACH_LANE(vf, float, vf_load_fp8(const uint8_t *p), lc_from_half((uint16_t)((int8_t)p[i] * 128 & 0xbfff)))
LC_EACH_LANE(vf, float, vf_max(vf x, vf y), x[i] > y[i] ? x[i] : y[i])
LC_EACH_LANE(vi, int32_t, vi_load_unsigned(const uint8_t *p), p[i])
LC_EACH_LANE(vi, int32_t, vi_load_signed(const uint8_t *p), (int8_t)p[i])
LC_EACH_LANE(vi, int8_t, vi_lookup(const int8_t *table, vi x), table[((const uint8_t *)&x)[i]])
LC_EACH_LANE(vi, uint32_t, vi_gather(const uint32_t *table, const uint32_t *p), table[p[i]])

LC_INLINE vi vi_splat(int32_t x) { return (vi){0} + (uint32_t)x; }
LC_INLINE vi vi_and(vi x, vi y) { return x & y; }
LC_INLINE vi vi_or(vi x, vi y) { return x | y; }
LC_INLINE vi vi_xor(vi x, vi y) { return x ^ y; }
LC_INLINE vi vi_add(vi x, vi y) { return x + y; }
LC_INLINE vi vi_left(vi x, int bits) { return x << bits; }
LC_INLINE vi vi_right(vi x, int bits) { return x >> bits; }
LC_INLINE void vi_store(void *p, vi x) { memcpy(p, &x, 64); }

LC_INLINE vi vi_load(const void *p) {
    vi x;
    memcpy(&x, p, 64);
    return x;
}

LC_INLINE vf vf_splat(float x) { return (vf){x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x}; }
LC_INLINE vf vf_load(const float *p) { return (vf)vi_load(p); }
LC_INLINE void vf_store(float *p, vf x) { memcpy(p, &x, 64); }
LC_INLINE vf vf_add(vf x, vf y) { return x + y; }
LC_INLINE vf vf_mul(vf x, vf y) { return x * y; }
LC_INLINE vf vf_fma(vf x, vf y, vf z) { return x * y + z; } // rounds twice: the CPU may have no fused form
LC_INLINE vf vf_abs(vf x) { return (vf)((vi)x & 0x7fffffffu); }
LC_INLINE vf vf_from_int(vi x) { return __builtin_convertvector((lc_signed_words)x, vf); }
LC_INLINE vf vf_from_bits(vi x) { return (vf)x; }

#define LC_ACROSS(name, combined)                                                                                      \
    LC_INLINE float name(vf x) {                                                                                       \
        for (int half = 8; half; half /= 2)                                                                            \
            for (int i = 0; i < half; i++) x[i] = combined;                                                            \
        return x[0];                                                                                                   \
    }

LC_ACROSS(vf_max_across, x[i] > x[i + half] ? x[i] : x[i + half])
LC_ACROSS(vf_sum_across, x[i] + x[i + half])

LC_INLINE lc_sums vf_store_levels(int8_t *p, vf x) {
    vi rounded = (vi)(x + 0x1.8p23f); // the addition leaves the nearest integer in the low bits
    int sums[2] = {0, 0};
    for (int i = 0; i < 16; i++) sums[i / 2 % 2] += p[i] = (int8_t)rounded[i];
    return (lc_sums){(int16_t)sums[0], (int16_t)sums[1]};
}

// Dot products multiply in 16 bits, which every vector unit can do.
LC_INLINE lc_halves lc_two_inputs(int8_t low, int8_t high) { return (lc_halves)vi_splat(lc_join_halves(low, high)); }

LC_INLINE lc_halves lc_pairs(lc_halves even, lc_halves odd, const int8_t *x) {
    return even * lc_two_inputs(x[0], x[2]) + odd * lc_two_inputs(x[1], x[3]);
}

LC_INLINE vi vi_dot(vi sums, vi w, const int8_t *x) {
    return (vi)((lc_halves)sums + lc_pairs((lc_halves)w & 0xff, (lc_halves)w >> 8, x));
}

LC_INLINE vi vi_total(vi sums) { return (vi)(((lc_signed_words)(sums << 16) >> 16) + ((lc_signed_words)sums >> 16)); }
LC_INLINE int32_t lc_bias(lc_sums sums, int bias) { return lc_join_halves(-bias * sums.low, -bias * sums.high); }
LC_INLINE vi vi_wide(vi w) { return w; }

LC_INLINE vi vi_dot_wide(vi sums, vi w, const int8_t *x) {
    lc_signed_halves even = (lc_signed_halves)((lc_halves)w << 8) >> 8, odd = (lc_signed_halves)w >> 8;
    return sums + vi_total((vi)lc_pairs((lc_halves)even, (lc_halves)odd, x));
}

LC_EACH_LANE(vi, int32_t, vi_load_pairs(const int8_t *first, const int8_t *second), lc_join_halves(first[i], second[i]))

LC_INLINE vi vi_dot_pairs(vi sums, vi pairs, const int16_t *x) {
    return sums + (vi)(((lc_signed_words)(pairs << 16) >> 16) * x[0] + ((lc_signed_words)pairs >> 16) * x[1]);
}

LC_INLINE vf vf_from_pair_sums(vi sums) { return vf_from_int(sums); }
