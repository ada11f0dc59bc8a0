// The copies that let scans run again after a rejected draft. They are stages that the host puts among a plan's own.
#include <string.h>

#include "kernel.h"

enum { COPY_PARTS = 64, LEAST_COPY = 32 << 10 }; // bytes that are worth a task
enum { OWN_TASK = 1 << 20 };                     // enough work that a task has one row

// `decode` takes its position from the row, so its second argument is free for a table of these, one for each call.
typedef struct {
    const char *before; // the dense block to start from, in a sequence's first call; else NULL
    char *inputs;       // what the scans read in this call, or NULL if it is not recorded
} call_record;

LC_INLINE call_record record_of(const lc_site *site) { return ((const call_record *)site->io[1])[site->row->call]; }

// The arguments are a count, and then each extent's offset and size.
static void copy_state(const lc_site *site) {
    const char *before = record_of(site).before;
    for (const int64_t *extent = site->args + 1; before && extent < site->args + 1 + 2 * site->args[0]; extent += 2) {
        const int64_t piece = lc_most(LEAST_COPY, lc_round_up(lc_pieces(extent[1], COPY_PARTS), 64));
        const int64_t done = site->part * piece, at = extent[0] + done;
        if (done < extent[1]) memcpy(site->row->segment->dense + at, before + at, lc_least(piece, extent[1] - done));
    }
}

// The arguments are a count, and then each activation's offset, its bytes for a row, and its place in the record.
LC_INLINE void move_inputs(const lc_site *site, int keep) {
    const lc_arena *calls = &site->arenas[LC_CALLS];
    char *inputs = record_of(site).inputs;
    for (const int64_t *input = site->args + 1; inputs && input < site->args + 1 + 3 * site->args[0]; input += 3) {
        char *activation = calls->base + input[0] * calls->rows + site->row->call * input[1];
        memcpy(keep ? inputs + input[2] : activation, keep ? activation : inputs + input[2], input[1]);
    }
}

static void keep_inputs(const lc_site *site) { move_inputs(site, 1); }
static void restore_inputs(const lc_site *site) { move_inputs(site, 0); }

const lc_kernel *lc_kernels(void) {
    static const lc_stages stages[] = {
        {.block = copy_state, .parts = COPY_PARTS, .work = OWN_TASK},
        {.block = keep_inputs, .parts = 1, .work = OWN_TASK},
        {.block = restore_inputs, .parts = 1, .work = OWN_TASK},
    };
    static const lc_kernel kernels[] = {
        {.kind = LC_STAGES, .detail = stages},
        {.kind = LC_STAGES, .detail = stages + 1},
        {.kind = LC_STAGES, .detail = stages + 2},
    };
    return kernels;
}
