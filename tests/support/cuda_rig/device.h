// The stand-in driver's device, and the entry points of the library. The end of driver.cpp.

#define PLUGGED LOCKED; REQUIRE(plugged, NO_DEVICE, "no CUDA-capable device is detected")

template <class T> static Result give(T *place, T value) {
    *place = value;
    return SUCCESS;
}

static Result cuInit(unsigned) { PLUGGED; return SUCCESS; }
static Result cuDriverGetVersion(int *version) { PLUGGED; return give<int>(version, plugged->gpu.driver_version); }
static Result cuDeviceGetCount(int *count) { PLUGGED; return give(count, 1); }
static Result cuDeviceGet(int *device, int ordinal) { PLUGGED; return ordinal ? INVALID_DEVICE : give(device, 0); }
static Result cuDevicePrimaryCtxRetain(Context **context, int) { PLUGGED; return give(context, plugged); }
static Result cuGetErrorString(int, const char **text) { return give(text, reason.c_str()); }
static Result cuCtxSetCurrent(Context *context) { return give(&current, context); }

static Result cuCtxPushCurrent(Context *context) {
    pushed.push_back(current);
    return give(&current, context);
}

static Result cuCtxPopCurrent(Context **popped) {
    *popped = current;
    current = pushed.back();
    pushed.pop_back();
    return SUCCESS;
}

static Result cuDeviceGetName(char *name, int size, int) {
    snprintf(name, size, "Emulated GPU");
    return SUCCESS;
}

// Devices of one seed count as the same, in any process.
static Result cuDeviceGetUuid(uintptr_t *uuid, int) {
    PLUGGED;
    uuid[0] = uuid[1] = plugged->gpu.seed;
    return SUCCESS;
}

static Result cuDeviceGetAttribute(int *value, int attribute, int) {
    PLUGGED;
    switch (attribute) {
    case 16: return give<int>(value, plugged->gpu.multiprocessors);
    case 36: return give(value, 1000000); // the memory's clock, in kHz
    case 37: return give(value, 256);     // its bus, in bits
    case 75: return give<int>(value, plugged->gpu.capability / 10);
    case 76: return give<int>(value, plugged->gpu.capability % 10);
    }
    return refuse(INVALID_VALUE, "this attribute is not emulated");
}

extern "C" Gpu *rig_new_gpu(const Gpu *settings) {
    auto *context = new Context{*settings, std::minstd_rand(std::mt19937(settings->seed)())};
    context->streams[nullptr] = std::make_shared<Stream>();
    return &context->gpu;
}

// Makes `gpu` the machine's one device, or with null removes it. Gives the one before.
extern "C" Gpu *rig_plug(Gpu *gpu) {
    LOCKED;
    return (Gpu *)std::exchange(plugged, (Context *)gpu);
}

// A name has had several signatures, so `since` is the CUDA version that brought the one written here.
extern "C" Result cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t, int *status) {
    struct Entry {
        void *address;
        int since;
    };
#define ENTRY(name, since) {#name, {(void *)name, since}}
    static const std::map<std::string, Entry> entries = {
        ENTRY(cuInit, 0), ENTRY(cuDriverGetVersion, 0), ENTRY(cuGetErrorString, 0), ENTRY(cuDeviceGetCount, 0),
        ENTRY(cuDeviceGet, 0), ENTRY(cuDeviceGetName, 0), ENTRY(cuDeviceGetUuid, 0), ENTRY(cuDeviceGetAttribute, 0),
        ENTRY(cuDevicePrimaryCtxRetain, 0), ENTRY(cuCtxSetCurrent, 0), ENTRY(cuCtxPushCurrent, 4000),
        ENTRY(cuCtxPopCurrent, 4000), ENTRY(cuCtxSynchronize, 0), ENTRY(cuStreamCreate, 0), ENTRY(cuStreamDestroy, 4000),
        ENTRY(cuStreamQuery, 0), ENTRY(cuStreamWaitEvent, 0), ENTRY(cuEventCreate, 0), ENTRY(cuEventRecord, 0),
        ENTRY(cuEventQuery, 0), ENTRY(cuMemAlloc, 3020), ENTRY(cuMemFree, 3020),
        ENTRY(cuMemHostAlloc, 0), ENTRY(cuMemFreeHost, 0), ENTRY(cuMemGetInfo, 3020), ENTRY(cuMemsetD8Async, 3020),
        ENTRY(cuModuleLoadData, 0), ENTRY(cuModuleUnload, 0), ENTRY(cuModuleGetFunction, 0), ENTRY(cuFuncSetAttribute, 0),
        ENTRY(cuLaunchKernel, 0), ENTRY(cuGraphCreate, 0), ENTRY(cuGraphAddKernelNode, 12000),
        ENTRY(cuGraphAddDependencies, 12030), ENTRY(cuGraphInstantiateWithFlags, 0), ENTRY(cuGraphLaunch, 0),
        {"cuGetProcAddress", {(void *)cuGetProcAddress_v2, 12000}}, // cuda-bindings 13.0.0 looks it up through itself
        {"cuMemcpyHtoDAsync", {(void *)copy<true, false>, 3020}},
        {"cuMemcpyDtoHAsync", {(void *)copy<false, true>, 3020}},
        {"cuMemcpyDtoDAsync", {(void *)copy<true, true>, 3020}},
        {"cuEventDestroy", {(void *)destroy<Event>, 4000}},
        {"cuGraphDestroy", {(void *)destroy<Graph>, 0}},
        {"cuGraphExecDestroy", {(void *)destroy<Graph>, 0}},
    };
    auto found = entries.find(name);
    *address = found != entries.end() && version >= found->second.since ? found->second.address : nullptr;
    if (status) *status = !*address;
    return SUCCESS;
}
