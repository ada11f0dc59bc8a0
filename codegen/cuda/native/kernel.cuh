// What every kernel is given, and the groups of threads that run generated blocks.
#pragma once
#include "scalars.cuh"

constexpr unsigned LC_ALL_LANES = 0xffffffffu;

template <int ARGS> struct lc_launch : lc_launch_head {
    int64_t args[ARGS]; // addresses, but offsets for state and numbers for checks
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

// A kernel's rows: none once the call is aborted, which all threads must see alike, so one of them asks. No kernel
// writes either number, so both are read before the wait.
template <class Launch> LC_INLINE int lc_count_rows(const Launch &launch) {
    return __ldcg(launch.count) * !__ldcg(launch.aborted);
}

// Waits for the kernel before, and gives this one's rows. The next kernel may start only after the wait, so that at
// most two share the device.
template <class Launch> LC_INLINE int lc_begin(const Launch &launch) {
    __shared__ int rows;
    if (threadIdx.x == 0) rows = lc_count_rows(launch);
    __syncthreads();
    lc_await_previous();
    lc_allow_next();
    return rows;
}

// A thread block's tiles: in shared memory if they fit, else in its part of the scratch area.
template <class K, class Launch> LC_INLINE char *lc_memory(const Launch &launch) {
    if constexpr (K::ON_CHIP) return lc_dynamic_shared();
    else return launch.areas[LC_AREA_SCRATCH] + (int64_t)(blockIdx.y * gridDim.x + blockIdx.x) * K::BYTES;
}

// Records a failed check. The earliest call's earliest check wins, whichever thread comes first.
LC_INLINE void lc_fail(const lc_row *row, int64_t check, int32_t value) {
    const uint64_t call = lc_least(row->time_step, LC_LAST_CALL);
    atomicMin(row->error, call << LC_CALL_SHIFT | (uint64_t)check << LC_CHECK_SHIFT | (uint32_t)value);
}

template <class T, class Join> LC_INLINE T lc_across_warp(T value, Join join) {
#pragma unroll
    for (int apart = 16; apart; apart /= 2) value = join(value, __shfl_xor_sync(LC_ALL_LANES, value, apart));
    return value;
}

LC_INLINE float lc_warp_sum(float x) {
    return lc_across_warp(x, [](float a, float b) { return a + b; });
}
LC_INLINE float lc_warp_max(float x) {
    return lc_across_warp(x, [](float a, float b) { return fmaxf(a, b); });
}

// Where threads hand each other values. All reductions share it, so that static shared memory does not grow with their
// number; each ends with a barrier.
template <class T, int COUNT> LC_INLINE T *lc_exchange() {
    __shared__ T values[COUNT];
    return values;
}

// Generated code runs on one thread, a warp or a thread block: `SIZE` threads, in warps of `WARP`.
struct lc_thread {
    static constexpr int SIZE = 1, WARP = 1, id = 0;
    LC_INLINE void sync() const {}
    template <class T, class Join> LC_INLINE T reduce_warp(T value, Join) const { return value; }
    template <class T, class Join> LC_INLINE T reduce(T value, Join) const { return value; }
};

struct lc_warp {
    static constexpr int SIZE = 32, WARP = 32;
    int id;
    LC_INLINE void sync() const { __syncwarp(); }
    template <class T, class Join> LC_INLINE T reduce_warp(T value, Join join) const {
        return lc_across_warp(value, join);
    }
    template <class T, class Join> LC_INLINE T reduce(T value, Join join) const { return lc_across_warp(value, join); }
};

template <int THREADS> struct lc_thread_block {
    static constexpr int SIZE = THREADS, WARP = 32;
    int id;
    LC_INLINE void sync() const { __syncthreads(); }
    template <class T, class Join> LC_INLINE T reduce_warp(T value, Join join) const {
        return lc_across_warp(value, join);
    }

    // Every thread gets the result.
    template <class T, class Join> LC_INLINE T reduce(T value, Join join) const {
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
