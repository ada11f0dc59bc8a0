// A stand-in for libcuda.so.1, with the calls that lanec makes. Queued work runs only when the host waits for it.
#include "fibers.h"
#include <deque>
#include <dlfcn.h>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

enum Result {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    LAUNCH_FAILED = 719,
};

constexpr int DEFAULT_SHARED = 48 << 10, MAX_PARAMS = 4096;
constexpr int STATIC_SHARED = 2 << 10; // what each kernel is taken to declare
constexpr int POLLS_OF_A_WAIT = 3; // asking once or twice whether work is done does not make it so

struct Stream {
    std::deque<std::function<void()>> queue;
    long queued = 0, done = 0;
    int polls = 0;
};

struct Event {
    std::shared_ptr<Stream> stream;
    long position = 0;
    int polls = 0;
};

struct Function {
    const RigModule *module;
    const RigKernel *kernel;
    int max_dynamic_shared;
};

struct Module {
    const RigModule *code;
    std::map<std::string, Function> functions;
};

struct Node {
    Launch launch;
    std::vector<size_t> next;
    int inputs = 0;
};
typedef std::vector<Node> Graph;

struct Gpu {
    long GPU_FIELDS; // from building.py
};

typedef std::map<const char *, size_t> Ranges;

struct Context {
    Gpu gpu;
    std::minstd_rand chance;
    Ranges device_memory, pinned_memory;
    std::map<void *, std::shared_ptr<Stream>> streams;
    std::set<Function *> functions;
    std::string fault; // sticky, as on a device
};

static std::mutex lock;
static Context *plugged; // contexts are never freed, since objects of an earlier test may be collected at any time
static thread_local Context *current;
static thread_local std::vector<Context *> pushed;
static thread_local std::string reason;

static Result refuse(Result result, std::string why) {
    reason = why;
    return result;
}

static Result health() { return current->fault.empty() ? SUCCESS : refuse(LAUNCH_FAILED, current->fault); }

#define REQUIRE(condition, result, why) if (!(condition)) return refuse(result, why)
#define TRY(call) if (Result result = call) return result
#define LOCKED std::lock_guard<std::mutex> guard(lock)
#define IN_CONTEXT LOCKED; REQUIRE(current, INVALID_CONTEXT, "no context is current on this thread"); TRY(health())
#define ON_STREAM(handle) IN_CONTEXT; auto stream = find_stream(handle); REQUIRE(stream, INVALID_HANDLE, "no such stream")

// Streams and events

static std::shared_ptr<Stream> find_stream(void *handle) {
    if ((uintptr_t)handle <= 2) handle = nullptr; // the default streams
    auto found = current->streams.find(handle);
    return found == current->streams.end() ? nullptr : found->second;
}

static Result enqueue(Stream &stream, std::function<void()> work) {
    stream.queue.push_back(work);
    stream.queued++;
    return SUCCESS;
}

static void run_until(Stream &stream, long position) {
    for (; stream.done < position; stream.done++, stream.queue.pop_front())
        if (current->fault.empty()) stream.queue.front()();
}

static Result poll(Stream &stream, long position, int &polls) {
    if (stream.done >= position) return SUCCESS;
    if (++polls < POLLS_OF_A_WAIT) return NOT_READY;
    polls = 0;
    current->gpu.waits++;
    run_until(stream, position);
    return health();
}

static Result cuCtxSynchronize() {
    IN_CONTEXT;
    for (auto &[handle, stream] : current->streams) run_until(*stream, stream->queued);
    return health();
}

static Result cuStreamCreate(void **handle, unsigned) {
    IN_CONTEXT;
    auto stream = std::make_shared<Stream>();
    current->streams[*handle = stream.get()] = stream;
    return SUCCESS;
}

static Result cuStreamDestroy(void *handle) {
    ON_STREAM(handle);
    run_until(*stream, stream->queued);
    current->streams.erase(handle);
    return SUCCESS;
}

static Result cuStreamQuery(void *handle) {
    ON_STREAM(handle);
    return poll(*stream, stream->queued, stream->polls);
}

static Result cuStreamWaitEvent(void *handle, Event *event, unsigned) {
    ON_STREAM(handle);
    return enqueue(*stream, [then = *event] { run_until(*then.stream, then.position); });
}

static Result cuEventCreate(Event **event, unsigned) {
    IN_CONTEXT;
    *event = new Event{std::make_shared<Stream>()};
    return SUCCESS;
}

static Result cuEventRecord(Event *event, void *handle) {
    ON_STREAM(handle);
    *event = {stream, stream->queued};
    return SUCCESS;
}

