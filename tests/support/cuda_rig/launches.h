// The stand-in driver's kernels and graphs. A part of driver.cpp. An image is "rig:" and the path of a library.

constexpr int DEFAULT_SHARED = 48 << 10, MAX_PARAMS = 4096;
constexpr int STATIC_SHARED = 2 << 10; // what each kernel is taken to declare
constexpr double KERNEL_MILLISECONDS = 0x1p-10;

struct Library;

struct Function {
    Context *context;
    const RigModule *module;
    const RigKernel *kernel;
    int max_dynamic_shared = DEFAULT_SHARED - STATIC_SHARED;
};

struct Kernel {
    Library *library;
    const RigKernel *code;
    std::map<Context *, Function> functions;
};

struct Library {
    const RigModule *code;
    std::map<std::string, Kernel> kernels;
    std::set<Context *> loaded;
};

static auto &functions = *new std::set<Function *>;

static Result cuLibraryLoadData(Library **library, const char *image, void *, void *, unsigned, void *, void *, unsigned) {
    LOCKED;
    REQUIRE(!strncmp(image, "rig:", 4), INVALID_IMAGE, "this was not built inside `emulated()`");
    void *file = dlopen(image + 4, RTLD_NOW);
    REQUIRE(file, INVALID_IMAGE, dlerror());
    return give(library, new Library{(const RigModule *)dlsym(file, "rig_module")});
}

// Loading is lazy: a context gets the code when it first needs it.
static Result cuLibraryGetModule(Library **module, Library *library) {
    IN_CONTEXT;
    REQUIRE(library->code->capability <= context->gpu.capability, NO_BINARY_FOR_GPU, "built for a later architecture");
    library->loaded.insert(context);
    return give(module, library);
}

static Result cuLibraryUnload(Library *library) {
    LOCKED;
    for (Context *context : library->loaded) wait_for_device(context);
    for (auto &[name, kernel] : library->kernels)
        for (auto &[context, function] : kernel.functions) functions.erase(&function);
    return destroy(library);
}

static Result cuLibraryGetKernel(Kernel **kernel, Library *library, const char *name) {
    LOCKED;
    const RigKernel *code = library->code->kernels;
    while (code->name && strcmp(code->name, name)) code++;
    REQUIRE(code->name, NOT_FOUND, std::string("no kernel ") + name);
    return give(kernel, &library->kernels.emplace(name, Kernel{library, code}).first->second);
}

static Result cuKernelGetFunction(Function **function, Kernel *kernel) {
    IN_CONTEXT;
    Library *module;
    TRY(cuLibraryGetModule(&module, kernel->library));
    functions.insert(*function = &kernel->functions.emplace(context, Function{context, module->code, kernel->code}).first->second);
    return SUCCESS;
}

static Result cuFuncSetAttribute(Function *function, int attribute, int value) {
    IN_CONTEXT;
    REQUIRE(functions.count(function), INVALID_HANDLE, "no such kernel");
    REQUIRE(attribute == 8, NOT_SUPPORTED, "only MAX_DYNAMIC_SHARED_SIZE_BYTES is emulated");
    REQUIRE(value + STATIC_SHARED <= context->gpu.shared_bytes, INVALID_VALUE, "more shared memory than the device has");
    return give(&function->max_dynamic_shared, value);
}

struct NodeParams { // the start of CUDA_KERNEL_NODE_PARAMS
    Function *function;
    uint3 grid, block;
    unsigned shared;
    void **arguments, **extra;
};

static Result describe(const NodeParams &params, Launch &launch) {
    auto [function, grid, block, shared, arguments, extra] = params;
    REQUIRE(functions.count(function) && function->context == current(), INVALID_HANDLE, "no such kernel in this context");
    const RigKernel *kernel = function->kernel;
    std::string name = kernel->name;
    REQUIRE(grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536, INVALID_VALUE, name + ": the grid is empty or too large");
    REQUIRE(block.x && (int)block.x <= std::min(MAX_THREADS, kernel->max_threads) && block.y == 1 && block.z == 1, INVALID_VALUE, name + ": the block is empty or past its bounds");
    REQUIRE((long)shared <= function->max_dynamic_shared, INVALID_VALUE, name + ": more shared memory than it opted in to");
    REQUIRE(arguments && !extra && kernel->params_size <= MAX_PARAMS, INVALID_VALUE, name + ": the parameters are missing or too large");
    launch = {function->module, kernel, grid, block.x, shared, std::string((char *)arguments[0], kernel->params_size)};
    return SUCCESS;
}

static void run(const Launch &launch, Context *context) {
    if (context->fault.empty()) context->fault = fibers::run_grid(launch, context->chance);
    context->milliseconds += KERNEL_MILLISECONDS;
}

static Result cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, void *handle, void **arguments, void **extra) {
    IN_STREAMS_CONTEXT(handle);
    Launch launch;
    TRY(describe({function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra}, launch));
    context->gpu.launches++;
    return enqueue(*stream, [=] { run(launch, context); });
}

// Graphs

struct UserObject {
    void (*destructor)(void *);
    void *data;
    long references;
};

static Result cuUserObjectCreate(UserObject **object, void *data, void (*destructor)(void *), unsigned references, unsigned) {
    return give(object, new UserObject{destructor, data, references});
}

