// Matmuls for few rows, which are bound by reading the weights.
//
// An entry is one item of one row. A thread block prepares the inputs of up to K::ENTRIES entries, and then takes
// tiles of outputs in turn. Each warp reads whole rows of the matrix, with its lanes on consecutive chunks.
#pragma once
#include "lines.cuh"

enum { LC_AHEAD = 16 << 10 }; // bytes of a tile that are asked for early, so that the memory never idles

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

// Starts to bring a task's weights into L2, from byte `from` of each tile.
template <class K> LC_INLINE void lc_look_ahead(const lc_site &site, int choice, int task, int from) {
    if (__CUDA_ARCH__ < 900 || threadIdx.x) return;
    lc_find_task<K>(task, [&](auto section, int part) {
        decltype(section)::members([&](auto member) {
            using Member = decltype(member);
            const int64_t left = Member::columns(part) * Member::Format::row_bytes(K::INPUTS) - from;
            const uint8_t *tile = Member::template row<K::INPUTS>(site, choice, part * Member::WIDTH);
            if (left > 0) lc_prefetch(tile + from, (uint32_t)lc_least(left, LC_AHEAD));
        });
    });
}

// Where an input's `four`th float4 lies. Each eight are permuted, so that lanes on consecutive chunks hit other banks.
LC_INLINE int lc_swizzled(int four) { return four ^ (four >> 3 & 7); }

// Pads the entries' inputs with zeros and swizzles them, in place: eight float4s all belong to one warp.
template <class K> LC_INLINE void lc_arrange_inputs(float4 *x, int count) {
    constexpr int FOURS = lc_round_up(K::INPUTS, 32) / 4;
#pragma unroll 1
    for (int e = 0; e < K::ENTRIES; e++, x += FOURS) {
#pragma unroll 1
        for (int four = threadIdx.x; four < lc_round_up(FOURS, 32); four += K::THREADS) {
            const int left = e < count ? K::INPUTS - 4 * four : 0;
            const float4 v = left > 0 ? x[four] : float4{};
            __syncwarp();
            if (four < FOURS)
                x[lc_swizzled(four)] = make_float4(v.x, left > 1 ? v.y : 0, left > 2 ? v.z : 0, left > 3 ? v.w : 0);
        }
    }
}

// A lane's part of one row's sums. It asks for several chunks before it uses the first.
template <class K, class Format>
LC_INLINE void lc_dot_row(const uint8_t *row, const float4 *x, float (&sums)[K::ENTRIES]) {
    constexpr int CHUNK = Format::CHUNK, CHUNKS = lc_pieces(K::INPUTS, CHUNK), FOURS = lc_round_up(K::INPUTS, 32) / 4;
    constexpr int AT_ONCE = lc_least((K::ENTRIES == 1 ? 64 : 32) / CHUNK, lc_pieces(CHUNKS, 32));
#pragma unroll 1
    for (int first = threadIdx.x % 32; first < CHUNKS; first += 32 * AT_ONCE) {
        float w[AT_ONCE][CHUNK];
        auto exists = [&](int n) { return CHUNKS % (32 * AT_ONCE) == 0 || first + 32 * n < CHUNKS; };
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) Format::template fetch<K::INPUTS>(row, first + 32 * n * exists(n), w[n]);
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            if (!exists(n)) break;
#pragma unroll
            for (int i = 0; i < CHUNK / 4; i++) {
#pragma unroll
                for (int e = 0; e < K::ENTRIES; e++) {
                    const float4 v = x[e * FOURS + lc_swizzled(first * (CHUNK / 4) + i) + 8 * CHUNK * n];
                    const float *u = w[n] + 4 * i;
                    sums[e] = fmaf(u[0], v.x, fmaf(u[1], v.y, fmaf(u[2], v.z, fmaf(u[3], v.w, sums[e]))));
                }
            }
        }
    }
}

// sums[entry][Section::WIDTH], for one tile of each member.
template <class K, class Section>
LC_INLINE void lc_dot_tiles(const lc_site &site, int choice, int part, const float4 *x, float *sums) {
    Section::members([&](auto member) {
        using Member = decltype(member);
        for (int column = threadIdx.x / 32; column < Member::columns(part); column += K::THREADS / 32) {
            float dots[K::ENTRIES] = {};
            const uint8_t *row = Member::template row<K::INPUTS>(site, choice, part * Member::WIDTH + column);
            lc_dot_row<K, typename Member::Format>(row, x, dots);
#pragma unroll
            for (int e = 0; e < K::ENTRIES; e++) {
                const float total = lc_warp_sum(dots[e]);
                if (threadIdx.x % 32 == 0) sums[e * Section::WIDTH + Member::OFFSET + column] = total;
            }
        }
    });
}

template <class K, class Launch> LC_INLINE void lc_streamed_matmul(const Launch &launch) {
    const lc_thread_block<K::THREADS> threads = {(int)threadIdx.x};
    char *const memory = lc_memory<K>(launch);
    float *const x = (float *)(memory + K::AT_INPUTS), *const sums = (float *)(memory + K::AT_SUMS);
    lc_site site = {launch.args};
    site.locals = memory + K::AT_LOCALS;
    if constexpr (!K::CHOICES) lc_look_ahead<K>(site, 0, blockIdx.x, 0); // while the kernel before still runs
    const int entries = lc_await_rows(launch) * K::ITEMS;
    for (int first = blockIdx.y * K::ENTRIES; first < entries; first += gridDim.y * K::ENTRIES) {
        const int count = min(K::ENTRIES, entries - first);
        site.visit<K::ITEMS>(launch.rows, first);
        const int choice = lc_choice<K>(site); // a gathered matmul has one entry at a time
        lc_look_ahead<K>(site, choice, blockIdx.x, K::CHOICES ? 0 : LC_AHEAD);
#pragma unroll 1
        for (int e = 0; e < count; e++) {
            site.visit<K::ITEMS>(launch.rows, first + e);
            site.ports[0] = x + e * lc_round_up(K::INPUTS, 32);
            K::vector(threads, site);
            threads.sync();
        }
        lc_arrange_inputs<K>((float4 *)x, count);
        threads.sync();
        for (int task = blockIdx.x; task < K::PARTS; task += gridDim.x) {
            if (task + gridDim.x >= K::PARTS) lc_allow_next();
            lc_find_task<K>(task, [&](auto section, int part) {
                using Section = decltype(section);
                lc_dot_tiles<K, Section>(site, choice, part, (const float4 *)x, sums);
                lc_look_ahead<K>(site, choice, task + gridDim.x, 0);
                threads.sync();
                site.part = part;
#pragma unroll 1
                for (int e = 0; e < count; e++) {
                    site.visit<K::ITEMS>(launch.rows, first + e);
                    Section::members([&](auto member) {
                        site.ports[decltype(member)::PORT] = sums + e * Section::WIDTH + decltype(member)::OFFSET;
                    });
                    Section::epilogue(threads, site);
                    threads.sync();
                }
            });
        }
    }
}
