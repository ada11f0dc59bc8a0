// The stand-in driver's memory: pinned, or from a pool. A part of driver.cpp.

struct Pool {
    Context *context;
};

struct Allocation {
    size_t size;
    Context *context;
    bool pinned;
};

static auto &allocations = *new std::map<const char *, Allocation>;

static Result allocate(char **address, Allocation allocation) {
    REQUIRE(allocation.size, INVALID_VALUE, "an allocation of no bytes");
    REQUIRE(!posix_memalign((void **)address, 256, allocation.size), OUT_OF_MEMORY, "the host is out of memory");
    memset(*address, POISON, allocation.size);
    allocations[*address] = allocation;
    return SUCCESS;
}

static void release(char *address, size_t size) {
    memset(address, POISON, size);
    free(address);
}

static Result find_allocation(const char *address, size_t size, Allocation &found) {
    auto after = allocations.upper_bound(address);
    bool inside = after != allocations.begin() && address + size <= std::prev(after)->first + std::prev(after)->second.size;
    REQUIRE(inside, INVALID_VALUE, std::to_string(size) + " bytes do not lie in one allocation of device or pinned memory");
    return give(&found, std::prev(after)->second);
}

struct PoolProps { // the start of CUmemPoolProps
    int allocation_type, handle_types, location_type, ordinal;
};

static Result cuMemPoolCreate(Pool **pool, const PoolProps *props) {
    ON_DEVICE(props->ordinal);
    REQUIRE(props->allocation_type == 1 && props->location_type == 1, NOT_SUPPORTED, "only pools on a device are emulated");
    return give(pool, new Pool{context});
}

static Result cuMemPoolTrimTo(Pool *pool, size_t) {
    LOCKED;
    pool->context->gpu.reserved = pool->context->gpu.allocated;
    return health(pool->context);
}

static Result cuMemAllocFromPoolAsync(char **address, size_t size, Pool *pool, void *handle) {
    ON_STREAM(handle);
    Gpu &gpu = pool->context->gpu;
    REQUIRE((long)size <= gpu.memory - gpu.allocated, OUT_OF_MEMORY, "out of memory");
    TRY(allocate(address, {size, pool->context, false}));
    gpu.reserved = std::max(gpu.reserved, gpu.allocated += size);
    return SUCCESS;
}

// A fault does not fail it, as it would on a device: a later test would get the warning.
static Result cuMemFreeAsync(char *address, void *handle) {
    FIND_STREAM(handle);
    REQUIRE(allocations.count(address) && !allocations[address].pinned, INVALID_VALUE, "no such allocation");
    Allocation freed = allocations.extract(address).mapped();
    freed.context->gpu.allocated -= freed.size;
    bool idle = stream->done == stream->queued;
    enqueue(*stream, [=] { release(address, freed.size); });
    if (idle) run_until(*stream, stream->queued);
    return SUCCESS;
}

static Result cuMemAllocHost(char **address, size_t size) {
    IN_CONTEXT;
    TRY(allocate(address, {size, context, true}));
    context->gpu.pinned += size;
    return SUCCESS;
}

static Result cuMemFreeHost(char *address) {
    LOCKED;
    REQUIRE(allocations.count(address) && allocations[address].pinned, INVALID_VALUE, "no such allocation");
    Allocation freed = allocations.extract(address).mapped();
    wait_for_device(freed.context);
    freed.context->gpu.pinned -= freed.size;
    release(address, freed.size);
    return SUCCESS;
}

static Result cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *total = context->gpu.memory;
    return give<size_t>(free, std::max(0l, context->gpu.memory - context->gpu.allocated));
}

// An address that the driver does not know gets default values.
static Result cuPointerGetAttributes(unsigned count, const int *attributes, void **values, const char *address) {
    LOCKED;
    Allocation found;
    bool known = !find_allocation(address, 1, found);
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
        case 2: *(unsigned *)values[i] = !known ? 0 : found.pinned ? 1 : 2; break; // the memory's type
        case 8: *(bool *)values[i] = false; break;                                 // whether it is managed
        case 9: *(int *)values[i] = known ? found.context->ordinal : -2; break;
        default: return refuse(NOT_SUPPORTED, "this attribute is not emulated");
        }
    return SUCCESS;
}

// Pageable memory is refused, since a copy of it would wait. So is another device's, which lanec never means.
static Result cuMemcpyAsync(char *to, const char *from, size_t size, void *handle) {
    IN_STREAMS_CONTEXT(handle);
    Allocation target, source;
    TRY(find_allocation(to, size, target));
    TRY(find_allocation(from, size, source));
    REQUIRE(target.context == context && source.context == context, INVALID_VALUE, "the memory is another device's");
    REQUIRE(to + size <= from || from + size <= to, INVALID_VALUE, "the ranges overlap");
    if (source.pinned) context->gpu.bytes_sent += size;
    if (target.pinned) context->gpu.bytes_received += size;
    return enqueue(*stream, [=] { memcpy(to, from, size); });
}

static Result cuMemsetD8Async(char *to, unsigned char byte, size_t size, void *handle) {
    IN_STREAMS_CONTEXT(handle);
    Allocation target;
    TRY(find_allocation(to, size, target));
    REQUIRE(target.context == context && !target.pinned, INVALID_VALUE, "the memory is not this device's");
    return enqueue(*stream, [=] { memset(to, byte, size); });
}
