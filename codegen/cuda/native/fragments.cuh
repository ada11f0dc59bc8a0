// How each weight format reaches the tensor cores. A step of the pipeline copies some inputs' worth of each row to
// shared memory as it is stored, and a warp unpacks that into `mma`'s A fragments, a chunk of 32 inputs at a time.
//
// A sum's terms may come in any order that both operands share. In each half of a chunk, the lane with `t = lane % 4`
// holds four inputs: 4t, 4t + 2, 4t + 1, 4t + 3, which one word of levels yields by two masks. Only where all of a
// matmul's weights are what the tensor cores take (K::NATIVE) is the order the instruction's own, for `ldmatrix`.
#pragma once
#include "formats.cuh"
#include "kernel.cuh"

// The first input of a chunk's `pair` (0 to 15), in the order that `ldmatrix` hands them to lanes,
// and how far on the second is.
template <bool NATIVE> LC_INLINE int lc_paired_input(int pair) {
    const int half = pair / 8, second = pair / 4 % 2, t = pair % 4;
    return 16 * half + (NATIVE ? 2 * t + 8 * second : 4 * t + second);
}
template <bool NATIVE> constexpr int LC_PAIR_APART = NATIVE ? 1 : 2;

// Rounds two values to 16 bits, and leaves in them what the rounding lost.
template <class Half> LC_INLINE uint32_t lc_take_piece(float &low, float &high) {
    const uint32_t pair = Half::pack(low, high);
    low -= Half::low(pair), high -= Half::high(pair);
    return pair;
}

LC_INLINE uint32_t lc_word_at(const uint8_t *address) { return *(const uint32_t *)address; }

// BYTES bytes that go to AT in a staged row, in copies of UNIT.
template <int AT_, int BYTES_, int UNIT_ = (BYTES_ < 16 ? BYTES_ : 16)> struct lc_bytes {
    static constexpr int AT = AT_, BYTES = BYTES_, UNIT = UNIT_;
};
enum { LC_MOST_RUNS = 4 };

// Each format has `runs`, which visits those of a step, each with its offset in the row.
#define LC_RUNS template <int INPUTS, int DEPTH, class Visit> static LC_INLINE void runs(uint32_t step, Visit visit)
template <class Format> struct lc_staged;

// A float format has `four`, the weights from an input on.
template <int SIZE> struct lc_staged_floats {
    static constexpr bool QUANTISED = false;
    LC_RUNS { visit(lc_bytes<0, SIZE * DEPTH>{}, SIZE * DEPTH * step); }
};

template <> struct lc_staged<lc_format_f32> : lc_staged_floats<4> {
    static LC_INLINE float4 four(const uint8_t *row, int input) { return *(const float4 *)(row + 4 * input); }
};

template <class Half> struct lc_staged_halves : lc_staged_floats<2> {
    static LC_INLINE float4 four(const uint8_t *row, int input) {
        const uint2 pairs = *(const uint2 *)(row + 2 * input);
        return make_float4(Half::low(pairs.x), Half::high(pairs.x), Half::low(pairs.y), Half::high(pairs.y));
    }
};

template <> struct lc_staged<lc_format_f16> : lc_staged_halves<lc_format_f16> {};
template <> struct lc_staged<lc_format_bf16> : lc_staged_halves<lc_format_bf16> {};

// A quantised format takes 128 inputs a step. A weight is `scale * (level - BIAS) + minimum`, where `factors` gives a
// chunk's scale and minimum, or with TWO_SCALES the scales of its halves. Those have minimums if it has TWO_MINIMUMS.
// `quad` gives a lane's four levels of a half, where `word(i)` is the lane's part of the row's 16 bytes number i.
enum { LC_FP8 = -1 }; // in place of a BIAS: the levels are floats, which `lc_fp8_pair` reads
struct lc_quad {
    uint32_t bytes, mask; // each byte has a level under the mask: 0xff, 0x0f or 0xf0
};

template <class Staged, class = void> constexpr bool LC_TWO_MINIMUMS = false;
template <class Staged>
constexpr bool LC_TWO_MINIMUMS<Staged, decltype(void(Staged::TWO_MINIMUMS))> = Staged::TWO_MINIMUMS;

template <class Staged> LC_INLINE float2 lc_two_minimums(const uint8_t *row, uint32_t step, int chunk) {
    if constexpr (LC_TWO_MINIMUMS<Staged>) return Staged::minimums(row, step, chunk);
    else return make_float2(0, 0);
}

