// Matmuls for many rows, on tensor cores.
//
// One kernel prepares every entry's input as 16-bit floats, scaled by a power of two so that none overflows. For a
// gathered matmul, another groups the entries by their matrix. The last multiplies batches of 64 entries by tiles
// of 128 outputs. Each operand is the sum of K::PIECES 16-bit floats; two f16 or three bf16 come close to f32.
#pragma once
#include "streamed.cuh"

template <class A, class B> struct lc_same {
    static constexpr bool value = false;
};

template <class A> struct lc_same<A, A> {
    static constexpr bool value = true;
};

// Rounds eight values to 16 bits, and leaves in them what the rounding lost.
template <class Half> LC_INLINE uint4 lc_take_halves(float *values) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = Half::pack(values[2 * i], values[2 * i + 1]);
        values[2 * i] -= Half::low(pairs[i]), values[2 * i + 1] -= Half::high(pairs[i]);
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

// Writes inputs[entry][piece][padded inputs].
template <class K, class Launch> LC_INLINE void lc_prepare_inputs(const Launch &launch) {
    constexpr int EIGHTS = lc_round_up(K::INPUTS, LC_DEPTH) / 8, PIECES = K::PIECES;
    const int entries = lc_begin(launch) * K::ITEMS;
    const lc_thread_block<K::THREADS> threads = {(int)threadIdx.x};
    char *const memory = lc_memory<K>(launch);
    float *const x = (float *)(memory + K::AT_INPUTS);
    lc_site site = {launch.args};
    site.locals = memory + K::AT_LOCALS;
    site.ports[0] = x;
    for (int entry = blockIdx.x; entry < entries; entry += gridDim.x) {
        site.visit<K::ITEMS>(launch.rows, entry);
        K::vector(threads, site);
        threads.sync();
        float largest = 0;
        for (int k = threads.id; k < K::INPUTS; k += K::THREADS) largest = fmaxf(largest, fabsf(x[k]));
        const lc_range range(threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); }));
        if (threads.id == 0) ((float *)launch.areas[LC_AREA_SCALES])[entry] = range.up;
        for (int eight = threads.id; eight < EIGHTS; eight += K::THREADS) {
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++) values[i] = 8 * eight + i < K::INPUTS ? x[8 * eight + i] * range.down : 0.0f;
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
                ((uint4 *)launch.areas[LC_AREA_DATA])[((int64_t)entry * PIECES + piece) * EIGHTS + eight] =
                    lc_take_halves<typename K::Half>(values);
        }
        threads.sync();
    }
}

// One thread block sorts the entries by their choice. The list of batches starts with their number.
template <class K, class Launch> LC_INLINE void lc_group_entries(const Launch &launch) {
    const int entries = lc_begin(launch) * K::ITEMS;
    int32_t *const ends = (int32_t *)launch.areas[LC_AREA_SORTING], *const chosen = ends + K::CHOICES;
    lc_batch *const batches = (lc_batch *)launch.areas[LC_AREA_BATCHES];
    lc_site site = {launch.args};
    for (int choice = threadIdx.x; choice < K::CHOICES; choice += K::THREADS) ends[choice] = 0;
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += K::THREADS) {
        site.visit<K::ITEMS>(launch.rows, entry);
        atomicAdd(&ends[chosen[entry] = lc_choice<K>(site)], 1);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        int made = 0;
        for (int choice = 0, first = 0; choice < K::CHOICES; choice++) {
            const int end = first + __ldcg(&ends[choice]);
            for (ends[choice] = first; first < end; first = min(end, first + LC_BATCH))
                batches[++made] = {first, min((int)LC_BATCH, end - first), choice};
        }
        batches[0].count = made;
    }
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += K::THREADS)
        ((int32_t *)launch.areas[LC_AREA_ORDER])[atomicAdd(&ends[chosen[entry]], 1)] = entry;
}

