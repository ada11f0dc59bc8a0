// Matmuls with a format that unpacks to floats, which FORMAT names.
//
// At any row count, each output adds the terms of a run of inputs in order, and then the runs in order. That also
// rounds less than one long sum would.
#include "float_columns.h"

enum { WEIGHTS = BLOCK_WEIGHTS > 1 ? BLOCK_WEIGHTS : 2 }; // of one row, in a block

// For the CPU's dot product of bf16, a column holds two weights of each row, as plain bf16 stores them.
#define PAIRED_bf16 1
#if defined(LC_BF16) && NAMED(PAIRED_, FORMAT)
enum { BLOCK_COLUMNS = WEIGHTS / 2 };
#define column_of(from, block, k) vf_from_bits(pairs_of(from, block, k))
#define load_inputs vf_load_pairs
#define multiply_add vf_dot_pairs
#else
enum { BLOCK_COLUMNS = WEIGHTS };
#define column_of weights_of
#define load_inputs vf_load
#define multiply_add vf_fma
#endif

enum { ROWS = LC_FLOAT_ROWS, PANELS = LC_FLOAT_PANELS };
enum { GROUP = 16, GROUP_INPUTS = GROUP * WEIGHTS / BLOCK_COLUMNS }; // a group is 16 columns
enum { MOST_GROUPS = 16 };                                           // in a run, which is also a K block
enum { STEP = BLOCK_COLUMNS <= 8 ? BLOCK_COLUMNS : 4 };              // columns that a loop takes at a time
#define GROUP_BYTES (BLOCK_BYTES * GROUP / BLOCK_COLUMNS)

// A whole tile of rows streams. The more rows, the fewer streams the registers hold, and the further each is fetched.
LC_INLINE int streams_for(int rows) { return (int)lc_least(LC_STREAMS, lc_most(PANELS, 4 * PANELS / rows)); }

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

// Makes a sum exist here. Otherwise gcc spills the sums, of all things, when AVX2's registers run short.
LC_INLINE vf pinned(vf sums) {
#ifdef LC_AVX2
    __asm__ volatile("" : "+x"(sums.a), "+x"(sums.b));
#endif
    return sums;
}

// One step of `side` panels that lie `gap` bytes apart. They share the broadcasts of the inputs at `x`.
LC_INLINE void stream_step(const int rows, const int side, const int ahead, reader *from, const uint8_t *w, int64_t gap,
                           int within, const float *x, vf (*sums)[ROWS]) {
    LC_UNROLL for (int s = 0; s < side; s++) {
        const uint8_t *reading = w + s * gap + within * BLOCK_BYTES / BLOCK_COLUMNS;
        LC_UNROLL for (int line = 0; line < STEP * BLOCK_BYTES / BLOCK_COLUMNS; line += 64)
            if (ahead) __builtin_prefetch(reading + line + ahead);
    }
    LC_UNROLL for (int k = 0; k < STEP; k++) {
        vf column[PANELS];
        LC_UNROLL for (int s = 0; s < side; s++) column[s] = column_of(&from[s], w + s * gap, within + k);
        LC_UNROLL for (int r = 0; r < rows; r++)
            LC_UNROLL for (int s = 0; s < side; s++)
                sums[s][r] = pinned(multiply_add(column[s], vf_splat(x[r * GROUP + k]), sums[s][r]));
    }
}

// Few rows: the weights are unpacked in registers, as they stream from memory. Gives the panels that it did.
LC_INLINE int32_t stream(const int rows, const int streams, const uint8_t *panel, int64_t panel_bytes, int32_t n,
                         int32_t run, const input *inputs, float *out, int32_t out_stride) {
    const int side = streams < PANELS ? streams : PANELS, ahead = LC_STREAMS * LC_STREAM_AHEAD / streams;
    const int64_t apart = n / streams, gap = apart * panel_bytes;
    if (streams > 1 && apart) lc_start_streams(panel, gap, streams);
    for (const uint8_t *last = panel + gap; panel < last; panel += panel_bytes, out += LC_PANEL) {
        const uint8_t *start = panel + HEADER_BYTES, *w = start, *end = panel + panel_bytes;
        reader from[LC_STREAMS];
        LC_UNROLL for (int s = 0; s < streams; s++) from[s] = reader_at(panel + s * gap, w + s * gap);
        for (const float *x = *inputs; w < end;) {
            const int first = w == start;
            const uint8_t *stop = w + lc_least(run * GROUP_BYTES, end - w);
            vf sums[LC_STREAMS][ROWS];
            LC_UNROLL for (int s = 0; s < streams; s++)
                LC_UNROLL for (int r = 0; r < rows; r++) sums[s][r] = vf_splat(0);
            for (int within = 0; w < stop; x += (rows - 1) * GROUP)
                for (const float *after = x + GROUP; x < after && w < stop; x += STEP, within = step_on(&w, within))
                    LC_UNROLL for (int s = 0; s < streams; s += side) {
                        const float *own = x;
                        if (rows > 1 && s) __asm__("" : "+r"(own)); // or the broadcasts would be kept, on the stack
                        stream_step(rows, side, ahead, from + s, w + s * gap, gap, within, own, sums + s);
                    }
            LC_UNROLL for (int s = 0; s < streams; s++)
                LC_UNROLL for (int r = 0; r < rows; r++)
                    end_run(out + r * out_stride + s * apart * LC_PANEL, sums[s][r], first);
        }
    }
    return (int32_t)apart * streams;
}

