// Matmuls for few rows, which are bound by reading the weights.
//
// An entry is one item of one row, and a batch is up to K::ENTRIES of them. A task is one of the K::SLICES slices of a
// tile of outputs, for one batch. Each thread block takes an equal run of the tasks: it prepares a batch's inputs once,
// its warps read whole rows of the matrices, and epilogues follow for K::ROUND tiles at a time. Where runs end inside a
// tile, the thread block that finishes last has its epilogue. No row is split, so no sum depends on the grid.
#pragma once
#include "lines.cuh"
#include "row_dots.cuh"

// Bytes of a thread block's weights that are asked into L2 ahead of their use. On an H100, all of them together are
// about 4 microseconds of its memory's work, which is to go on while one kernel ends and the next prepares its inputs.
enum { LC_AHEAD = 96 << 10 };

// `OFFSET` is where its `WIDTH` outputs start within its section's tile.
template <class F, int ARG_, int PORT_, int OUTPUTS_, int WIDTH_, int OFFSET_> struct lc_member {
    using Format = F;
    static constexpr int ARG = ARG_, PORT = PORT_, OUTPUTS = OUTPUTS_, WIDTH = WIDTH_, OFFSET = OFFSET_;

    static LC_INLINE int columns(int part) { return min(WIDTH, OUTPUTS - part * WIDTH); }

    template <int INPUTS> static LC_INLINE const uint8_t *row(const lc_site &site, int choice, int output) {
        return (const uint8_t *)site.args[ARG] + ((int64_t)choice * OUTPUTS + output) * F::row_bytes(INPUTS);
    }
};

template <class K> LC_INLINE int lc_choice(lc_site &site) {
    int32_t choice = 0;
    if constexpr (K::CHOICES > 0) {
        site.ports[0] = &choice;
        K::ids(lc_thread{}, site);
        choice = (int32_t)lc_clamp(choice, K::CHOICES);
    }
    return choice;
}

// Gives `visit` the section that a task lies in, and its part there.
template <class K, class Visit> LC_INLINE void lc_find_task(int task, Visit visit) {
    K::sections([&](auto section) {
        const int part = task - decltype(section)::FIRST;
        if (part >= 0 && part < decltype(section)::PARTS) visit(section, part);
    });
}

// The shuffle tells the compiler that a warp's lanes agree, so what follows from it needs no register of each.
LC_INLINE int lc_warp_index() { return __shfl_sync(LC_ALL_LANES, (int)lc_thread_index() / 32, 0); }

struct lc_span {
    int first, end;
};

// A thread block's run of tasks, and the round that it has reached. One thread keeps this in shared memory, where it
// takes no registers from the loads in flight.
template <class K> struct lc_task_run {
    static constexpr int TASKS = K::PARTS * K::SLICES; // for each batch
    int all_entries, each, longer; // the first `longer` thread blocks have one task more than `each`
    int end, base;                 // of the run; the first task of this batch, from which the next three count
    lc_span round;
    int batch_end;
    lc_span entries;
    int choice;
    bool new_batch, last;

    LC_INLINE int start_of(int block) const { return block * each + min(block, longer); }

    LC_INLINE void begin(int count) {
        const uint32_t tasks = lc_pieces(count, K::ENTRIES) * TASKS;
        all_entries = count, each = tasks / gridDim.x, longer = tasks % gridDim.x;
        end = start_of(blockIdx.x + 1);
        go_to(start_of(blockIdx.x));
        new_batch = true;
    }

    LC_INLINE void go_to(uint32_t task) {
        const int batch = task / TASKS, first = task % TASKS;
        base = batch * TASKS, batch_end = min(end - base, TASKS);
        round = {first, min(batch_end, (first / K::SLICES + K::ROUND) * K::SLICES)};
        entries = {batch * K::ENTRIES, min((batch + 1) * K::ENTRIES, all_entries)};
        new_batch = first == 0, last = base + round.end == end;
    }

    // The thread block that has a tile's first slice. No other tile that starts in its run can end outside it.
    LC_INLINE int owner(int tile) const {
        const uint32_t task = base + tile * K::SLICES;
        const bool early = task < (uint32_t)start_of(longer);
        return (early ? task : task - longer) / (each + early);
    }

    LC_INLINE int count() const { return K::ENTRIES > 1 ? entries.end - entries.first : 1; }
};

