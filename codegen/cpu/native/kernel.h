// How generated code describes its kernels to the runtime's drivers, and what its blocks are given.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "runtime.h"

#define LC_INLINE static inline __attribute__((always_inline, unused))
#define LC_PRAGMA(text) _Pragma(#text)
#define LC_SIMD LC_PRAGMA(omp simd)
#define LC_UNROLL LC_PRAGMA(GCC unroll 16)
#define LC_UP_TO_EIGHT(each) each(1) each(2) each(3) each(4) each(5) each(6) each(7) each(8)

enum { LC_STAGES, LC_MATMUL, LC_ATTENTION };

typedef struct {
    char *base;   // a buffer starts at base + offset * rows
    int64_t rows; // in this batch
} lc_arena;

// Where a block runs.
typedef struct {
    const lc_step *step;
    const lc_arena *arenas; // by domain
    char *const *io;        // the step's arguments, then its results
    const int64_t *args;
    const lc_row *row;
    int64_t item, part, block;
    int64_t head, query, first, end; // a score block runs for the keys first..end - 1
    void *ports[LC_PORTS];
    char *locals;
} lc_site;

typedef void (*lc_block)(const lc_site *site);

typedef struct {
    lc_block block;
    int32_t parts, scan, sweep;
    int64_t work; // for one part of one row
    lc_block extent, fill, rank; // if set, they can stand in for `block`: see `rankings.py`
    int32_t part_keys;
} lc_stages;

typedef struct {
    int32_t arg, outputs, width; // `width` outputs make a tile
} lc_member;

typedef struct {
    lc_block epilogue;
    int32_t parts, count;
    lc_member members[LC_PORTS];
} lc_section;

typedef struct {
    int32_t inputs, items, choices;
    lc_block vector, ids;
    int32_t count;
    const lc_section *sections;
} lc_matmul;

// A block of keys or values: `direct` finds it in a cache, or else `fill` writes it to a port as f32.
// In a q8_0 cache, `direct` finds the levels and `scales` their f16 scales, as in `level_block`.
typedef struct {
    const void *(*direct)(const lc_site *site), *(*scales)(const lc_site *site);
    lc_block fill, locate; // `locate` writes the address of each of a block's rows to a port; NULL stands for zeros
    int32_t half, stride, scale_step;
    int32_t by_rows; // `fill` writes one key after another, and the driver transposes them
} lc_keys;

typedef struct {
    int32_t items, key_heads, group, features, width, causal, softmax, shared;
    int64_t window; // 0 for none
    float scale;
    lc_block extent, query, score, result;
    lc_keys keys, values;
} lc_attention;

LC_INLINE int64_t lc_least(int64_t a, int64_t b) { return a < b ? a : b; }
LC_INLINE int64_t lc_most(int64_t a, int64_t b) { return a > b ? a : b; }
LC_INLINE int64_t lc_pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }
LC_INLINE int64_t lc_round_up(int64_t total, int64_t size) { return lc_pieces(total, size) * size; }

// The size of the fewest and most even pieces of at most `most`, in whole units. `unit` divides `most`.
LC_INLINE int64_t lc_even_piece(int64_t total, int64_t most, int64_t unit) {
    return lc_round_up(lc_pieces(total, lc_pieces(total, most)), unit);
}