template <class K, class Launch> LC_INLINE int lc_entry_of(const Launch &launch, lc_batch batch, int index) {
    index = batch.first + min(index, batch.count - 1);
    return K::CHOICES ? ((const int32_t *)launch.areas[LC_AREA_ORDER])[index] : index;
}

// One stage of the pipeline: 32 inputs of each entry and each output, as four 16-byte words.
template <int PIECES> struct lc_stage {
    uint4 inputs[PIECES][LC_BATCH][4], weights[PIECES][LC_TILE][4];
};

// Adds one stage to a warp's 64 entries by 32 outputs. A lane takes eight consecutive inputs of both operands,
// where the instruction's layout has others; that only reorders the terms of each sum.
template <class Half>
LC_INLINE void lc_multiply_stage(const uint4 (*inputs)[4], const uint4 (*weights)[4], float (&sums)[4][4][4]) {
    const int group = threadIdx.x % 32 / 4, word = threadIdx.x % 4;
    uint4 w[4];
#pragma unroll
    for (int n = 0; n < 4; n++) w[n] = weights[threadIdx.x / 32 * 32 + 8 * n + group][word];
#pragma unroll
    for (int m = 0; m < 4; m++) {
        const uint4 top = inputs[16 * m + group][word], bottom = inputs[16 * m + 8 + group][word];
        const uint32_t a[2][4] = {{top.x, bottom.x, top.y, bottom.y}, {top.z, bottom.z, top.w, bottom.w}};
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const uint32_t b[2][2] = {{w[n].x, w[n].y}, {w[n].z, w[n].w}};
            Half::mma(sums[m][n], a[0], b[0]);
            Half::mma(sums[m][n], a[1], b[1]);
        }
    }
}

// out[entry of the batch][out_stride] for `columns` outputs, at most LC_TILE, whose rows start at `matrix`.
template <class K, class Format, class Launch>
LC_INLINE void lc_multiply_tile(const Launch &launch, lc_batch batch, const uint8_t *matrix, int columns, float *out,
                                int out_stride) {
    using Half = typename K::Half;
    constexpr int PIECES = K::PIECES, STAGES = K::STAGES, STEPS = lc_pieces(K::INPUTS, LC_DEPTH);
    constexpr bool EXACT = lc_same<Format, Half>::value; // the weights need no conversion, and lose nothing
    constexpr int64_t ROW_BYTES = Format::row_bytes(K::INPUTS);
    lc_stage<PIECES> *const stages = (lc_stage<PIECES> *)lc_dynamic_shared();
    const int id = threadIdx.x, line = id / 4, word = id % 4;
    const uint4 *inputs[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        inputs[i] = (const uint4 *)launch.areas[LC_AREA_DATA] +
                    (int64_t)lc_entry_of<K>(launch, batch, line + 32 * i) * PIECES * 4 * STEPS + word;

    auto load = [&](int step) {
        lc_stage<PIECES> &stage = stages[step % STAGES];
#pragma unroll
        for (int i = 0; i < 2 * PIECES; i++)
            lc_copy_async(&stage.inputs[i / 2][line + 32 * (i % 2)][word], inputs[i % 2] + 4 * (i / 2 * STEPS + step));
        if constexpr (EXACT) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                lc_copy_async(&stage.weights[0][line + 32 * i][word],
                              matrix + min(line + 32 * i, columns - 1) * ROW_BYTES + 64 * step + 16 * word);
        } else {
            float w[LC_DEPTH];
#pragma unroll
            for (int i = 0; i < LC_DEPTH / Format::CHUNK; i++)
                Format::template fetch<K::INPUTS>(matrix + min(id, columns - 1) * ROW_BYTES,
                                                  step * (LC_DEPTH / Format::CHUNK) + i, w + i * Format::CHUNK);
#pragma unroll
            for (int i = 0; i < 4 * PIECES; i++)
                stage.weights[i / 4][id][i % 4] = lc_take_halves<Half>(w + 8 * (i % 4));
        }
    };

    float sums[4][4][4] = {};
#pragma unroll 1
    for (int step = 1 - STAGES; step < STEPS; step++) {
        if (step >= 0) lc_copy_wait<STAGES - 2>();
        __syncthreads(); // this step's stage has landed, and the one before it is free
        if (step + STAGES - 1 < STEPS) load(step + STAGES - 1);
        lc_copy_commit();
        if (step < 0 || id / 32 * 32 >= columns) continue;
        const lc_stage<PIECES> &stage = stages[step % STAGES];
#pragma unroll 1
        for (int w = 0; w < (EXACT ? 1 : PIECES); w++) // the product of two late pieces is too small to count
            for (int i = 0; i + w < PIECES; i++) lc_multiply_stage<Half>(stage.inputs[i], stage.weights[w], sums);
    }
    float scales[8]; // all are loaded before the first store, which the compiler would not move them past
#pragma unroll
    for (int i = 0; i < 8; i++)
        scales[i] = ((const float *)launch.areas[LC_AREA_SCALES])[lc_entry_of<K>(launch, batch, 8 * i + line % 8)];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int index = 8 * i + line % 8;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const int column = id / 32 * 32 + 8 * (j / 2) + 2 * word + j % 2;
            if (index < batch.count && column < columns)
                out[index * out_stride + column] = scales[i] * sums[i / 2][j / 2][2 * (i % 2) + j % 2];
        }
    }
}

