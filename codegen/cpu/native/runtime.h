// What Python, the runtime and generated code share. cffi parses this file, so it holds only declarations.

// One sequence's part of a batch.
typedef struct {
    char *dense;           // its state that is not paged
    char **pages;          // one for each block of 32 positions
    const int32_t *counts; // its rows, by domain
    int32_t *starts;       // the first of them within the batch, by domain; the runtime fills this in
    int32_t pos;           // of its first call
    uint64_t error;        // its error slot: see abi.py
} lc_segment;

typedef struct {
    lc_segment *segment;
    int32_t call;  // within the batch
    int32_t index; // along a row count, within the segment
    int32_t pos;
    int32_t out; // within the batch's logits rows
} lc_row;

// A weight format's kernels. A panel holds 16 rows of a matrix, interleaved.
typedef struct {
    int32_t input_bytes; // what `prepare` makes of each 32 inputs
    // Stores one of `count` rows as `multiply` wants them. `x` is padded with zeros to a multiple of 32.
    void (*prepare)(const float *x, int32_t inputs, int32_t index, int32_t count, void *rows);
    // out[count][out_stride] = the rows times n panels.
    void (*multiply)(const uint8_t *panels, int64_t panel_bytes, int32_t n, int32_t inputs, const void *rows,
                     int32_t count, float *out, int32_t out_stride);
    void (*read_row)(const uint8_t *panel, int32_t lane, int32_t inputs, float *out);
} lc_format;

typedef struct lc_expert lc_expert;
typedef struct lc_readers lc_readers;

typedef struct {
    const uint8_t *data;
    const lc_format *format;
    int64_t panel_bytes;
    int64_t stack_bytes; // from one matrix of a stack to the next
    lc_expert *experts;  // of a registered stack
    int32_t expert_count;
} lc_matrix;

typedef struct {
    int32_t kind;       // LC_STAGES, LC_MATMUL or LC_ATTENTION
    int64_t locals;     // bytes for the tiles of its largest block
    const void *detail; // an lc_stages, lc_matmul or lc_attention
} lc_kernel;

typedef struct {
    int32_t kernel, domain;
    int64_t args; // where its arguments start in the step's table
    // In the step's `routed` table: the stacks that its router chooses from, from its own on; then the next router's.
    int32_t routed, routed_end, ahead_end;
    int64_t guard, guard_stride; // the activation that says which calls take its branch; no stride, no branch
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
    int32_t guarded;       // whether any launch has a guard
    const int32_t *routed; // the stacks that launches choose from, in order
    lc_readers *readers;   // if set, chosen experts are read ahead
    double *seconds;       // if set, each launch adds its threads' mean time here
} lc_step;

// The entry points of a library of generated kernels, and of a format's.
const lc_kernel *lc_kernels(void);
const lc_format *lc_the_format(void);

typedef struct lc_pool lc_pool;

lc_pool *lc_pool_new(int32_t threads);
void lc_pool_free(lc_pool *pool);

// Starts a batch, and returns LC_DONE, LC_PAUSED, or LC_REFUSED when memory or threads ran out.
// A long batch pauses now and then, so that the caller can handle signals. It goes on with lc_resume, or is dropped.
int32_t lc_run(lc_pool *pool, const lc_step *step, lc_segment *segments, int32_t count, char **io);
int32_t lc_resume(lc_pool *pool);

// The machine's limits, on all of the pool's threads: bytes read, and f32 and int8 multiply-adds, a second.
int32_t lc_measure(lc_pool *pool, const char *memory, int64_t bytes, double *rates);

typedef struct {
    int64_t requests;                  // experts whose pages were looked at
    int64_t routed_bytes, ahead_bytes; // read from storage for a router's choice, and by the look-ahead
    int64_t advised_bytes;             // left to the system to read, for want of threads
    int64_t cooled_bytes;
} lc_reader_counts;

// None of these may be called during a batch. A registered stack lies in a mapped file; freeing forgets them all.
lc_readers *lc_readers_new(void);
int32_t lc_register_stack(lc_matrix *stack, int32_t count);
void lc_readers_resize(lc_readers *readers, int32_t threads);
lc_reader_counts lc_readers_counts(lc_readers *readers);
void lc_readers_free(lc_readers *readers, lc_matrix *matrices, int32_t count);
