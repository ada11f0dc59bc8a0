// Matmuls with a format that unpacks to floats, which FORMAT names.
//
// At any row count, each output adds the terms of a run of inputs in order, and then the runs in order. That also
// rounds less than one long sum would.
#include "formats.h"

// A column holds one weight of each row, as f32. For the CPU's dot product of bf16, it holds two, as they are stored.
#define PAIRED_bf16 1
#if defined(LC_BF16) && NAMED(PAIRED_, FORMAT)
enum { BLOCK_COLUMNS = 1 };
#define column_of(block, k) vf_load((const float *)(block))
#define load_inputs vf_load_pairs
#define multiply_add vf_dot_pairs
#else
enum { BLOCK_COLUMNS = BLOCK_WEIGHTS > 1 ? BLOCK_WEIGHTS : 2 };
#define column_of unpack
#define load_inputs vf_load
#define multiply_add vf_fma
#endif

enum { ROWS = LC_FLOAT_ROWS, PANELS = LC_FLOAT_PANELS };
enum { GROUP = 16, GROUP_INPUTS = BLOCK_COLUMNS > 1 ? GROUP : 2 * GROUP }; // a group is 16 columns
enum { MOST_GROUPS = 16 };                                                 // in a run, which is also a K block
enum { STEP = BLOCK_COLUMNS < 4 ? BLOCK_COLUMNS : 4 };                     // columns that a loop takes at a time
#define GROUP_BYTES (BLOCK_BYTES * GROUP / BLOCK_COLUMNS)

typedef float input[GROUP];
typedef struct {
    _Alignas(64) float columns[GROUP][LC_PANEL];
} unpacked;

#include "k_blocks.h"

static void prepare(const float *x, int32_t inputs, int32_t index, int32_t count, void *tiles) {
    int32_t apart;
    input *out = row_in_tiles(tiles, lc_pieces(inputs, GROUP_INPUTS), index, count, &apart);
    for (; inputs > 0; inputs -= GROUP_INPUTS, x += GROUP_INPUTS, out += apart) vf_store(*out, load_inputs(x));
}

// Moves on by a step, in a block whose columns before `within` are done. Gives the new `within`.
LC_INLINE int step_on(const uint8_t **block, int within) {
    if (STEP < BLOCK_COLUMNS && within + STEP < BLOCK_COLUMNS) return within + STEP;
    *block += BLOCK_BYTES;
    return 0;
}

LC_INLINE void end_run(float *out, vf sums, int first) { vf_store(out, first ? sums : vf_add(vf_load(out), sums)); }

// Few rows: the weights are unpacked in registers, as they stream from memory. Gives the panels that it did.
LC_INLINE int32_t stream(const int rows, const int streams, const uint8_t *panels, int64_t panel_bytes, int32_t n,
                         int32_t run, const input *inputs, float *out, int32_t out_stride) {
    const int64_t apart = n / streams;
    for (int32_t panel = 0; panel < apart; panel++, out += LC_PANEL) {
        const uint8_t *start = panels + panel * panel_bytes, *w = start, *end = start + panel_bytes;
        for (const input *x = inputs; w < end;) {
            const int first = w == start;
            vf sums[ROWS][LC_STREAMS];
            LC_UNROLL for (int r = 0; r < rows; r++)
                LC_UNROLL for (int s = 0; s < streams; s++) sums[r][s] = vf_splat(0);
            for (int32_t g = 0, within = 0; g < run && w < end; g++, x += rows) {
                for (int i = 0; i < GROUP && w < end; i += STEP, within = step_on(&w, within)) {
                    LC_UNROLL for (int s = 0; s < streams; s++) {
                        const uint8_t *block = w + s * apart * panel_bytes;
                        const uint8_t *reading = block + within * BLOCK_BYTES / BLOCK_COLUMNS;
                        lc_stream_on(lc_stream_start(reading), reading + STEP * BLOCK_BYTES / BLOCK_COLUMNS);
                        LC_UNROLL for (int k = 0; k < STEP; k++) {
                            vf column = column_of(block, within + k);
                            LC_UNROLL for (int r = 0; r < rows; r++)
                                sums[r][s] = multiply_add(column, vf_splat(x[r][i + k]), sums[r][s]);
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

LC_INLINE void stream_panels(const int rows, const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t run,
                             const input *x, float *out, int32_t out_stride) {
    const int most = rows < LC_STREAMS ? LC_STREAMS / rows : 1;
    for (int32_t done; n > 0; n -= done, w += done * panel_bytes, out += done * LC_PANEL) {
#define STREAM(streams) stream(rows, streams, w, panel_bytes, n, run, x, out, out_stride)
        done = n >= most ? STREAM(most) : most > 2 && n >= 2 ? STREAM(2) : STREAM(1);
    }
}

static void unpack_groups(const uint8_t *w, const uint8_t *end, int panel, k_block *out) {
    for (int32_t g = 0, within = 0; g < out->count; g++) {
        float(*columns)[LC_PANEL] = out->groups[g][panel].columns;
        int k = 0;
        for (; k < GROUP && w < end; k += STEP, within = step_on(&w, within))
            LC_UNROLL for (int i = 0; i < STEP; i++) vf_store(columns[k + i], column_of(w, within + i));
        for (; k < GROUP; k++) vf_store(columns[k], vf_splat(0));
    }
}

LC_INLINE void reuse(const int rows, const int panels, const k_block *w, const input *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step) {
    vf sums[ROWS][PANELS];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_splat(0);
    for (int32_t g = 0; g < w->count; g++, x += rows) {
        ahead = fetch_on(ahead, step);
        LC_UNROLL for (int k = 0; k < GROUP; k++) {
            vf column[PANELS];
            LC_UNROLL for (int p = 0; p < panels; p++) column[p] = vf_load(w->groups[g][p].columns[k]);
            LC_UNROLL for (int r = 0; r < rows; r++)
                LC_UNROLL for (int p = 0; p < panels; p++)
                    sums[r][p] = multiply_add(column[p], vf_splat(x[r][k]), sums[r][p]);
        }
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) end_run(out + r * out_stride + p * LC_PANEL, sums[r][p], !w->first);
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int32_t count,
                     float *out, int32_t out_stride) {
    const int32_t groups = (int32_t)lc_pieces(inputs, GROUP_INPUTS);
    const int32_t run = (int32_t)lc_even_piece(groups, MOST_GROUPS, lc_pieces(BLOCK_COLUMNS, GROUP)); // whole blocks
#define CASE(rows)                                                                                                     \
    if (rows <= LC_STREAMED_ROWS && count == rows)                                                                     \
        return stream_panels(rows, w, panel_bytes, n, run, x, out, out_stride);
    LC_UP_TO_EIGHT(CASE)
    multiply_k_blocks(w, panel_bytes, n, groups, run, x, count, out, out_stride);
}

static void read_row(const uint8_t *panel, int32_t lane, int32_t inputs, float *out) {
    const int32_t weights = BLOCK_WEIGHTS > 1 ? BLOCK_WEIGHTS : 2;
    float column[LC_PANEL];
    for (int32_t k = 0; k < inputs; k++) {
        vf_store(column, unpack(panel + k / weights * BLOCK_BYTES, k % weights));
        out[k] = column[lane];
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {32 / GROUP_INPUTS * sizeof(input), prepare, multiply, read_row};
    return &format;
}