#define LC_QUAD                                                                                                        \
    template <class Word>                                                                                              \
    static LC_INLINE lc_quad quad(const uint8_t *row, Word word, uint32_t step, int chunk, int half)
#define LC_FACTORS static LC_INLINE float2 factors(const uint8_t *row, uint32_t step, int chunk)

// Blocks of 32 weights, whose fields lie in the reverse order here. The first is a scale, or that and a minimum.
template <int BIAS_, int WEIGHTS, int A, int B, int C = 0> struct lc_staged_blocks : lc_blocks<WEIGHTS, A, B, C> {
    static constexpr bool QUANTISED = true, TWO_SCALES = false;
    static constexpr int BIAS = BIAS_, AT_A = 4 * (B + C);

    LC_RUNS {
        constexpr int START_B = lc_staged_blocks::span(INPUTS, A),
                      START_C = START_B + lc_staged_blocks::span(INPUTS, B);
        if constexpr (C > 0) visit(lc_bytes<0, 4 * C>{}, START_C + 4 * C * step);
        visit(lc_bytes<4 * C, 4 * B>{}, START_B + 4 * B * step);
        visit(lc_bytes<AT_A, 4 * A>{}, 4 * A * step);
    }

    LC_FACTORS {
        if constexpr (A == 1) return make_float2(0.5f * __uint_as_float((uint32_t)row[AT_A + chunk] << 23), 0);
        else
            return make_float2(lc_half_at(row + AT_A + A * chunk), A == 4 ? lc_half_at(row + AT_A + A * chunk + 2) : 0);
    }

    LC_QUAD {
        if constexpr (B == 32) return {word(2 * chunk + half) ^ 0x80808080u, 0xff};
        const uint32_t nibbles = word(chunk);
        if constexpr (C == 0) return {nibbles, 0x0fu << 4 * half};
        const uint32_t fifths = lc_word_at(row + 4 * C + 4 * chunk) >> threadIdx.x % 4 * 4 >> 16 * half & 15;
        return {(nibbles >> 4 * half & 0x0f0f0f0fu) | (fifths * 0x02040810u & 0x10101010u), 0xff};
    }
};

// Each nibble picks one of the format's 16 bytes.
template <class Format, int... BLOCK> struct lc_staged_listed : lc_staged_blocks<Format::BIAS, BLOCK...> {
    LC_QUAD {
        const lc_words table = Format::table();
        const uint32_t nibbles = word(chunk) >> 4 * half & 0x0f0f0f0fu;
        const uint32_t picks = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420);
        const uint32_t low = __byte_perm(table.at[0], table.at[1], picks & 0x7777),
                       high = __byte_perm(table.at[2], table.at[3], picks & 0x7777);
        return {__byte_perm(low, high, 0x3210 | (picks & 0x8888) >> 1), 0xff};
    }
};

template <> struct lc_staged<lc_format_q8_0> : lc_staged_blocks<128, LC_BLOCK_q8_0> {};
template <> struct lc_staged<lc_format_q4_0> : lc_staged_blocks<8, LC_BLOCK_q4_0> {};
template <> struct lc_staged<lc_format_q4_1> : lc_staged_blocks<0, LC_BLOCK_q4_1> {};
template <> struct lc_staged<lc_format_q5_0> : lc_staged_blocks<16, LC_BLOCK_q5_0> {};
template <> struct lc_staged<lc_format_q5_1> : lc_staged_blocks<0, LC_BLOCK_q5_1> {};
template <> struct lc_staged<lc_format_iq4_nl> : lc_staged_listed<lc_format_iq4_nl, LC_BLOCK_iq4_nl> {};
template <> struct lc_staged<lc_format_mxfp4> : lc_staged_listed<lc_format_mxfp4, LC_BLOCK_mxfp4> {};

