// The order in which a matmul with many rows walks its panels, in any format.
//
// A K block is a range of the inputs, for a few panels. It is unpacked once, into the first cache, and then each tile
// of rows uses it, while fetching a part of the panels that come next. The file that includes this one defines:
//
//   ROWS, PANELS, GROUP_BYTES   a tile's size, and the packed bytes of one group of one panel
//   MOST_GROUPS                 in a K block
//   input, unpacked             one row's group of inputs, and one panel's group of weights
//   unpack_groups, reuse        as they are declared below
#pragma once

typedef struct {
    unpacked groups[MOST_GROUPS][PANELS];
    int32_t first, count; // earlier groups have left their sums in the output
} k_block;

// Fills one panel's place in a K block, from the packed bytes at `w`, which end at `end`.
static void unpack_groups(const uint8_t *w, const uint8_t *end, int panel, k_block *out);

// Adds a K block times x[groups][rows] to `out`. For each group, it calls `fetch_on`.
LC_INLINE void reuse(int rows, int panels, const k_block *w, const input *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step);

LC_INLINE const uint8_t *fetch_on(const uint8_t *ahead, int32_t step) {
    for (int32_t line = 0; line < step; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    return ahead + step;
}

// The rows of a tile. Two tiles are even, since one with few rows waits for the latency of its multiply-adds.
LC_INLINE int32_t tile_rows(int32_t count) { return count > ROWS && count < 2 * ROWS ? (count + 1) / 2 : ROWS; }

// Inputs lie in tiles of [groups][rows], so that a tile is read from front to back. Only the last has fewer rows.
// Gives a row's first group, and how far apart its groups lie.
LC_INLINE input *row_in_tiles(void *tiles, int64_t groups, int32_t index, int32_t count, int32_t *apart) {
    const int32_t rows = tile_rows(count), first = index / rows * rows;
    *apart = (int32_t)lc_least(rows, count - first);
    return (input *)tiles + first * groups + (index - first);
}

LC_INLINE void sweep(const int panels, const k_block *w, const input *x, int32_t groups, int32_t count, float *out,
                     int32_t out_stride, const uint8_t *ahead) {
    const int32_t step = (int32_t)lc_pieces(panels * GROUP_BYTES, lc_pieces(count, ROWS));
    const int32_t rows = tile_rows(count);
    for (; count > 0; count -= rows, x += rows * groups, out += rows * out_stride, ahead += step * w->count) {
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= ROWS) reuse(n, panels, w, x + n * w->first, out, out_stride, ahead, step);                            \
        break;
        switch (lc_least(count, rows)) { LC_UP_TO_EIGHT(CASE) }
#undef CASE
    }
}

// out[count][out_stride] = x times n panels, in K blocks of `size` groups.
static void multiply_k_blocks(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t groups, int32_t size,
                               const input *x, int32_t count, float *out, int32_t out_stride) {
    k_block part;
    for (int32_t taken; n > 0; n -= taken, w += taken * panel_bytes, out += taken * LC_PANEL) {
        taken = n < PANELS ? 1 : PANELS;
        for (part.first = 0; part.first < groups; part.first += size) {
            const int64_t skipped = (int64_t)part.first * GROUP_BYTES;
            part.count = (int32_t)lc_least(size, groups - part.first);
            for (int p = 0; p < taken; p++)
                unpack_groups(w + p * panel_bytes + skipped, w + (p + 1) * panel_bytes, p, &part);
            const uint8_t *ahead = w + taken * (panel_bytes + skipped);
            if (taken == PANELS) sweep(PANELS, &part, x, groups, count, out, out_stride, ahead);
            else if (PANELS > 1) sweep(1, &part, x, groups, count, out, out_stride, ahead);
        }
    }
}
