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

// Against bank conflicts, a row has an odd number of words, and each chunk of inputs has four to spare.
template <class K, class P> struct lc_stage {
    uint4 weights[K::THREADS][P::ROW_WORDS];
    uint4 inputs[K::PIECES][P::CHUNKS][4 * K::BATCH + 4]; // [entry][lane % 4]: two B fragments in each word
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
    const uint8_t *from[K::CHOICES ? ROUNDS : 1];
    char *to;

    template <class Launch> LC_INLINE lc_input_copy(lc_stage<K, P> &stage, const Launch &launch, lc_batch batch) {
        const int index = threadIdx.x / LANES, word = threadIdx.x % LANES;
        to = lc_kept_shared((char *)&stage.inputs[0][word / 4][4 * min(index, K::BATCH) + word % 4]);
#pragma unroll
        for (int i = 0; i < (K::CHOICES ? ROUNDS : 1); i++) {
            const int last = (K::CHOICES ? batch.count : K::BATCH) - 1;
            const int64_t entry = lc_entry_of<K>(launch, batch, min(index + i * (int)AT_ONCE, last));
            from[i] =
                lc_opaque((const uint8_t *)launch.areas[LC_AREA_DATA] + entry * K::PIECES * PIECE_BYTES + 16 * word);
        }
    }

    LC_INLINE void operator()(uint32_t stage, uint32_t step) const {
        constexpr uint32_t CHUNK_BYTES = sizeof(lc_stage<K, P>::inputs[0][0]);
        if (AT_ONCE > K::BATCH && threadIdx.x >= K::BATCH * LANES) return;
#pragma unroll
        for (uint32_t i = 0; i < ROUNDS; i++) {
            const uint8_t *const entry = from[K::CHOICES ? i : 0] + 2 * P::DEPTH * step +
                                         (K::CHOICES ? 0 : (int64_t)i * AT_ONCE * K::PIECES * PIECE_BYTES);
#pragma unroll
            for (uint32_t piece = 0; piece < K::PIECES; piece++)
#pragma unroll
                for (uint32_t chunk = 0; chunk < P::CHUNKS; chunk += LANES / 4)
                    lc_copy_async(to + stage + ((piece * P::CHUNKS + chunk) * CHUNK_BYTES + 64 * AT_ONCE * i),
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

template <class K> LC_INLINE void lc_multiply_half(float (&c)[4], const uint32_t (&a)[2][4], uint4 b, int half) {
    const uint32_t fragment[2] = {half ? b.z : b.x, half ? b.w : b.y};
    K::Half::mma(c, a[half], fragment);
}

// Tensor cores truncate, so a long sum in one fragment drifts toward zero. That is far below what rounding the operands
// costs, but not below f32's precision: with several pieces, each chunk is summed apart, from its smallest terms up.
template <class K, int PIECES>
LC_INLINE void lc_multiply_group(float (&sums)[2][4], const lc_fragments<PIECES> &a, const uint4 (&b)[K::PIECES]) {
    if constexpr (K::PIECES == 1) {
#pragma unroll
        for (int i = 0; i < 4; i++) lc_multiply_half<K>(sums[i % 2], a.at[0][i % 2], b[0], i / 2);
    } else {
        float chunk[2][4] = {};
#pragma unroll
        for (int order = K::PIECES - 1; order >= 0; order--) // products of later pieces are too small to count
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (piece <= order) lc_multiply_half<K>(chunk[i % 2], a.at[piece][i % 2], b[order - piece], i / 2);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i / 4][i % 4] += chunk[i / 4][i % 4];
    }
}

template <class K, class P>
LC_INLINE void lc_multiply_chunk(lc_strip<K, P> &strip, const char *inputs, uint32_t stage, uint32_t step, int chunk,
                                 lc_warp_sums<K> &sums) {
    constexpr uint32_t CHUNK_BYTES = sizeof(lc_stage<K, P>::inputs[0][0]);
    lc_fragments<K::NATIVE ? 1 : K::PIECES> a[K::STRIPS];
#pragma unroll
    for (int s = 0; s < K::STRIPS; s++) strip.unpack(stage + 32 * s * strip.APART, step, chunk, a[s]);
#pragma unroll
    for (int group = 0; group < sums.GROUPS; group++) {
        uint4 b[K::PIECES];
#pragma unroll
        for (int piece = 0; piece < K::PIECES; piece++)
            b[piece] = ((const uint4 *)(inputs + stage + (piece * P::CHUNKS + chunk) * CHUNK_BYTES))[32 * group];
#pragma unroll
        for (int s = 0; s < K::STRIPS; s++) lc_multiply_group<K>(sums.at[s][group], a[s], b);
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
    const char *const inputs = lc_kept_shared((char *)&stages.inputs[0][0][4 * sums.first_entry() + threadIdx.x % 32]);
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
                // Without a fence, ptxas loads so far ahead that the largest batch's registers spill.
                if (K::BATCH > 64 && !K::NATIVE && chunk == 2) __syncwarp();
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
template <class K, class Launch> LC_INLINE void lc_tiled_matmul(const Launch &launch) {
    static_assert(K::ON_CHIP);
    const uint32_t splits = launch.splits;
    if (!K::CHOICES && __CUDA_ARCH__ >= 900 && threadIdx.x == 0 && blockIdx.x < K::TILES * splits) {
        const lc_tile tile = lc_find_tile<K>(launch, blockIdx.x / splits, 0);
        const int64_t row = blockIdx.x % splits * tile.rows / splits;
        lc_prefetch(tile.weights + row * tile.row_bytes,
                    (uint32_t)lc_least((tile.rows - row) * tile.row_bytes, LC_EARLY));
    }
    const int entries = lc_begin(launch) * K::ITEMS;
    const lc_batch *const listed = (const lc_batch *)launch.areas[LC_AREA_BATCHES];
    const uint32_t batches = K::CHOICES && entries ? listed[0].count : lc_pieces(entries, K::BATCH);
    auto find = [&](uint32_t number) {
        const int index = number % batches, tile = number / batches / splits;
        const lc_batch batch =
            K::CHOICES ? listed[1 + index] : lc_batch{index * K::BATCH, min(K::BATCH, entries - index * K::BATCH), 0};
        return lc_tile_task{batch, lc_find_tile<K>(launch, tile, batch.choice), number / batches % splits};
    };
#pragma unroll 1
    for (uint32_t number = blockIdx.x; number < batches * splits * K::TILES; number += gridDim.x) {
        const lc_tile_task task = find(number);
        lc_warp_sums<K> sums = {};
        K::pipelines([&](auto pipeline) {
            if (task.tile.kind == pipeline.KIND) lc_multiply_tile<K, decltype(pipeline)>(launch, task, sums);
        });
        lc_store_sums<K>(launch, find(lc_kept(number)), sums); // found again, since no register is free to keep it
        __syncthreads(); // the next task fills the stages anew
    }
}
