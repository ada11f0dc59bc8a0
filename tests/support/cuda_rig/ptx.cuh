// Twins of codegen/cuda/native/ptx.cuh, written from the PTX manual.
#pragma once
#include "integers.cuh"

typedef unsigned long long uintptr_t;

inline float lc_from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t lc_to_half(float value) { return value != value ? 0x7fff : __builtin_bit_cast(uint16_t, (_Float16)value); }
inline uint32_t lc_pack_halves(float low, float high) { return lc_to_half(low) | (uint32_t)lc_to_half(high) << 16; }

inline float rig_from_bf16(uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }
inline uint32_t rig_to_bf16(float value) {
    uint32_t kept = __float_as_uint(value) >> 16, dropped = __float_as_uint(value) & 0xffff;
    return value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}
inline uint32_t lc_pack_bf16(float low, float high) { return rig_to_bf16(low) | rig_to_bf16(high) << 16; }

inline void lc_copy_async(void *shared, const void *global) {
    if (__CUDA_ARCH__ >= 800) rig_copy_async(shared, global);
    else *(uint4 *)shared = *(const uint4 *)global;
}
inline void lc_copy_commit() { rig_copy_commit(); }
template <int N> inline void lc_copy_wait() { rig_copy_wait(N); }

struct RigFragments {
    float *c;
    const uint32_t *a, *b;
    int line;
};

// "Matrix Fragments for mma.m16n8k16 with floating point type", in the manual's terms: element i of each lane.
template <float (*widen)(uint16_t)>
__attribute__((no_sanitize("alignment"))) void rig_mma(void *const *lanes, unsigned) {
    typedef float Row __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], product[16];
    for (int lane = 0; lane < 32; lane++) {
        auto *own = (const RigFragments *)lanes[lane];
        if (own->line != ((const RigFragments *)lanes[0])->line) rig_fault("a warp's lanes are at different mma instructions");
        int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widen(own->a[i / 2] >> i % 2 * 16);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widen(own->b[i / 2] >> i % 2 * 16);
    }
    for (int row = 0; row < 16; row++) {
        Row sum = {};
        for (int k = 0; k < 16; k++) sum += a[row][k] * b[k];
        product[row] = sum;
    }
    for (int lane = 0; lane < 32; lane++)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            ((RigFragments *)lanes[lane])->c[i] += product[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
}

inline void lc_mma_f16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], RIG_SITE) {
    RigFragments mine{c, a, b, line};
    rig_warp(~0u, rig_mma<lc_from_half>, &mine, file, line);
}

inline void lc_mma_bf16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], RIG_SITE) {
    if (__CUDA_ARCH__ < 800) rig_fault("lc_mma_bf16 needs sm_80, at %s:%d", file, line);
    RigFragments mine{c, a, b, line};
    rig_warp(~0u, rig_mma<rig_from_bf16>, &mine, file, line);
}

struct RigRows {
    const uint16_t *row;
    uint32_t *fragments;
};

// "ldmatrix": lanes 8j..8j+7 address matrix j, and lane i gets row i / 4, columns 2 (i % 4) and the next, of its transpose.
inline void rig_ldmatrix(void *const *lanes, unsigned) {
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0; matrix < 4; matrix++) {
            auto at = [&](int column) { return (uint32_t)((RigRows *)lanes[8 * matrix + column])->row[lane / 4]; };
            ((RigRows *)lanes[lane])->fragments[matrix] = at(2 * (lane % 4)) | at(2 * (lane % 4) + 1) << 16;
        }
}

inline void lc_load_transposed(const void *row, uint32_t (&b)[2][2], RIG_SITE) {
    if ((uintptr_t)row % 16 || !rig_is_shared(row)) rig_fault("ldmatrix needs aligned shared memory, at %s:%d", file, line);
    RigRows mine{(const uint16_t *)row, (uint32_t *)b};
    rig_warp(~0u, rig_ldmatrix, &mine, file, line);
}

inline uint4 lc_load_streaming(const void *global) { return *(const uint4 *)global; }
inline void lc_prefetch(const void *global, uint32_t bytes) {
    if (((uintptr_t)global | bytes) % 16) rig_fault("misaligned range in lc_prefetch");
    ((const volatile char *)global)[0], ((const volatile char *)global)[bytes - 1]; // for AddressSanitizer
}
inline void lc_allow_next() {}
inline void lc_await_previous() { rig_await_previous(); }
inline char *lc_dynamic_shared() { return rig_dynamic_shared(); }

// "dp4a" and "dp2a": each part is extended as its operand's type says, and `.lo` takes bytes 0 and 1 of b.
template <bool SIGNED> inline int32_t lc_dp4a(uint32_t a, uint32_t b, int32_t sum) {
    uint32_t d = sum;
    for (int i = 0; i < 4; i++) d += (SIGNED ? (int)(int8_t)(a >> 8 * i) : (int)(uint8_t)(a >> 8 * i)) * (int8_t)(b >> 8 * i);
    return d;
}
inline int32_t lc_dp2a(uint32_t a, uint32_t b, int32_t sum) {
    uint32_t d = sum;
    for (int i = 0; i < 2; i++) d += (int16_t)(a >> 16 * i) * (int8_t)(b >> 8 * i);
    return d;
}
