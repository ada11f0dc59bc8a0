// When experts are asked for, waited for, and let go. A batch whose experts are all in memory takes no lock.
#pragma once
#include "readers.h"

static void request(lc_readers *readers, lc_expert *expert, int state, int32_t place) {
    int promoted = state == ROUTED && expert->state == LOOKING_AHEAD;
    if (!promoted && (expert->checked == readers->batch || expert->checked > readers->last_doubt)) return;
    pthread_mutex_lock(&readers->lock);
    if (state == ROUTED && expert->state == LOOKING_AHEAD) enqueue(readers, expert, ROUTED);
    unsigned char *resident = NULL;
    if (expert->checked != readers->batch && expert->state == IDLE) {
        readers->counts.requests++;
        resident = residence(expert);
    }
    if (resident) {
        readers->last_doubt = readers->batch, expert->place = place;
        start_readers(readers);
        if (readers->started) enqueue(readers, expert, state);
        else readers->counts.advised_bytes += advise_absent(expert, resident, MADV_WILLNEED);
        free(resident);
    }
    expert->checked = readers->batch;
    pthread_mutex_unlock(&readers->lock);
}

// Asks for one choice from each stack that the launch's router chooses from, in this launch and in later ones.
static void request_routed(const lc_step *step, const lc_launch *entry, int32_t choice) {
    for (int32_t place = entry->routed; place < entry->routed_end; place++) {
        const lc_matrix *stack = &step->matrices[step->routed[place]];
        if (choice < stack->expert_count) request(step->readers, &stack->experts[choice], ROUTED, place);
    }
}

static void look_ahead(const lc_step *step, const lc_launch *entry) {
    for (int32_t place = entry->routed_end; place < entry->ahead_end; place++) {
        const lc_matrix *stack = &step->matrices[step->routed[place]];
        for (int32_t choice = 0; choice < stack->expert_count; choice++)
            request(step->readers, &stack->experts[choice], LOOKING_AHEAD, place);
    }
}

// Waits for this expert alone, and reads it here if no reader has begun to.
static void await_expert(lc_readers *readers, lc_expert *expert) {
    if (expert->state == IDLE) return;
    pthread_mutex_lock(&readers->lock);
    if (expert->state == READING && expert->reader != readers->owner) expert->state = IDLE; // the process has forked
    if (expert->state == LOOKING_AHEAD || expert->state == ROUTED) read_expert(readers, expert);
    while (expert->state == READING) pthread_cond_wait(&readers->done, &readers->lock);
    pthread_mutex_unlock(&readers->lock);
}

// What the look-ahead read for places before `end` becomes the first to be evicted, so that a long prompt does not
// push out the experts that decoding uses.
static void cool_before(lc_readers *readers, int32_t end) {
    pthread_mutex_lock(&readers->lock);
    for (lc_expert **link = &readers->to_cool, *expert; (expert = *link);) {
        if (expert->place >= end) {
            link = &expert->next_to_cool;
            continue;
        }
#ifdef MADV_COLD
        readers->counts.cooled_bytes += advise_absent(expert, expert->resident, MADV_COLD);
#endif
        free(expert->resident);
        expert->resident = NULL, *link = expert->next_to_cool;
    }
    pthread_mutex_unlock(&readers->lock);
}

// One thread calls this before a launch's requests. A major fault anywhere may mean that experts were evicted.
static void begin_routing(lc_readers *readers, const lc_launch *entry) {
    const long faults = major_faults();
    if (atomic_exchange(&readers->major_faults, faults) != faults) readers->last_doubt = readers->batch;
    if (readers->last_doubt == readers->batch) cool_before(readers, entry->routed);
}

// Between batches, what is still queued is dropped.
static void end_requests(lc_readers *readers) {
    adopt_readers(readers);
    pthread_mutex_lock(&readers->lock);
    for (lc_expert *expert; (expert = dequeue(readers));) expert->state = IDLE, expert->checked = 0;
    readers->batch++;
    pthread_mutex_unlock(&readers->lock);
    cool_before(readers, INT32_MAX);
}