// The rows of one member that some tasks cover. In a sweep, each warp reads `ROWS` neighbouring ones.
template <class K, class Section, class Member> struct lc_member_rows : lc_span {
    using Dot = lc_row_dot<K, typename Member::Format>;
    static constexpr int WARPS = K::THREADS / 32, ROWS = 32 / Dot::LANES, SWEEP = WARPS * ROWS;
    // The bytes that a warp keeps ahead, and the whole sweeps in them. Longer rows have enough loads in flight anyway.
    static constexpr int WINDOW = LC_AHEAD / WARPS * Member::WIDTH / Section::WIDTH / 16 * 16;
    static constexpr int DEPTH = WINDOW / lc_most(1, ROWS * Dot::BYTES);

    static LC_INLINE int row_at(int task) {
        const uint32_t own = min(max(task - Section::FIRST * K::SLICES, 0), Section::PARTS * K::SLICES);
        return min((int)(own * Member::WIDTH / K::SLICES), Member::OUTPUTS);
    }

    LC_INLINE explicit lc_member_rows(lc_span tasks) : lc_span{row_at(tasks.first), row_at(tasks.end)} {}

    static LC_INLINE void prefetch(const uint8_t *matrix, int row, int end) {
        constexpr int ROW_BYTES = lc_least(Dot::BYTES, WINDOW);
        if (__CUDA_ARCH__ >= 900 && WINDOW > 0 && row < end && threadIdx.x % 32 == 0)
            lc_prefetch(matrix + row * Dot::BYTES, min(min(ROWS, end - row) * ROW_BYTES, WINDOW));
    }

    LC_INLINE void look_ahead(const uint8_t *matrix) const {
        const int last = min(end, first + max(DEPTH, 1) * SWEEP);
#pragma unroll 1
        for (int row = first + lc_warp_index() * ROWS; row < last; row += SWEEP) prefetch(matrix, row, end);
    }

    // Fills sums[tile in the round][entry][K::WIDEST]. `run` is read where it is needed, to hold fewer registers.
    LC_INLINE void multiply(const uint8_t *matrix, char *memory, const lc_task_run<K> &run) const {
        constexpr bool LAST = Member::OFFSET + Member::WIDTH == Section::WIDTH;
        const uint32_t thread = lc_thread_index();
#pragma unroll 1
        for (int row = first + lc_warp_index() * ROWS; row < end; row += SWEEP) {
            if (DEPTH > 0) prefetch(matrix, row + DEPTH * SWEEP, row_at(run.batch_end));
            if (LAST && run.last && row + SWEEP >= end) lc_allow_next();
            const uint32_t lane = (Dot::Chunk::CROWDED ? lc_thread_index() : thread) % 32;
            const uint32_t own = row + lane / Dot::LANES;
            float dots[K::ENTRIES] = {};
            Dot::run(matrix + min((int)own, end - 1) * Dot::BYTES, lane % Dot::LANES, memory, dots);
            if (lane % Dot::LANES || (int)own >= end) continue;
            const int tile = Section::FIRST + own / Member::WIDTH - (uint32_t)run.round.first / K::SLICES;
            float *const sums = (float *)(memory + K::AT_SUMS) + tile * K::ENTRIES * K::WIDEST + Member::OFFSET;
#pragma unroll
            for (int e = 0; e < K::ENTRIES; e++) sums[e * K::WIDEST + own % Member::WIDTH] = dots[e];
        }
    }
};

// Gives `visit` each member's section, itself, and its matrix.
template <class K, class Visit> LC_INLINE void lc_each_matrix(const lc_site &site, int choice, Visit visit) {
    K::sections([&](auto section) {
        decltype(section)::members([&](auto member) {
            visit(section, member, decltype(member)::template row<K::INPUTS>(site, choice, 0));
        });
    });
}

template <class K> LC_INLINE void lc_look_ahead(const lc_site &site, int choice, const lc_task_run<K> &run) {
    if constexpr (__CUDA_ARCH__ >= 900)
        lc_each_matrix<K>(site, choice, [&](auto section, auto member, const uint8_t *matrix) {
            lc_member_rows<K, decltype(section), decltype(member)>({run.round.first, run.batch_end}).look_ahead(matrix);
        });
}

// Runs the prologue for each entry. Where no matrix reads floats, an entry's levels take their place.
template <class K, class Launch> LC_INLINE void lc_hold_inputs(const Launch &launch, const lc_task_run<K> &run) {
    char *const memory = lc_memory<K>(launch);
    lc_site site = {launch.args};
    const lc_thread_block<K::THREADS> threads = {(int)lc_thread_index()};
    site.locals = memory + K::AT_LOCALS;
#pragma unroll 1
    for (int e = 0; e < run.count(); e++) {
        float4 *const x = (float4 *)(memory + K::AT_FLOATS + e * K::FLOATS_APART);
        site.visit<K::ITEMS>(launch.rows, run.entries.first + e);
        site.ports[0] = x;
        K::vector(threads, site);
        threads.sync();
        if constexpr (K::LEVELS) lc_quantise<K::INPUTS, K::THREADS>(x, lc_levels_of<K>(memory, e));
        if constexpr (K::FLOATS) lc_arrange_floats<K::INPUTS, K::THREADS>(x);
        threads.sync();
    }
}

