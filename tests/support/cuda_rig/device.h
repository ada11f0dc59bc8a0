// The stand-in driver's devices and contexts, and the entry points of the library. The end of driver.cpp.

#define PLUGGED LOCKED; REQUIRE(!machine->empty(), NO_DEVICE, "no CUDA-capable device is detected")

static Result cuInit(unsigned) { PLUGGED; return SUCCESS; }
static Result cuDriverGetVersion(int *version) { PLUGGED; return give<int>(version, machine->front()->gpu.driver_version); }
static Result cuDeviceGetCount(int *count) { PLUGGED; return give<int>(count, machine->size()); }
static Result cuDeviceGet(int *device, int ordinal) { ON_DEVICE(ordinal); return give(device, ordinal); }
static Result cuDevicePrimaryCtxRetain(Context **place, int ordinal) { ON_DEVICE(ordinal); return give(place, context); }
static Result cuGetErrorString(int, const char **text) { return give(text, reason.c_str()); }
static Result cuCtxGetCurrent(Context **place) { return give(place, current()); }
static Result cuCtxGetDevice(int *ordinal) { return current() ? give(ordinal, current()->ordinal) : INVALID_CONTEXT; }
static Result cuCtxGetStreamPriorityRange(int *least, int *greatest) { return give(least, *greatest = 0); }
static Result no_effect() { return SUCCESS; }

static Result cuGetErrorName(int result, const char **name) {
#define NAME(result) case result: return give(name, "CUDA_ERROR_" #result)
    switch (result) {
        NAME(INVALID_VALUE); NAME(OUT_OF_MEMORY); NAME(NO_DEVICE); NAME(INVALID_DEVICE); NAME(INVALID_IMAGE); NAME(INVALID_CONTEXT);
        NAME(NO_BINARY_FOR_GPU); NAME(INVALID_HANDLE); NAME(NOT_FOUND); NAME(NOT_READY); NAME(LAUNCH_FAILED); NAME(NOT_SUPPORTED);
    }
    return INVALID_VALUE;
}

static Result cuCtxPushCurrent(Context *context) {
    REQUIRE(context, INVALID_CONTEXT, "no such context");
    context_stack.push_back(context);
    return SUCCESS;
}

static Result cuCtxPopCurrent(Context **popped) {
    REQUIRE(current(), INVALID_CONTEXT, "no context is current on this thread");
    if (popped) *popped = current();
    context_stack.pop_back();
    return SUCCESS;
}

static Result cuCtxSetCurrent(Context *context) {
    if (current()) context_stack.pop_back();
    return context ? cuCtxPushCurrent(context) : SUCCESS;
}

static Result cuDeviceGetName(char *name, int size, int) {
    snprintf(name, size, "Emulated GPU");
    return SUCCESS;
}

// Devices of one seed and ordinal count as the same, in any process.
static Result cuDeviceGetUuid(uintptr_t *uuid, int ordinal) {
    ON_DEVICE(ordinal);
    uuid[0] = context->gpu.seed;
    return give<uintptr_t>(uuid + 1, ordinal);
}

static Result cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    ON_DEVICE(ordinal);
    switch (attribute) {
    case 16: return give<int>(value, context->gpu.multiprocessors);
    case 36: return give(value, 1000000); // the memory's clock, in kHz
    case 37: return give(value, 256);     // its bus, in bits
    case 75: return give<int>(value, context->gpu.capability / 10);
    case 76: return give<int>(value, context->gpu.capability % 10);
    case 115: return give(value, 1); // it has memory pools
    }
    return refuse(NOT_SUPPORTED, "this attribute is not emulated");
}

// Makes a machine with no devices, and gives the one before.
extern "C" void *rig_new_machine() {
    LOCKED;
    return std::exchange(machine, new std::vector<Context *>);
}

extern "C" void rig_restore_machine(std::vector<Context *> *earlier) {
    LOCKED;
    machine = earlier;
}

extern "C" Gpu *rig_add_gpu(const Gpu *settings) {
    LOCKED;
    auto *context = new Context{*settings, (int)machine->size(), std::minstd_rand(std::mt19937(settings->seed)())};
    context->default_stream = new_stream(context);
    machine->push_back(context);
    return &context->gpu;
}

// Each call that is not emulated gets a function of its own, so that the refusal can name it.
static std::vector<std::string> unknown_calls;

