// The part of octets.h for formats whose octets come from a grid.
//
// A block's indices are all stored first. The lookups then need not wait for them, and go in a loop over the groups.
#pragma once

#define STAGED 1
typedef struct {
    struct {
        _Alignas(64) uint32_t indices[INDICES][LC_PANEL];
        vi signs;
        vf scales[2];
    } groups[BLOCK_WEIGHTS / 32];
} staged_block;

LC_INLINE vi grid_index(const uint8_t *block, int g, int i) {
    vi index = masked(shifted(group_word(block, g, i / 4), -8 * (i % 4)), 255);
    if (HIGH_BITS > 0) index = vi_or(index, side(block, g, HIGH_AT + i * HIGH_BITS, HIGH_BITS, 8));
    if (SHARED_BITS) index = vi_or(index, side(block, g, HIGH_AT + INDICES * HIGH_BITS, SHARED_BITS, INDEX_BITS));
    return index;
}

LC_INLINE vi signs(const uint8_t *block, int g) {
    if (SIGN_BITS == 8) return group_word(block, g, WORDS - 1);
    vi stored = masked(group_word(block, g, WORDS - 1), 0x0fffffff), parity = stored;
    LC_UNROLL for (int apart = 16; apart >= 4; apart /= 2) parity = vi_xor(parity, vi_left(parity, apart));
    return vi_or(stored, masked(parity, 0xf0000000));
}

// The next block is fetched while this one's lookups run, in which nothing else reads memory.
static const uint8_t *stage(const uint8_t *block, staged_block *out) {
    for (int at = 0; at < BLOCK_BYTES; at += 64) __builtin_prefetch(block + BLOCK_BYTES + at);
    LC_UNROLL for (int g = 0; g < BLOCK_WEIGHTS / 32; g++) {
        LC_UNROLL for (int i = 0; i < INDICES; i++) vi_store(out->groups[g].indices[i], grid_index(block, g, i));
        if (SIGN_BITS) out->groups[g].signs = signs(block, g);
        LC_UNROLL for (int i = 0; i <= (SCALES == 2); i++) out->groups[g].scales[i] = scale_of(block, g, i);
    }
    return (const uint8_t *)out;
}

LC_INLINE vi octet(const uint8_t *block, int g, int i) {
    static const uint32_t grid[] = {GRID};
    const staged_block *staged = (const staged_block *)block;
    vi codes = vi_gather(grid, staged->groups[g].indices[i * INDICES / 4]);
    if (INDICES == 8) codes = vi_or(codes, vi_left(vi_gather(grid, staged->groups[g].indices[2 * i + 1]), 4));
    if (!SIGN_BITS) return codes;
    return vi_or(codes, masked(shifted(staged->groups[g].signs, CODE_BITS - 1 - i), 0x11111111u << (CODE_BITS - 1)));
}

LC_INLINE lc_quad unpack_octets(const uint8_t *block, int g, int j) {
    const vf scale = ((const staged_block *)block)->groups[g].scales[SCALES == 2 ? j / 4 : 0];
    return (lc_quad){levels_of(octet(block, g, j / 2), j % 2), scale};
}
