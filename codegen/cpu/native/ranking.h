// The best k of many values that a sweep offers one at a time.
#pragma once
#include "scalars.h"

// Entries order as their values do, and then with the lower id first. NaN counts as the largest.
typedef uint64_t lc_entry __attribute__((aligned(4), may_alias));

// Entries gather until their list is full. It is then sorted and cut to k, and the last of those bars the way.
typedef struct __attribute__((may_alias)) {
    lc_entry count, bar, entries[]; // the list, and as much room again to sort it in
} lc_ranking;

LC_INLINE int64_t lc_ranking_room(int64_t k) { return k + lc_most(k, LC_KEY_BLOCK); }

// A radix sort of the ranks. It is stable, and ids are offered in order, so that settles ties.
__attribute__((unused, noinline)) static void lc_sort_ranking(lc_ranking *best, int64_t k) {
    const int64_t count = (int64_t)best->count;
    lc_entry *from = best->entries, *to = from + lc_ranking_room(k);
    // Many equal entries often come last, from outside a mask. They stay out of it, if they are the least.
    int64_t sorted = count;
    uint64_t least = UINT64_MAX;
    for (int64_t i = 0; i < count; i++) least = from[i] < least ? from[i] : least;
    while (sorted && from[sorted - 1] >> 32 == least >> 32) sorted--;
    int32_t places[4][256] = {0};
    for (int64_t i = 0; i < sorted; i++)
        LC_UNROLL for (int digit = 0; digit < 4; digit++) places[digit][(uint8_t)(from[i] >> (32 + 8 * digit))]++;
    for (int digit = 0; digit < 4; digit++) {
        for (int32_t value = 255, total = 0; value >= 0; value--)
            total += places[digit][value], places[digit][value] = total - places[digit][value];
        for (int64_t i = 0; i < sorted; i++) to[places[digit][(uint8_t)(from[i] >> (32 + 8 * digit))]++] = from[i];
        lc_entry *const done = to;
        to = from, from = done;
    }
    best->count = (uint64_t)lc_least(count, k);
    if (count >= k) best->bar = best->entries[k - 1];
}

LC_INLINE void lc_offer(lc_ranking *best, int64_t k, float value, int64_t id) {
    const uint32_t bits = lc_bits(value + 0.0f); // the two zeros are equal
    const uint32_t rank = value != value ? UINT32_MAX : bits ^ (-(bits >> 31) | 0x80000000u);
    const uint64_t entry = (uint64_t)rank << 32 | (uint32_t)~id;
    best->entries[best->count] = entry;
    best->count += entry > best->bar;
    if ((int64_t)best->count == lc_ranking_room(k)) lc_sort_ranking(best, k);
}

LC_INLINE float lc_ranked_id(const lc_ranking *best, int64_t place) { return (float)(int32_t)~best->entries[place]; }

LC_INLINE float lc_ranked_value(const lc_ranking *best, int64_t place) {
    const uint32_t rank = (uint32_t)(best->entries[place] >> 32);
    return lc_float(rank >> 31 ? rank ^ 0x80000000u : ~rank);
}
