// Products with a float format, which -DFORMAT names. Each output adds its terms in order, at any row count.
#include "formats.h"

#define PASTE(a, b) a##b
#define NAMED(a, b) PASTE(a, b)
#define TRAITS NAMED(traits_, FORMAT)
#define unpack NAMED(unpack_, FORMAT)

enum { AHEAD = 1024 }; // bytes to prefetch

// out[rows][16 * panels]. `x` is padded with a zero to an even length, as the panels are.
LC_INLINE void tile(const int rows, const int panels, const uint8_t *w, int64_t panel_bytes, const float *x,
                    int64_t x_stride, float *out, int32_t out_stride, const uint8_t *ahead, int64_t ahead_step) {
    const int block_bytes = LC_PANEL * TRAITS.bytes;
    vf sums[LC_FLOAT_ROWS][2];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_splat(0);
    for (const uint8_t *end = w + panel_bytes; w < end; w += block_bytes, x += 2, ahead += ahead_step) {
        LC_UNROLL for (int p = 0; p < panels; p++)
            LC_UNROLL for (int line = 0; line < block_bytes; line += 64)
                __builtin_prefetch(ahead + p * panel_bytes + line);
        LC_UNROLL for (int k = 0; k < 2; k++) {
            vf column[2];
            LC_UNROLL for (int p = 0; p < panels; p++) column[p] = unpack(w + p * panel_bytes, k);
            LC_UNROLL for (int r = 0; r < rows; r++) {
                vf input = vf_splat(x[r * x_stride + k]);
                LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_fma(column[p], input, sums[r][p]);
            }
        }
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) vf_store(out + r * out_stride + p * LC_PANEL, sums[r][p]);
}

// Few rows stream the weights. Many rows reuse them, and each tile of rows fetches a share of the next panels.
LC_INLINE void sweep(const int panels, const uint8_t *w, int64_t panel_bytes, const float *x, int64_t x_stride,
                     int32_t count, float *out, int32_t out_stride) {
    const int block_bytes = LC_PANEL * TRAITS.bytes;
    int32_t tiles = (int32_t)lc_pieces(count, LC_FLOAT_ROWS);
    int64_t step = lc_pieces(block_bytes, tiles);
    const uint8_t *ahead = tiles > 1 ? w + panels * panel_bytes : w + AHEAD;
    for (; count > 0; tiles--, ahead += step * (panel_bytes / block_bytes)) {
        int32_t rows = (int32_t)lc_pieces(count, tiles);
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= LC_FLOAT_ROWS && (panels <= LC_FLOAT_PANELS || n <= 2))                                               \
            tile(n, panels, w, panel_bytes, x, x_stride, out, out_stride, ahead, step);                                \
        break;
        switch (rows) { LC_UP_TO_EIGHT(CASE) }
        count -= rows, x += rows * x_stride, out += rows * out_stride;
    }
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int64_t x_stride,
                     int32_t count, float *out, int32_t out_stride) {
    // One panel of one or two rows has too few sums to hide the latency of adding to them.
    if (LC_FLOAT_PANELS == 2 || count <= 2)
        for (; n >= 2; n -= 2, w += 2 * panel_bytes, out += 2 * LC_PANEL)
            sweep(2, w, panel_bytes, x, x_stride, count, out, out_stride);
    for (; n > 0; n--, w += panel_bytes, out += LC_PANEL)
        sweep(1, w, panel_bytes, x, x_stride, count, out, out_stride);
}

static void read_row(const uint8_t *panel, int32_t lane, int32_t inputs, float *out) {
    float column[LC_PANEL];
    for (int32_t k = 0; k < inputs; k++) {
        vf_store(column, unpack(panel + k / 2 * LC_PANEL * TRAITS.bytes, k % 2));
        out[k] = column[lane];
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {NULL, multiply, read_row};
    return &format;
}
