// How many of a pool's threads should work. A thread that loses its core with a task in hand stalls the wave, and with
// fewer threads the system can give each a core of its own. Times are in seconds.
#pragma once
#include <math.h>

#include "kernel.h"

#define MOST_DEBT 4e-3
#define LONGEST_STALL 0.05 // that counts in full: the whole process may have been stopped
#define TRIAL 0.1          // for which threads that are taken back must not be shed again
#define LONGEST_REST 1.6

typedef struct {
    int32_t threads, wanted;
    int32_t on_trial;
    double debt, last_stall; // stalled time, beyond what shedding would cost
    double rest, review_at;  // each trial that fails doubles the rest before the next
} shedding;

static shedding all_of(int32_t threads) { return (shedding){threads, threads, .rest = TRIAL}; }

LC_INLINE int32_t threads_at_once(const shedding *s) { return (int32_t)lc_most(1, s->wanted / 8); }

// Shedding one of n threads costs 1/n of the time at most, and about half of that where memory bounds the speed. One
// stall sheds nothing, however long it is.
static void note_stall(shedding *s, double time, double seconds) {
    s->debt = fmax(0, s->debt - (time - s->last_stall) * threads_at_once(s) / (2 * s->wanted));
    s->last_stall = time;
    if (s->debt <= MOST_DEBT) {
        s->debt += fmin(seconds, LONGEST_STALL);
    } else if (s->wanted > 1) {
        s->wanted -= threads_at_once(s);
        if (s->on_trial) s->rest = fmin(2 * s->rest, LONGEST_REST);
        s->debt = s->on_trial = 0, s->review_at = time + s->rest;
    }
}

// After a rest, some threads are taken back.
static void review(shedding *s, double time) {
    if (time < s->review_at) return;
    if (s->on_trial) s->rest = TRIAL;
    s->on_trial = s->wanted < s->threads;
    s->wanted = (int32_t)lc_least(s->threads, s->wanted + threads_at_once(s));
    s->review_at = time + TRIAL;
}
