// Lists the rows that take a run-time branch, in their order. The branch's kernels run over that list, and find its
// length in memory, so the host never learns it.
#pragma once
#include "kernel.cuh"

// One thread block. The arguments are the calls' flags, the bytes between two, the list, and the place for its length.
extern "C" __global__ void __launch_bounds__(LC_SELECT_THREADS, 1)
    lc_select_rows(const __grid_constant__ lc_launch<4> launch) {
    __shared__ int found[LC_SELECT_THREADS];
    const int rows = lc_begin(launch), each = lc_pieces(rows, LC_SELECT_THREADS);
    const int first = min(rows, (int)threadIdx.x * each), end = min(rows, first + each);
    const auto takes = [&](int at) { return ((const uint8_t *)launch.args[0])[launch.rows[at].call * launch.args[1]]; };
    int count = 0;
    for (int at = first; at < end; at++) count += takes(at) != 0;
    found[threadIdx.x] = count;
    __syncthreads();
    if (threadIdx.x > 0 && first == end) return;
    int place = 0;
    for (int other = 0; other < (int)threadIdx.x; other++) place += found[other];
    for (int at = first; at < end; at++)
        if (takes(at)) ((lc_row *)launch.args[2])[place++] = launch.rows[at];
    if (end == rows) *(int32_t *)launch.args[3] = place;
}
