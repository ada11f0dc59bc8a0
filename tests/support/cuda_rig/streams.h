// The stand-in driver's streams and events. A part of driver.cpp.

constexpr int POLLS_OF_A_WAIT = 3; // asking once or twice whether work is done does not make it so
constexpr unsigned DISABLE_TIMING = 2;

struct Stream {
    Context *context;
    std::deque<std::function<void()>> queue;
    long queued = 0, done = 0;
};

struct Event {
    Context *context;
    bool timed;
    std::vector<std::pair<std::shared_ptr<Stream>, long>> behind; // a position in each of some streams
    std::shared_ptr<double> milliseconds;                         // none until it is recorded
    int polls = 0;
};

static auto &streams = *new std::map<void *, std::shared_ptr<Stream>>;

// Only the default streams need a current context.
static std::shared_ptr<Stream> find_stream(void *handle) {
    if ((uintptr_t)handle <= 2) return current() ? current()->default_stream : nullptr;
    auto found = streams.find(handle);
    return found == streams.end() ? nullptr : found->second;
}

#define FIND_STREAM(handle) LOCKED; auto stream = find_stream(handle); REQUIRE(stream, (uintptr_t)handle <= 2 ? INVALID_CONTEXT : INVALID_HANDLE, "no such stream"); Context *context = stream->context
#define ON_STREAM(handle) FIND_STREAM(handle); TRY(health(context))
#define IN_STREAMS_CONTEXT(handle) ON_STREAM(handle); REQUIRE(context == current(), INVALID_CONTEXT, "the stream's context is not current")

static Result enqueue(Stream &stream, std::function<void()> work) {
    stream.queue.push_back(work);
    stream.queued++;
    return SUCCESS;
}

static void run_until(Stream &stream, long position) {
    for (; stream.done < position; stream.done++, stream.queue.pop_front())
        if (stream.context->fault.empty()) stream.queue.front()();
}

static void run_until(const Event &event) {
    for (auto &[stream, position] : event.behind) run_until(*stream, position);
}

static bool is_done(const Event &event) {
    return std::all_of(event.behind.begin(), event.behind.end(), [](auto &x) { return x.first->done >= x.second; });
}

static Result cuCtxRecordEvent(Context *context, Event *event) {
    LOCKED;
    TRY(health(context));
    REQUIRE(event->context == context, INVALID_HANDLE, "the event is another context's");
    event->behind.clear();
    for (auto &[handle, stream] : streams)
        if (stream->context == context) event->behind.push_back({stream, stream->queued});
    return SUCCESS;
}

// Also for the calls that may synchronise implicitly.
static Result wait_for_device(Context *context) {
    Event all{context};
    context->gpu.device_waits++;
    TRY(cuCtxRecordEvent(context, &all));
    run_until(all);
    return health(context);
}

static Result cuCtxSynchronize() {
    IN_CONTEXT;
    return wait_for_device(context);
}

static std::shared_ptr<Stream> new_stream(Context *context) {
    auto stream = std::make_shared<Stream>(Stream{context});
    return streams[stream.get()] = stream;
}

static Result cuStreamCreateWithPriority(void **handle, unsigned flags, int) {
    IN_CONTEXT;
    REQUIRE(flags == 1, NOT_SUPPORTED, "streams that synchronise with the default one are not emulated");
    return give<void *>(handle, new_stream(context).get());
}

static Result cuStreamDestroy(void *handle) {
    FIND_STREAM(handle);
    run_until(*stream, stream->queued);
    streams.erase(handle);
    return SUCCESS;
}

static Result cuStreamGetCtx(void *handle, Context **place) {
    FIND_STREAM(handle);
    return give(place, context);
}

static Result cuStreamIsCapturing(void *handle, int *status) {
    FIND_STREAM(handle);
    return give(status, 0);
}

static Result cuStreamSynchronize(void *handle) {
    ON_STREAM(handle);
    context->gpu.waits += stream->done < stream->queued;
    run_until(*stream, stream->queued);
    return health(context);
}

static Result cuStreamWaitEvent(void *handle, Event *event, unsigned) {
    ON_STREAM(handle);
    return is_done(*event) ? SUCCESS : enqueue(*stream, [then = *event] { run_until(then); });
}

static Result cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    return give(event, new Event{context, !(flags & DISABLE_TIMING)});
}

static Result cuEventRecord(Event *event, void *handle) {
    ON_STREAM(handle);
    REQUIRE(event->context == context, INVALID_HANDLE, "the event and the stream are of different contexts");
    if (event->timed) enqueue(*stream, [=, time = event->milliseconds = std::make_shared<double>()] { *time = context->milliseconds; });
    event->behind = {{stream, stream->queued}};
    event->polls = 0;
    return SUCCESS;
}

static Result cuEventQuery(Event *event) {
    LOCKED;
    if (!is_done(*event)) {
        if (++event->polls < POLLS_OF_A_WAIT) return NOT_READY;
        event->context->gpu.waits++;
        run_until(*event);
    }
    return health(event->context);
}

static Result cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    LOCKED;
    REQUIRE(start->milliseconds && end->milliseconds, INVALID_HANDLE, "an event has no timing, or was never recorded");
    if (!is_done(*start) || !is_done(*end)) return NOT_READY;
    return give<float>(milliseconds, *end->milliseconds - *start->milliseconds);
}

template <class Object> static Result destroy(Object *object) {
    LOCKED;
    delete object;
    return SUCCESS;
}
