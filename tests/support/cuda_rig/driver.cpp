// A stand-in for libcuda.so.1, with the calls that lanec and cuda.core make, as the driver API's manual gives them.
// Queued work runs as late as it may, when the host waits for it, and memory is freed as early as it may.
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
    LAUNCH_FAILED = 719, NOT_SUPPORTED = 801,
};

struct Gpu {
    long GPU_FIELDS; // from building.py
};

struct Stream;

// A device's primary context. It is never freed, since objects of an earlier test may be collected at any time.
struct Context {
    Gpu gpu;
    int ordinal;
    std::minstd_rand chance;
    std::shared_ptr<Stream> default_stream;
    double milliseconds = 0; // the device's clock, which only kernels advance
    std::string fault;       // sticky, as on a device
};

static std::recursive_mutex lock;
static std::vector<Context *> *machine = new std::vector<Context *>; // its devices
static thread_local std::vector<Context *> context_stack;
static thread_local std::string reason;

static Context *current() { return context_stack.empty() ? nullptr : context_stack.back(); }

static Result refuse(Result result, std::string why) {
    reason = why;
    return result;
}

static Result health(Context *context) { return context->fault.empty() ? SUCCESS : refuse(LAUNCH_FAILED, context->fault); }

template <class T> static Result give(T *place, T value) {
    *place = value;
    return SUCCESS;
}

#define REQUIRE(condition, result, why) if (!(condition)) return refuse(result, why)
#define TRY(call) if (Result result = call) return result
#define LOCKED std::lock_guard<std::recursive_mutex> guard(lock)
#define IN_CONTEXT LOCKED; Context *context = current(); REQUIRE(context, INVALID_CONTEXT, "no context is current on this thread"); TRY(health(context))
#define ON_DEVICE(ordinal) LOCKED; REQUIRE(ordinal >= 0 && ordinal < (int)machine->size(), INVALID_DEVICE, "no such device"); Context *context = (*machine)[ordinal]

#include "streams.h"
#include "memory.h"
#include "launches.h"
#include "device.h"