// Gives the panels that it did. An odd one is left to the K blocks from three rows on, which keeps the code small.
LC_INLINE int32_t stream_panels(const int rows, const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t run,
                                const input *x, float *out, int32_t out_stride) {
    int32_t done = 0;
    LC_UNROLL for (int streams = LC_STREAMS; streams; streams /= 2)
        if (streams == streams_for(rows) || (streams < streams_for(rows) && rows < 3))
            done += stream(rows, streams, w + done * panel_bytes, panel_bytes, n - done, run, x, out + done * LC_PANEL,
                           out_stride);
    return done;
}

static void unpack_groups(const uint8_t *w, const uint8_t *end, int panel, k_block *out) {
    reader from = reader_at(w - (int64_t)out->first * GROUP_BYTES, w + HEADER_BYTES);
    w += HEADER_BYTES;
    for (int32_t g = 0, within = 0; g < out->count; g++) {
        float(*columns)[LC_PANEL] = out->groups[g][panel].columns;
        int k = 0;
        for (; k < GROUP && w < end; k += STEP, within = step_on(&w, within))
            LC_UNROLL for (int i = 0; i < STEP; i++) vf_store(columns[k + i], column_of(&from, w, within + i));
        for (; k < GROUP; k++) vf_store(columns[k], vf_splat(0));
    }
}

LC_INLINE void reuse(const int rows, const int panels, const k_block *w, const input *x, float *out, int32_t out_stride,
                     const uint8_t *ahead, int32_t step) {
    const int unrolled = rows == ROWS && panels == PANELS ? GROUP : 2; // the other tiles are rare, and slow to build
    vf sums[ROWS][PANELS];
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) sums[r][p] = vf_splat(0);
    for (int32_t g = 0; g < w->count; g++, x += rows) {
        ahead = fetch_on(ahead, step);
        for (int first = 0; first < GROUP; first += unrolled)
            LC_UNROLL for (int i = 0; i < unrolled; i++) {
                vf column[PANELS];
                LC_UNROLL for (int p = 0; p < panels; p++) column[p] = vf_load(w->groups[g][p].columns[first + i]);
                LC_UNROLL for (int r = 0; r < rows; r++)
                    LC_UNROLL for (int p = 0; p < panels; p++)
                        sums[r][p] = multiply_add(column[p], vf_splat(x[r][first + i]), sums[r][p]);
            }
    }
    LC_UNROLL for (int r = 0; r < rows; r++)
        LC_UNROLL for (int p = 0; p < panels; p++) end_run(out + r * out_stride + p * LC_PANEL, sums[r][p], !w->first);
}

static void multiply(const uint8_t *w, int64_t panel_bytes, int32_t n, int32_t inputs, const void *x, int32_t count,
                     float *out, int32_t out_stride) {
    const int32_t groups = (int32_t)lc_pieces(inputs, GROUP_INPUTS);
    const int32_t run = (int32_t)lc_even_piece(groups, MOST_GROUPS, lc_pieces(BLOCK_COLUMNS, GROUP)); // whole blocks
    int32_t done = 0;
#define CASE(rows)                                                                                                     \
    if (rows <= ROWS && count == rows) done = stream_panels(rows, w, panel_bytes, n, run, x, out, out_stride);
    LC_UP_TO_EIGHT(CASE)
    multiply_k_blocks(w + done * panel_bytes, panel_bytes, n - done, groups, run, x, count, out + done * LC_PANEL,
                      out_stride);
}

static void read_row(const uint8_t *panel, int32_t lane, int32_t inputs, float *out) {
    const uint8_t *blocks = panel + HEADER_BYTES;
    reader from = reader_at(panel, blocks);
    float column[LC_PANEL];
    for (int32_t k = 0; k < inputs; k++) {
        vf_store(column, weights_of(&from, blocks + k / WEIGHTS * BLOCK_BYTES, k % WEIGHTS));
        out[k] = column[lane];
    }
}

const lc_format *lc_the_format(void) {
    static const lc_format format = {32 / GROUP_INPUTS * sizeof(input), prepare, multiply, read_row};
    return &format;
}
