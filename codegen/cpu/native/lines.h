// Routines that generated code runs on one whole axis.
#pragma once

// GCC would turn a short loop of vector copies into `rep movs`, or into narrow moves that stall the next load.
// Before GCC 12, this pragma also reset options of the command line.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif

#include "scalars.h"
#include "wide.h"

// Clang would unroll a short loop whole, and then not know that its iterations are independent.
#ifdef __clang__
#undef LC_SIMD
#define LC_SIMD LC_PRAGMA(clang loop vectorize(assume_safety) unroll(disable))
#endif

#include "fourier.h"
#include "ranking.h"

// The running totals of a reduction. Compilers keep an array of scalars in memory, and an array of vectors in
// registers.
#if defined(__AVX512F__) && !defined(__clang__) // clang keeps its loops to 256 bits
enum { LC_VECTOR = 16 };
#elif defined(__AVX__)
enum { LC_VECTOR = 8 };
#else
enum { LC_VECTOR = 4 };
#endif

// With fewer than four vectors of totals, each step would wait for the last. So a reduction that allows it gets a
// second chain of them, and its terms go to the two alternately.
#define LC_TOTALS(type, count, start, most_chains)                                                                     \
    typedef type lc_total;                                                                                             \
    typedef type lc_totals __attribute__((vector_size(sizeof(type) * LC_VECTOR), aligned(4), may_alias));              \
    enum { LC_VECTORS = (count) / LC_VECTOR, LC_CHAINS = LC_VECTORS < 4 ? (most_chains) : 1 };                         \
    lc_totals totals[LC_CHAINS * LC_VECTORS];                                                                          \
    LC_UNROLL for (int v = 0; v < LC_CHAINS * LC_VECTORS; v++) totals[v] = (lc_totals){0} + (type)(start)

// Runs a block for each lane, in which `total` is that lane's in one chain.
#define LC_EACH_TOTAL(chain, lane, ...)                                                                                \
    LC_UNROLL for (int v = 0; v < LC_VECTORS; v++) {                                                                   \
        lc_total held[LC_VECTOR];                                                                                      \
        *(lc_totals *)held = totals[chain * LC_VECTORS + v];                                                           \
        LC_SIMD for (int64_t within = 0; within < LC_VECTOR; within++) {                                               \
            const int64_t lane = v * LC_VECTOR + within;                                                               \
            lc_total total = held[within];                                                                             \
            __VA_ARGS__ held[within] = total;                                                                          \
        }                                                                                                              \
        totals[chain * LC_VECTORS + v] = *(lc_totals *)held;                                                           \
    }

// Declares an array of the totals, one chain after the other.
#define LC_RESULTS(name)                                                                                               \
    lc_total name[LC_CHAINS * LC_VECTORS * LC_VECTOR];                                                                 \
    LC_UNROLL for (int v = 0; v < LC_CHAINS * LC_VECTORS; v++)((lc_totals *)name)[v] = totals[v]

// Whether a later value outranks an earlier one. NaN counts as the largest.
#define LC_OUTRANKS(later, earlier) (later > earlier || (later != later && earlier == earlier))

// Offers the values of an axis in order to the best k so far, which are sorted, largest first.
#define LC_TOP_K(type)                                                                                                 \
    LC_INLINE void lc_top_k_##type(type *values, int32_t *ids, int64_t k, int64_t id, type value) {                    \
        if (id >= k && !LC_OUTRANKS(value, values[k - 1])) return;                                                     \
        int64_t at = lc_least(id, k - 1);                                                                              \
        for (; at > 0 && LC_OUTRANKS(value, values[at - 1]); at--) {                                                   \
            values[at] = values[at - 1];                                                                               \
            ids[at] = ids[at - 1];                                                                                     \
        }                                                                                                              \
        values[at] = value;                                                                                            \
        ids[at] = (int32_t)id;                                                                                         \
    }
LC_TOP_K(double)
LC_TOP_K(int64_t)

LC_INLINE void lc_lookup(const lc_matrix *table, int64_t row, int32_t inputs, float *out) {
    table->format->read_row(table->data + row / LC_PANEL * table->panel_bytes, row % LC_PANEL, inputs, out);
}

// f16 to f32. Compilers do not find the instruction for this, and its header would slow every build.
LC_INLINE void lc_widen(float *to, const uint16_t *from, int64_t count) {
    int64_t at = 0;
#ifdef __F16C__
    typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
    LC_PRAGMA(GCC unroll 4) for (; at + 8 <= count; at += 8) {
        eight wide;
        __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "m"(*(const uint16_t(*)[8])(from + at)));
        *(eight *)(to + at) = wide;
    }
#endif
    LC_SIMD for (int64_t rest = at; rest < count; rest++) to[rest] = lc_from_half(from[rest]);
}

enum { LC_PIECE = 32 }; // elements

// Asks for some elements that will soon be needed. They may lie past the end of their array.
#define lc_fetch(from, count)                                                                                          \
    LC_UNROLL for (size_t at = 0; at < (count) * sizeof *(from); at += 64) __builtin_prefetch((char *)(from) + at)

// Stores past the caches where it can. The locked instruction of the next barrier orders these stores.
LC_INLINE void lc_stream(void *to, const void *from, size_t bytes) {
#ifdef __SSE__
    typedef float four __attribute__((vector_size(16), may_alias));
    if (!((uintptr_t)to % 16)) {
        LC_UNROLL for (size_t at = 0; at < bytes; at += 16) {
            four value;
            memcpy(&value, (const char *)from + at, 16);
#ifdef __clang__
            __builtin_nontemporal_store(value, (four *)((char *)to + at));
#else
            __builtin_ia32_movntps((float *)((char *)to + at), value);
#endif
        }
        return;
    }
#endif
    memcpy(to, from, bytes);
}