// A step is half of a block: its nibbles, any fifth bits, and all of the block's scales.
template <int WEIGHTS, int A, int B, int C> struct lc_staged<lc_k_blocks<WEIGHTS, A, B, C>> {
    using Format = lc_k_blocks<WEIGHTS, A, B, C>;
    static constexpr bool QUANTISED = true, TWO_SCALES = false;
    static constexpr int BIAS = 0, FIFTHS = Format::FIFTHS, AT_SCALES = 64 + FIFTHS;

    LC_RUNS {
        constexpr int START_B = Format::span(INPUTS, A), START_C = START_B + Format::span(INPUTS, B);
        visit(lc_bytes<0, 64>{}, START_C + 64 * step + FIFTHS * (step / 2 + 1));
        if constexpr (FIFTHS > 0) visit(lc_bytes<64, FIFTHS>{}, START_C + C * (step / 2));
        const bool first = threadIdx.x % 4 == 0; // of the four lanes that copy a row's first two fields
        visit(lc_bytes<AT_SCALES, A + B, 4>{}, (first ? 0 : START_B - A) + (first ? A : B) * (step / 2));
    }

    LC_FACTORS {
        const uint4 packed = *(const uint4 *)(row + AT_SCALES);
        auto six_bits = [&](uint32_t first, uint32_t last) {
            return lc_mask_or(step % 2 ? last : first, 0x0f0f0f0fu, first >> 2 * (step % 2) & 0x30303030u);
        };
        auto own = [&](uint32_t bytes) { return (float)(uint8_t)(bytes >> 8 * chunk); };
        return make_float2(lc_format_f16::low(packed.x) * own(six_bits(packed.y, packed.w)),
                           lc_format_f16::high(packed.x ^ 0x80000000u) * own(six_bits(packed.z, packed.w >> 4)));
    }

    LC_QUAD {
        const uint32_t nibbles = word(chunk / 2 * 2 + half);
        if constexpr (FIFTHS == 0) return {nibbles, 0x0fu << 4 * (chunk % 2)};
        const uint32_t fifths = word(4 + half) << 4 * (1 - step % 2);
        return {(nibbles >> 4 * (chunk % 2) & 0x0f0f0f0fu) | (fifths >> chunk & 0x10101010u), 0xff};
    }
};

// Half of a block too: 64 bytes of nibbles, 32 of high bits, 8 scales, and the word that holds the block's own scale.
template <> struct lc_staged<lc_format_q6_k> {
    static constexpr bool QUANTISED = true, TWO_SCALES = true;
    static constexpr int BIAS = 32;

    LC_RUNS {
        constexpr int START_B = lc_format_q6_k::span(INPUTS, 192), START_C = START_B + lc_format_q6_k::span(INPUTS, 16);
        visit(lc_bytes<0, 64>{}, 192 * (step / 2) + 64 * (step % 2));
        visit(lc_bytes<64, 32>{}, 192 * (step / 2) + 128 + 32 * (step % 2));
        visit(lc_bytes<96, 8>{}, START_B + 8 * step);
        visit(lc_bytes<104, 4>{}, START_C + 4 * (step / 4));
    }

    LC_FACTORS {
        const float unit = lc_half_at(row + 104 + (step & 2));
        return make_float2(unit * (float)(int8_t)row[96 + 2 * chunk], unit * (float)(int8_t)row[97 + 2 * chunk]);
    }

    LC_QUAD {
        const uint32_t low = word(chunk % 2 * 2 + half) >> 4 * (chunk / 2);
        const uint32_t high = word(4 + half);
        return {lc_mask_or(low, 0x0f0f0f0fu, (chunk < 3 ? high << (4 - 2 * chunk) : high >> 2) & 0x30303030u), 0xff};
    }
};

// Two of a quad's levels, less the bias, as f16. A level under the exponent of 1024, or four bits up under that of 64,
// needs no conversion.
template <int BIAS> LC_INLINE uint32_t lc_level_pair(lc_quad quad, int second) {
    if constexpr (BIAS == LC_FP8) return lc_fp8_pair(quad.bytes >> 8 * second);
    const uint32_t base = quad.mask == 0xf0 ? 0x5400 : 0x6400, offset = base + (quad.mask == 0xf0 ? BIAS << 4 : BIAS);
    const uint32_t raised = quad.mask == 0xff
                                ? __byte_perm(quad.bytes, 0x64, 0x4240 + 0x101 * second)
                                : lc_mask_or(quad.bytes >> 8 * second, quad.mask * 0x10001, base * 0x10001);
    return lc_sub_halves(raised, offset * 0x10001);
}

// The A fragments of a strip of 32 rows for one chunk: [piece][16 rows][half of the chunk][register].
template <int PIECES> struct lc_fragments {
    uint32_t at[PIECES][2][2][4];
};

