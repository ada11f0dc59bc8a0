// The weight formats. Each has `fetch`, which gives `CHUNK` consecutive weights of a row, through 16-byte loads.
//
// A float row is padded with zeros to a multiple of 32 weights. A quantised row keeps its blocks' bytes, but field
// by field as `ir/formats.py` lists them: every block's first field, then every block's second, each padded to 16.
#pragma once
#include "scalars.cuh"

template <int WEIGHT_BYTES> struct lc_floats {
    static constexpr int CHUNK = 8;
    static LC_INLINE constexpr int64_t row_bytes(int inputs) {
        return (int64_t)lc_round_up(inputs, LC_FLOAT_MULTIPLE) * WEIGHT_BYTES;
    }
};

struct lc_words {
    uint32_t at[4];
};

LC_INLINE lc_words lc_words_of(uint4 words) { return {{words.x, words.y, words.z, words.w}}; }

// Through L1, which keeps the other half of a 32-byte sector for the next load.
LC_INLINE lc_words lc_load_words(const uint8_t *address) { return lc_words_of(__ldg((const uint4 *)address)); }

struct lc_format_f32 : lc_floats<4> {
    template <int INPUTS> static LC_INLINE void fetch(const uint8_t *row, int chunk, float *w) {
        lc_words first = lc_load_words(row + 32 * chunk), second = lc_load_words(row + 32 * chunk + 16);
#pragma unroll
        for (int i = 0; i < 4; i++) w[i] = __uint_as_float(first.at[i]), w[4 + i] = __uint_as_float(second.at[i]);
    }
};

// The 16-bit formats are also what tensor cores multiply.
template <class Half> struct lc_halves : lc_floats<2> {
    template <int INPUTS> static LC_INLINE void fetch(const uint8_t *row, int chunk, float *w) {
        lc_words words = lc_words_of(lc_load_streaming(row + 16 * chunk));
#pragma unroll
        for (int i = 0; i < 4; i++) w[2 * i] = Half::low(words.at[i]), w[2 * i + 1] = Half::high(words.at[i]);
    }
};

struct lc_format_f16 : lc_halves<lc_format_f16> {
    static LC_INLINE float low(uint32_t pair) { return lc_from_half((uint16_t)pair); }
    static LC_INLINE float high(uint32_t pair) { return lc_from_half((uint16_t)(pair >> 16)); }
    static LC_INLINE uint32_t pack(float low, float high) { return lc_pack_halves(low, high); }
    static LC_INLINE void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { lc_mma_f16(c, a, b); }
};

struct lc_format_bf16 : lc_halves<lc_format_bf16> {
    static LC_INLINE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
    static LC_INLINE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
    static LC_INLINE uint32_t pack(float low, float high) { return lc_pack_bf16(low, high); }
#if __CUDA_ARCH__ >= 800
    static LC_INLINE void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { lc_mma_bf16(c, a, b); }
#endif
};

// Powers of two that bring a line's largest value near 2^10, well inside f16's range, and back.
struct lc_range {
    float down, up;

    LC_INLINE explicit lc_range(float largest) {
        const int power = min(max((int)(__float_as_uint(largest) >> 23) - 10, 1), 244);
        down = __int_as_float((254 - power) << 23), up = __int_as_float(power << 23);
    }
};

// A block of `WEIGHTS` weights has up to three fields, of A, B and C bytes.
template <int WEIGHTS, int A, int B, int C = 0> struct lc_blocks {
    static constexpr int CHUNK = 32;
    static LC_INLINE constexpr int span(int inputs, int bytes) {
        return lc_round_up(inputs / WEIGHTS * bytes, LC_LOAD_BYTES);
    }
    static LC_INLINE constexpr int64_t row_bytes(int inputs) {
        return span(inputs, A) + span(inputs, B) + span(inputs, C);
    }

    // The fields of the block that holds a chunk.
    struct block {
        const uint8_t *a, *b, *c;
    };

    static LC_INLINE block find(const uint8_t *row, int inputs, int chunk) {
        int index = chunk / (WEIGHTS / 32);
        return {row + index * A, row + span(inputs, A) + index * B,
                row + span(inputs, A) + span(inputs, B) + index * C};
    }
};

