// Chooses a token from each row of logits, with the distribution of `lanes/text/sampling.py`, and finds what its
// log-probabilities need. A thread block takes a row. Sums go in a fixed order and atomics only count, so a row's
// result depends on nothing but its logits and its record.
#pragma once
#include "lines.cuh"

namespace lc_sampler {

using lc_sampler_threads = lc_thread_block<LC_SAMPLER_THREADS>;
constexpr int32_t LC_NO_RANK = INT32_MIN, LC_ANY_RANK = INT32_MIN + 1; // `lc_rank` of a float never gives the first

LC_INLINE float lc_unrank(int32_t rank) { return __int_as_float(rank < 0 ? rank ^ INT32_MAX : rank); }

LC_INLINE float lc_total(lc_sampler_threads threads, float own) {
    return threads.reduce(own, [](float a, float b) { return a + b; });
}

// The id that comes with the largest rank. Among equals it is the least.
LC_INLINE int lc_best_id(lc_sampler_threads threads, int32_t rank, int id) {
    const uint64_t own = (uint64_t)((uint32_t)rank ^ 0x80000000u) << 32 | ~(uint32_t)id;
    return ~(uint32_t)threads.reduce(own, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
}

// Visits a thread's column of a row: the ids from its own on, a block's size apart. The loads of several go first.
template <class Visit> LC_INLINE void lc_sweep(const float *row, int size, Visit visit) {
    constexpr int AT_ONCE = 8, APART = LC_SAMPLER_THREADS;
#pragma unroll 1
    for (int first = threadIdx.x; first < size; first += AT_ONCE * APART) {
        float values[AT_ONCE];
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) values[n] = first + n * APART < size ? row[first + n * APART] : 0.0f;
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++)
            if (first + n * APART < size) visit(first + n * APART, values[n]);
    }
}

// A column, with its three largest ranks. Few columns hold three of a row's likeliest tokens, so most questions about
// those are answered from registers.
struct lc_column {
    const float *row;
    int size, best = 0;
    int32_t first = LC_NO_RANK, second = LC_NO_RANK, third = LC_NO_RANK;

    LC_INLINE lc_column(const float *row, int size) : row(row), size(size) {
        lc_sweep(row, size, [&](int id, float value) {
            const int32_t rank = lc_rank(value);
            if (rank > first) best = id;
            third = max(third, min(second, rank));
            second = max(second, min(first, rank));
            first = max(first, rank);
        });
    }

    template <class Visit> LC_INLINE void ranks_from(int32_t floor, Visit visit) const {
        if (third >= floor) {
            lc_sweep(row, size, [&](int, float value) {
                if (lc_rank(value) >= floor) visit(lc_rank(value));
            });
            return;
        }
        if (first >= floor) visit(first);
        if (second >= floor) visit(second);
    }

    template <class Visit> LC_INLINE void ids_from(int32_t floor, Visit visit) const {
        if (second >= floor) {
            lc_sweep(row, size, [&](int id, float value) {
                if (lc_rank(value) >= floor) visit(id, lc_rank(value));
            });
        } else if (first >= floor) {
            visit(best, first);
        }
    }
};

struct lc_cut {
    int32_t key;
    int wanted, equal; // how many of the k largest have this key, and how many of all
};

// Counts the keys that begin with the `known` bytes, by their next. Both are of a key's distance below INT32_MAX.
struct lc_tally {
    int *bins;
    int32_t known;
    int shift;

    LC_INLINE void operator()(int32_t key) const {
        if (const uint32_t bin = (uint32_t)(key ^ INT32_MAX ^ known) >> shift; bin < 256) atomicAdd(bins + bin, 1);
    }
};

// The k-th largest of the keys that the threads offer, by radix selection: a histogram for each byte, from the top.
template <class Offer> LC_INLINE lc_cut lc_select(lc_sampler_threads threads, int k, Offer offer) {
    int *const bins = lc_exchange<int, 256>(); // the largest byte's first
    lc_cut *const found = lc_exchange<lc_cut, 1>();
    lc_cut cut = {0, k, 0}; // until the end, its key holds the known bytes
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threads.id < 256) bins[threads.id] = 0;
        threads.sync();
        offer(lc_tally{bins, cut.key, shift});
        threads.sync();
        if (const int lane = threads.id; lane < 32) {
            int own = 0;
            for (int n = 0; n < 8; n++) own += bins[8 * lane + n];
            int before = own;
            for (int apart = 1; apart < 32; apart *= 2) {
                const int theirs = __shfl_sync(LC_ALL_LANES, before, max(lane - apart, 0));
                if (lane >= apart) before += theirs;
            }
            before -= own;
            for (int bin = 8 * lane; bin < 8 * lane + 8; before += bins[bin++])
                if (before < cut.wanted && cut.wanted <= before + bins[bin])
                    *found = {(int32_t)(cut.key | (uint32_t)bin << shift), cut.wanted - before, bins[bin]};
        }
        threads.sync();
        cut = *found;
    }
    cut.key ^= INT32_MAX;
    return cut;
}