static Result cuUserObjectRelease(UserObject *object, unsigned count) {
    LOCKED;
    if (object->references -= count) return SUCCESS;
    object->destructor(object->data);
    return destroy(object);
}

struct Node {
    Launch launch;
    Event *event = nullptr; // to record, in place of a launch
    std::shared_ptr<double> milliseconds;
    std::vector<size_t> next;
    int inputs = 0;
};

struct Graph {
    std::vector<Node> nodes;
    std::map<size_t, size_t> indices; // of the nodes, by their handles
    std::multiset<UserObject *> objects;
    Context *context = nullptr; // of an executable graph

    ~Graph() {
        for (UserObject *object : objects) cuUserObjectRelease(object, 1);
    }
};

static Result cuGraphCreate(Graph **graph, unsigned) { return give(graph, new Graph); }

static Result cuGraphRetainUserObject(Graph *graph, UserObject *object, unsigned count, unsigned moved) {
    LOCKED;
    if (!moved) object->references += count;
    while (count--) graph->objects.insert(object);
    return SUCCESS;
}

static Result cuGraphReleaseUserObject(Graph *graph, UserObject *object, unsigned count) {
    LOCKED;
    REQUIRE(graph->objects.count(object) >= count, INVALID_VALUE, "the graph does not hold the object");
    for (unsigned i = 0; i < count; i++) graph->objects.erase(graph->objects.find(object));
    return cuUserObjectRelease(object, count);
}

static Result add_node(size_t *handle, Graph *graph, size_t dependencies, Node node) {
    static size_t handles;
    REQUIRE(!dependencies, NOT_SUPPORTED, "edges are emulated only through cuGraphAddDependencies");
    graph->indices[*handle = ++handles] = graph->nodes.size();
    graph->nodes.push_back(node);
    return SUCCESS;
}

static Result cuGraphAddKernelNode(size_t *handle, Graph *graph, void *, size_t dependencies, const NodeParams *params) {
    IN_CONTEXT;
    Launch launch;
    TRY(describe(*params, launch));
    return add_node(handle, graph, dependencies, {launch});
}

static Result cuGraphAddEventRecordNode(size_t *handle, Graph *graph, void *, size_t dependencies, Event *event) {
    LOCKED;
    return add_node(handle, graph, dependencies, {{}, event});
}

struct Edge {
    unsigned char from_port, to_port, type, reserved[5];
};

static Result cuGraphAddDependencies(Graph *graph, size_t *from, size_t *to, const Edge *edges, size_t count) {
    IN_CONTEXT;
    for (size_t i = 0; i < count; i++) {
        REQUIRE(graph->indices.count(from[i]) && graph->indices.count(to[i]), INVALID_VALUE, "no such node in this graph");
        Node &source = graph->nodes[graph->indices[from[i]]], &target = graph->nodes[graph->indices[to[i]]];
        Edge edge = edges ? edges[i] : Edge{};
        REQUIRE(edge.type <= 1 && edge.from_port == edge.type && !edge.to_port, INVALID_VALUE, "the edge's ports do not fit its type");
        REQUIRE(!edge.type || context->gpu.capability >= 90, INVALID_VALUE, "a programmatic edge needs sm_90");
        REQUIRE(!edge.type || (!source.event && !target.event), INVALID_VALUE, "a programmatic edge joins two kernels");
        source.next.push_back(graph->indices[to[i]]);
        target.inputs++;
        target.launch.early |= edge.type;
    }
    return SUCCESS;
}

struct InstantiateParams {
    uint64_t flags;
    void *upload_stream, *failed_node;
    int result;
};

static Result cuGraphInstantiateWithParams(Graph **executable, Graph *graph, InstantiateParams *params) {
    IN_CONTEXT;
    REQUIRE(!params->flags, NOT_SUPPORTED, "no flag is emulated");
    *executable = new Graph{graph->nodes, {}, graph->objects, context};
    for (UserObject *object : graph->objects) object->references++;
    context->gpu.graphs++;
    return give(&params->result, 0);
}

static void run_in_any_order(std::vector<Node> &nodes, Context *context) {
    std::vector<size_t> ready;
    for (size_t i = 0; i < nodes.size(); i++)
        if (!nodes[i].inputs) ready.push_back(i);
    while (!ready.empty()) {
        std::shuffle(ready.begin(), ready.end(), context->chance);
        Node &node = nodes[ready.back()];
        ready.pop_back();
        if (node.event) *node.milliseconds = context->milliseconds;
        else run(node.launch, context);
        for (size_t next : node.next)
            if (!--nodes[next].inputs) ready.push_back(next);
    }
}

static Result cuGraphLaunch(Graph *graph, void *handle) {
    IN_STREAMS_CONTEXT(handle);
    REQUIRE(graph->context == context, INVALID_VALUE, "the graph is another context's");
    context->gpu.graph_launches++;
    std::vector<Node> nodes = graph->nodes;
    for (Node &node : nodes) {
        context->gpu.graph_kernels += !node.event;
        context->gpu.early_kernels += node.launch.early;
        if (!node.event) continue;
        node.milliseconds = std::make_shared<double>();
        if (node.event->timed) node.event->milliseconds = node.milliseconds;
        node.event->behind = {{stream, stream->queued + 1}};
    }
    return enqueue(*stream, [=]() mutable { run_in_any_order(nodes, context); });
}
