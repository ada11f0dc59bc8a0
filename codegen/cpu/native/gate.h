// A barrier that threads may join and leave, so that a wave never waits for a thread that has given up its core.
//
// The members of the gate pass from wave to wave. A member is busy until it finds no task left, and the last busy one
// closes the gate. It alone may then write what the threads share, until it opens the next wave. A thread that is not
// busy touches nothing of a batch, so it does no harm however late it comes back.
//
// Each change of `state` is a sequentially consistent read-modify-write. So whoever closes the gate sees all that the
// wave wrote, and whoever then reads `state` or `opened` sees that too, on Arm as on x86.
#pragma once
#include "host.h"

// The fields of `state`: two counts, a flag, and the wave's number, which wraps around.
static const uint64_t BUSY = 1, MEMBER = 1 << 15, CLOSED = 1 << 30, WAVE = 1ull << 32;

typedef struct {
    _Alignas(128) _Atomic uint64_t state;
    _Alignas(128) atomic_uint opened; // follows the number of the wave. Threads spin here, undisturbed by arrivals.
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} gate;

// One thread's view of the gate.
typedef struct {
    uint32_t wave; // the last that it was in, or found closed
    int32_t member;
} ticket;

static void init_gate(gate *g) {
    g->state = CLOSED, g->opened = g->sleepers = 0;
    pthread_mutex_init(&g->lock, NULL);
    pthread_cond_init(&g->wake, NULL);
}

static void wake_sleepers(gate *g) {
    if (!g->sleepers) return;
    pthread_mutex_lock(&g->lock);
    g->sleepers = 0;
    pthread_mutex_unlock(&g->lock);
    pthread_cond_broadcast(&g->wake);
}

LC_INLINE int has_moved_on(gate *g, const ticket *own) { return (int32_t)(g->opened - own->wave) > 0; }

// Whoever sets `*stop` must then wake the sleepers.
static void sleep_at(gate *g, const ticket *own, atomic_int *stop) {
    pthread_mutex_lock(&g->lock);
    for (g->sleepers = 1; !has_moved_on(g, own) && !*stop; g->sleepers = 1) pthread_cond_wait(&g->wake, &g->lock);
    pthread_mutex_unlock(&g->lock);
}

// Every member is busy in the new wave.
static void open_wave(gate *g) {
    uint64_t old = g->state, members;
    do members = old % CLOSED / MEMBER;
    while (!atomic_compare_exchange_weak(&g->state, &old, (old / WAVE + 1) * WAVE + members * (MEMBER + BUSY)));
    g->opened++;
    wake_sleepers(g);
}

// Gives whether the thread is now busy. At a closed gate, it will be so in the next wave.
static int join(gate *g, ticket *own) {
    uint64_t old = atomic_fetch_add(&g->state, MEMBER + BUSY);
    *own = (ticket){(uint32_t)(old / WAVE), 1};
    return !(old & CLOSED);
}

// Ends a thread's part in a wave, and gives whether it has closed the gate. If another joins just then, that one will.
static int arrive(gate *g, ticket *own, int leaving) {
    uint64_t change = BUSY + (leaving ? MEMBER : 0), state = atomic_fetch_sub(&g->state, change) - change;
    own->member = !leaving;
    for (uint64_t wave = state / WAVE; state % MEMBER == 0 && state / WAVE == wave && !(state & CLOSED);)
        if (atomic_compare_exchange_weak(&g->state, &state, state | CLOSED)) return 1;
    return 0;
}

// For a member that has arrived. Gives 0 if the next wave has opened first, and so counts on it.
static int leave(gate *g, ticket *own) {
    if (atomic_fetch_sub(&g->state, MEMBER) / WAVE == own->wave) return !(own->member = 0);
    g->state += MEMBER;
    return 0;
}
