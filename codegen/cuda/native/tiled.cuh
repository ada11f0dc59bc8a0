// Multiplies a batch of entries by a tile of a matrix, with a row for each thread, for one split of the inputs.
//
// The weights are `mma`'s A operand and the entries its 8 columns. Each operand is the sum of K::PIECES 16-bit floats;
// two f16 or three bf16 come close to f32. The kernels of entries.cuh run before and after.
#pragma once
#include "entries.cuh"
#include "fragments.cuh"

enum { LC_EARLY = 32 << 10 }; // bytes of weights that a thread block asks for while the kernel before still runs

// Its tiles start at FIRST among the matmul's, and its sums at COLUMN. It goes through pipeline number KIND.
template <class F, int KIND_, int ARG_, int OUTPUTS_, int FIRST_, int COLUMN_> struct lc_matrix {
    using Format = F;
    static constexpr int KIND = KIND_, ARG = ARG_, OUTPUTS = OUTPUTS_, FIRST = FIRST_, COLUMN = COLUMN_;
};

// A stage holds DEPTH inputs, in ROW_WORDS 16-byte words of a row. RAGGED says that a tile may lack some rows.
template <class F, int KIND_, int DEPTH_, int ROW_WORDS_, int STAGES_, bool RAGGED_> struct lc_pipeline {
    using Format = F;
    static constexpr int KIND = KIND_, DEPTH = DEPTH_, CHUNKS = DEPTH / 32, ROW_WORDS = ROW_WORDS_, STAGES = STAGES_;
    static constexpr bool RAGGED = RAGGED_;
    static_assert(ROW_WORDS % 2 && (DEPTH == 128 || !lc_staged<F>::QUANTISED));
};

// Against bank conflicts, each row has an odd number of words.
template <class K, class P> struct lc_stage {
    uint4 weights[K::THREADS][P::ROW_WORDS];
    uint4 inputs[K::PIECES][K::BATCH][4 * P::CHUNKS + 1];
    static constexpr uint32_t ENTRY_BYTES = sizeof(inputs[0][0]);
};

struct lc_tile {
    const uint8_t *weights;
    int kind, rows, column;
    uint32_t row_bytes;
};

struct lc_tile_task {
    lc_batch batch;
    lc_tile tile;
    uint32_t split;
};

template <class K, class Launch> LC_INLINE lc_tile lc_find_tile(const Launch &launch, int index, int choice) {
    lc_tile tile = {};
    K::matrices([&](auto matrix) {
        using M = decltype(matrix);
        constexpr int64_t ROW_BYTES = M::Format::row_bytes(K::INPUTS);
        if (const int row = (index - M::FIRST) * K::THREADS; row >= 0)
            tile = {(const uint8_t *)launch.args[M::ARG] + ((int64_t)choice * M::OUTPUTS + row) * ROW_BYTES, M::KIND,
                    min(K::THREADS, M::OUTPUTS - row), M::COLUMN + row, ROW_BYTES};
    });
    return tile;
}

// The row of the tile in a row of shared memory. A lane's sums, for rows 8 apart there, are then neighbours.
LC_INLINE constexpr uint32_t lc_tile_row(uint32_t line) { return line / 32 * 32 + line % 8 * 4 + line / 8 % 4; }

