// What emulated kernels and the stand-in driver share. It includes nothing, because kernels may include nothing.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

struct RigKernel {
    const char *name;
    void (*run)(const void *params);
    int params_size, max_threads;
};

struct RigModule {
    int capability;
    const RigKernel *kernels;       // up to one with no name
    char *shared_start, *shared_end; // the library's .bss, which holds only `__shared__` variables
};

// Does a warp's instruction for all the lanes of `mask` at once, given each one's operands.
typedef void RigInstruction(void *const *operands, unsigned mask);

extern "C" {
[[noreturn]] void rig_fault(const char *format, ...);
void rig_barrier(const char *file, int line);
void rig_warp(unsigned mask, RigInstruction *instruction, void *operands, const char *file, int line);
bool rig_is_shared(const void *address);
void rig_copy_async(void *shared, const void *global, int size = 16);
void rig_copy_commit();
void rig_copy_wait(int pending);
void rig_await_previous();
char *rig_dynamic_shared();
}
