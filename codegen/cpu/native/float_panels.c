// Products with a float format, which -DFORMAT names.
//
// At any row count, each output adds the terms of a run of inputs in order, and then the runs in order. That also
// rounds less than one long sum would.
#include "formats.h"

#define PASTE(a, b) a##b
#define NAMED(a, b) PASTE(a, b)
#define TRAITS NAMED(traits_, FORMAT)
#define unpack NAMED(unpack_, FORMAT)
#define PAIR_BYTES (LC_PANEL * TRAITS.bytes)

enum { MOST_PAIRS = 64 };  // of inputs in a run
enum { STRETCH_RUNS = 4 }; // many rows take this many runs at a time, which stay in the first cache

// A run of inputs, in one panel or in two.
typedef struct {
    const uint8_t *w;
    int64_t panel_bytes, x_stride, out_stride;
    int32_t first, pairs; // earlier runs have left their sums in the output
} run;

// out[rows][16 * panels]. `x` is padded with a zero to an even length, as the panels are. For each pair of inputs, it
// fetches `step` bytes of each panel from `ahead`.
LC_INLINE void tile(const int rows, const int panels, const int streaming, run part, const float *x, float *out,
                    const uint8_t *ahead, int32_t step) {
    vf sums[LC_FLOAT_ROWS][2];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_splat(0);
    const uint8_t *w = part.w + part.first * PAIR_BYTES, *end = w + part.pairs * PAIR_BYTES;
    for (x += 2 * part.first; w < end; w += PAIR_BYTES, x += 2, ahead += step) {
        LC_UNROLL for (int p = 0; p < panels; p++) {
            LC_UNROLL for (int line = 0; line < (streaming ? PAIR_BYTES : 1); line += 64)
                streaming ? __builtin_prefetch(ahead + p * part.panel_bytes + line)
                          : __builtin_prefetch(ahead + p * part.panel_bytes, 0, 2);
        }
        LC_UNROLL for (int k = 0; k < 2; k++) {
            vf column[2];
            LC_UNROLL for (int p = 0; p < panels; p++) column[p] = unpack(w + p * part.panel_bytes, k);
            LC_UNROLL for (int r = 0; r < rows; r++) {
                vf input = vf_splat(x[r * part.x_stride + k]);
                LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_fma(column[p], input, sums[r][p]);
            }
        }
    }
    LC_UNROLL for (int r = 0; r < rows; r++) {
        LC_UNROLL for (int p = 0; p < panels; p++) {
            float *own = out + r * part.out_stride + p * LC_PANEL;
            vf_store(own, part.first ? vf_add(vf_load(own), sums[r][p]) : sums[r][p]);
        }
    }
}

// One or two rows: the weights stream from memory, and each run fetches the next.
LC_INLINE void stream(const int rows, const int panels, run part, int32_t pairs, const float *x, float *out) {
    for (const int32_t size = part.pairs; part.first < pairs; part.first += size) {
        int32_t next = part.first + size;
        part.pairs = (int32_t)lc_least(size, pairs - part.first);
        const uint8_t *ahead = part.w + (next < pairs ? next * PAIR_BYTES : panels * part.panel_bytes);
        tile(rows, panels, 1, part, x, out, ahead, PAIR_BYTES);
    }
}

// Many rows, on the pairs from `part.first` to `end`. Each tile of rows fetches a share of what lies at `ahead`.
LC_INLINE void sweep(const int panels, run part, int32_t end, const float *x, int32_t count, float *out,
                     const uint8_t *ahead) {
    const int32_t tiles = (int32_t)lc_pieces(count, LC_FLOAT_ROWS), least = count / tiles, larger = count % tiles;
    const int32_t first = part.first, size = part.pairs, step = (int32_t)lc_pieces(PAIR_BYTES, tiles);
    for (int32_t index = 0; index < tiles; index++) {
        int32_t rows = least + (index < larger);
        for (part.first = first; part.first < end; part.first += size, ahead += step * part.pairs) {
            part.pairs = (int32_t)lc_least(size, end - part.first);
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= LC_FLOAT_ROWS) tile(n, panels, 0, part, x, out, ahead, step);                                         \
        break;
            switch (rows) { LC_UP_TO_EIGHT(CASE) }
        }
        x += rows * part.x_stride, out += rows * part.out_stride;
    }
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int64_t x_stride,
                     int32_t count, float *out, int32_t out_stride) {
    const int32_t pairs = (inputs + 1) / 2, size = (int32_t)lc_even_piece(pairs, MOST_PAIRS, 1);
    // One panel of one or two rows has too few sums to hide the latency of adding to them.
    const int32_t most = count <= 2 ? 2 : LC_FLOAT_PANELS, stretch = count <= 2 ? pairs : STRETCH_RUNS * size;
    for (int32_t first = 0, end; first < pairs; first = end) {
        end = (int32_t)lc_least(first + stretch, pairs);
        const uint8_t *after = w + (end < pairs ? end * PAIR_BYTES : n * panel_bytes);
        for (int32_t panel = 0, taken; panel < n; panel += taken) {
            taken = (int32_t)lc_least(most, n - panel);
            run part = {w + panel * panel_bytes, panel_bytes, x_stride, out_stride, first, size};
            const uint8_t *ahead = panel + taken < n ? part.w + taken * panel_bytes + first * PAIR_BYTES : after;
            float *own = out + panel * LC_PANEL;
            if (count == 1) taken == 2 ? stream(1, 2, part, pairs, x, own) : stream(1, 1, part, pairs, x, own);
            else if (count == 2) taken == 2 ? stream(2, 2, part, pairs, x, own) : stream(2, 1, part, pairs, x, own);
            else if (LC_FLOAT_PANELS == 2 && taken == 2) sweep(2, part, end, x, count, own, ahead);
            else sweep(1, part, end, x, count, own, ahead);
        }
    }
}

static void read_row(const uint8_t *panel, int32_t lane, int32_t inputs, float *out) {
    float column[LC_PANEL];
    for (int32_t k = 0; k < inputs; k++) {
        vf_store(column, unpack(panel + k / 2 * PAIR_BYTES, k % 2));
        out[k] = column[lane];
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {NULL, multiply, read_row};
    return &format;
}
