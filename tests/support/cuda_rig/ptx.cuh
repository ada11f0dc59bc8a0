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

inline float lc_exp2_flushed(float x) { return x < -126 ? 0.0f : exp2f(x); }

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

typedef double RigDoubles __attribute__((vector_size(32)));
typedef long long RigBits __attribute__((vector_size(32)));
typedef int RigInts __attribute__((vector_size(16)));
#define RIG_POWER(x) ((RigDoubles)((RigBits)(x) & 0x7ffLL << 52)) // of two, at or below a number's size

// c + a . b, for four columns of b. The manual leaves the rounding open, so this follows measurements (Fasi, Higham,
// Mikaitis and Pranesh, "Numerical behavior of NVIDIA tensor cores"): the products are exact and not normalised, they
// and c are aligned to the largest exponent and truncated, and so is their sum. The widths are not bit for bit a GPU's.
constexpr int RIG_TERMS = __CUDA_ARCH__ >= 900 ? 16 : 8, RIG_FRACTION_BITS = __CUDA_ARCH__ >= 900 ? 25 : 24;
__attribute__((no_sanitize("alignment", "undefined", "address"))) inline void
rig_dot_add(RigDoubles &c, const double *a, const RigDoubles *b) {
    RigDoubles top = RIG_POWER(c) + 0x1p-900, exact = c;
#pragma GCC unroll 16
    for (int k = 0; k < RIG_TERMS; k++) {
        const RigDoubles wide = {a[k], a[k], a[k], a[k]}, power = RIG_POWER(wide) * RIG_POWER(b[k]);
        top = power > top ? power : top, exact += wide * b[k];
    }
    const RigDoubles units = (1 << RIG_FRACTION_BITS) / top;
    RigInts halves[2] = {__builtin_convertvector(c * units, RigInts)}; // each stays below 2^31
#pragma GCC unroll 16
    for (int k = 0; k < RIG_TERMS; k++) halves[k % 2] += __builtin_convertvector(a[k] * b[k] * units, RigInts);
    const RigDoubles sum = __builtin_convertvector(halves[0], RigDoubles) + __builtin_convertvector(halves[1], RigDoubles);
    c = exact - exact == 0 ? (RigDoubles)((RigBits)(sum / units) & -1LL << 29) : exact;
}

// "Matrix Fragments for mma.m16n8k16 with floating point type", in the manual's terms: element i of each lane.
template <float (*widen)(uint16_t)>
__attribute__((no_sanitize("alignment"))) void rig_mma(void *const *lanes, unsigned) {
    double a[16][16];
    RigDoubles b[2][16], c[2][16]; // by half of the columns, and row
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
        for (int i = 0; i < 4; i++) {
            b[group / 4][in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group % 4] = widen(own->b[i / 2] >> i % 2 * 16);
            c[in_group / 2][group + (i >= 2 ? 8 : 0)][in_group % 2 * 2 + (i & 1)] = own->c[i];
        }
    }
    for (int half = 0; half < 2; half++)
        for (int row = 0; row < 16; row++)
            for (int k = 0; k < 16; k += RIG_TERMS) rig_dot_add(c[half][row], a[row] + k, b[half] + k);
    for (int lane = 0; lane < 32; lane++)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            ((RigFragments *)lanes[lane])->c[i] = c[lane % 4 / 2][(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 2 * 2 + (i & 1)];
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
inline const uint8_t *lc_opaque(const uint8_t *address) { return address; }
inline uint32_t lc_thread_index() { return threadIdx.x; }
inline int32_t lc_count_up(int32_t *counter, int32_t step) { return *counter += step; }

template <int BYTES> inline void lc_copy_bytes_async(void *shared, const void *global) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    if (__CUDA_ARCH__ >= 800) return rig_copy_async(shared, global, BYTES);
    if (((uintptr_t)shared | (uintptr_t)global) % BYTES) rig_fault("misaligned address in lc_copy_bytes_async");
    memcpy(shared, global, BYTES);
}

// "ldmatrix" without `.trans`: lane i gets row i / 4, columns 2 (i % 4) and the next, of each matrix.
inline void rig_ldmatrix_as_stored(void *const *lanes, unsigned) {
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0; matrix < 4; matrix++)
            ((RigRows *)lanes[lane])->fragments[matrix] = ((const uint32_t *)((RigRows *)lanes[8 * matrix + lane / 4])->row)[lane % 4];
}

inline void lc_load_fragment(const void *row, uint32_t (&a)[4], RIG_SITE) {
    if ((uintptr_t)row % 16 || !rig_is_shared(row)) rig_fault("ldmatrix needs aligned shared memory, at %s:%d", file, line);
    RigRows mine{(const uint16_t *)row, a};
    rig_warp(~0u, rig_ldmatrix_as_stored, &mine, file, line);
}

inline uint32_t lc_mask_or(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }

// A double holds the product of two f16 exactly. Its sum is cut to a float with a sticky last bit, so it rounds once.
inline uint32_t rig_fma_half(uint16_t a, uint16_t b, uint16_t c) {
    const double sum = (double)lc_from_half(a) * lc_from_half(b) + lc_from_half(c);
    const uint64_t bits = __builtin_bit_cast(uint64_t, sum), cut = (1 << 29) - 1;
    return lc_to_half((float)__builtin_bit_cast(double, bits & ~cut | (bits & cut ? cut + 1 : 0)));
}
inline uint32_t lc_fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    return rig_fma_half(a, b, c) | rig_fma_half(a >> 16, b >> 16, c >> 16) << 16;
}
inline uint32_t lc_sub_halves(uint32_t a, uint32_t b) { return lc_fma_halves(b, 0xbc00bc00, a); }
template <bool HIGH> inline uint32_t lc_both_halves(uint32_t pair) { return (pair >> 16 * HIGH & 0xffff) * 0x10001; }

inline uint32_t lc_kept(uint32_t number) { return number; }
template <class T> inline T *lc_kept_shared(T *address) { return address; }