static Result cuEventQuery(Event *event) {
    IN_CONTEXT;
    return poll(*event->stream, event->position, event->polls);
}

template <class Object> static Result destroy(Object *object) {
    IN_CONTEXT;
    delete object;
    return SUCCESS;
}

// Memory

static Result allocate(Ranges &ranges, char **address, size_t size) {
    REQUIRE(size, INVALID_VALUE, "an allocation of no bytes");
    REQUIRE(!posix_memalign((void **)address, 256, size), OUT_OF_MEMORY, "the host is out of memory");
    memset(*address, POISON, size);
    ranges[*address] = size;
    return SUCCESS;
}

static Result release(Ranges &ranges, char *address) {
    REQUIRE(ranges.count(address), INVALID_VALUE, "no such allocation");
    memset(address, POISON, ranges[address]);
    ranges.erase(address);
    free(address);
    return SUCCESS;
}

static Result inside(const Ranges &ranges, const char *address, size_t size) {
    auto after = ranges.upper_bound(address);
    if (after != ranges.begin() && address + size <= std::prev(after)->first + std::prev(after)->second) return SUCCESS;
    std::string kind = &ranges == &current->device_memory ? "device" : "pinned";
    return refuse(INVALID_VALUE, std::to_string(size) + " bytes do not lie in one allocation of " + kind + " memory");
}

static Result cuMemAlloc(char **address, size_t size) {
    IN_CONTEXT;
    REQUIRE((long)size <= current->gpu.memory - current->gpu.allocated, OUT_OF_MEMORY, "out of memory");
    TRY(allocate(current->device_memory, address, size));
    current->gpu.allocated += size;
    return SUCCESS;
}

static Result cuMemFree(char *address) {
    IN_CONTEXT;
    if (current->device_memory.count(address)) current->gpu.allocated -= current->device_memory[address];
    return release(current->device_memory, address);
}

static Result cuMemHostAlloc(char **address, size_t size, unsigned) {
    IN_CONTEXT;
    return allocate(current->pinned_memory, address, size);
}

static Result cuMemFreeHost(char *address) {
    IN_CONTEXT;
    return release(current->pinned_memory, address);
}

static Result cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *total = current->gpu.memory;
    *free = std::max(0l, current->gpu.memory - current->gpu.allocated);
    return SUCCESS;
}

template <bool TO_DEVICE, bool FROM_DEVICE> static Result copy(char *to, const char *from, size_t size, void *handle) {
    ON_STREAM(handle);
    TRY(inside(TO_DEVICE ? current->device_memory : current->pinned_memory, to, size));
    TRY(inside(FROM_DEVICE ? current->device_memory : current->pinned_memory, from, size));
    REQUIRE(to + size <= from || from + size <= to, INVALID_VALUE, "the ranges overlap");
    if (!FROM_DEVICE) current->gpu.bytes_sent += size;
    if (!TO_DEVICE) current->gpu.bytes_received += size;
    return enqueue(*stream, [=] { memcpy(to, from, size); });
}

static Result cuMemsetD8Async(char *to, unsigned char byte, size_t size, void *handle) {
    ON_STREAM(handle);
    TRY(inside(current->device_memory, to, size));
    return enqueue(*stream, [=] { memset(to, byte, size); });
}

// Kernels. An image is "rig:" and the path of a library.

static Result cuModuleLoadData(Module **module, const char *image) {
    IN_CONTEXT;
    REQUIRE(!strncmp(image, "rig:", 4), INVALID_IMAGE, "this was not built inside `emulated()`");
    void *library = dlopen(image + 4, RTLD_NOW);
    REQUIRE(library, INVALID_IMAGE, dlerror());
    auto *code = (const RigModule *)dlsym(library, "rig_module");
    REQUIRE(code->capability <= current->gpu.capability, NO_BINARY_FOR_GPU, "built for a later architecture");
    *module = new Module{code};
    return SUCCESS;
}

static Result cuModuleUnload(Module *module) {
    IN_CONTEXT;
    for (auto &[name, function] : module->functions) current->functions.erase(&function);
    delete module;
    return SUCCESS;
}

static Result cuModuleGetFunction(Function **function, Module *module, const char *name) {
    IN_CONTEXT;
    const RigKernel *kernel = module->code->kernels;
    while (kernel->name && strcmp(kernel->name, name)) kernel++;
    REQUIRE(kernel->name, NOT_FOUND, std::string("no kernel ") + name);
    Function fresh{module->code, kernel, DEFAULT_SHARED - STATIC_SHARED};
    current->functions.insert(*function = &module->functions.emplace(name, fresh).first->second);
    return SUCCESS;
}