// The k-th largest rank of a row. That of the columns' maxima comes first: it is a floor that few ranks reach.
LC_INLINE lc_cut lc_kth_rank(lc_sampler_threads threads, const lc_column &column, int k) {
    int32_t floor = LC_ANY_RANK;
    if (k <= threads.SIZE) floor = max(floor, lc_select(threads, k, [&](lc_tally count) { count(column.first); }).key);
    return lc_select(threads, k, [&](lc_tally count) { column.ranks_from(floor, count); });
}

// SplitMix64's output for a counter.
LC_INLINE uint64_t lc_random(uint64_t seed, uint64_t counter) {
    uint64_t z = seed + (counter + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}

// Divided by exponential noise, each of several weights is the largest in proportion to its size. Unlike a search of
// running sums, such a race rarely changes its winner when the logits change in their last bits.
LC_INLINE int32_t lc_race(float weight, uint64_t random) {
    const float uniform = fminf((float)(random | 1) * 0x1p-64f, 0x1.fffffep-1f);
    return weight > 0 ? lc_rank(weight / -log1pf(-uniform)) : LC_NO_RANK;
}

// Applies the temperature, top-k, top-p and min-p. Draws a column by its weight, and then a token within it.
LC_INLINE int lc_draw(lc_sampler_threads threads, const lc_sampling_row &row, const lc_column &column, float peak) {
    const float inverse = row.inverse_temperature, min_p = row.min_p;
    auto weight = [&](int32_t rank) { return expf((lc_unrank(rank) - peak) * inverse); };
    int32_t floor = row.top_k ? lc_kth_rank(threads, column, row.top_k).key : LC_ANY_RANK;
    float nucleus = 0;
    // A token is inside top-p if the likelier ones weigh less than the nucleus. A miss leaves only those to draw from.
    for (int draw = 0, token = 0;; draw++) {
        float own = 0, kept = 0;
        column.ranks_from(floor, [&](int32_t rank) {
            const float each = weight(rank);
            own += each;
            kept += each >= min_p ? each : 0.0f;
        });
        if (row.top_p < 1) {
            const float total = lc_total(threads, own);
            if (!draw) nucleus = row.top_p * total;
            else if (total < nucleus) return token;
        }
        const uint64_t seed = lc_random(row.seed, (uint64_t)row.position << 32 | draw);
        const int winner = lc_best_id(threads, lc_race(kept, lc_random(~seed, threads.id)), threads.id);
        int32_t best = LC_NO_RANK;
        for (int id = winner + threads.id * threads.SIZE; id < column.size; id += threads.SIZE * threads.SIZE) {
            const int32_t rank = lc_rank(column.row[id]);
            const float each = rank >= floor ? weight(rank) : 0.0f;
            if (const int32_t time = lc_race(each >= min_p ? each : 0.0f, lc_random(seed, id)); time > best)
                best = time, token = id;
        }
        token = lc_best_id(threads, best, token);
        if (row.top_p >= 1 || column.row[token] == peak) return token;
        floor = lc_rank(column.row[token]) + 1;
    }
}

// The table holds the penalties as they were before the recent tokens. A thread brings each of those up to date.
LC_INLINE void lc_penalise(lc_sampler_threads threads, const lc_sampling_row &row) {
    const lc_penalty *const table = row.penalties;
    float *const scores = row.scores;
    auto score_of = [&](lc_penalty entry) {
        const float x = scores[entry.token];
        return (entry.flags & LC_SEEN ? x > 0 ? x / row.repetition : x * row.repetition : x) + (float)entry.shift;
    };
    lc_penalty recent = {threads.id < row.recent_count ? row.recent[threads.id] : row.size, 0, 0};
    float score = 0;
    if (recent.token < row.size) {
        int low = 0;
        for (int high = row.penalty_count; low < high;)
            if (const int middle = (low + high) / 2; table[middle].token < recent.token) low = middle + 1;
            else high = middle;
        if (low < row.penalty_count && table[low].token == recent.token) recent = table[low];
        bool again = false; // then the thread of the token's first place has it
        for (int at = 0; at < row.recent_count; at++)
            if (row.recent[at] == recent.token) {
                again |= at < threads.id;
                recent.shift -= row.frequency + (recent.flags & LC_WRITTEN ? 0.0 : row.presence);
                recent.flags = LC_SEEN | LC_WRITTEN;
            }
        if (again) recent.token = row.size;
        else score = score_of(recent);
    }
    threads.sync();
    for (int at = threads.id; at < row.penalty_count; at += threads.SIZE)
        if (const lc_penalty entry = table[at]; entry.token < row.size) scores[entry.token] = score_of(entry);
    threads.sync();
    if (recent.token < row.size) scores[recent.token] = score;
    threads.sync();
}

// Writes the `top` likeliest tokens behind the choice, in any order. Of those that tie with the last, the least ids count.
LC_INLINE void lc_list_likeliest(lc_sampler_threads threads, const lc_sampling_row &row, const lc_column &column) {
    int *const listed = lc_exchange<int, 1>();
    if (!threads.id) *listed = 0;
    const lc_cut cut = lc_kth_rank(threads, column, row.top);
    int last = INT32_MAX;
    if (cut.wanted < cut.equal)
        last = -lc_select(threads, cut.wanted, [&](lc_tally count) {
                    column.ids_from(cut.key, [&](int id, int32_t rank) {
                        if (rank == cut.key) count(-id);
                    });
                }).key;
    lc_likely *const list = (lc_likely *)(row.choice + 1);
    column.ids_from(cut.key, [&](int id, int32_t rank) {
        if (rank > cut.key || id <= last) list[atomicAdd(listed, 1)] = {id, lc_unrank(rank)};
    });
}

LC_INLINE void lc_sample_row(const lc_sampling &launch, lc_sampling_row &row) {
    const lc_sampler_threads threads = {(int)threadIdx.x};
    const float *const logits = row.logits;
    lc_sampled choice = {row.token, 0, 0, 0, 0, 0};

    if (row.top >= 0) {
        lc_column column(logits, row.vocabulary);
        choice.likeliest = lc_best_id(threads, column.first, column.best);
        choice.largest = logits[choice.likeliest];
        float own = 0;
        lc_sweep(logits, row.vocabulary, [&](int, float logit) { own += expf(logit - choice.largest); });
        choice.sum = lc_total(threads, own);
        if (row.ranked < row.vocabulary) column = lc_column(logits, row.ranked);
        if (row.top) lc_list_likeliest(threads, row, column);
    }
    if (choice.token < 0) {
        float *const scores = row.scores;
        const uint8_t *const mask = row.mask;
        if (mask || scores != logits) {
            lc_sweep(logits, row.size, [&](int id, float logit) {
                scores[id] = !mask || __ldg(mask + id / 8) >> id % 8 & 1 ? logit : -INFINITY;
            });
            threads.sync();
        }
        if (row.recent) lc_penalise(threads, row);
        const lc_column column(scores, row.size);
        choice.token = lc_best_id(threads, column.first, column.best);
        choice.peak = scores[choice.token];
        if (row.inverse_temperature != 0 && fabsf(choice.peak) < INFINITY)
            choice.token = lc_draw(threads, row, column, choice.peak);
    }

    threads.sync(); // the record changes below
    if (threads.id) return;
    if (row.top >= 0) choice.logit = logits[choice.token];
    *row.choice = choice;
    if (!row.feeds) return;
    row.choice = (lc_sampled *)((lc_likely *)(row.choice + 1) + max(row.top, 0));
    row.position++;
    if (row.recent) row.recent[row.recent_count++] = choice.token;
    *launch.token = choice.token;
#pragma unroll
    for (lc_row *sequence : launch.sequence) sequence->pos++;
}

} // namespace lc_sampler

extern "C" __global__ void __launch_bounds__(LC_SAMPLER_THREADS, 1) lc_sample(const lc_sampling launch) {
    if ((int)blockIdx.x < lc_begin(launch)) lc_sampler::lc_sample_row(launch, launch.rows[blockIdx.x]);
}
