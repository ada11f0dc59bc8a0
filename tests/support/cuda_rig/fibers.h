// Runs a grid on the calling thread: one block at a time, with a fiber for each of its threads.
// A warp runs as far as it can before another starts, which is the order that a missing barrier likes least.
#pragma once
#include "abi.h"
#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <sys/mman.h>
#include <vector>

constexpr int POISON = 0xff; // NaN in every float format, and -1 as an index
constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 512 << 10, GUARD_BYTES = 64 << 10;
constexpr size_t POISONED_BLOCKS = 16; // of a launch: static shared memory is poisoned for a whole module at once

struct Launch {
    const RigModule *module;
    const RigKernel *kernel;
    uint3 grid;
    unsigned threads, shared;
    std::string params;
    bool early = false; // it is the target of a programmatic edge
};

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
void rig_switch(void **from, void *to);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *, size_t);
}

// Pushes the registers that a callee must keep, swaps stacks, and pops them.
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(.text
.hidden rig_switch
.globl rig_switch
rig_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
asm(R"(.text
.hidden rig_switch
.globl rig_switch
rig_switch:
    stp x29, x30, [sp, -160]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
    stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp; str x2, [x0]; mov sp, x1
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x29, x30, [sp], 160
    ret)");
#endif

namespace fibers {

struct Copy {
    void *to;
    uint64_t bytes[2];
    int group, size;
};

struct Fiber {
    char *stack;
    void *saved;
    const char *file; // where it waits, or null once it has ended
    int line, groups;
    bool awaited;
    std::vector<Copy> copies;
};

struct Warp {
    unsigned alive, waiting;
    unsigned masks[32];
    RigInstruction *instructions[32];
    void *operands[32];
};

static Fiber all[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static unsigned ready[MAX_THREADS], ready_count, alive, at_barrier, first_at_barrier;
static void *host;
static const Launch *launch;
static std::minstd_rand *chance;
static char *dynamic_shared;
static std::string fault;

static void wake(unsigned warp, unsigned lanes) {
    unsigned bits = (*chance)() >> 8, step = bits | 1, lane = bits >> 5;
    for (int i = 0; i < 32; i++, lane += step)
        if (lanes >> lane % 32 & 1) ready[ready_count++] = warp * 32 + lane % 32;
}

static void wake_block() {
    unsigned order[MAX_THREADS / 32], count = (blockDim.x + 31) / 32;
    std::iota(order, order + count, 0);
    std::shuffle(order, order + count, *chance);
    at_barrier = 0;
    for (unsigned i = 0; i < count; i++) {
        Warp &warp = warps[order[i]];
        wake(order[i], warp.alive);
    }
}

static void run_next(void **from) {
    if (!ready_count) return rig_switch(from, host);
    threadIdx.x = ready[--ready_count];
    if (from != &all[threadIdx.x].saved) rig_switch(from, all[threadIdx.x].saved);
}

static void release_barrier_if_full() {
    if (!alive || at_barrier < alive) return;
    // Whole warps may have ended, as on a device. Part of a warp may not.
    for (unsigned first = 0; first < blockDim.x; first += 32)
        if (unsigned lanes = warps[first / 32].alive; lanes && __builtin_popcount(lanes) != std::min(32u, blockDim.x - first))
            rig_fault("divergent barrier: part of warp %u ended before %s:%d", first / 32, all[first_at_barrier].file, all[first_at_barrier].line);
    wake_block();
}

static void run_thread() {
    launch->kernel->run(launch->params.data());
    Fiber &self = all[threadIdx.x];
    if (launch->early && !self.awaited) rig_fault("it may start early, and never calls lc_await_previous");
    self.file = nullptr;
    warps[threadIdx.x / 32].alive &= ~(1u << threadIdx.x % 32);
    alive--;
    release_barrier_if_full();
    run_next(&self.saved);
}

static void prepare(unsigned thread) {
    Fiber &fiber = all[thread];
    if (!fiber.stack) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        fiber.stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
        mprotect(fiber.stack, GUARD_BYTES, PROT_NONE);
    }
    // Staggered, or all stacks would compete for the same cache sets.
    void **frame = (void **)(fiber.stack + STACK_BYTES - thread % 64 * 576) - FRAME_WORDS;
    std::fill_n(frame, FRAME_WORDS, nullptr);
    frame[RETURN_WORD] = (void *)run_thread;
    fiber.saved = frame;
    fiber.groups = 0;
    fiber.awaited = false;
    fiber.copies.clear();
    warps[thread / 32].alive |= 1u << thread % 32;
}

static void run_block() {
    for (Warp &warp : warps) warp.alive = warp.waiting = 0;
    for (unsigned thread = 0; thread < blockDim.x; thread++) prepare(thread);
    alive = blockDim.x;
    ready_count = 0;
    wake_block();
    run_next(&host);
    for (unsigned thread = 0; alive && fault.empty(); thread++)
        if (warps[thread / 32].waiting >> thread % 32 & 1) {
            threadIdx.x = thread;
            fault = "deadlock: lanes of the mask never reach " + std::string(all[thread].file) + ":" + std::to_string(all[thread].line);
        }
}

// Not by memset, which AddressSanitizer would stop at the gaps between the variables.
static void poison_static_shared(const RigModule &module) {
    typedef uint64_t Chunk __attribute__((vector_size(16), aligned(1)));
    volatile char *at = module.shared_start;
    for (; at + sizeof(Chunk) <= module.shared_end; at += sizeof(Chunk)) *(volatile Chunk *)at = ~Chunk{};
    while (at < module.shared_end) *at++ = POISON;
}

// Gives what went wrong, or nothing.
static std::string run_grid(const Launch &what, std::minstd_rand &generator) {
    launch = &what, chance = &generator, gridDim = what.grid, blockDim = {what.threads, 1, 1};
    fault.clear();
    std::vector<size_t> order((size_t)gridDim.x * gridDim.y * gridDim.z);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    if (posix_memalign((void **)&dynamic_shared, 16, what.shared)) return "the host is out of memory";
    for (size_t i = 0; i < order.size() && fault.empty(); i++) {
        size_t row = order[i] / gridDim.x;
        blockIdx = {unsigned(order[i] % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
        memset(dynamic_shared, POISON, what.shared);
        if (i < POISONED_BLOCKS) poison_static_shared(*what.module);
        run_block();
    }
    free(dynamic_shared);
    if (fault.empty()) return "";
    for (unsigned thread = 0; __asan_unpoison_memory_region && thread < what.threads; thread++)
        __asan_unpoison_memory_region(all[thread].stack, STACK_BYTES); // the abandoned frames
    char place[96];
    snprintf(place, sizeof place, ", block (%u, %u, %u), thread %u: ", blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x);
    return what.kernel->name + (place + fault);
}

extern "C" void rig_fault(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fault = text;
    rig_switch(&all[threadIdx.x].saved, host);
    abort();
}

extern "C" void rig_barrier(const char *file, int line) {
    Fiber &self = all[threadIdx.x];
    self.file = file, self.line = line;
    if (!at_barrier++) first_at_barrier = threadIdx.x;
    if (Fiber &first = all[first_at_barrier]; first.line != line || (first.file != file && strcmp(first.file, file)))
        rig_fault("divergent barrier: %s:%d, while thread %u is at %s:%d", file, line, first_at_barrier, first.file, first.line);
    release_barrier_if_full();
    run_next(&self.saved);
}

extern "C" void rig_warp(unsigned mask, RigInstruction *instruction, void *operands, const char *file, int line) {
    Fiber &self = all[threadIdx.x];
    Warp &warp = warps[threadIdx.x / 32];
    unsigned lane = threadIdx.x % 32;
    if (!(mask >> lane & 1)) rig_fault("the mask at %s:%d leaves out its caller", file, line);
    self.file = file, self.line = line;
    warp.masks[lane] = mask, warp.instructions[lane] = instruction, warp.operands[lane] = operands;
    warp.waiting |= 1u << lane;
    bool met = (warp.waiting & mask) == mask;
    for (unsigned left = mask; met && left; left &= left - 1)
        met = warp.masks[__builtin_ctz(left)] == mask && warp.instructions[__builtin_ctz(left)] == instruction;
    if (met) {
        instruction(warp.operands, mask);
        warp.waiting &= ~mask;
        wake(threadIdx.x / 32, mask);
    }
    run_next(&self.saved);
}

extern "C" bool rig_is_shared(const void *at) {
    return (at >= dynamic_shared && (char *)at + 16 <= dynamic_shared + launch->shared) ||
           (at >= launch->module->shared_start && at < launch->module->shared_end);
}

extern "C" void rig_copy_async(void *shared, const void *global, int size) {
    if (((uintptr_t)shared | (uintptr_t)global) % size) rig_fault("misaligned address in lc_copy_async");
    if (!rig_is_shared((void *)((uintptr_t)shared & -16)) || rig_is_shared(global))
        rig_fault("lc_copy_async must copy from global to shared memory");
    Fiber &self = all[threadIdx.x];
    Copy copy{shared, {}, self.groups, size};
    memcpy(copy.bytes, global, size);
    memset(shared, POISON, size);
    self.copies.push_back(copy);
}

extern "C" void rig_copy_commit() { all[threadIdx.x].groups++; }

extern "C" void rig_copy_wait(int pending) {
    Fiber &self = all[threadIdx.x];
    auto copy = self.copies.begin();
    for (; copy != self.copies.end() && copy->group < self.groups - pending; copy++) memcpy(copy->to, copy->bytes, copy->size);
    self.copies.erase(self.copies.begin(), copy);
}

extern "C" void rig_await_previous() { all[threadIdx.x].awaited = true; }
extern "C" char *rig_dynamic_shared() { return dynamic_shared; }

} // namespace fibers