// A thread's part in copying the runs of bytes that each row gives to a step. Neighbouring lanes take up to 128 bytes
// of a row. What lies past the matrix is left as it was: no sum that is kept depends on it.
template <class K, class P> struct lc_weight_copy {
    static constexpr int64_t ROW_BYTES = P::Format::row_bytes(K::INPUTS);
    using Staged = lc_staged<typename P::Format>;
    template <class Run> static constexpr uint32_t LANES = Run::BYTES < 128 ? Run::BYTES / Run::UNIT : 8;
    const uint8_t *from[LC_MOST_RUNS];
    char *to[LC_MOST_RUNS];
    uint32_t rows;

    LC_INLINE lc_weight_copy(lc_stage<K, P> &stage, const lc_tile &tile) : rows(tile.rows) {
        int index = 0;
        Staged::template runs<K::INPUTS, P::DEPTH>(0, [&](auto run, uint32_t) {
            using Run = decltype(run);
            static_assert(Run::AT % Run::UNIT == 0 && Run::AT + Run::BYTES <= 16 * P::ROW_WORDS);
            const uint32_t line = threadIdx.x / LANES<Run>, within = threadIdx.x % LANES<Run> * Run::UNIT;
            from[index] = lc_opaque(tile.weights + lc_tile_row(line) * ROW_BYTES + within);
            to[index++] = lc_kept_shared((char *)stage.weights[line] + Run::AT + within);
        });
    }

    LC_INLINE void operator()(uint32_t stage, uint32_t step) const {
        int index = 0;
        Staged::template runs<K::INPUTS, P::DEPTH>(step, [&](auto run, uint32_t offset) {
            using Run = decltype(run);
            constexpr uint32_t ACROSS = LANES<Run> * Run::UNIT;
            const uint32_t row = lc_tile_row(threadIdx.x / LANES<Run>), within = threadIdx.x % LANES<Run> * Run::UNIT;
            const uint8_t *const first = lc_opaque(from[index] + offset);
#pragma unroll
            for (uint32_t more = 0; more < K::THREADS; more += K::THREADS / LANES<Run>) {
                const uint8_t *const line = first + lc_tile_row(more) * ROW_BYTES;
#pragma unroll
                for (uint32_t at = 0; at < Run::BYTES; at += ACROSS)
                    if ((!P::RAGGED || row + lc_tile_row(more) < rows) &&
                        (K::INPUTS % P::DEPTH == 0 || offset + within + at < ROW_BYTES))
                        lc_copy_bytes_async<Run::UNIT>(to[index] + stage + (16 * P::ROW_WORDS * more + at), line + at);
            }
            index++;
        });
    }
};

// The same for the inputs. A batch that is not gathered is read whole: the area has room for that.
template <class K, class P> struct lc_input_copy {
    static constexpr uint32_t LANES = P::CHUNKS > 1 ? 8 : 4, AT_ONCE = K::THREADS / LANES;
    static constexpr uint32_t ROUNDS = lc_pieces(K::BATCH, AT_ONCE), PIECE_BYTES = 2 * LC_PREPARED<K>;
    static constexpr uint32_t ENTRY_BYTES = lc_stage<K, P>::ENTRY_BYTES;
    const uint8_t *from[K::CHOICES ? ROUNDS : 1];
    char *to;

    template <class Launch> LC_INLINE lc_input_copy(lc_stage<K, P> &stage, const Launch &launch, lc_batch batch) {
        const int index = threadIdx.x / LANES, word = threadIdx.x % LANES;
        to = lc_kept_shared((char *)&stage.inputs[0][min(index, K::BATCH - 1)][word]);
#pragma unroll
        for (int i = 0; i < (K::CHOICES ? ROUNDS : 1); i++) {
            const int last = (K::CHOICES ? batch.count : K::BATCH) - 1;
            const int64_t entry = lc_entry_of<K>(launch, batch, min(index + i * (int)AT_ONCE, last));
            from[i] =
                lc_opaque((const uint8_t *)launch.areas[LC_AREA_DATA] + entry * K::PIECES * PIECE_BYTES + 16 * word);
        }
    }

    LC_INLINE void operator()(uint32_t stage, uint32_t step) const {
        if (AT_ONCE > K::BATCH && threadIdx.x >= K::BATCH * LANES) return;
#pragma unroll
        for (uint32_t i = 0; i < ROUNDS; i++) {
            const uint8_t *const entry = from[K::CHOICES ? i : 0] + 2 * P::DEPTH * step +
                                         (K::CHOICES ? 0 : (int64_t)i * AT_ONCE * K::PIECES * PIECE_BYTES);
#pragma unroll
            for (uint32_t piece = 0; piece < K::PIECES; piece++)
#pragma unroll
                for (uint32_t chunk = 0; chunk < P::CHUNKS; chunk += LANES / 4)
                    lc_copy_async(to + stage + ((piece * K::BATCH + AT_ONCE * i) * ENTRY_BYTES + 64 * chunk),
                                  entry + (piece * PIECE_BYTES + 64 * chunk));
        }
    }
};

// A warp has K::STRIPS strips of 32 rows, and that fraction of the batch, in groups of 8 entries.
template <class K> struct lc_warp_sums {
    static constexpr int GROUPS = K::BATCH / 8 / K::STRIPS;
    float at[K::STRIPS][GROUPS][2][4];

    static LC_INLINE int first_row() { return threadIdx.x / 32 / K::STRIPS * K::STRIPS * 32; }
    static LC_INLINE int first_entry() { return threadIdx.x / 32 % K::STRIPS * GROUPS * 8; }
};

