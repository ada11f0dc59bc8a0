// The steps of `rfft`; ir/fourier.py has the plan and the table. All sizes are constants where these are inlined.
// An array of n complex numbers has n real parts, then n imaginary ones. No sum runs across vector lanes.
#pragma once
#include "scalars.h"

typedef struct {
    float re, im;
} lc_complex;

LC_INLINE lc_complex lc_at(const float *x, int64_t count, int64_t i) { return (lc_complex){x[i], x[count + i]}; }
LC_INLINE void lc_put(float *x, int64_t count, int64_t i, lc_complex a) { x[i] = a.re, x[count + i] = a.im; }
LC_INLINE lc_complex lc_plus(lc_complex a, lc_complex b) { return (lc_complex){a.re + b.re, a.im + b.im}; }
LC_INLINE lc_complex lc_minus(lc_complex a, lc_complex b) { return (lc_complex){a.re - b.re, a.im - b.im}; }
LC_INLINE lc_complex lc_times_i(lc_complex a) { return (lc_complex){-a.im, a.re}; }

LC_INLINE lc_complex lc_times(lc_complex a, lc_complex b) {
    return (lc_complex){lc_fma(a.re, b.re, -(a.im * b.im)), lc_fma(a.re, b.im, a.im * b.re)};
}

LC_INLINE lc_complex lc_plus_scaled(lc_complex sum, float scale, lc_complex a) {
    return (lc_complex){lc_fma(scale, a.re, sum.re), lc_fma(scale, a.im, sum.im)};
}

// The transform of 2, 4 or an odd number of points. Outputs k and radix - k share their products.
LC_INLINE void lc_small_dft(int radix, const lc_complex *a, const float *roots, lc_complex *out) {
    if (radix == 2) {
        out[0] = lc_plus(a[0], a[1]), out[1] = lc_minus(a[0], a[1]);
    } else if (radix == 4) {
        lc_complex even = lc_plus(a[0], a[2]), odd = lc_plus(a[1], a[3]);
        lc_complex near = lc_minus(a[0], a[2]), turned = lc_times_i(lc_minus(a[1], a[3]));
        out[0] = lc_plus(even, odd), out[2] = lc_minus(even, odd);
        out[1] = lc_minus(near, turned), out[3] = lc_plus(near, turned);
    } else {
        out[0] = a[0];
        LC_UNROLL for (int k = 1; k <= radix / 2; k++) {
            lc_complex cosines = a[0], sines = {0, 0};
            LC_UNROLL for (int j = 1; j <= radix / 2; j++) {
                lc_complex root = lc_at(roots, radix, j * k % radix);
                cosines = lc_plus_scaled(cosines, root.re, lc_plus(a[j], a[radix - j]));
                sines = lc_plus_scaled(sines, root.im, lc_minus(a[j], a[radix - j]));
            }
            out[0] = lc_plus(out[0], lc_plus(a[k], a[radix - k]));
            out[k] = lc_plus(cosines, lc_times_i(sines)), out[radix - k] = lc_minus(cosines, lc_times_i(sines));
        }
    }
}

LC_INLINE void lc_butterfly(int radix, int64_t groups, int64_t stride, int64_t group, int64_t within,
                            const float *restrict x, float *restrict y, const float *restrict factors) {
    const int64_t size = radix * groups * stride;
    lc_complex a[LC_LARGEST_RADIX], out[LC_LARGEST_RADIX];
    LC_UNROLL for (int j = 0; j < radix; j++) a[j] = lc_at(x, size, (j * groups + group) * stride + within);
    lc_small_dft(radix, a, factors, out);
    LC_UNROLL for (int k = 0; k < radix; k++) {
        if (k && groups > 1)
            out[k] = lc_times(out[k], lc_at(factors + 2 * radix, (radix - 1) * groups, (k - 1) * groups + group));
        lc_put(y, size, (group * radix + k) * stride + within, out[k]);
    }
}

LC_INLINE void lc_fft_pass(int radix, int64_t groups, int64_t stride, const float *x, float *y, const float *factors) {
    if (stride == 1) {
        LC_SIMD for (int64_t group = 0; group < groups; group++)
            lc_butterfly(radix, groups, 1, group, 0, x, y, factors);
        return;
    }
    for (int64_t group = 0; group < groups; group++)
        LC_SIMD for (int64_t within = 0; within < stride; within++)
            lc_butterfly(radix, groups, stride, group, within, x, y, factors);
}

LC_INLINE void lc_weigh_point(int64_t count, int64_t size, int conjugate, int64_t i, float *x, const float *factors) {
    lc_put(x, size, i, lc_times((lc_complex){x[i], conjugate ? -x[size + i] : x[size + i]}, lc_at(factors, count, i)));
}

// Multiplies the first `count` points, or their conjugates, by a factor each.
LC_INLINE void lc_fft_weigh(int64_t count, int64_t size, int conjugate, float *x, const float *factors) {
    LC_SIMD for (int64_t i = 0; i < count; i++) lc_weigh_point(count, size, conjugate, i, x, factors);
}

// A real signal as complex points, and then zeros.
LC_INLINE void lc_rfft_begin(int64_t length, int64_t size, const float *signal, float *x) {
    const int64_t odd = length % 2, points = odd ? length : length / 2;
    LC_SIMD for (int64_t i = 0; i < points; i++)
        x[i] = signal[odd ? i : 2 * i], x[size + i] = odd ? 0 : signal[2 * i + 1];
    LC_SIMD for (int64_t i = points; i < size; i++) x[i] = x[size + i] = 0;
}

// Parts the spectra of the even and the odd samples, and joins them.
LC_INLINE void lc_unfold_bin(int64_t bins, int64_t size, int64_t k, const float *x, float *out, const float *table) {
    lc_complex a = lc_at(x, size, k), b = lc_at(x, size, bins - 1 - k);
    lc_complex even = {0.5f * (a.re + b.re), 0.5f * (a.im - b.im)}, odd = {0.5f * (a.im + b.im), 0.5f * (b.re - a.re)};
    lc_put(out, bins, k, lc_plus(even, lc_times(odd, lc_at(table, bins, k))));
}

// The signal's spectrum, from that of its points.
LC_INLINE void lc_rfft_end(int64_t length, int64_t size, const float *x, float *out, const float *table) {
    const int64_t bins = length / 2 + 1;
    if (length % 2) {
        lc_put(out, bins, 0, (lc_complex){x[0], 0});
        LC_SIMD for (int64_t k = 1; k < bins; k++) out[k] = x[k], out[bins + k] = x[size + k];
        return;
    }
    lc_put(out, bins, 0, (lc_complex){x[0] + x[size], 0});
    LC_SIMD for (int64_t k = 1; k < bins - 1; k++) lc_unfold_bin(bins, size, k, x, out, table);
    lc_put(out, bins, bins - 1, (lc_complex){x[0] - x[size], 0});
}
