// All inline PTX. The tests' emulator replaces this file, and no other, by twins in plain C++.
#pragma once
#include "integers.cuh"

__device__ __forceinline__ float lc_from_half(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ uint16_t lc_to_half(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// The packing conversions put their first operand in the upper half. Both round to nearest even.
__device__ __forceinline__ uint32_t lc_pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return lc_to_half(low) | (uint32_t)lc_to_half(high) << 16;
#endif
}

__device__ __forceinline__ uint32_t lc_pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto rounded = [](float value) {
        uint32_t bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

// 2^x within 2 units in the last place. A subnormal result becomes zero.
__device__ __forceinline__ float lc_exp2_flushed(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// 16 bytes, aligned at both ends. They are there for this thread after its wait, and for others after a barrier too.
__device__ __forceinline__ void lc_copy_async(void *shared, const void *global) {
#if __CUDA_ARCH__ >= 800
    uint32_t to = (uint32_t)__cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(__cvta_generic_to_global(global))
                 : "memory");
#else
    *(uint4 *)shared = *(const uint4 *)global;
#endif
}

// Closes a group of this thread's copies. An empty group counts too.
__device__ __forceinline__ void lc_copy_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest N.
template <int N> __device__ __forceinline__ void lc_copy_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
#endif
}

// C[16, 8] += A[16, 16] B[16, 8], by all 32 lanes together. With g = lane / 4 and t = 2 * (lane % 4), and the first
// of each pair in the low half:
//   a[0] = A[g, t], A[g, t+1]        a[1] = A[g+8, t], A[g+8, t+1]
//   a[2] = A[g, t+8], A[g, t+9]      a[3] = A[g+8, t+8], A[g+8, t+9]
//   b[0] = B[t, g], B[t+1, g]        b[1] = B[t+8, g], B[t+9, g]
//   c    = C[g, t], C[g, t+1], C[g+8, t], C[g+8, t+1]
__device__ __forceinline__ void lc_mma_f16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    // m16n8k8 has the layout of a[0], a[1] and b[0].
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#endif
}

#if __CUDA_ARCH__ >= 800
// The layout is that of lc_mma_f16.
__device__ __forceinline__ void lc_mma_bf16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// Four 8 x 8 matrices of 16-bit values in shared memory, transposed. Lanes 8j to 8j + 7 give the rows of matrix j, each
// 16 aligned bytes. With g and t as above, a lane gets M[t, g], M[t+1, g] of each: two `b` operands.
__device__ __forceinline__ void lc_load_transposed(const void *row, uint32_t (&b)[2][2]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0][0]), "=r"(b[0][1]), "=r"(b[1][0]), "=r"(b[1][1])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

// 16 aligned bytes that are read once: past L1, and the first to leave L2. The load is not coherent, so it is for
// memory that no overlapping kernel writes.
__device__ __forceinline__ uint4 lc_load_streaming(const void *global) {
    uint4 value;
#if __CUDA_ARCH__ >= 800
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(__cvta_generic_to_global(global)), "l"(policy));
#else
    value = __ldg((const uint4 *)global);
#endif
    return value;
}

// Starts to bring a range into L2. Its address and its size are multiples of 16.
__device__ __forceinline__ void lc_prefetch(const void *global, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)), "r"(bytes));
#endif
}

// The next kernel may start once every block of this one has said so, or has ended.
__device__ __forceinline__ void lc_allow_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended and its writes are visible. The compiler may move a load through a
// `const __restrict__` pointer above this, so such a pointer must not lead to what an earlier kernel writes.
__device__ __forceinline__ void lc_await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ char *lc_dynamic_shared() {
    extern __shared__ __align__(16) char lc_shared_bytes[];
    return lc_shared_bytes;
}

// `sum` plus the products of four pairs of bytes. Those of `b` are signed, and those of `a` if SIGNED.
template <bool SIGNED> __device__ __forceinline__ int32_t lc_dp4a(uint32_t a, uint32_t b, int32_t sum) {
    if constexpr (SIGNED) asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    else asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}

// `sum` plus the products of the two halves of `a` with the two low bytes of `b`, all signed.
__device__ __forceinline__ int32_t lc_dp2a(uint32_t a, uint32_t b, int32_t sum) {
    asm("dp2a.lo.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}

// Hides how an address was found, so that the compiler reaches its neighbours by constant offsets, not by finding each.
__device__ __forceinline__ const uint8_t *lc_opaque(const uint8_t *address) {
    asm("" : "+l"(address));
    return address;
}

// threadIdx.x, read anew. What follows from it is not hoisted out of an outer loop, into registers that stay taken.
__device__ __forceinline__ uint32_t lc_thread_index() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < 1024);
    return index;
}

// Adds to a counter in global memory, and gives its new value. What this thread has written, or has seen through a
// barrier, is visible to those that count after it. It costs less than two `__threadfence`s around an `atomicAdd`.
__device__ __forceinline__ int32_t lc_count_up(int32_t *counter, int32_t step) {
    int32_t before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(__cvta_generic_to_global(counter)), "r"(step)
                 : "memory");
    return before + step;
}

// lc_copy_async for 4, 8 or 16 bytes, aligned to their number. The smaller sizes can only go through L1.
template <int BYTES> __device__ __forceinline__ void lc_copy_bytes_async(void *shared, const void *global) {
    if constexpr (BYTES == 16) lc_copy_async(shared, global);
#if __CUDA_ARCH__ >= 800
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"((uint32_t)__cvta_generic_to_shared(shared)),
                     "l"(__cvta_generic_to_global(global)), "n"(BYTES)
                     : "memory");
#else
    else if constexpr (BYTES == 8) *(uint2 *)shared = *(const uint2 *)global;
    else *(uint32_t *)shared = *(const uint32_t *)global;
#endif
}

// lc_load_transposed without the transposition: a lane gets M[g, t], M[g, t+1] of each matrix, which is an `a` operand.
__device__ __forceinline__ void lc_load_fragment(const void *row, uint32_t (&a)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

// (x & mask) | bits, which the compiler makes two instructions if both are constants.
__device__ __forceinline__ uint32_t lc_mask_or(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

// On pairs of f16, each rounded once to the nearest, with subnormal numbers kept.
__device__ __forceinline__ uint32_t lc_sub_halves(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ __forceinline__ uint32_t lc_fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// The low half of a pair twice, or the HIGH one. An f16 instruction can take that as its operand for free.
template <bool HIGH> __device__ __forceinline__ uint32_t lc_both_halves(uint32_t pair) {
    if constexpr (HIGH) asm("{ .reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    else asm("{ .reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

// Hide how a number or an address in shared memory was found. A later loop then keeps it in a register, and does not
// find it again in each iteration; an enclosing loop does not work out all that follows from it beforehand.
__device__ __forceinline__ uint32_t lc_kept(uint32_t number) {
    asm volatile("" : "+r"(number));
    return number;
}

template <class T> __device__ __forceinline__ T *lc_kept_shared(T *address) {
    return (T *)__cvta_shared_to_generic(lc_kept((uint32_t)__cvta_generic_to_shared(address)));
}
