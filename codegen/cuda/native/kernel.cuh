// What every kernel is given, and the teams of threads that run generated blocks.
#pragma once
#include "scalars.cuh"

enum { LC_CALLS, LC_WANTED, LC_TURN };
enum { LC_KEY_BLOCK = 32, LC_PORTS = 8, LC_AREAS = 6 };
constexpr unsigned LC_WARP = 0xffffffffu;

// A row carries its sequence's addresses, to save a dependent load. `lanes/backends/tables.py` has the same layout.
struct lc_row {
    char *dense;
    char *const *pages;
    const int32_t *counts, *starts; // of its segment, by domain
    unsigned long long *error;      // call << 52 | check << 32 | value; all ones for none
    int32_t call, index, pos, out;
    int32_t segment, turn; // `turn` counts the segment's calls
};

template <int ARGS> struct lc_launch {
    const lc_row *rows;
    const int32_t *count; // in memory, so that one graph serves any batch up to its capacity
    const int32_t *aborted;
    int32_t *counters;     // zero between launches
    char *areas[LC_AREAS]; // working memory; the first has a share for each thread block
    int64_t args[ARGS];    // addresses, but offsets for state and numbers for checks
};

// Where a block runs.
struct lc_site {
    const int64_t *args;
    const lc_row *row;
    int64_t item, part, block, head, query, key;
    void *ports[LC_PORTS];
    char *locals;

    template <int ITEMS> LC_INLINE void visit(const lc_row *rows, int entry) {
        row = rows + entry / ITEMS;
        item = entry % ITEMS;
    }
};

// Waits for the kernel before, and gives this one's rows: none once the call is aborted, which all threads must see
// alike. No kernel writes either number, so both are read before the wait.
template <class Launch> LC_INLINE int lc_await_rows(const Launch &launch) {
    __shared__ int rows;
    if (threadIdx.x == 0) rows = __ldcg(launch.count) * !__ldcg(launch.aborted);
    __syncthreads();
    lc_await_previous();
    return rows;
}

// The next kernel may start only after the wait, so that at most two share the device.
template <class Launch> LC_INLINE int lc_begin(const Launch &launch) {
    const int rows = lc_await_rows(launch);
    lc_allow_next();
    return rows;
}

// A thread block's tiles: in shared memory if they fit, else in its share of the first area.
template <class K, class Launch> LC_INLINE char *lc_memory(const Launch &launch) {
    if constexpr (K::ON_CHIP) return lc_dynamic_shared();
    else return launch.areas[0] + (int64_t)(blockIdx.y * gridDim.x + blockIdx.x) * K::BYTES;
}

// Records a failed check. The earliest call's earliest check wins, whichever thread comes first.
LC_INLINE void lc_fail(const lc_row *row, int64_t check, int32_t value) {
    atomicMin(row->error,
              (unsigned long long)lc_least(row->turn, 4094) << 52 | (unsigned long long)check << 32 | (uint32_t)value);
}

template <class T, class Join> LC_INLINE T lc_across_warp(T value, Join join) {
#pragma unroll
    for (int apart = 16; apart; apart /= 2) value = join(value, __shfl_xor_sync(LC_WARP, value, apart));
    return value;
}

LC_INLINE float lc_warp_sum(float x) {
    return lc_across_warp(x, [](float a, float b) { return a + b; });
}
LC_INLINE float lc_warp_max(float x) {
    return lc_across_warp(x, [](float a, float b) { return fmaxf(a, b); });
}

// Where threads hand each other values. All folds share it, so that static shared memory does not grow with their
// number; each ends with a barrier.
template <class T, int COUNT> LC_INLINE T *lc_exchange() {
    __shared__ T values[COUNT];
    return values;
}

// A team has `SIZE` threads, in gangs of `GANG` that can fold a value among themselves.
struct lc_alone {
    static constexpr int SIZE = 1, GANG = 1, id = 0;
    LC_INLINE void sync() const {}
    template <class T, class Join> LC_INLINE T fold_gang(T value, Join) const { return value; }
    template <class T, class Join> LC_INLINE T fold(T value, Join) const { return value; }
};

struct lc_warp {
    static constexpr int SIZE = 32, GANG = 32;
    int id;
    LC_INLINE void sync() const { __syncwarp(); }
    template <class T, class Join> LC_INLINE T fold_gang(T value, Join join) const {
        return lc_across_warp(value, join);
    }
    template <class T, class Join> LC_INLINE T fold(T value, Join join) const { return lc_across_warp(value, join); }
};

template <int THREADS> struct lc_team {
    static constexpr int SIZE = THREADS, GANG = 32;
    int id;
    LC_INLINE void sync() const { __syncthreads(); }
    template <class T, class Join> LC_INLINE T fold_gang(T value, Join join) const {
        return lc_across_warp(value, join);
    }

    // Every thread gets the result.
    template <class T, class Join> LC_INLINE T fold(T value, Join join) const {
        T *const warps = lc_exchange<T, THREADS / 32>();
        value = lc_across_warp(value, join);
        if (id % 32 == 0) warps[id / 32] = value;
        sync();
        value = warps[0];
        for (int warp = 1; warp < THREADS / 32; warp++) value = join(value, warps[warp]);
        sync();
        return value;
    }
};