// A task is a batch and Section::TOGETHER tiles of a section. Their sums pass through the thread block's own
// memory, which stays in cache, and then each thread runs the epilogue on whole tiles.
template <class K, class Launch> LC_INLINE void lc_tiled_matmul(const Launch &launch) {
    const int entries = lc_begin(launch) * K::ITEMS;
    const lc_batch *const listed = (const lc_batch *)launch.areas[LC_AREA_BATCHES];
    const int batches = K::CHOICES && entries ? listed[0].count : lc_pieces(entries, LC_BATCH);
    float *const sums = (float *)lc_memory<K>(launch);
    lc_site site = {launch.args};
    for (int64_t task = blockIdx.x; task < (int64_t)batches * K::PARTS; task += gridDim.x) {
        const int index = (int)(task % batches); // thread blocks that run together share their weights
        const lc_batch batch = K::CHOICES
                                   ? listed[1 + index]
                                   : lc_batch{index * LC_BATCH, min((int)LC_BATCH, entries - index * LC_BATCH), 0};
        K::sections([&](auto section) {
            using Section = decltype(section);
            constexpr int TOGETHER = Section::TOGETHER, STRIDE = TOGETHER * Section::WIDTH;
            const int first = ((int)(task / batches) - Section::FIRST) * TOGETHER,
                      parts = min(TOGETHER, Section::PARTS - first);
            if (first < 0 || parts <= 0) return;
            Section::members([&](auto member) {
                using Member = decltype(member);
                const int start = first * Member::WIDTH, columns = min(parts * Member::WIDTH, Member::OUTPUTS - start);
                for (int done = 0; done < columns; done += LC_TILE)
                    lc_multiply_tile<K, typename Member::Format>(
                        launch, batch, Member::template row<K::INPUTS>(site, batch.choice, start + done),
                        min((int)LC_TILE, columns - done), sums + TOGETHER * Member::OFFSET + done, STRIDE);
            });
            __syncthreads();
            for (int tile = threadIdx.x; tile < batch.count * parts; tile += K::THREADS) {
                site.visit<K::ITEMS>(launch.rows, lc_entry_of<K>(launch, batch, tile / parts));
                site.part = first + tile % parts;
                Section::members([&](auto member) {
                    using Member = decltype(member);
                    site.ports[Member::PORT] =
                        sums + tile / parts * STRIDE + TOGETHER * Member::OFFSET + tile % parts * Member::WIDTH;
                });
                Section::epilogue(lc_thread{}, site);
            }
        });
    }
}
