// Measures the machine's limits, with the instructions that the kernels use.
#pragma once
#include "pool.h"
#include "vector.h"

enum { CHAINS = LC_REGISTERS >= 32 ? 16 : 6, ITERATIONS = 1 << 21 }; // enough chains to hide the latency

// Chains share their inputs, so that loads do not set the limit, unless the compiler could then share their products.
#if defined(LC_VNNI) || defined(LC_DOTPROD)
enum { APART = 0 };
#else
enum { APART = 32 };
#endif

typedef struct {
    const char *memory;
    int64_t bytes;
    int32_t streams;
} probe;

static void keep(vf value) {
    volatile float sink = vf_sum_across(value);
    (void)sink;
}

static void read_memory(worker *self) {
    const probe *job = self->pool->context;
    int64_t range = job->bytes / self->pool->threads / job->streams / 4096 * 4096 - 4096 / job->streams; // staggered
    const uint8_t *start = (const uint8_t *)job->memory + range * job->streams * self->id;
    vi seen = vi_splat(0);
    for (const uint8_t *line = start; line < start + range; line += 64) {
        for (const uint8_t *at = line; at < line + job->streams * range; at += range) {
            if (job->streams == LC_STREAMS) lc_stream_on(lc_stream_start(at), at + 64);
            seen = vi_or(seen, vi_load(at));
        }
    }
    keep(vf_from_int(seen));
}

static void multiply_floats(worker *self) {
    const probe *job = self->pool->context;
    vf sums[CHAINS], x = vf_splat(*(const float *)job->memory);
    LC_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vf_load((const float *)job->memory + 16 * i); // so no lanes are known equal
    for (int32_t n = 0; n < ITERATIONS; n++)
        LC_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vf_fma(x, x, sums[i]);
    LC_UNROLL for (int i = 0; i < CHAINS; i++) keep(sums[i]);
}

static void multiply_bytes(worker *self) {
    const int8_t *inputs = (const int8_t *)((const probe *)self->pool->context)->memory;
    vi sums[CHAINS], w = vi_load(inputs);
    LC_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vi_load(inputs + 64 * i);
    for (int32_t n = 0; n < ITERATIONS; n += 8) {
        __asm__ volatile("" ::: "memory"); // or the products would be computed once
        LC_UNROLL for (int step = 0; step < 8; step++)
            LC_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vi_dot(sums[i], w, inputs + APART * i + 4 * step);
    }
    LC_UNROLL for (int i = 0; i < CHAINS; i++) keep(vf_from_int(sums[i]));
}

static double best_rate(lc_pool *pool, void (*job)(worker *), probe *context, double amount) {
    double best = 0;
    for (int trial = 0; trial < 3; trial++) {
        double start = now();
        if (!run_on_all(pool, job, context)) return 0;
        best = fmax(best, amount / (now() - start));
    }
    return best;
}

int32_t lc_measure(lc_pool *pool, const char *memory, int64_t bytes, double *rates) {
    probe context = {memory, bytes, 1};
    for (rates[0] = 0; context.streams <= 8; context.streams *= 2)
        rates[0] = fmax(rates[0], best_rate(pool, read_memory, &context, (double)bytes));
    double vectors = (double)pool->threads * ITERATIONS * CHAINS;
    rates[1] = best_rate(pool, multiply_floats, &context, vectors * 16);
    rates[2] = best_rate(pool, multiply_bytes, &context, vectors * 64);
    return rates[2] > 0 ? 0 : -1;
}