// Where a lane reads its warp's first strip, in the first stage. `offset` leads to other strips and stages.
template <class K, class P> struct lc_strip {
    using Staged = lc_staged<typename P::Format>;
    static constexpr int APART = 16 * P::ROW_WORDS;
    const uint8_t *first, *own; // of the four rows, 8 apart, that four lanes share; and the one whose factors it finds
    const uint8_t *named;       // the row that it names to `ldmatrix`
    uint32_t words[P::ROW_WORDS][4]; // a step's levels, for those four rows
    uint32_t loaded; // a bit for each of those, which the compiler follows: each is loaded at its first use

    LC_INLINE explicit lc_strip(const uint8_t *strip) {
        const int lane = threadIdx.x % 32;
        first = lc_kept_shared(strip + lane / 4 * APART);
        own = lc_kept_shared(strip + (lane / 4 + lane % 4 * 8) * APART);
        named = lc_kept_shared(strip + (K::NATIVE ? lane % 16 * APART + lane / 16 * 16 : lane * APART));
    }

    template <int PIECES> LC_INLINE void unpack(uint32_t offset, uint32_t step, int chunk, lc_fragments<PIECES> &a) {
        if constexpr (K::NATIVE) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                lc_load_fragment(named + offset + (i / 2 * 16 * APART + 64 * chunk + 32 * (i % 2)),
                                 a.at[0][i / 2][i % 2]);
        } else if constexpr (Staged::QUANTISED && PIECES == 1) {
            in_halves(offset, step, chunk, a);
        } else {
            through_floats(offset, step, chunk, a);
        }
    }

    LC_INLINE void in_halves(uint32_t offset, uint32_t step, int chunk, lc_fragments<1> &a) {
        static_assert(K::STRIPS == 1);
        if (chunk == 0) loaded = 0;
        const float2 found = Staged::factors(own + offset, step, chunk);
        const float2 lowest = lc_two_minimums<Staged>(own + offset, step, chunk);
        const uint32_t packed = lc_pack_halves(found.x, found.y);
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint32_t factors = __shfl_sync(LC_ALL_LANES, packed, r, 4), row = offset + 8 * r * APART;
            const uint32_t low = lc_both_halves<false>(factors), high = lc_both_halves<true>(factors);
            uint32_t minimums[2] = {Staged::TWO_SCALES ? 0 : high, Staged::TWO_SCALES ? 0 : high};
            if constexpr (LC_TWO_MINIMUMS<Staged>) {
                const uint32_t both = __shfl_sync(LC_ALL_LANES, lc_pack_halves(lowest.x, lowest.y), r, 4);
                minimums[0] = lc_both_halves<false>(both), minimums[1] = lc_both_halves<true>(both);
            }
            auto word = [&](int i) {
                if (!(loaded >> i & 1)) lc_load_fragment(named + offset + 16 * i, words[i]);
                loaded |= 1 << i;
                return words[i][r];
            };
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const lc_quad quad = Staged::quad(first + row, word, step, chunk, half);
#pragma unroll
                for (int second = 0; second < 2; second++)
                    a.at[0][r / 2][half][2 * second + r % 2] =
                        lc_fma_halves(lc_level_pair<Staged::BIAS>(quad, second),
                                      Staged::TWO_SCALES && half ? high : low, minimums[half]);
            }
        }
    }

    template <int PIECES>
    LC_INLINE void through_floats(uint32_t offset, uint32_t step, int chunk, lc_fragments<PIECES> &a) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t r = i / 2, half = i % 2, row = offset + 8 * r * APART;
            float w[4];
            if constexpr (Staged::QUANTISED) {
                auto word = [&](int i) { return lc_word_at(first + row + 16 * i + threadIdx.x % 4 * 4); };
                const lc_quad quad = Staged::quad(first + row, word, step, chunk, half);
                const float2 factors = Staged::factors(first + row, step, chunk);
                const float2 lowest = lc_two_minimums<Staged>(first + row, step, chunk);
                const float minimum = !Staged::TWO_SCALES ? factors.y : half ? lowest.y : lowest.x;
                if constexpr (Staged::BIAS == LC_FP8) lc_spread_fp8(quad.bytes, factors.x, w);
                else
                    lc_spread((quad.bytes & quad.mask * 0x01010101u) >> (quad.mask == 0xf0 ? 4 : 0), Staged::BIAS,
                              Staged::TWO_SCALES && half ? factors.y : factors.x, minimum, w);
            } else {
                const float4 four = Staged::four(first + row, 32 * chunk + 16 * half + threadIdx.x % 4 * 4);
                w[0] = four.x, w[1] = four.y, w[2] = four.z, w[3] = four.w;
            }
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
                for (int second = 0; second < 2; second++)
                    a.at[piece][r / 2][half][2 * second + r % 2] =
                        lc_take_piece<typename K::Half>(w[second], w[second + 2]);
        }
    }
};