// Adds 16 rows by two groups of entries, for half of a chunk.
template <class K>
LC_INLINE void lc_multiply_pair(float (&first)[4], float (&second)[4], const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    const uint32_t groups[2][2] = {{b[0], b[1]}, {b[2], b[3]}};
    K::Half::mma(first, a, groups[0]), K::Half::mma(second, a, groups[1]);
}

// Tensor cores truncate, so a long sum in one fragment drifts toward zero. That is far below what rounding the operands
// costs, but not below f32's precision: with several pieces, each chunk is summed apart, from its smallest terms up.
template <class K, class P>
LC_INLINE void lc_multiply_chunk(lc_strip<K, P> &strip, const char *inputs, uint32_t stage, uint32_t step, int chunk,
                                 lc_warp_sums<K> &sums) {
    constexpr int WEIGHT_PIECES = K::NATIVE ? 1 : K::PIECES;
    lc_fragments<WEIGHT_PIECES> a[K::STRIPS];
#pragma unroll
    for (int s = 0; s < K::STRIPS; s++) strip.unpack(stage + 32 * s * strip.APART, step, chunk, a[s]);
    auto load = [&](int piece, int group, int half, uint32_t (&b)[4]) {
        const uint32_t entry = piece * K::BATCH + 8 * group;
        lc_load_fragment(inputs + stage + (entry * lc_stage<K, P>::ENTRY_BYTES + 64 * chunk + 32 * half), b);
    };
    if constexpr (K::PIECES == 1) {
#pragma unroll
        for (int i = 0; i < sums.GROUPS; i++) {
            const int half = 2 * i / sums.GROUPS, group = 2 * i % sums.GROUPS;
            uint32_t b[4];
            load(0, group, half, b);
#pragma unroll
            for (int m = 0; m < 2 * K::STRIPS; m++)
                lc_multiply_pair<K>(sums.at[m / 2][group][m % 2], sums.at[m / 2][group + 1][m % 2],
                                    a[m / 2].at[0][m % 2][half], b);
        }
    } else {
#pragma unroll
        for (int group = 0; group < sums.GROUPS; group += 2) {
            uint32_t b[K::PIECES][2][4];
#pragma unroll
            for (int i = 0; i < 2 * K::PIECES; i++) load(i / 2, group, i % 2, b[i / 2][i % 2]);
            float apart[2][2][4] = {};
#pragma unroll
            for (int order = K::PIECES - 1; order >= 0; order--) // products of later pieces are too small to count
#pragma unroll
                for (int i = 0; i < 4 * WEIGHT_PIECES; i++)
                    if (const int piece = i / 4, half = i / 2 % 2, m = i % 2; piece <= order)
                        lc_multiply_pair<K>(apart[0][m], apart[1][m], a[0].at[piece][m][half], b[order - piece][half]);
#pragma unroll
            for (int i = 0; i < 16; i++) sums.at[0][group + i / 8][i / 4 % 2][i % 4] += apart[i / 8][i / 4 % 2][i % 4];
        }
    }
}

template <class K, class P, class Launch>
LC_INLINE void lc_multiply_tile(const Launch &launch, const lc_tile_task &task, lc_warp_sums<K> &sums) {
    const lc_tile &tile = task.tile;
    using Stage = lc_stage<K, P>;
    static_assert(P::STAGES * sizeof(Stage) <= K::BYTES);
    constexpr uint32_t STEPS = lc_pieces(K::INPUTS, P::DEPTH), CHUNKS = lc_pieces(K::INPUTS, 32);
    const uint32_t first = task.split * STEPS / launch.splits, end = (task.split + 1) * STEPS / launch.splits;
    Stage &stages = *(Stage *)lc_dynamic_shared(); // the first; the others are named by their offsets from it
    const lc_weight_copy<K, P> copy_weights(stages, tile);
    const lc_input_copy<K, P> copy_inputs(stages, launch, task.batch);
    lc_strip<K, P> strip((const uint8_t *)stages.weights[sums.first_row()]);
    const int entry = sums.first_entry() + threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8; // that it names to `ldmatrix`
    const char *const inputs = lc_kept_shared((char *)&stages.inputs[0][entry][threadIdx.x / 8 % 2]);
    auto load = [&](uint32_t stage, uint32_t step) {
        if (step < end) copy_weights(stage, step), copy_inputs(stage, step);
        lc_copy_commit();
    };
#pragma unroll 1
    for (uint32_t i = 0; i < P::STAGES - 1; i++) load(i * sizeof(Stage), first + i);
    constexpr uint32_t LAST = (P::STAGES - 1) * sizeof(Stage);
#pragma unroll 1
    for (uint32_t step = first, full = 0, free = LAST; step < end; step++) {
        lc_copy_wait<P::STAGES - 2>();
        __syncthreads(); // this step's stage has landed, and the one before it is free
        load(free, step + P::STAGES - 1);
        if (!P::RAGGED || sums.first_row() < tile.rows) {
#pragma unroll(K::PIECES == 1 ? P::CHUNKS : 1)
            for (int chunk = 0; chunk < P::CHUNKS; chunk++) {
                if (CHUNKS % P::CHUNKS && step * P::CHUNKS + chunk >= CHUNKS) break;
                lc_multiply_chunk(strip, inputs, full, step, chunk, sums);
            }
        }
        free = full, full = full == LAST ? 0 : full + sizeof(Stage);
    }
}

