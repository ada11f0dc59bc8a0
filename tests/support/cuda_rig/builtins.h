// What NVRTC gives a kernel without any header, for the host's C++ compiler.
#pragma once
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static // one block runs at a time
#define RIG_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim; // constant, as far as one fiber can tell
constexpr int warpSize = 32;

#define RIG_VECTORS(name, T)                                                                                           \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                                                 \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                                                           \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                                         \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
RIG_VECTORS(uint, unsigned)
RIG_VECTORS(float, float)

// Arithmetic

#define RIG_UNARY(name)                                                                                                \
    extern "C" float name##f(float) noexcept;                                                                          \
    extern "C" double name(double) noexcept;
#define RIG_BINARY(name)                                                                                               \
    extern "C" float name##f(float, float) noexcept;                                                                   \
    extern "C" double name(double, double) noexcept;
RIG_UNARY(exp) RIG_UNARY(exp2) RIG_UNARY(expm1) RIG_UNARY(log) RIG_UNARY(log2) RIG_UNARY(log10) RIG_UNARY(log1p)
RIG_UNARY(sin) RIG_UNARY(cos) RIG_UNARY(tan) RIG_UNARY(atan) RIG_UNARY(tanh) RIG_UNARY(erf) RIG_UNARY(erfc)
RIG_UNARY(sqrt) RIG_UNARY(fabs) RIG_UNARY(floor) RIG_UNARY(ceil) RIG_UNARY(trunc) RIG_UNARY(round) RIG_UNARY(rint)
RIG_UNARY(nearbyint)
RIG_BINARY(pow) RIG_BINARY(fmod) RIG_BINARY(fmax) RIG_BINARY(fmin) RIG_BINARY(copysign) RIG_BINARY(atan2)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
extern "C" float ldexpf(float, int) noexcept;
extern "C" void sincosf(float, float *, float *) noexcept;
extern "C" void sincos(double, double *, double *) noexcept;
extern "C" void *memcpy(void *, const void *, size_t) noexcept;
extern "C" void *memset(void *, int, size_t) noexcept;
extern "C" int printf(const char *, ...);

#define __expf(x) expf(x) // libm has functions of its own by these names
#define __logf(x) logf(x)
inline void sincospi(double x, double *sine, double *cosine) { sincos(fmod(x, 2) * 3.141592653589793, sine, cosine); }

template <class A, class B> inline auto min(A a, B b) {
    decltype(a + b) x = a, y = b;
    return x < y || y != y ? x : y;
}
template <class A, class B> inline auto max(A a, B b) {
    decltype(a + b) x = a, y = b;
    return x > y || y != y ? x : y;
}
inline int abs(int x) { return x < 0 ? 0u - x : x; }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    auto pick = [&](int place) { return unsigned(bytes >> 8 * (selector >> 4 * place & 7) & 255) << 8 * place; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

// Memory. A fiber is never interrupted, so any update is atomic.

template <class T> struct RigSame { typedef T Type; };
#define RIG_ATOMIC(name, update)                                                                                       \
    template <class T> inline T name(T *address, typename RigSame<T>::Type value) {                                    \
        T old = *address;                                                                                              \
        *address = update;                                                                                             \
        return old;                                                                                                    \
    }
RIG_ATOMIC(atomicAdd, old + value)
RIG_ATOMIC(atomicMin, min(old, value))
template <class T> inline T __ldcg(const T *address) { return *address; }
template <class T> inline T __ldg(const T *address) { return *address; }
inline void __threadfence() {}

// Warps and blocks

inline void __syncthreads(RIG_SITE) { rig_barrier(file, line); }
inline void __syncwarp(unsigned mask = ~0u, RIG_SITE) { rig_warp(mask, [](void *const *, unsigned) {}, nullptr, file, line); }

template <class T> struct RigShuffle {
    T value, result;
    int source;
};
template <class T, int KIND> inline T rig_shuffle(unsigned mask, T value, int source, const char *file, int line) {
    RigShuffle<T> mine{value, value, source};
    auto instruction = [](void *const *lanes, unsigned mask) __attribute__((no_sanitize("alignment"))) {
        for (unsigned left = mask; left; left &= left - 1) {
            auto *to = (RigShuffle<T> *)lanes[__builtin_ctz(left)];
            if (mask >> to->source & 1) to->result = ((RigShuffle<T> *)lanes[to->source])->value;
            else memset(&to->result, 0xff, sizeof(T)); // undefined on a device
        }
    };
    rig_warp(mask, instruction, &mine, file, line);
    return mine.result;
}
// `lane` is the caller's, and `first` that of its segment of `width` lanes.
#define RIG_SHUFFLE(name, kind, source)                                                                                \
    template <class T> inline auto name(unsigned mask, T value, int n, int width = 32, RIG_SITE) {                     \
        int lane = threadIdx.x % 32, first = lane & -width;                                                            \
        return rig_shuffle<decltype(+value), kind>(mask, value, source, file, line);                                   \
    }
RIG_SHUFFLE(__shfl_sync, 0, first + (n & (width - 1)))
RIG_SHUFFLE(__shfl_xor_sync, 3, (lane ^ (n & 31)) < first + width ? lane ^ (n & 31) : lane)

inline int __any_sync(unsigned mask, int holds, RIG_SITE) {
    auto instruction = [](void *const *lanes, unsigned mask) {
        int any = 0;
        for (unsigned left = mask; left; left &= left - 1) any |= *(int *)lanes[__builtin_ctz(left)] != 0;
        for (unsigned left = mask; left; left &= left - 1) *(int *)lanes[__builtin_ctz(left)] = any;
    };
    rig_warp(mask, instruction, &holds, file, line);
    return holds;
}

// The table of kernels

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

template <class Params> constexpr int rig_params_size(void (*)(Params)) { return sizeof(Params); }
template <class Params> inline void rig_call(void (*kernel)(Params), const void *bytes) {
    alignas(Params) char params[sizeof(Params)];
    memcpy(params, bytes, sizeof(Params));
    kernel(*(Params *)params);
}
constexpr int rig_max_threads(int threads = 1024, int blocks = 0) { return threads; }
#define RIG_KERNEL(name, ...)                                                                                          \
    {#name, [](const void *params) { rig_call(name, params); }, rig_params_size(name), rig_max_threads(__VA_ARGS__)},

#ifndef RIG_SANITIZED
// With no sanitizer's runtime in the process, a misaligned access becomes a fault of the launch.
struct RigSourceLocation {
    const char *file;
    unsigned line, column;
};
extern "C" __attribute__((visibility("hidden"), used)) void __ubsan_handle_type_mismatch_v1_abort(void *place, void *address) {
    rig_fault("misaligned address %p at %s:%u", address, ((RigSourceLocation *)place)->file, ((RigSourceLocation *)place)->line);
}
#endif
