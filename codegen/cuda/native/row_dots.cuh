// Rows of a matrix times the inputs of K::ENTRIES entries, which a thread block holds as floats or as 8-bit levels.
#pragma once
#include "level_dots.cuh"

// Where an input's `four`th float4 lies. Each eight are permuted, so that lanes on consecutive chunks hit other banks.
LC_INLINE uint32_t lc_swizzled(uint32_t four) { return four ^ (four >> 3 & 7); }

// Pads an entry's inputs with zeros and swizzles them, in place: eight float4s all belong to one warp.
template <int INPUTS, int THREADS> LC_INLINE void lc_arrange_floats(float4 *x) {
    constexpr int FOURS = lc_round_up(INPUTS, 32) / 4;
#pragma unroll 1
    for (int four = lc_thread_index(); four < lc_round_up(FOURS, 32); four += THREADS) {
        const int left = INPUTS - 4 * four;
        const float4 v = left > 0 ? x[four] : float4{};
        __syncwarp();
        if (four < FOURS)
            x[lc_swizzled(four)] = make_float4(v.x, left > 1 ? v.y : 0, left > 2 ? v.z : 0, left > 3 ? v.w : 0);
    }
}

// Weights that are unpacked to floats, in the manner of an `lc_level_chunk`.
template <class K, class Format> struct lc_float_chunk {
    static constexpr int WEIGHTS = Format::CHUNK, PIECES = WEIGHTS / 4, BYTES = Format::row_bytes(256) * WEIGHTS / 256;
    static constexpr bool BLOCKS = WEIGHTS == 32; // else a row is one chunk after another
    static constexpr int AT_ONCE = lc_level_chunk<Format>::CROWDED ? 1 : (BLOCKS ? 2 : 128 / BYTES) / K::ENTRIES;
    static constexpr bool CROWDED = BLOCKS || K::ENTRIES > 1;
    float w[WEIGHTS];

    struct place {
        const uint8_t *row;
        int chunk;
    };

    static LC_INLINE place after(place at, int chunks) {
        return BLOCKS ? place{at.row, at.chunk + chunks} : place{at.row + chunks * BYTES, 0};
    }

    template <int INPUTS> static LC_INLINE place start(const uint8_t *row, int lane) {
        const place at = after({row, 0}, lane);
        return {lc_opaque(at.row), at.chunk};
    }

    LC_INLINE void load(place at, int) { Format::template fetch<K::INPUTS>(at.row, at.chunk, w); }

    LC_INLINE float add(int piece, const char *memory, int entry, uint32_t first, int lane, float sum) const {
        const uint32_t four = first * PIECES; // the swizzle repeats after 64
        const float4 *x = (const float4 *)(memory + K::AT_FLOATS + entry * K::FLOATS_APART) + four / 64 * 64;
        const float4 v = x[lc_swizzled(four % 64 + lane * PIECES + piece)];
        const float *const u = w + 4 * piece;
        return fmaf(u[0], v.x, fmaf(u[1], v.y, fmaf(u[2], v.z, fmaf(u[3], v.w, sum))));
    }
};

template <class K> LC_INLINE lc_levels *lc_levels_of(const char *memory, int entry) {
    return (lc_levels *)(memory + K::AT_LEVELS) + entry * lc_pieces(K::INPUTS, 128);
}

template <class K, class Format, bool LEVELS = K::LEVELS && (lc_level_chunk<Format>::WEIGHTS > 0)>
struct lc_chunk : lc_float_chunk<K, Format> {};

template <class K, class Format> struct lc_chunk<K, Format, true> : lc_level_chunk<Format> {
    using Packed = lc_level_chunk<Format>;
    static constexpr int AT_ONCE = K::ENTRIES > 1 && Packed::WEIGHTS > 32 ? 1 : Packed::AT_ONCE;
    static constexpr bool CROWDED = Packed::CROWDED || K::ENTRIES > 1;

    LC_INLINE float add(int piece, const char *memory, int entry, uint32_t first, int lane, float sum) const {
        return Packed::add(piece, lc_levels_of<K>(memory, entry) + first / 8 * (Packed::WEIGHTS / 16), lane, sum);
    }
};

// `LANES` lanes read a row, on consecutive chunks. A short row has fewer, so that each still asks for 64 bytes at once.
template <class K, class Format> struct lc_row_dot {
    using Chunk = lc_chunk<K, Format>;
    static constexpr int64_t BYTES = Format::row_bytes(K::INPUTS);
    static constexpr int LANES = BYTES >= 32 * 64 ? 32 : BYTES >= 16 * 64 ? 16 : 8;
    static constexpr int CHUNKS = lc_pieces(K::INPUTS, Chunk::WEIGHTS), STEP = LANES * Chunk::AT_ONCE;

    // COUNT chunks from `first` on. A lane asks for all of its own before it uses any.
    template <int COUNT, class Place>
    static LC_INLINE void step(Place at, int lane, const char *memory, int first, float *dots) {
        auto exists = [&](int n) { return n + LANES <= COUNT || n + lane < COUNT; };
        Chunk chunks[lc_pieces(COUNT, LANES)] = {};
#pragma unroll
        for (int n = 0; n < COUNT; n += LANES)
            if (exists(n)) chunks[n / LANES].load(Chunk::after(at, n), lane);
#pragma unroll
        for (int n = 0; n < COUNT; n += LANES) {
            if (!exists(n)) break;
#pragma unroll
            for (int piece = 0; piece < Chunk::PIECES; piece++) {
#pragma unroll
                for (int e = 0; e < K::ENTRIES; e++)
                    dots[e] = chunks[n / LANES].add(piece, memory, e, first + n, lane, dots[e]);
            }
        }
    }

    // All of a warp's lanes call this together, and each gets its row's sums. An absent entry's mean nothing.
    static LC_INLINE void run(const uint8_t *row, int lane, const char *memory, float *dots) {
        auto at = Chunk::template start<K::INPUTS>(lc_opaque(row), lane);
#pragma unroll 1
        for (int first = 0; first + STEP <= CHUNKS; first += STEP, at = Chunk::after(at, STEP))
            step<STEP>(at, lane, memory, first, dots);
        if constexpr (CHUNKS % STEP > 0) step<CHUNKS % STEP>(at, lane, memory, CHUNKS / STEP * STEP, dots);
#pragma unroll
        for (int e = 0; e < K::ENTRIES; e++) {
#pragma unroll
            for (int apart = LANES / 2; apart; apart /= 2) dots[e] += __shfl_xor_sync(LC_ALL_LANES, dots[e], apart);
        }
    }
};