LC_INLINE float lc_half_at(const uint8_t *address) { return lc_from_half(*(const uint16_t *)address); }

// w[b] = scale * (byte b - bias) + minimum. A byte under the exponent of 2^23 is a float with no conversion.
LC_INLINE void lc_spread(uint32_t levels, float bias, float scale, float minimum, float *w) {
#pragma unroll
    for (int b = 0; b < 4; b++)
        w[b] =
            fmaf(__uint_as_float(__byte_perm(levels, 0x4b000000u, 0x7650 + b)) - (8388608.0f + bias), scale, minimum);
}

// Bytes 0 and 2 of a word, from E4M3 to two f16 that are 256 times smaller.
LC_INLINE uint32_t lc_fp8_pair(uint32_t bytes) { return (bytes & 0x007f007fu) << 7 | (bytes & 0x00800080u) << 8; }

// w[b] = scale * byte b / 256.
LC_INLINE void lc_spread_fp8(uint32_t bytes, float scale, float *w) {
#pragma unroll
    for (int b = 0; b < 2; b++) {
        const uint32_t pair = lc_fp8_pair(bytes >> 8 * b);
        w[b] = lc_format_f16::low(pair) * scale, w[b + 2] = lc_format_f16::high(pair) * scale;
    }
}

// Sixteen bytes hold the first 16 weights in their low halves, and the rest in their high halves.
// Bit i of `fifth` is the fifth bit of weight i.
LC_INLINE void lc_nibbles(const uint8_t *bytes, uint32_t fifth, float bias, float scale, float minimum, float *w) {
    lc_words words = lc_load_words(bytes);
#pragma unroll
    for (int j = 0; j < 8; j++) {
        uint32_t high = ((fifth >> 4 * j & 15) * 0x00204081u & 0x01010101u) << 4;
        lc_spread((words.at[j % 4] >> 4 * (j / 4) & 0x0f0f0f0fu) | high, bias, scale, minimum, w + 4 * j);
    }
}

// The same, where each nibble picks one of 16 bytes, given as four words.
LC_INLINE void lc_listed(const uint8_t *bytes, lc_words table, float bias, float scale, float *w) {
    lc_words words = lc_load_words(bytes);
#pragma unroll
    for (int i = 0; i < 32; i++) {
        uint32_t nibble = words.at[i / 4 % 4] >> (8 * (i % 4) + 4 * (i / 16)) & 15;
        uint32_t low = __byte_perm(table.at[0], table.at[1], nibble & 7),
                 high = __byte_perm(table.at[2], table.at[3], nibble & 7);
        w[i] = scale * ((float)((nibble < 8 ? low : high) & 255) - bias);
    }
}

#define LC_FETCH template <int INPUTS> static LC_INLINE void fetch(const uint8_t *row, int chunk, float *w)

struct lc_format_q8_0 : lc_blocks<LC_BLOCK_q8_0> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_words halves[2] = {lc_load_words(at.b), lc_load_words(at.b + 16)};
#pragma unroll
        for (int j = 0; j < 8; j++)
            lc_spread(halves[j / 4].at[j % 4] ^ 0x80808080u, 128, lc_half_at(at.a), 0, w + 4 * j);
    }
};

struct lc_format_q4_0 : lc_blocks<LC_BLOCK_q4_0> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_nibbles(at.b, 0, 8, lc_half_at(at.a), 0, w);
    }
};

struct lc_format_q4_1 : lc_blocks<LC_BLOCK_q4_1> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_nibbles(at.b, 0, 0, lc_half_at(at.a), lc_half_at(at.a + 2), w);
    }
};

