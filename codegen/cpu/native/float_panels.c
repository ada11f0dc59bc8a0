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
#define GROUP_BYTES (PAIR_BYTES * GROUP / 2)

enum { GROUP = 16 };       // inputs
enum { MOST_GROUPS = 16 }; // in a run, which stays in the first cache once it is unpacked

typedef float group[GROUP];

// Inputs lie in tiles of [groups][rows], so that a tile is read from front to back. Only the last has fewer rows.
static void prepare(const float *x, int32_t inputs, int32_t index, int32_t count, void *groups) {
    int32_t first = index / LC_FLOAT_ROWS * LC_FLOAT_ROWS, rows = (int32_t)lc_least(LC_FLOAT_ROWS, count - first);
    group *out = (group *)groups + first * lc_pieces(inputs, GROUP) + (index - first);
    for (; inputs > 0; inputs -= GROUP, x += GROUP, out += rows) vf_store(*out, vf_load(x));
}

LC_INLINE void end_run(float *out, vf sums, int first) { vf_store(out, first ? sums : vf_add(vf_load(out), sums)); }

// One or two rows: the weights are unpacked in registers, as they stream from memory. Gives the panels that it did.
LC_INLINE int32_t stream(const int rows, const int streams, const uint8_t *panels, int64_t panel_bytes, int32_t n,
                         int32_t run, const group *inputs, float *out, int32_t out_stride) {
    const int64_t apart = n / streams;
    for (int32_t panel = 0; panel < apart; panel++, out += LC_PANEL) {
        const uint8_t *start = panels + panel * panel_bytes, *w = start, *end = start + panel_bytes;
        for (const group *x = inputs; w < end;) {
            const int first = w == start;
            vf sums[2][LC_STREAMS];
            LC_UNROLL for (int r = 0; r < rows; r++)
                LC_UNROLL for (int s = 0; s < streams; s++) sums[r][s] = vf_splat(0);
            for (int32_t g = 0; g < run && w < end; g++, x += rows) {
                for (int pair = 0; pair < GROUP && w < end; pair += 2, w += PAIR_BYTES) {
                    LC_UNROLL for (int s = 0; s < streams; s++) {
                        LC_UNROLL for (int k = 0; k < 2; k++) {
                            vf column = unpack(w + s * apart * panel_bytes, k);
                            LC_UNROLL for (int r = 0; r < rows; r++)
                                sums[r][s] = vf_fma(column, vf_splat(x[r][pair + k]), sums[r][s]);
                        }
                    }
                }
            }
            LC_UNROLL for (int r = 0; r < rows; r++)
                LC_UNROLL for (int s = 0; s < streams; s++)
                    end_run(out + r * out_stride + s * apart * LC_PANEL, sums[r][s], first);
        }
    }
    return (int32_t)apart * streams;
}

// A run of some panels, unpacked once for many rows, and the bytes that the next such stretch will read.
typedef struct {
    _Alignas(64) float columns[MOST_GROUPS * GROUP][LC_FLOAT_PANELS][LC_PANEL];
    int32_t first, count; // groups
    const uint8_t *ahead;
    int64_t panel_bytes;
} stretch;

static void unpack_stretch(const uint8_t *w, int panel, stretch *out) {
    int32_t inputs = out->count * GROUP, k = 0;
    int32_t stored = (int32_t)lc_least(inputs, 2 * (out->panel_bytes - out->first * GROUP_BYTES) / PAIR_BYTES);
    for (; k < stored; k += 2, w += PAIR_BYTES)
        LC_UNROLL for (int i = 0; i < 2; i++) vf_store(out->columns[k + i][panel], unpack(w, i));
    for (; k < inputs; k++) vf_store(out->columns[k][panel], vf_splat(0));
}

// Many rows. Each tile of them fetches a share of the next stretch: `step` bytes of each panel for each group.
LC_INLINE void reuse(const int rows, const int panels, const stretch *w, const group *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step) {
    vf sums[LC_FLOAT_ROWS][LC_FLOAT_PANELS];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_splat(0);
    for (int32_t g = 0; g < w->count; g++, x += rows, ahead += step) {
        for (int32_t line = 0; line < step; line += 64)
            LC_UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(ahead + p * w->panel_bytes + line, 0, 2);
        LC_UNROLL for (int k = 0; k < GROUP; k++) {
            vf column[LC_FLOAT_PANELS];
            LC_UNROLL for (int p = 0; p < panels; p++) column[p] = vf_load(w->columns[g * GROUP + k][p]);
            LC_UNROLL for (int r = 0; r < rows; r++)
                LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_fma(column[p], vf_splat(x[r][k]), sums[r][p]);
        }
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) end_run(out + r * out_stride + p * LC_PANEL, sums[r][p], !w->first);
}

LC_INLINE void sweep(const int panels, const stretch *w, const group *x, int32_t groups, int32_t count, float *out,
                     int32_t out_stride) {
    const int32_t step = (int32_t)lc_pieces(GROUP_BYTES, lc_pieces(count, LC_FLOAT_ROWS));
    for (const uint8_t *ahead = w->ahead; count > 0; count -= LC_FLOAT_ROWS, ahead += step * w->count) {
#define CASE(n)                                                                                                        \
    case n:                                                                                                            \
        if (n <= LC_FLOAT_ROWS) reuse(n, panels, w, x + n * w->first, out, out_stride, ahead, step);                   \
        break;
        switch (lc_least(count, LC_FLOAT_ROWS)) { LC_UP_TO_EIGHT(CASE) }
        x += LC_FLOAT_ROWS * groups, out += LC_FLOAT_ROWS * out_stride;
    }
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int32_t count,
                     float *out, int32_t out_stride) {
    const int32_t groups = (int32_t)lc_pieces(inputs, GROUP), run = (int32_t)lc_even_piece(groups, MOST_GROUPS, 1);
    for (int32_t done; count <= 2 && n > 0; n -= done, w += done * panel_bytes, out += done * LC_PANEL) {
#define STREAM(rows, streams) stream(rows, streams, w, panel_bytes, n, run, x, out, out_stride)
        if (count == 2) done = n >= 2 ? STREAM(2, 2) : STREAM(2, 1);
        else done = n >= LC_STREAMS ? STREAM(1, LC_STREAMS) : n >= 2 ? STREAM(1, 2) : STREAM(1, 1);
    }
    stretch part;
    for (part.first = 0, part.panel_bytes = panel_bytes; n > 0 && part.first < groups; part.first += run) {
        part.count = (int32_t)lc_least(run, groups - part.first);
        const uint8_t *own = w + part.first * GROUP_BYTES;
        const uint8_t *after = part.first + run < groups ? own + run * GROUP_BYTES : w + n * panel_bytes;
        for (int32_t panel = 0, taken; panel < n; panel += taken, own += taken * panel_bytes) {
            taken = (int32_t)lc_least(LC_FLOAT_PANELS, n - panel);
            part.ahead = panel + taken < n ? own + taken * panel_bytes : after;
            for (int p = 0; p < taken; p++) unpack_stretch(own + p * panel_bytes, p, &part);
            if (taken == LC_FLOAT_PANELS) sweep(LC_FLOAT_PANELS, &part, x, groups, count, out + panel * LC_PANEL, out_stride);
            else if (LC_FLOAT_PANELS > 1) sweep(1, &part, x, groups, count, out + panel * LC_PANEL, out_stride);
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
    static const lc_format format = {2 * sizeof(group), prepare, multiply, read_row};
    return &format;
}
