// The steps of `rfft`, for a group of threads; ir/fourier.py has the plan and the table. Each ends when all threads
// have done it. An array of n complex numbers has n real parts, then n imaginary ones, but a library's has them in
// pairs.
#pragma once
#include "kernel.cuh"

struct lc_complex {
    float re, im;
    LC_INLINE lc_complex operator+(lc_complex b) const { return {re + b.re, im + b.im}; }
    LC_INLINE lc_complex operator-(lc_complex b) const { return {re - b.re, im - b.im}; }
    LC_INLINE lc_complex operator*(lc_complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
    LC_INLINE lc_complex operator*(float scale) const { return {re * scale, im * scale}; }
    LC_INLINE lc_complex times_i() const { return {-im, re}; }
    LC_INLINE lc_complex conjugate() const { return {re, -im}; }
};

LC_INLINE lc_complex lc_at(const float *x, int apart, int i) { return {x[i], x[apart + i]}; }
LC_INLINE void lc_put(float *x, int apart, int i, lc_complex a) { x[i] = a.re, x[apart + i] = a.im; }

// The transform of 2, 4 or an odd number of points. Outputs k and RADIX - k share their products.
template <int RADIX> LC_INLINE void lc_small_dft(const lc_complex *a, const float *roots, lc_complex *out) {
    if constexpr (RADIX == 2) {
        out[0] = a[0] + a[1], out[1] = a[0] - a[1];
    } else if constexpr (RADIX == 4) {
        const lc_complex even = a[0] + a[2], odd = a[1] + a[3], near = a[0] - a[2], turned = (a[1] - a[3]).times_i();
        out[0] = even + odd, out[1] = near - turned, out[2] = even - odd, out[3] = near + turned;
    } else {
        out[0] = a[0];
#pragma unroll
        for (int k = 1; k <= RADIX / 2; k++) {
            lc_complex cosines = a[0], sines = {0, 0};
#pragma unroll
            for (int j = 1; j <= RADIX / 2; j++) {
                const lc_complex root = lc_at(roots, RADIX, j * k % RADIX);
                cosines = cosines + (a[j] + a[RADIX - j]) * root.re, sines = sines + (a[j] - a[RADIX - j]) * root.im;
            }
            out[0] = out[0] + a[k] + a[RADIX - k];
            out[k] = cosines + sines.times_i(), out[RADIX - k] = cosines - sines.times_i();
        }
    }
}

template <int RADIX, int GROUPS, int STRIDE, class Threads>
LC_INLINE void lc_fft_pass(Threads threads, const float *x, float *y, const float *factors) {
    constexpr int SIZE = RADIX * GROUPS * STRIDE;
    for (uint32_t i = threads.id; i < GROUPS * STRIDE; i += Threads::SIZE) {
        const int group = i / STRIDE;
        lc_complex a[RADIX], out[RADIX];
#pragma unroll
        for (int j = 0; j < RADIX; j++) a[j] = lc_at(x, SIZE, j * GROUPS * STRIDE + i);
        lc_small_dft<RADIX>(a, factors, out);
#pragma unroll
        for (int k = 0; k < RADIX; k++) {
            if (k && GROUPS > 1) out[k] = out[k] * lc_at(factors + 2 * RADIX, (RADIX - 1) * GROUPS, (k - 1) * GROUPS + group);
            lc_put(y, SIZE, (group * RADIX + k) * STRIDE + i % STRIDE, out[k]);
        }
    }
    threads.sync();
}

// Multiplies the first COUNT points, or their conjugates, by a factor each.
template <int COUNT, int SIZE, int CONJUGATE, class Threads>
LC_INLINE void lc_fft_weigh(Threads threads, float *x, const float *factors) {
    for (int i = threads.id; i < COUNT; i += Threads::SIZE) {
        const lc_complex a = lc_at(x, SIZE, i);
        lc_put(x, SIZE, i, (CONJUGATE ? a.conjugate() : a) * lc_at(factors, COUNT, i));
    }
    threads.sync();
}

// A real signal as complex points, and then zeros.
template <int LENGTH, int SIZE, bool PAIRS, class Threads, class Value>
LC_INLINE void lc_rfft_begin(Threads threads, float *x, Value value) {
    for (int i = threads.id; i < 2 * SIZE; i += Threads::SIZE) {
        const int sample = LENGTH % 2 == 0 ? i : i % 2 ? LENGTH : i / 2;
        x[PAIRS ? i : i % 2 * SIZE + i / 2] = sample < LENGTH ? value(sample) : 0.0f;
    }
    threads.sync();
}

// The signal's spectrum, from that of its points, which mixes those of the even and the odd samples.
template <int LENGTH, int SIZE, bool PAIRS, class Threads, class Store>
LC_INLINE void lc_rfft_end(Threads threads, const float *x, const float *table, Store store) {
    constexpr int BINS = LENGTH / 2 + 1;
    auto point = [&](int i) { return PAIRS ? lc_at(x, 1, 2 * i) : lc_at(x, SIZE, i); };
    for (int k = threads.id; k < BINS; k += Threads::SIZE) {
        lc_complex bin;
        if constexpr (LENGTH % 2) {
            bin = {point(k).re, k ? point(k).im : 0.0f};
        } else {
            const lc_complex a = point(k % (BINS - 1)), b = point((BINS - 1 - k) % (BINS - 1)).conjugate();
            bin = (a + b + (b - a).times_i() * lc_at(table, BINS, k)) * 0.5f;
        }
        store(0, k, bin.re), store(1, k, bin.im);
    }
    threads.sync();
}

// The driver of the kernels before and after a library's transform. The data area has each task's lines of points.
template <class K, class Launch> LC_INLINE void lc_lines(const Launch &launch) {
    const int64_t tasks = (int64_t)lc_begin(launch) * K::PARTS;
    lc_site site = {launch.args};
    for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
        site.row = launch.rows + task / K::PARTS;
        site.part = task % K::PARTS;
        site.ports[0] = (float *)launch.areas[LC_AREA_DATA] + task * K::FLOATS;
        K::lines(lc_thread_block<K::THREADS>{(int)threadIdx.x}, site);
    }
}