struct lc_format_q5_0 : lc_blocks<LC_BLOCK_q5_0> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_nibbles(at.c, *(const uint32_t *)at.b, 16, lc_half_at(at.a), 0, w);
    }
};

struct lc_format_q5_1 : lc_blocks<LC_BLOCK_q5_1> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_nibbles(at.c, *(const uint32_t *)at.b, 0, lc_half_at(at.a), lc_half_at(at.a + 2), w);
    }
};

struct lc_format_iq4_nl : lc_blocks<LC_BLOCK_iq4_nl> {
    static constexpr int BIAS = 128; // the table has the values -127, -104, ... 89, 113, each plus this
    static LC_INLINE lc_words table() { return {{0x3f2d1801u, 0x766a5d4fu, 0xa6998d81u, 0xf1d9c5b5u}}; }

    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        lc_listed(at.b, table(), BIAS, lc_half_at(at.a), w);
    }
};

struct lc_format_mxfp4 : lc_blocks<LC_BLOCK_mxfp4> {
    static constexpr int BIAS = 16; // the table has the E2M1 values doubled, plus this
    static LC_INLINE lc_words table() { return {{0x13121110u, 0x1c181614u, 0x0d0e0f10u, 0x04080a0cu}}; }

    LC_FETCH { // the scale is 2^(e - 128)
        block at = find(row, INPUTS, chunk);
        lc_listed(at.b, table(), BIAS, 0.5f * __uint_as_float((uint32_t)*at.a << 23), w);
    }
};

// Q4_K, and Q5_K, whose last field starts with 32 bytes of fifth bits.
template <int WEIGHTS, int A, int B, int C> struct lc_k_blocks : lc_blocks<WEIGHTS, A, B, C> {
    static constexpr int FIFTHS = C - WEIGHTS / 2;

    // The 6-bit scale (which = 0) or minimum (1) of a group, from the 12 bytes that hold all 16.
    static LC_INLINE float six_bits(const uint8_t *packed, int g, int which) {
        uint32_t first = packed[4 * which + g % 4], last = packed[8 + g % 4];
        return (float)(g < 4 ? first & 63 : (last >> 4 * which & 15) | first >> 6 << 4);
    }

    LC_FETCH {
        auto at = lc_k_blocks::find(row, INPUTS, chunk);
        int g = chunk % 8;
        float scale = lc_half_at(at.a) * six_bits(at.b, g, 0), minimum = -lc_half_at(at.a + 2) * six_bits(at.b, g, 1);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            lc_words low = lc_load_words(at.c + FIFTHS + 32 * (g / 2) + 16 * half);
            lc_words high = FIFTHS ? lc_load_words(at.c + 16 * half) : lc_words{};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                uint32_t levels = (low.at[j] >> 4 * (g % 2) & 0x0f0f0f0fu) | (high.at[j] >> g & 0x01010101u) << 4;
                lc_spread(levels, 0, scale, minimum, w + 16 * half + 4 * j);
            }
        }
    }
};

using lc_format_q4_k = lc_k_blocks<LC_BLOCK_q4_k>;
using lc_format_q5_k = lc_k_blocks<LC_BLOCK_q5_k>;

struct lc_format_q6_k : lc_blocks<LC_BLOCK_q6_k> {
    LC_FETCH {
        block at = find(row, INPUTS, chunk);
        int g = chunk % 8;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            lc_words low = lc_load_words(at.a + 64 * (g / 4) + 32 * (g % 2) + 16 * half);
            lc_words high = lc_load_words(at.a + 128 + 32 * (g / 4) + 16 * half);
            float scale = lc_half_at(at.c) * (float)(int8_t)at.b[2 * g + half];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                uint32_t levels =
                    (low.at[j] >> 4 * (g % 4 / 2) & 0x0f0f0f0fu) | (high.at[j] >> 2 * (g % 4) & 0x03030303u) << 4;
                lc_spread(levels, 32, scale, 0, w + 16 * half + 4 * j);
            }
        }
    }
};
