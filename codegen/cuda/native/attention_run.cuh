// A run: the entries that one thread block attends for, and their tiles.
#pragma once
#include "lines.cuh"

struct lc_extent {
    int32_t pos, first, end; // the keys first..end - 1 are seen
};

// What scores are lowered by before `exp`. A line that has seen nothing must not give NaN.
LC_INLINE float lc_shift(float largest) { return largest == -INFINITY ? 0.0f : largest; }

template <class K> struct lc_run {
    static constexpr int LINES = K::RUN * K::GROUP, WARPS = LC_ATTENTION_WARPS;
    static_assert(K::THREADS == 32 * WARPS);

    const lc_row *rows;
    char *memory;
    lc_site site;
    int first, count; // the entries

    LC_INLINE float *floats(int64_t offset) const { return (float *)(memory + offset); }
    LC_INLINE float *queries() const { return floats(K::AT_QUERIES); } // [LINES][FEATURES]
    LC_INLINE float *mixed() const { return floats(K::AT_MIXED); }     // [LINES][WIDTH], not yet divided by the totals
    LC_INLINE float *largest() const { return floats(K::AT_LARGEST); }
    LC_INLINE float *totals() const { return floats(K::AT_TOTALS); }
    LC_INLINE lc_extent *extents() const { return (lc_extent *)(memory + K::AT_EXTENTS); }

    LC_INLINE bool same_keys(int entry) const {
        const lc_row *a = rows + first / K::ITEMS, *b = rows + entry / K::ITEMS;
        return K::SHARED ? a->segment == b->segment : a->call == b->call;
    }

    // Gives each entry to the thread block, or to a warp if there are several entries.
    template <class Visit> LC_INLINE void each_entry(Visit visit) {
        for (int i = K::RUN == 1 ? 0 : threadIdx.x / 32; i < count; i += WARPS) {
            site.visit<K::ITEMS>(rows, first + i);
            if constexpr (K::RUN == 1) visit(lc_thread_block<K::THREADS>{(int)threadIdx.x}, i);
            else visit(lc_warp{(int)threadIdx.x % 32}, i);
        }
    }

    LC_INLINE lc_extent extent() {
        int32_t pos, length;
        site.ports[0] = &pos, site.ports[1] = &length;
        K::extent(lc_thread{}, site);
        const int64_t from = K::WINDOW ? lc_most(0, pos - K::WINDOW + 1) : 0;
        const int64_t limit = K::CAUSAL ? (int64_t)pos + 1 : K::WINDOW ? pos + K::WINDOW : length;
        const int64_t end = lc_least(length, limit);
        return from < end ? lc_extent{pos, (int32_t)from, (int32_t)end} : lc_extent{pos, 0, 0};
    }

    // Fills the queries. Gives the keys that any of the entries sees, and the position of an only entry.
    LC_INLINE lc_extent begin() {
        each_entry([&](auto threads, int i) {
            if (threads.id == 0) extents()[i] = extent();
            site.ports[0] = queries() + i * K::GROUP * K::FEATURES, site.ports[1] = floats(K::AT_SINKS) + i * K::GROUP;
            K::query(threads, site);
        });
        __syncthreads();
        if constexpr (K::RUN == 1) return extents()[0];
        lc_extent all = {0, INT32_MAX, 0};
        for (int i = 0; i < count; i++)
            if (const lc_extent seen = extents()[i]; seen.end)
                all = {0, min(all.first, seen.first), max(all.end, seen.end)};
        return all.end ? all : lc_extent{};
    }

    LC_INLINE void visit_block(int block) {
        site.visit<K::ITEMS>(rows, first);
        site.block = block;
    }

    // The score of a line for a key, from their dot product. `seen` is the line's extent.
    LC_INLINE float score(int line, lc_extent seen, int key, float dot) {
        if (key < seen.first || key >= seen.end) return K::SOFTMAX ? -INFINITY : 0.0f;
        float value = dot * K::scale();
        site.visit<K::ITEMS>(rows, first + line / K::GROUP);
        site.head = site.part * K::GROUP + line % K::GROUP, site.query = seen.pos, site.key = key;
        site.ports[0] = &value;
        K::score(lc_thread{}, site);
        return value;
    }

    LC_INLINE void finish() {
        for (int i = threadIdx.x; K::SOFTMAX && i < count * K::GROUP * K::WIDTH; i += K::THREADS) {
            const int line = i / K::WIDTH;
            const float seen = largest()[line], sink = floats(K::AT_SINKS)[line];
            const float shift = lc_shift(lc_maximum_f32(seen, sink)), kept = __expf(seen - shift);
            const float total = totals()[line] * kept + __expf(sink - shift);
            mixed()[i] *= total == 0 ? 0.0f : kept / total;
        }
        __syncthreads();
        each_entry([&](auto threads, int i) {
            site.ports[0] = mixed() + i * K::GROUP * K::WIDTH;
            K::result(threads, site);
        });
    }
};
