// Reads a panel of a format that unpacks to floats, column by column. A column holds one weight of each row, as f32.
//
//   HEADER_BYTES                      of a panel, before its blocks
//   reader_at(panel, block)           starts at one of a panel's blocks
//   weights_of(&reader, block, k)     column k of a block. Each column is read once, in order.
#pragma once
#include "formats.h"

#ifndef TWELVE_BITS

enum { HEADER_BYTES = 0 };
typedef struct {
} reader;

LC_INLINE reader reader_at(const uint8_t *panel, const uint8_t *block) { return (reader){}; }
LC_INLINE vf weights_of(reader *from, const uint8_t *block, int k) { return unpack(block, k); }
LC_INLINE vi pairs_of(reader *from, const uint8_t *block, int j) { return vi_load(block); }

#else
#include "twelve_bits.h"

enum { HEADER_BYTES = sizeof(twelve_header) };
typedef struct {
    const uint8_t *panel, *escaped; // the low byte of the next weight that escapes
    const escape *list;
    vi highs, pairs; // of the quad and the pair of columns that are being read
} reader;

LC_INLINE void take_list(reader *from, const escape *list) {
    from->list = list;
    from->escaped = (const uint8_t *)((uintptr_t)from->panel + (*list >> 8));
}

LC_INLINE reader reader_at(const uint8_t *panel, const uint8_t *block) {
    reader from = {panel};
    take_list(&from, (const escape *)(panel + ((const twelve_header *)panel)->list));
    __builtin_prefetch((const char *)from.list + 128); // if lists spill, those of the next panels
    while (from.escaped < block) take_list(&from, from.list + 1);
    return from;
}

// Weights 2 j and 2 j + 1 of each row, as plain bf16 holds them.
LC_INLINE vi pairs_of(reader *from, const uint8_t *block, int j) {
    const uint8_t *quad = block + QUAD * (1 + j / 2);
    if (j % 2 == 0) {
        from->highs = vi_lookup(((const twelve_header *)from->panel)->table, bits_of(vi_load(block), 2 * j, 4, 0));
        if (__builtin_expect(from->escaped < quad + QUAD, 0)) {
            uint8_t highs[QUAD];
            vi_store(highs, from->highs);
            do highs[from->escaped - quad] = (uint8_t)*from->list, take_list(from, from->list + 1);
            while (from->escaped < quad + QUAD);
            from->highs = vi_load(highs);
        }
    }
    return vi_zip(vi_load(quad), from->highs, j % 2);
}

LC_INLINE vf weights_of(reader *from, const uint8_t *block, int k) {
    if (k % 2 == 0) from->pairs = pairs_of(from, block, k / 2);
    return unpack_bf16((const uint8_t *)&from->pairs, k % 2);
}

#endif
