// The driver of generated stages and scans. A thread block takes one part of one row, or of a scan's rows in order.
#pragma once
#include "lines.cuh"

template <class K, class Launch> LC_INLINE void lc_stages(const Launch &launch) {
    const int64_t tasks = (int64_t)lc_begin(launch) * K::PARTS;
    const lc_thread_block<K::THREADS> threads = {(int)threadIdx.x};
    lc_site site = {launch.args};
    site.locals = lc_memory<K>(launch);
    for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
        site.row = launch.rows + task / K::PARTS;
        site.part = task % K::PARTS;
        int rows = !K::SCAN ? 1 : site.row->time_step ? 0 : site.row->counts[LC_CALLS];
        for (; rows > 0; rows--, site.row++) {
            K::stages(threads, site);
            threads.sync();
        }
    }
}
