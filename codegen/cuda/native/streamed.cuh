// Products for few rows, which are bound by reading the weights.
//
// An entry is one item of one row. A thread block prepares the inputs of up to K::ENTRIES entries, and then takes
// tiles of outputs in turn. Each warp reads whole rows of the matrix, with its lanes on consecutive chunks.
#pragma once
#include "lines.cuh"

// `OFFSET` is where its `WIDTH` outputs start within its section's tile.
template <class F, int ARG_, int PORT_, int OUTPUTS_, int WIDTH_, int OFFSET_> struct lc_member {
    using Format = F;
    static constexpr int ARG = ARG_, PORT = PORT_, OUTPUTS = OUTPUTS_, WIDTH = WIDTH_, OFFSET = OFFSET_;

    template <int INPUTS> static LC_INLINE const uint8_t *row(const lc_site &site, int choice, int output) {
        return (const uint8_t *)site.args[ARG] + ((int64_t)choice * OUTPUTS + output) * F::row_bytes(INPUTS);
    }
};

template <class K> LC_INLINE int lc_choice(lc_site &site) {
    int32_t choice = 0;
    if constexpr (K::CHOICES > 0) {
        site.ports[0] = &choice;
        K::ids(lc_alone{}, site);
        choice = (int32_t)lc_clamp(choice, K::CHOICES);
    }
    return choice;
}

// Inputs have a gap of 4 after each 32, so that lanes on consecutive chunks read different banks.
LC_INLINE constexpr int lc_spaced(int k) { return k + k / 32 * 4; }

template <class K, class Format> LC_INLINE void lc_dot_row(const uint8_t *row, const float *x, float (&sums)[K::ENTRIES]) {
    constexpr int CHUNK = Format::CHUNK, CHUNKS = lc_pieces(K::INPUTS, CHUNK), STRIDE = lc_spaced(lc_round_up(K::INPUTS, 32));
    constexpr int IN_FLIGHT = CHUNK == 8 ? 4 : K::ENTRIES == 1 ? 2 : 1;
#pragma unroll IN_FLIGHT
    for (int chunk = threadIdx.x % 32; chunk < CHUNKS; chunk += 32) {
        float w[CHUNK];
        Format::template fetch<K::INPUTS>(row, chunk, w);
#pragma unroll
        for (int e = 0; e < K::ENTRIES; e++) {
#pragma unroll
            for (int i = 0; i < CHUNK; i += 4) {
                float4 v = *(const float4 *)(x + e * STRIDE + lc_spaced(chunk * CHUNK) + i);
                sums[e] = fmaf(w[i], v.x, fmaf(w[i + 1], v.y, fmaf(w[i + 2], v.z, fmaf(w[i + 3], v.w, sums[e]))));
            }
        }
    }
}

template <class K, class Launch> LC_INLINE void lc_streamed_product(const Launch &launch) {
    constexpr int PADDED = lc_round_up(K::INPUTS, 32), STRIDE = lc_spaced(PADDED), WARPS = K::THREADS / 32;
    const int entries = lc_begin(launch) * K::ITEMS;
    const lc_team<K::THREADS> team = {(int)threadIdx.x};
    char *const memory = lc_memory<K>(launch);
    float *const x = (float *)(memory + K::AT_INPUTS), *const sums = (float *)(memory + K::AT_SUMS);
    lc_site site = {launch.args};
    site.locals = memory + K::AT_LOCALS;
    for (int first = blockIdx.y * K::ENTRIES; first < entries; first += gridDim.y * K::ENTRIES) {
        const int count = min(K::ENTRIES, entries - first);
        for (int e = 0; e < K::ENTRIES; e++) { // the sums' memory is free until the first tile
            site.visit<K::ITEMS>(launch.rows, first + min(e, count - 1));
            site.ports[0] = sums;
            if (e < count) K::vector(team, site);
            team.sync();
            for (int k = team.id; k < PADDED; k += K::THREADS) x[e * STRIDE + lc_spaced(k)] = k < K::INPUTS ? sums[k] : 0.0f;
            team.sync();
        }
        const int choice = lc_choice<K>(site); // a gathered product has one entry at a time
        for (int task = blockIdx.x; task < K::PARTS; task += gridDim.x) {
            K::sections([&](auto section) {
                using Section = decltype(section);
                const int part = task - Section::FIRST;
                if (part < 0 || part >= Section::PARTS) return;
                Section::members([&](auto member) {
                    using Member = decltype(member);
                    const int columns = min(Member::WIDTH, Member::OUTPUTS - part * Member::WIDTH);
                    for (int column = team.id / 32; column < columns; column += WARPS) {
                        float dots[K::ENTRIES] = {};
                        const uint8_t *row = Member::template row<K::INPUTS>(site, choice, part * Member::WIDTH + column);
                        lc_dot_row<K, typename Member::Format>(row, x, dots);
#pragma unroll
                        for (int e = 0; e < K::ENTRIES; e++) {
                            float total = lc_warp_sum(dots[e]);
                            if (team.id % 32 == 0) sums[e * Section::WIDTH + Member::OFFSET + column] = total;
                        }
                    }
                });
                team.sync();
                site.part = part;
                for (int e = 0; e < count; e++) {
                    site.visit<K::ITEMS>(launch.rows, first + e);
                    Section::members([&](auto member) {
                        site.ports[decltype(member)::PORT] = sums + e * Section::WIDTH + decltype(member)::OFFSET;
                    });
                    Section::epilogue(team, site);
                    team.sync();
                }
            });
        }
    }
}
