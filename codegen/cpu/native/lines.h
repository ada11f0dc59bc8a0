// Routines that generated code runs on one whole axis.
#pragma once

// GCC would turn a short loop of vector copies into `rep movs`, or into narrow moves that stall the next load.
// Before GCC 12, this pragma also reset options of the command line.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif

#include "scalars.h"

// Clang would unroll a short loop whole, and then not know that its turns are independent.
#ifdef __clang__
#undef LC_SIMD
#define LC_SIMD LC_PRAGMA(clang loop vectorize(assume_safety) unroll(disable))
#endif

// The running totals of a fold. Compilers keep an array of scalars in memory, and an array of vectors in registers.
#ifdef __AVX__
enum { LC_VECTOR = 8 };
#else
enum { LC_VECTOR = 4 };
#endif

#define LC_TOTALS(type, count, start)                                                                                  \
    typedef type lc_total;                                                                                             \
    typedef type lc_totals __attribute__((vector_size(4 * LC_VECTOR), aligned(4), may_alias));                         \
    enum { LC_VECTORS = (count) / LC_VECTOR };                                                                         \
    lc_totals totals[LC_VECTORS];                                                                                      \
    LC_UNROLL for (int v = 0; v < LC_VECTORS; v++) totals[v] = (lc_totals){0} + (type)(start)

// Runs a block for each lane, in which `total` is that lane's.
#define LC_EACH_TOTAL(lane, ...)                                                                                       \
    LC_UNROLL for (int v = 0; v < LC_VECTORS; v++) {                                                                   \
        lc_total held[LC_VECTOR];                                                                                      \
        *(lc_totals *)held = totals[v];                                                                                \
        LC_SIMD for (int64_t within = 0; within < LC_VECTOR; within++) {                                               \
            const int64_t lane = v * LC_VECTOR + within;                                                               \
            lc_total total = held[within];                                                                             \
            __VA_ARGS__ held[within] = total;                                                                          \
        }                                                                                                              \
        totals[v] = *(lc_totals *)held;                                                                                \
    }

// Declares an array of the totals.
#define LC_RESULTS(name)                                                                                               \
    lc_total name[LC_VECTORS * LC_VECTOR];                                                                             \
    LC_UNROLL for (int v = 0; v < LC_VECTORS; v++)((lc_totals *)name)[v] = totals[v]

// Whether a later value outranks an earlier one. NaN counts as the largest.
LC_INLINE int lc_outranks(double later, double earlier) {
    return later > earlier || (later != later && earlier == earlier);
}

// Offers the values of an axis in order to the best k so far, which are sorted, largest first.
LC_INLINE void lc_top_k(double *values, int32_t *ids, int64_t k, int64_t id, double value) {
    if (id >= k && !lc_outranks(value, values[k - 1])) return;
    int64_t at = lc_least(id, k - 1);
    for (; at > 0 && lc_outranks(value, values[at - 1]); at--) {
        values[at] = values[at - 1];
        ids[at] = ids[at - 1];
    }
    values[at] = value;
    ids[at] = (int32_t)id;
}

typedef struct {
    double re, im;
} lc_complex;

// The transform of x[0], x[stride], ..., n values in all, by the least prime factor of n at each level.
// roots[i * stride] is e^(-2 pi i / n). `spare` holds n values. A prime length p costs p * p steps.
__attribute__((unused)) static void lc_fft(const float *x, int64_t n, int64_t stride, const lc_complex *roots,
                                           lc_complex *out, lc_complex *spare) {
    if (n == 1) {
        out[0] = (lc_complex){x[0], 0};
        return;
    }
    int64_t radix = 2;
    while (n % radix) radix = radix * radix > n ? n : radix + 1;
    int64_t rest = n / radix;
    for (int64_t r = 0; r < radix; r++)
        lc_fft(x + r * stride, rest, stride * radix, roots, spare + r * rest, out + r * rest);
    for (int64_t k = 0; k < n; k++) {
        lc_complex sum = {0, 0};
        for (int64_t r = 0, turn = 0; r < radix; r++, turn = turn + k < n ? turn + k : turn + k - n) {
            lc_complex a = spare[r * rest + k % rest], w = roots[turn * stride];
            sum.re += a.re * w.re - a.im * w.im;
            sum.im += a.re * w.im + a.im * w.re;
        }
        out[k] = sum;
    }
}

// `work` holds 3 n values, and the spectrum is left in the first n.
__attribute__((unused)) static void lc_rfft(const float *x, int64_t n, lc_complex *work) {
    lc_complex *roots = work + 2 * n;
    for (int64_t i = 0; i < n; i++) {
        double angle = -6.283185307179586 * (double)i / (double)n;
        roots[i] = (lc_complex){cos(angle), sin(angle)};
    }
    lc_fft(x, n, 1, roots, work, work + n);
}

LC_INLINE void lc_lookup(const lc_matrix *table, int64_t row, int32_t inputs, float *out) {
    table->format->read_row(table->data + row / LC_PANEL * table->panel_bytes, row % LC_PANEL, inputs, out);
}
