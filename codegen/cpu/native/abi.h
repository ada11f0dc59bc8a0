// What Python, the runtime and generated code share. cffi parses this file, so it holds only declarations.

// One sequence's share of a pass.
typedef struct {
    char *dense;           // its state that is not paged
    char **pages;          // one for each block of 32 positions
    const int32_t *counts; // its rows, by domain
    int32_t *starts;       // the first of them within the pass, by domain; the runtime fills this in
    int32_t pos;           // of its first call
    uint64_t error;        // the first check that failed: call << 52 | check << 32 | value; all ones for none
} lc_segment;

typedef struct {
    lc_segment *segment;
    int32_t call;  // within the pass
    int32_t index; // along a row count, within the segment
    int32_t pos;
    int32_t out; // within the pass's wanted calls
} lc_row;

// A weight format's kernels. A panel holds 16 rows of a matrix, interleaved.
typedef struct {
    int32_t quantised; // whether its input is in groups of 8-bit levels, rather than f32
    // out[count][out_stride] = x[count][x_stride bytes] times some panels. `spare` has 48 bytes for each input.
    void (*multiply)(const uint8_t *panels, int64_t panel_bytes, int32_t n, int32_t inputs, const char *x,
                     int64_t x_stride, int32_t count, float *out, int32_t out_stride, char *spare);
    void (*read_row)(const uint8_t *panel, int32_t lane, int32_t inputs, float *out);
} lc_format;

typedef struct {
    const uint8_t *data;
    const lc_format *format;
    int64_t panel_bytes;
    int64_t stack_bytes; // from one matrix of a stack to the next
} lc_matrix;

typedef struct {
    int32_t kind;       // LC_STAGES, LC_PRODUCT or LC_ATTENTION
    int64_t locals;     // bytes for the tiles of its largest block
    const void *detail; // an lc_stages, lc_product or lc_attention
} lc_kernel;

typedef struct {
    int32_t kernel, domain;
    int64_t args; // where its arguments start in the step's table
} lc_launch;

typedef struct {
    int32_t first, end; // launches
    int32_t loop_start; // in a loop over time, the loop's first wave; else -1
    int32_t loop_end;   // the wave after the loop
} lc_wave;

typedef struct {
    const lc_kernel *kernels;
    const lc_matrix *matrices;
    const char *constants;
    const lc_wave *waves;
    const lc_launch *launches;
    const int64_t *args;
    const int64_t *row_bytes; // of activations, by domain
    int32_t wave_count, domains;
    double *seconds; // if set, each launch adds its threads' mean time here
} lc_step;

typedef struct lc_pool lc_pool;

lc_pool *lc_pool_new(int32_t threads);
void lc_pool_free(lc_pool *pool);

// Starts a pass, and returns 0 when it is done, 1 when it has paused, or -1 when memory or threads ran out.
// A long pass pauses between waves, so that the caller can handle signals. It goes on with lc_resume, or is dropped.
int32_t lc_run(lc_pool *pool, const lc_step *step, lc_segment *segments, int32_t count, char **io);
int32_t lc_resume(lc_pool *pool);

// The machine's limits, on all of the pool's threads: bytes read, and f32 and int8 multiply-adds, a second.
int32_t lc_measure(lc_pool *pool, const char *memory, int64_t bytes, double *rates);
