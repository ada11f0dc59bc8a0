// Draws a token as `lanes/text/sampling.py` does, from the same random numbers, in a few sweeps over the logits.
#include "kernel.h"
#include "sampling.h"
#include "vector.h"

enum { BLOCK = 256 }; // weights in one partial sum; the tokens that a seed gives depend on it

// The tokens that can still be drawn, in order. Their weights are computed for a block at a time, and never stored: the
// forward pass has swept the caches, so each line that the sampler touches costs a trip to memory.
typedef struct {
    const float *logits;
    int32_t count;
    float peak, inverse_temperature;
    float *largest;     // logit of each block
    float *sums;        // of each block's weights, and then of each block of those
    float *kept_logits; // `logits`, once a filter has narrowed them
    int32_t *ids;       // only then
} candidates;

LC_INLINE int32_t block_size(int32_t count, int32_t first) { return (int32_t)lc_least(BLOCK, count - first); }

LC_INLINE float weight_of(const candidates *all, float logit) {
    return lc_decay((logit - all->peak) * all->inverse_temperature);
}

// A NaN counts as infinite.
LC_INLINE float largest(const float *values, int32_t count) {
    vf peaks = vf_splat(-INFINITY);
    int32_t i = 0;
    for (float some[16]; i + 16 <= count; i += 16, peaks = vf_max(peaks, vf_load(some))) {
        LC_SIMD for (int n = 0; n < 16; n++) some[n] = values[i + n] < INFINITY ? values[i + n] : INFINITY;
    }
    float peak = vf_max_across(peaks);
    for (; i < count; i++) peak = fmaxf(peak, values[i] < INFINITY ? values[i] : INFINITY);
    return peak;
}

// Writes the weights of a block, with zeros for those that do not exceed `floor`. Gives their sum.
LC_INLINE float weigh(const candidates *all, int32_t first, float floor, float *restrict weights) {
    const candidates own = *all;
    const int32_t count = block_size(own.count, first);
    LC_SIMD for (int32_t i = 0; i < count; i++) {
        const float weight = weight_of(&own, own.logits[first + i]);
        weights[i] = weight > floor ? weight : 0;
    }
    for (int32_t i = count; i % 16; i++) weights[i] = 0;
    vf sums = vf_splat(0);
    for (int32_t i = 0; i < count; i += 16) sums = vf_add(sums, vf_load(weights + i));
    return vf_sum_across(sums);
}

static void find_largest(candidates *all) {
    for (int32_t first = 0; first < all->count; first += BLOCK)
        all->largest[first / BLOCK] = largest(all->logits + first, block_size(all->count, first));
}

// The sum of the weights that exceed `floor`. With `sums`, also each block's.
static double weigh_all(const candidates *all, float floor, float *sums) {
    double total = 0;
    float weights[BLOCK];
    for (int32_t block = 0; block * BLOCK < all->count; block++) {
        const float sum = weight_of(all, all->largest[block]) > floor ? weigh(all, block * BLOCK, floor, weights) : 0;
        if (sums) sums[block] = sum;
        total += sum;
    }
    return total;
}

// Keeps the candidates whose logits reach `least`, and whose weights exceed `floor`.
static void narrow(candidates *all, float least, float floor) {
    const int narrowed = all->logits == all->kept_logits;
    int32_t kept = 0;
    float weights[BLOCK] = {0};
    for (int32_t first = 0; first < all->count; first += BLOCK) {
        const float top = all->largest[first / BLOCK];
        if (top < least || weight_of(all, top) <= floor) continue;
        if (floor >= 0) weigh(all, first, floor, weights);
        for (int32_t i = first, end = first + block_size(all->count, first); i < end; i++) {
            const float logit = all->logits[i];
            all->ids[kept] = narrowed ? all->ids[i] : i, all->kept_logits[kept] = logit;
            kept += (logit >= least) & (weights[i - first] > floor);
        }
    }
    all->count = kept, all->logits = all->kept_logits;
    find_largest(all);
}