// Writes sums[entry][split][K::COLUMNS], four outputs at a time.
template <class K, class Launch>
LC_INLINE void lc_store_sums(const Launch &launch, const lc_tile_task &task, const lc_warp_sums<K> &sums) {
    const auto &[batch, tile, split] = task;
    const int row = sums.first_row() + threadIdx.x % 32 / 4 * 4;
    const int first = lc_kept(sums.first_entry() + threadIdx.x % 4 * 2);
    float *const out = (float *)launch.areas[LC_AREA_SUMS] + (int64_t)split * K::COLUMNS + tile.column + row;
#pragma unroll
    for (int i = 0; i < 2 * sums.GROUPS; i++) {
        const int index = first + 8 * (i / 2) + i % 2;
        if (index >= batch.count) break;
        float *const line = out + (int64_t)lc_entry_of<K>(launch, batch, index) * launch.splits * K::COLUMNS;
#pragma unroll
        for (int s = 0; s < K::STRIPS; s++) {
            const float (&c)[2][4] = sums.at[s][i / 2];
            if (row + 32 * s < tile.rows)
                *(float4 *)(line + 32 * s) = make_float4(c[0][i % 2], c[0][2 + i % 2], c[1][i % 2], c[1][2 + i % 2]);
        }
    }
}

// A task is a batch, a split and a tile, in that order: thread blocks that run together share their weights.
// A block has one task, except in a gathered matmul, whose number of batches the host does not know.
template <class K, class Launch> LC_INLINE void lc_tiled_matmul(const Launch &launch) {
    static_assert(K::ON_CHIP);
    const uint32_t splits = launch.splits;
    if (!K::CHOICES && __CUDA_ARCH__ >= 900 && threadIdx.x == 0 && blockIdx.x < K::TILES * splits) {
        const lc_tile tile = lc_find_tile<K>(launch, blockIdx.x / splits, 0);
        const int64_t row = blockIdx.x % splits * tile.rows / splits;
        lc_prefetch(tile.weights + row * tile.row_bytes,
                    (uint32_t)lc_least((tile.rows - row) * tile.row_bytes, LC_EARLY));
    }
    const int entries = lc_begin_slab<K>(launch);
    const lc_batch *const listed = (const lc_batch *)launch.areas[LC_AREA_BATCHES];
    const uint32_t batches = K::CHOICES && entries ? listed[0].count : lc_pieces(entries, K::BATCH);
#pragma unroll 1
    for (uint32_t number = blockIdx.x; number < batches * splits * K::TILES; number += gridDim.x) {
        const int index = number % batches, tile = number / batches / splits;
        const lc_batch batch =
            K::CHOICES ? listed[1 + index] : lc_batch{index * K::BATCH, min(K::BATCH, entries - index * K::BATCH), 0};
        const lc_tile_task task = {batch, lc_find_tile<K>(launch, tile, batch.choice), number / batches % splits};
        lc_warp_sums<K> sums = {};
        K::pipelines([&](auto pipeline) {
            if (task.tile.kind == pipeline.KIND) lc_multiply_tile<K, decltype(pipeline)>(launch, task, sums);
        });
        lc_store_sums<K>(launch, task, sums);
        if (!K::CHOICES) break;
        __syncthreads(); // the next task fills the stages anew
    }
}