// Publishes some slices of a tile's sums. The threads that complete the tile get all of them, and true.
template <class K, class Section, class Threads>
LC_INLINE bool lc_merge_slices(Threads threads, lc_span slices, float *sums, float *published, int32_t *counter) {
    Section::members([&](auto member) {
        using Member = decltype(member);
        const int end = slices.end * Member::WIDTH / K::SLICES;
#pragma unroll 1
        for (int i = slices.first * Member::WIDTH / K::SLICES + threads.id; i < end; i += Threads::SIZE)
            for (int e = 0; e < K::ENTRIES; e++)
                published[e * K::WIDEST + Member::OFFSET + i] = sums[e * K::WIDEST + Member::OFFSET + i];
    });
    threads.sync();
    const int arrived = threads.id == 0 ? lc_count_up(counter, slices.end - slices.first) : 0;
    threads.sync();
    if (threads.reduce(arrived, [](int a, int b) { return a | b; }) < K::SLICES) return false;
    if (threads.id == 0) *counter = 0;
#pragma unroll 4
    for (int i = threads.id; i < K::ENTRIES * K::WIDEST; i += Threads::SIZE) sums[i] = __ldcg(published + i);
    threads.sync();
    return true;
}

template <class K> LC_INLINE auto lc_epilogue_threads() {
    if constexpr (K::BY_WARPS) return lc_warp{(int)lc_thread_index() % 32};
    else return lc_thread_block<K::THREADS>{(int)lc_thread_index()};
}

// A round's epilogues. Each is run by a warp if K::BY_WARPS.
template <class K, class Launch> LC_INLINE void lc_finish_round(const Launch &launch, const lc_task_run<K> &run) {
    const lc_span tasks = run.round;
    const auto threads = lc_epilogue_threads<K>();
    const int warp = K::BY_WARPS ? lc_warp_index() : 0;
    char *const memory = lc_memory<K>(launch);
    lc_site site = {launch.args};
    site.locals = memory + (K::BY_WARPS ? K::AT_WARP_LOCALS + warp * K::WARP_BYTES : K::AT_LOCALS);
    const int first_tile = tasks.first / K::SLICES;
#pragma unroll 1
    for (int tile = first_tile + warp; tile * K::SLICES < tasks.end; tile += K::THREADS / threads.SIZE) {
        float *const sums = (float *)(memory + K::AT_SUMS) + (tile - first_tile) * K::ENTRIES * K::WIDEST;
        const lc_span slices = {max(tasks.first - tile * K::SLICES, 0), min(tasks.end - tile * K::SLICES, K::SLICES)};
        lc_find_task<K>(tile, [&](auto section, int part) {
            using Section = decltype(section);
            if (K::SLICES > 1 && slices.end - slices.first < K::SLICES) {
                const int slot = run.owner(tile);
                float *const published = (float *)launch.areas[LC_AREA_DATA] + slot * K::ENTRIES * K::WIDEST;
                if (!lc_merge_slices<K, Section>(threads, slices, sums, published, launch.counters + slot)) return;
            }
            site.part = part;
#pragma unroll 1
            for (int e = 0; e < run.count(); e++) {
                site.visit<K::ITEMS>(launch.rows, run.entries.first + e);
                Section::members([&](auto member) {
                    site.ports[decltype(member)::PORT] = sums + e * K::WIDEST + decltype(member)::OFFSET;
                });
                Section::epilogue(threads, site);
                threads.sync();
            }
        });
    }
}

template <class K, class Launch> LC_INLINE void lc_streamed_matmul(const Launch &launch) {
    __shared__ lc_task_run<K> run;
    if (threadIdx.x == 0) run.begin(lc_count_rows(launch) * K::ITEMS);
    if (threadIdx.x == 0 && blockIdx.x == 0) K::prefetch_constants(launch.args);
    __syncthreads();
    lc_site site = {launch.args};
    if constexpr (!K::CHOICES) lc_look_ahead<K>(site, 0, run); // while the kernel before still runs
    lc_await_previous();
    if (run.round.first == run.round.end) return;
#pragma unroll 1
    while (true) {
        if (run.new_batch) {
            if constexpr (K::CHOICES > 0) { // a gathered matmul has one entry in a batch
                site.visit<K::ITEMS>(launch.rows, run.entries.first);
                const int choice = lc_choice<K>(site);
                if (threadIdx.x == 0) run.choice = choice;
                lc_look_ahead<K>(site, choice, run);
            }
            lc_hold_inputs<K>(launch, run);
        }
        lc_each_matrix<K>(site, K::CHOICES ? run.choice : 0, [&](auto section, auto member, const uint8_t *matrix) {
            using Rows = lc_member_rows<K, decltype(section), decltype(member)>;
            Rows(run.round).multiply(matrix, lc_memory<K>(launch), run);
        });
        __syncthreads();
        lc_finish_round<K>(launch, run);
        if (run.last) return;
        __syncthreads();
        if (threadIdx.x == 0) run.go_to(run.base + run.round.end);
        __syncthreads();
    }
}
