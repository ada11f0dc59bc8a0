// Chooses the next token on the device and makes it the input of the next step, so that steps follow one another
// without the host. It keeps the distribution of `lanes/text/sampling.py`.
#pragma once
#include "lines.cuh"

// Gumbel noise, from the SplitMix64 hash of a counter.
LC_INLINE float lc_gumbel(unsigned long long seed, int draw, int token) {
    unsigned long long z = seed + ((unsigned long long)draw << 32 | (uint32_t)token) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return -logf(-log1pf(-((float)((z ^ z >> 31) >> 41) + 0.5f) / 8388608.0f));
}

extern "C" __global__ void __launch_bounds__(LC_SAMPLER_THREADS, 1) lc_sample(const lc_sampling job) {
    lc_await_previous();
    const lc_thread_block<LC_SAMPLER_THREADS> threads = {(int)threadIdx.x};
    const lc_sampler &s = *job.sampler;
    const int size = s.size, step = s.done;
    float *const logits = job.logits; // each thread keeps to its own elements

    auto best_of = [&](auto value) {
        lc_ranked best = {INT32_MIN, INT32_MAX};
#pragma unroll 8
        for (int id = threads.id; id < size; id += threads.SIZE)
            if (const lc_ranked offer = {lc_rank(value(id)), id}; offer.before(best)) best = offer;
        const int32_t rank = threads.reduce(best.rank, [](int32_t a, int32_t b) { return max(a, b); });
        return threads.reduce(best.rank == rank ? best.id : INT32_MAX, [](int32_t a, int32_t b) { return min(a, b); });
    };
    auto sum_above = [&](int64_t floor, auto term) {
        float sum = 0;
#pragma unroll 8
        for (int id = threads.id; id < size; id += threads.SIZE)
            sum += lc_rank(logits[id]) > floor ? term(logits[id]) : 0.0f;
        return threads.reduce(sum, [](float a, float b) { return a + b; });
    };
    // A rank from which on there are just the k largest logits, and any that tie with the last.
    auto top_k_floor = [&](int64_t high) {
        int32_t own = INT32_MIN;
#pragma unroll 8
        for (int id = threads.id; id < size; id += threads.SIZE) own = max(own, lc_rank(logits[id]));
        int64_t low = INT32_MIN;
        auto narrow = [&](int64_t top, auto count_from) {
            while (low < top) {
                const int64_t middle = top - (top - low) / 2;
                const float count = count_from(middle);
                if (count >= s.top_k) low = middle;
                if (count <= s.top_k) top = count == s.top_k ? middle : middle - 1;
            }
        };
        // The threads' own maxima give a close floor first, without a sweep over the logits for each try.
        narrow(high, [&](int64_t rank) {
            return threads.reduce(own >= rank ? 1.0f : 0.0f, [](float a, float b) { return a + b; });
        });
        narrow(high, [&](int64_t rank) { return sum_above(rank - 1, [](float) { return 1.0f; }); });
        return low;
    };

    for (int id = threads.id; id < size && s.penalty != 1; id += threads.SIZE)
        if (job.seen[id]) logits[id] = logits[id] > 0 ? logits[id] / s.penalty : logits[id] * s.penalty;
    int token = best_of([&](int id) { return logits[id]; });
    const float peak = logits[token], inverse = s.inverse_temperature;
    const bool finite = fabsf(peak) < INFINITY;
    if (finite && inverse != 0) {
        auto weight = [&](float logit) { return __expf((logit - peak) * inverse); };
        int64_t least = s.top_k > 0 && s.top_k < size ? top_k_floor(lc_rank(peak)) : INT32_MIN;
        const float nucleus = s.top_p < 1 ? s.top_p * sum_above(least - 1, weight) : 0.0f;
        // A token is inside top-p if the likelier ones weigh less than the nucleus. A miss leaves only those.
        for (int draw = step;; draw += LC_BURST) {
            token = best_of([&](int id) {
                const bool kept = lc_rank(logits[id]) >= least && weight(logits[id]) >= s.min_p;
                return kept ? (logits[id] - peak) * inverse + lc_gumbel(s.seed, draw, id) : -INFINITY;
            });
            least = (int64_t)lc_rank(logits[token]) + 1;
            if (s.top_p >= 1 || logits[token] == peak || sum_above(least - 1, weight) < nucleus) break;
        }
    }
    if (threads.id) return;
    job.sampler->tokens[step] = finite ? token : -1;
    job.sampler->done = step + 1;
    job.seen[token] = 1;
    *job.token = token;
    for (lc_row *row : job.rows) row->pos++;
}
