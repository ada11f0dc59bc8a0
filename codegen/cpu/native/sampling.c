// Draws a token as `lanes/text/sampling.py` does, from the same random numbers, in a few sweeps over the logits.
#include "kernel.h"
#include "sampling.h"
#include "vector.h"

enum { BLOCK = 256 }; // weights in one partial sum; the tokens that a seed gives depend on it

// The tokens that can still be drawn, in order.
typedef struct {
    float *weights;
    int32_t *ids; // not written until a filter `narrowed` them
    int32_t count, narrowed;
    float *sums; // of each block of weights, and then of each block of those
} candidates;

LC_INLINE int32_t block_size(int32_t count, int32_t first) { return (int32_t)lc_least(BLOCK, count - first); }

// A NaN counts as infinite.
LC_INLINE float largest(const float *values, int32_t count) {
    float peak = -INFINITY;
    int32_t unordered = 0;
    LC_PRAGMA(omp simd reduction(max : peak) reduction(| : unordered))
    for (int32_t i = 0; i < count; i++) peak = values[i] > peak ? values[i] : peak, unordered |= values[i] != values[i];
    return unordered ? INFINITY : peak;
}

// Of the values that exceed `floor`.
LC_INLINE float sum_above(const float *values, int32_t count, float floor) {
    vf sums = vf_splat(0);
    int32_t i = 0;
    for (float kept[16]; i + 16 <= count; i += 16, sums = vf_add(sums, vf_load(kept))) {
        LC_SIMD for (int lane = 0; lane < 16; lane++) kept[lane] = values[i + lane] > floor ? values[i + lane] : 0;
    }
    float sum = vf_sum_across(sums);
    for (; i < count; i++) sum += values[i] > floor ? values[i] : 0;
    return sum;
}

static double sum_blocks(const float *values, int32_t count, float *sums) {
    double total = 0;
    for (int32_t first = 0; first < count; first += BLOCK)
        total += sums[first / BLOCK] = sum_above(values + first, block_size(count, first), 0);
    return total;
}

// Keeps the candidates whose `values` reach `floor`, with those values as their weights.
static void narrow(candidates *all, const float *values, float floor) {
    int32_t kept = 0;
    for (int32_t first = 0; first < all->count; first += 32) {
        const int32_t end = (int32_t)lc_least(first + 32, all->count);
        int32_t any = 0;
        LC_PRAGMA(omp simd reduction(| : any)) for (int32_t i = first; i < end; i++) any |= values[i] >= floor;
        for (int32_t i = first; any && i < end; i++) {
            const float value = values[i];
            all->ids[kept] = all->narrowed ? all->ids[i] : i, all->weights[kept] = value;
            kept += value >= floor;
        }
    }
    all->count = kept, all->narrowed = 1;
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

// An index, in proportion to its weight. `sums` has those of the blocks, and room after them.
static int32_t draw(const lc_filters *filters, const float *weights, int32_t count, float *sums) {
    int32_t first = 0;
    if (count > 4 * BLOCK) {
        const int32_t blocks = (int32_t)lc_pieces(count, BLOCK);
        sum_blocks(sums, blocks, sums + blocks);
        first = BLOCK * draw(filters, sums, blocks, sums + blocks);
        count = block_size(count, first), weights += first;
    }
    double total = 0, running = 0;
    for (int32_t i = 0; i < count; i++) total += weights[i];
    const double wanted = filters->uniform(filters->generator) * total;
    int32_t index = 0;
    while (index < count - 1 && (running += weights[index]) <= wanted) index++;
    return first + index;
}

int64_t lc_choose_scratch(int32_t size) { return 3 * lc_round_up(size, BLOCK); }

int32_t lc_choose(const lc_filters *filters, const float *logits, int32_t size, float *scratch) {
    const int64_t room = lc_round_up(size, BLOCK);
    const int32_t blocks = (int32_t)lc_pieces(size, BLOCK);
    candidates all = {scratch, (int32_t *)(scratch + room), size, 0, scratch + 2 * room};
    for (int32_t first = 0; first < size; first += BLOCK)
        all.sums[first / BLOCK] = largest(logits + first, block_size(size, first));
    const float peak = largest(all.sums, blocks), inverse = filters->inverse_temperature;
    if (fabsf(peak) == INFINITY) return -1;

    if (filters->top_k > 0 && filters->top_k < size) {
        const int32_t k = (int32_t)filters->top_k; // the k-th largest of the blocks' maxima is a floor that few reach
        narrow(&all, logits, k <= blocks ? kth_largest(all.sums, blocks, k, all.weights) : -INFINITY);
        narrow(&all, all.weights, kth_largest(all.weights, all.count, k, all.sums));
        logits = all.weights;
    }
    double total = 0;
    for (int32_t first = 0; first < all.count; first += BLOCK) {
        const int32_t count = block_size(all.count, first);
        LC_SIMD for (int32_t i = first; i < first + count; i++) all.weights[i] = lc_decay((logits[i] - peak) * inverse);
        total += all.sums[first / BLOCK] = sum_above(all.weights + first, count, 0);
    }
    const double nucleus = filters->top_p * total;
    if (filters->min_p > 0) { // the likeliest token's weight is 1
        narrow(&all, all.weights, filters->min_p);
        sum_blocks(all.weights, all.count, all.sums);
    }

    // A token is inside top-p if the likelier ones weigh less than the nucleus. A miss leaves only those to draw from.
    for (;;) {
        const int32_t index = draw(filters, all.weights, all.count, all.sums);
        const int32_t token = all.narrowed ? all.ids[index] : index;
        const float weight = all.weights[index];
        if (filters->top_p >= 1 || weight == 1) return token;
        double likelier = 0;
        for (int32_t first = 0; first < all.count; first += BLOCK)
            if (all.sums[first / BLOCK] > weight)
                likelier += sum_above(all.weights + first, block_size(all.count, first), weight);
        if (likelier < nucleus || likelier == 0) return token;
        narrow(&all, all.weights, nextafterf(weight, INFINITY));
        sum_blocks(all.weights, all.count, all.sums);
    }
}