static Result cuFuncSetAttribute(Function *function, int attribute, int value) {
    IN_CONTEXT;
    REQUIRE(attribute == 8, INVALID_VALUE, "only MAX_DYNAMIC_SHARED_SIZE_BYTES is emulated");
    REQUIRE(value + STATIC_SHARED <= current->gpu.shared_bytes, INVALID_VALUE, "more shared memory than the device has");
    function->max_dynamic_shared = value;
    return SUCCESS;
}

struct NodeParams { // the start of CUDA_KERNEL_NODE_PARAMS
    Function *function;
    uint3 grid, block;
    unsigned shared;
    void **arguments, **extra;
};

static Result describe(const NodeParams &params, Launch &launch) {
    auto [function, grid, block, shared, arguments, extra] = params;
    REQUIRE(current->functions.count(function), INVALID_HANDLE, "no such kernel");
    const RigKernel *kernel = function->kernel;
    std::string name = kernel->name;
    REQUIRE(grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536, INVALID_VALUE, name + ": the grid is empty or too large");
    REQUIRE(block.x && (int)block.x <= std::min(MAX_THREADS, kernel->max_threads) && block.y == 1 && block.z == 1, INVALID_VALUE, name + ": the block is empty or past its bounds");
    REQUIRE((long)shared <= function->max_dynamic_shared, INVALID_VALUE, name + ": more shared memory than it opted in to");
    REQUIRE(arguments && !extra && kernel->params_size <= MAX_PARAMS, INVALID_VALUE, name + ": the parameters are missing or too large");
    launch = {function->module, kernel, grid, block.x, shared, std::string((char *)arguments[0], kernel->params_size)};
    return SUCCESS;
}

static void run(const Launch &launch) {
    if (current->fault.empty()) current->fault = fibers::run_grid(launch, current->chance);
}

static Result cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, void *handle, void **arguments, void **extra) {
    ON_STREAM(handle);
    Launch launch;
    TRY(describe({function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra}, launch));
    current->gpu.launches++;
    return enqueue(*stream, [=] { run(launch); });
}

// Graphs. A node's handle is its index plus one.

static Result cuGraphCreate(Graph **graph, unsigned) {
    IN_CONTEXT;
    *graph = new Graph;
    return SUCCESS;
}

static Result cuGraphAddKernelNode(size_t *node, Graph *graph, void *, size_t dependencies, const NodeParams *params) {
    IN_CONTEXT;
    REQUIRE(!dependencies, INVALID_VALUE, "edges are emulated only through cuGraphAddDependencies");
    Launch launch;
    TRY(describe(*params, launch));
    graph->push_back({launch});
    *node = graph->size();
    return SUCCESS;
}

struct Edge {
    unsigned char from_port, to_port, type, reserved[5];
};

static Result cuGraphAddDependencies(Graph *graph, size_t *from, size_t *to, const Edge *edges, size_t count) {
    IN_CONTEXT;
    for (size_t i = 0; i < count; i++) {
        Edge edge = edges ? edges[i] : Edge{};
        REQUIRE(edge.type <= 1 && edge.from_port == edge.type && !edge.to_port, INVALID_VALUE, "the edge's ports do not fit its type");
        REQUIRE(!edge.type || current->gpu.capability >= 90, INVALID_VALUE, "a programmatic edge needs sm_90");
        graph->at(from[i] - 1).next.push_back(to[i] - 1);
        graph->at(to[i] - 1).inputs++;
        graph->at(to[i] - 1).launch.early |= edge.type;
    }
    return SUCCESS;
}

static Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    IN_CONTEXT;
    *executable = new Graph(*graph);
    return SUCCESS;
}

static void run_in_any_order(Graph &graph) {
    std::vector<size_t> ready;
    for (size_t i = 0; i < graph.size(); i++)
        if (!graph[i].inputs) ready.push_back(i);
    while (!ready.empty()) {
        std::shuffle(ready.begin(), ready.end(), current->chance);
        Node &node = graph[ready.back()];
        ready.pop_back();
        run(node.launch);
        for (size_t next : node.next)
            if (!--graph[next].inputs) ready.push_back(next);
    }
}

static Result cuGraphLaunch(Graph *graph, void *handle) {
    ON_STREAM(handle);
    current->gpu.graph_launches++;
    current->gpu.graph_kernels += graph->size();
    for (Node &node : *graph) current->gpu.early_kernels += node.launch.early;
    return enqueue(*stream, [own = *graph]() mutable { run_in_any_order(own); });
}

#include "device.h"
