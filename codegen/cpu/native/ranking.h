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

// A merge sort with no branch on the data, which copies runs that are in order already.
__attribute__((unused, noinline)) static void lc_sort_ranking(lc_ranking *best, int64_t k) {
    const int64_t count = (int64_t)best->count;
    lc_entry *from = best->entries, *to = from + lc_ranking_room(k);
    for (int64_t run = 1; run < count; run *= 2) {
        for (int64_t first = 0; first < count; first += 2 * run) {
            const int64_t middle = lc_least(first + run, count), end = lc_least(middle + run, count);
            int64_t left = first, right = middle, out = first;
            if (middle < end && from[middle - 1] < from[middle]) {
                while (left < middle && right < end) {
                    const uint64_t a = from[left], b = from[right];
                    to[out++] = a > b ? a : b, left += a > b, right += a <= b;
                }
            }
            while (left < middle) to[out++] = from[left++];
            while (right < end) to[out++] = from[right++];
        }
        lc_entry *const sorted = to;
        to = from, from = sorted;
    }
    best->count = (uint64_t)lc_least(count, k);
    if (from != best->entries) memcpy(best->entries, from, 8 * best->count);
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