// With a heap of the `k` largest so far, so that no order of the values is slow. k <= count.
static float kth_largest(const float *values, int32_t count, int32_t k, float *heap) {
    for (int32_t i = 0; i < k; i++) heap[i] = -INFINITY;
    for (const float *value = values; value < values + count; value++) {
        if (*value <= heap[0]) continue;
        int32_t at = 0;
        for (int32_t child; (child = 2 * at + 1) < k; at = child) {
            child += child + 1 < k && heap[child + 1] < heap[child];
            if (heap[child] >= *value) break;
            heap[at] = heap[child];
        }
        heap[at] = *value;
    }
    return heap[0];
}

// An index, in proportion to its weight. A long list goes by blocks, whose sums follow it.
static int32_t draw_from(const lc_filters *filters, float *weights, int32_t count) {
    int32_t first = 0, index = 0;
    if (count > 4 * BLOCK) {
        const int32_t blocks = (int32_t)lc_pieces(count, BLOCK);
        memset(weights + count, 0, 4 * (size_t)blocks);
        for (int32_t i = 0; i < count; i++) weights[count + i / BLOCK] += weights[i];
        first = BLOCK * draw_from(filters, weights + count, blocks);
        count = block_size(count, first), weights += first;
    }
    double total = 0, running = 0;
    for (int32_t i = 0; i < count; i++) total += weights[i];
    const double wanted = filters->uniform(filters->generator) * total;
    while (index < count - 1 && (running += weights[index]) <= wanted) index++;
    return first + index;
}

static int32_t draw(const lc_filters *filters, const candidates *all) {
    float weights[4 * BLOCK];
    const int by_blocks = all->count > 4 * BLOCK;
    const int32_t first = by_blocks ? BLOCK * draw_from(filters, all->sums, (int32_t)lc_pieces(all->count, BLOCK)) : 0;
    const int32_t count = by_blocks ? block_size(all->count, first) : all->count;
    for (int32_t done = 0; done < count; done += BLOCK) weigh(all, first + done, 0, weights + done);
    return first + draw_from(filters, weights, count);
}

int64_t lc_choose_scratch(int32_t size) { return 4 * lc_round_up(size, BLOCK); }

int32_t lc_choose(const lc_filters *filters, const float *logits, int32_t size, float *scratch) {
    const int64_t room = lc_round_up(size, BLOCK);
    const int32_t blocks = (int32_t)lc_pieces(size, BLOCK);
    candidates all = {logits, size, 0, filters->inverse_temperature, scratch, scratch + blocks, scratch + 2 * room,
                      (int32_t *)(scratch + 3 * room)};
    find_largest(&all);
    if (fabsf(all.peak = largest(all.largest, blocks)) == INFINITY) return -1;

    if (filters->top_k > 0 && filters->top_k < size) {
        const int32_t k = (int32_t)filters->top_k; // the k-th largest of the blocks' maxima is a floor that few reach
        if (k <= blocks) narrow(&all, kth_largest(all.largest, blocks, k, all.sums), -1);
        narrow(&all, kth_largest(all.logits, all.count, k, all.sums), -1);
    }
    const double nucleus = filters->top_p * weigh_all(&all, 0, all.sums);
    if (filters->min_p > 0) { // the likeliest token's weight is 1
        narrow(&all, -INFINITY, nextafterf(filters->min_p, 0));
        weigh_all(&all, 0, all.sums);
    }

    // A token is inside top-p if the likelier ones weigh less than the nucleus. A miss leaves only those to draw from.
    for (;;) {
        const int32_t index = draw(filters, &all), token = all.logits == logits ? index : all.ids[index];
        const float weight = weight_of(&all, all.logits[index]);
        const double likelier = filters->top_p < 1 ? weigh_all(&all, weight, NULL) : 0;
        if (likelier == 0 || likelier < nucleus) return token;
        narrow(&all, -INFINITY, weight);
        weigh_all(&all, 0, all.sums);
    }
}