[[gnu::noinline]] static Result not_emulated(size_t index) { return refuse(NOT_SUPPORTED, unknown_calls[index] + " is not emulated"); }

template <size_t INDEX> static Result refusal() { return not_emulated(INDEX); }

template <size_t... INDICES> static void *refusal_for(const char *name, std::index_sequence<INDICES...>) {
    static const std::vector<Result (*)()> refusals = {refusal<INDICES>...};
    size_t index = std::find(unknown_calls.begin(), unknown_calls.end(), name) - unknown_calls.begin();
    if (index == unknown_calls.size()) unknown_calls.push_back(name);
    return index < refusals.size() ? (void *)refusals[index] : nullptr;
}

// A name has had several signatures, so an entry is for the CUDA versions in which it has the one written here.
// cuda.core wants an address for every call that it knows, so the others get one that refuses.
extern "C" Result cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t, int *status) {
    struct Entry {
        void *address;
        int since = 0, until = 1 << 30;
    };
#define ENTRY(name, ...) {#name, {(void *)name, __VA_ARGS__}}
    static const std::map<std::string, Entry> entries = {
        ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuGetErrorName), ENTRY(cuGetErrorString), ENTRY(cuDeviceGetCount),
        ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName), ENTRY(cuDeviceGetUuid), ENTRY(cuDeviceGetAttribute),
        ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxGetCurrent), ENTRY(cuCtxSetCurrent), ENTRY(cuCtxPushCurrent, 4000),
        ENTRY(cuCtxPopCurrent, 4000), ENTRY(cuCtxGetDevice, 0, 13000), ENTRY(cuCtxSynchronize, 0, 13000), ENTRY(cuCtxRecordEvent),
        ENTRY(cuCtxGetStreamPriorityRange), ENTRY(cuStreamCreateWithPriority), ENTRY(cuStreamDestroy, 4000),
        ENTRY(cuStreamGetCtx, 0, 12050), ENTRY(cuStreamSynchronize), ENTRY(cuStreamIsCapturing), ENTRY(cuStreamWaitEvent), ENTRY(cuEventCreate),
        ENTRY(cuEventRecord), ENTRY(cuEventQuery), ENTRY(cuEventElapsedTime), ENTRY(cuMemPoolCreate), ENTRY(cuMemPoolTrimTo),
        ENTRY(cuMemAllocFromPoolAsync), ENTRY(cuMemFreeAsync), ENTRY(cuMemAllocHost, 3020), ENTRY(cuMemFreeHost),
        ENTRY(cuMemGetInfo, 3020), ENTRY(cuPointerGetAttributes), ENTRY(cuMemcpyAsync), ENTRY(cuMemsetD8Async),
        ENTRY(cuLibraryLoadData), ENTRY(cuLibraryGetModule), ENTRY(cuLibraryUnload), ENTRY(cuLibraryGetKernel),
        ENTRY(cuKernelGetFunction), ENTRY(cuFuncSetAttribute), ENTRY(cuLaunchKernel), ENTRY(cuUserObjectCreate),
        ENTRY(cuUserObjectRelease), ENTRY(cuGraphCreate), ENTRY(cuGraphRetainUserObject), ENTRY(cuGraphReleaseUserObject),
        ENTRY(cuGraphAddKernelNode, 12000), ENTRY(cuGraphAddEventRecordNode), ENTRY(cuGraphAddDependencies, 12030),
        ENTRY(cuGraphInstantiateWithParams), ENTRY(cuGraphLaunch),
        {"cuGetProcAddress", {(void *)cuGetProcAddress_v2, 12000}},
        {"cuEventDestroy", {(void *)destroy<Event>, 4000}},
        {"cuGraphDestroy", {(void *)destroy<Graph>}},
        {"cuGraphExecDestroy", {(void *)destroy<Graph>}},
        {"cuDevicePrimaryCtxRelease", {(void *)no_effect}},
        {"cuMemPoolDestroy", {(void *)no_effect}},
        {"cuThreadExchangeStreamCaptureMode", {(void *)no_effect}}, // nothing is ever captured
    };
    auto found = entries.find(name);
    bool known = found != entries.end() && found->second.since <= version && version < found->second.until;
    *address = known ? found->second.address : refusal_for(name, std::make_index_sequence<800>());
    if (status) *status = 0;
    return SUCCESS;
}
