// Runs one batch outside Python: under qemu, or under a sanitiser. `support/driven.py` writes its input.
//
// In: the threads, the segments and the number of buffers; each buffer's size and bytes; then links, each of which
// stores a pointer in a buffer. The first five buffers are the step, the segments, the table of arguments, the
// matrices, and the permits that guarded_runtime.c reads.
// Out: the bytes of every buffer. Each has an allocation of its own, so that a sanitiser knows where it ends.
// With an argument, the pool also goes through what a lane's life may bring: see `rehearse` and `repeat`.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernel.h"

enum { TO_KERNELS = -1, TO_FORMAT = -2 };

const lc_format *format_numbered(int64_t index);

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return value;
}

const void *permits;

static int run_whole(lc_pool *pool, void **buffers, int64_t segments) {
    int status = lc_run(pool, buffers[0], buffers[1], segments, buffers[2]);
    while (status == LC_PAUSED) status = lc_resume(pool);
    return status;
}

// Starts readers of experts, and drops a batch at a pause. The threads fall asleep, and memory is put back as it was.
static void rehearse(lc_pool *pool, void **buffers, const int64_t *sizes, int64_t count, int64_t segments) {
    lc_step *step = buffers[0];
    lc_matrix *matrices = buffers[3];
    for (lc_matrix *m = matrices; m < matrices + sizes[3] / sizeof *m; m++)
        if (m->expert_count && lc_register_stack(m, m->expert_count)) exit(2);
    lc_readers_resize(step->readers = lc_readers_new(), 2);
    void *originals[count];
    for (int64_t i = 0; i < count; i++) originals[i] = memcpy(malloc(sizes[i]), buffers[i], sizes[i]);
    int status = lc_run(pool, step, buffers[1], segments, buffers[2]);
    for (int pauses = 0; status == LC_PAUSED && pauses < step->wave_count / 2; pauses++) status = lc_resume(pool);
    if (status < 0) exit(2);
    lc_readers_counts(step->readers);
    usleep(5000);
    for (int64_t i = 0; i < count; i++) { // readers may still be at the weights
        if (memcmp(buffers[i], originals[i], sizes[i])) memcpy(buffers[i], originals[i], sizes[i]);
        free(originals[i]);
    }
}

// One more batch, which is timed and has another number of readers. Its results are not kept.
static int repeat(lc_pool *pool, void **buffers, const int64_t *sizes, int64_t segments) {
    lc_step *step = buffers[0];
    step->seconds = calloc(step->wave_count ? step->waves[step->wave_count - 1].end : 1, sizeof(double));
    lc_readers_resize(step->readers, 1);
    int status = run_whole(pool, buffers, segments);
    lc_readers_free(step->readers, buffers[3], sizes[3] / sizeof(lc_matrix));
    free(step->seconds);
    return status;
}

int main(int words, char **command) {
    int64_t threads = number(), segments = number(), count = number(), sizes[count];
    int64_t unit = words > 1 ? sysconf(_SC_PAGESIZE) : 1; // readers touch whole pages
    void *buffers[count];
    for (int64_t i = 0; i < count; i++) {
        sizes[i] = number();
        if (posix_memalign(&buffers[i], lc_most(64, unit), lc_round_up(sizes[i], unit))) return 2;
        if (fread(buffers[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    for (int64_t links = number(); links > 0; links--) {
        int64_t buffer = number(), place = number(), target = number(), offset = number();
        const void **pointer = (const void **)((char *)buffers[buffer] + place);
        if (target == TO_KERNELS) *pointer = lc_kernels();
        else if (target == TO_FORMAT) *pointer = format_numbered(offset);
        else *pointer = (char *)buffers[target] + offset;
    }
    lc_pool *pool = lc_pool_new(threads);
    permits = buffers[4];
    if (words > 1) rehearse(pool, buffers, sizes, count, segments);
    int status = run_whole(pool, buffers, segments);
    for (int64_t i = 0; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    if (words > 1 && !status) status = repeat(pool, buffers, sizes, segments);
    lc_pool_free(pool);
    for (int64_t i = 0; i < count; i++) free(buffers[i]);
    return status;
}
