// The inputs of a matmul with quantised weights: groups of 32 values, each as 8-bit levels and a scale, as on the CPU.
#pragma once
#include "formats.cuh"
#include "kernel.cuh"

struct alignas(8) lc_level_group {
    float scale;   // NaN if a value is not finite
    uint32_t sums; // of the first 16 levels and of the rest, in 16 bits each
};

// 128 inputs. It takes an odd number of 16-byte units, so that lanes which read neighbouring ones hit other banks.
struct alignas(16) lc_levels {
    uint32_t words[32];
    lc_level_group groups[4];
    float totals[4]; // of the values that each group's levels stand for

    LC_INLINE lc_words sixteen(int unit) const { return lc_words_of(((const uint4 *)words)[unit]); }
};
static_assert(sizeof(lc_levels) == LC_LEVELS_BYTES);

// The nearest whole numbers to four products of at most 127, as bytes. Adding 1.5 * 2^23 leaves one in the low bits.
LC_INLINE uint32_t lc_pack_levels(float4 v, float inverse) {
    auto rounded = [&](float x) { return __float_as_uint(x * inverse + 12582912.0f); };
    return __byte_perm(__byte_perm(rounded(v.x), rounded(v.y), 0x40), __byte_perm(rounded(v.z), rounded(v.w), 0x40),
                       0x5410);
}

// A thread takes 16 values at a time. `out` may start where `x` does: it is written behind what has been read.
template <int INPUTS, int THREADS> LC_INLINE void lc_quantise(const float4 *x, lc_levels *out) {
    constexpr uint32_t UNITS = INPUTS / 16;
    const uint32_t thread = lc_thread_index();
    const uint32_t turn = thread / 2; // each pair starts at another of its float4s, and so in other banks
#pragma unroll 1
    for (uint32_t first = 0; first < UNITS; first += THREADS) {
        const uint32_t unit = first + thread;
        float4 v[4];
#pragma unroll
        for (int i = 0; i < 4; i++) v[i] = unit < UNITS ? x[4 * unit + (turn + i) % 4] : float4{};
        __syncthreads();
        if (unit / 32 * 32 >= UNITS) continue;
        auto size = [](float value) { return __float_as_uint(value) & 0x7fffffffu; }; // NaN is the largest
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            bits = max(bits, max(max(size(v[i].x), size(v[i].y)), max(size(v[i].z), size(v[i].w))));
        const float largest = __uint_as_float(max(bits, __shfl_xor_sync(LC_ALL_LANES, bits, 1)));
        const float inverse = largest > 0x1p-120f ? 127.0f / largest : 0.0f;
        lc_levels &own = out[min(unit, UNITS - 1) / 8];
        int32_t sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t word = lc_pack_levels(v[i], inverse);
            sum = lc_dp4a<false>(0x01010101u, word, sum);
            if (unit < UNITS) own.words[unit % 8 * 4 + (turn + i) % 4] = word;
        }
        const int32_t other = __shfl_xor_sync(LC_ALL_LANES, sum, 1);
        if (unit < UNITS && unit % 2 == 0) {
            const float scale = fmaf(largest, 1.0f / 127, largest * 0.0f);
            own.groups[unit % 8 / 2] = {scale, __byte_perm(sum, other, 0x5410)};
            own.totals[unit % 8 / 2] = scale * (float)(sum + other);
        }
    }
}
