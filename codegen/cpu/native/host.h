// What the runtime asks of the system: clocks, memory and threads.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

enum { HUGE_PAGE = 2 << 20 };

typedef struct {
    char *data;
    int64_t size;
} region;

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

// It grows while the calling thread has no core.
static double seconds_off_core(void) { return now() - seconds_on(CLOCK_THREAD_CPUTIME_ID); }

static long major_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) ? 0 : usage.ru_majflt;
}

static char *map_memory(int64_t size) {
    void *data = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return data == MAP_FAILED ? NULL : data;
}

static void release(region *memory) {
    if (memory->data) munmap(memory->data, (size_t)memory->size);
    *memory = (region){0};
}

// At least `size` bytes, whose contents are lost when it grows; null if there is no memory.
static char *reserve(region *memory, int64_t size) {
    if (size >= memory->size) {
        release(memory);
        size = lc_round_up(size + 1, HUGE_PAGE);
        if ((memory->data = map_memory(size))) memory->size = size;
#ifdef MADV_HUGEPAGE
        if (memory->data) madvise(memory->data, (size_t)size, MADV_HUGEPAGE);
#endif
    }
    return memory->data;
}

LC_INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Signals are left to the caller's threads.
static int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    int failed = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return !failed;
}
