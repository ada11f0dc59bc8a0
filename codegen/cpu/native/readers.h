// Threads that read experts from a mapped file before the kernels need them.
#pragma once
#include "pool.h"

enum { IDLE, LOOKING_AHEAD, ROUTED, READING }; // the middle two are queued
enum { ADVICE_BYTES = 128 << 10 }; // Linux cuts longer advice to the device's read-ahead

struct lc_expert {
    char *start; // whole pages
    int64_t pages;
    atomic_int state;
    pid_t reader;
    _Atomic int64_t checked; // the last batch that asked for it
    int32_t place;           // of its matrix in the step's `routed` table
    unsigned char *resident; // which pages the look-ahead found in memory, until the others have been marked cold
    lc_expert *next[2];      // in each queue
    lc_expert *next_to_cool;
};

typedef struct {
    lc_expert *first, *last;
} queue;

struct lc_readers {
    lc_reader_counts counts;
    pthread_mutex_t lock;
    pthread_cond_t queued, done;
    pid_t owner;
    int32_t allowed, started, stopping;
    pthread_t threads[LC_MAX_READERS];
    queue queues[2]; // by state, less LOOKING_AHEAD
    lc_expert *to_cool;
    // An expert that was checked after the last sign of a read from storage is taken to be in memory still.
    _Atomic int64_t batch, last_doubt; // batches are counted
    atomic_long major_faults;
};

static int64_t page_size(void) { return sysconf(_SC_PAGESIZE); }

// For each page, whether it is in memory. Null if all are, or if that cannot be found out.
static unsigned char *residence(const lc_expert *expert) {
    unsigned char *resident = malloc((size_t)expert->pages);
    if (resident && !mincore(expert->start, (size_t)(expert->pages * page_size()), (void *)resident))
        for (int64_t page = 0; page < expert->pages; page++)
            if (!(resident[page] & 1)) return resident;
    free(resident);
    return NULL;
}

// Gives advice on each run of pages that was absent, and counts them.
static int64_t advise_absent(const lc_expert *expert, const unsigned char *resident, int advice) {
    int64_t size = page_size(), most = lc_most(1, ADVICE_BYTES / size), count = 0;
    for (int64_t first = 0, end; first < expert->pages; first = lc_most(end, first + 1)) {
        for (end = first; end < lc_least(expert->pages, first + most) && !(resident[end] & 1);) end++;
        if (end > first) madvise(expert->start + first * size, (size_t)((end - first) * size), advice);
        count += end - first;
    }
    return count * size;
}

// Called and left with the lock held.
static void read_expert(lc_readers *readers, lc_expert *expert) {
    int ahead = atomic_exchange(&expert->state, READING) == LOOKING_AHEAD;
    expert->reader = readers->owner;
    pthread_mutex_unlock(&readers->lock);
    unsigned char *resident = residence(expert);
    int64_t bytes = 0, size = page_size();
    // Advice reads just the expert. A fault would read whole huge pages, with its neighbours.
    if (resident) advise_absent(expert, resident, MADV_WILLNEED);
    for (int64_t page = 0; resident && page < expert->pages; page++) {
        bytes += resident[page] & 1 ? 0 : size;
        (void)*(volatile char *)(expert->start + page * size);
    }
    pthread_mutex_lock(&readers->lock);
    *(ahead ? &readers->counts.ahead_bytes : &readers->counts.routed_bytes) += bytes;
    if (ahead && resident && !expert->resident) {
        expert->resident = resident;
        expert->next_to_cool = readers->to_cool;
        readers->to_cool = expert;
    } else free(resident);
    expert->state = IDLE;
    pthread_cond_broadcast(&readers->done);
}

static void enqueue(lc_readers *readers, lc_expert *expert, int state) {
    int which = state - LOOKING_AHEAD;
    queue *line = &readers->queues[which];
    expert->state = state, expert->next[which] = NULL;
    *(line->first ? &line->last->next[which] : &line->first) = expert;
    line->last = expert;
    pthread_cond_signal(&readers->queued);
}

// The most urgent request. An expert may stand in a queue that it has since left.
static lc_expert *dequeue(lc_readers *readers) {
    for (int which = 1; which >= 0; which--) {
        for (lc_expert *expert; (expert = readers->queues[which].first);) {
            readers->queues[which].first = expert->next[which];
            if (expert->state == LOOKING_AHEAD + which) return expert;
        }
    }
    return NULL;
}

static void *serve_requests(void *argument) {
    lc_readers *readers = argument;
    pthread_mutex_lock(&readers->lock);
    while (!readers->stopping) {
        lc_expert *expert = dequeue(readers);
        if (expert) read_expert(readers, expert);
        else pthread_cond_wait(&readers->queued, &readers->lock);
    }
    pthread_mutex_unlock(&readers->lock);
    return NULL;
}

// Threads start only once something is missing. The lock is held.
static void start_readers(lc_readers *readers) {
    while (readers->started < readers->allowed &&
           start_thread(&readers->threads[readers->started], serve_requests, readers))
        readers->started++;
}

// In a forked child, the threads do not exist, and one of them may have held the lock.
static void adopt_readers(lc_readers *readers) {
    if (readers->owner == getpid()) return;
    *readers = (lc_readers){readers->counts, .owner = getpid(), .allowed = readers->allowed, .batch = readers->batch};
    pthread_mutex_init(&readers->lock, NULL);
    pthread_cond_init(&readers->queued, NULL);
    pthread_cond_init(&readers->done, NULL);
}

lc_readers *lc_readers_new(void) { return calloc(1, sizeof(lc_readers)); }

void lc_readers_resize(lc_readers *readers, int32_t threads) {
    adopt_readers(readers);
    pthread_mutex_lock(&readers->lock);
    readers->stopping = 1;
    pthread_cond_broadcast(&readers->queued);
    pthread_mutex_unlock(&readers->lock);
    while (readers->started) pthread_join(readers->threads[--readers->started], NULL);
    readers->stopping = 0;
    readers->allowed = (int32_t)lc_least(threads, LC_MAX_READERS);
}

lc_reader_counts lc_readers_counts(lc_readers *readers) {
    adopt_readers(readers);
    pthread_mutex_lock(&readers->lock);
    lc_reader_counts counts = readers->counts;
    pthread_mutex_unlock(&readers->lock);
    return counts;
}

int32_t lc_register_stack(lc_matrix *stack, int32_t count) {
    if (!(stack->experts = calloc((size_t)count, sizeof(lc_expert)))) return -1;
    stack->expert_count = count;
    for (int64_t index = 0, size = page_size(); index < count; index++) {
        int64_t start = (intptr_t)stack->data + index * stack->stack_bytes, first = start / size;
        stack->experts[index].start = (char *)(first * size);
        stack->experts[index].pages = lc_pieces(start + stack->stack_bytes, size) - first;
    }
    return 0;
}

void lc_readers_free(lc_readers *readers, lc_matrix *matrices, int32_t count) {
    lc_readers_resize(readers, 0);
    for (lc_expert *expert = readers->to_cool; expert; expert = expert->next_to_cool) free(expert->resident);
    for (int32_t index = 0; index < count; index++) free(matrices[index].experts);
    free(readers);
}
