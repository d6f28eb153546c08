// Streams, events and the capture of one stream. Work is put off until something waits for it, which is the worst that
// a GPU may do.
#include "driver.h"

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <utility>

using namespace emulator;
using Clock = std::chrono::steady_clock;

struct CUstream_st {
    CUcontext context = current_context();
    CUgraph captured = nullptr;
    std::deque<std::function<void()>> waiting;
    uint64_t done = 0;

    uint64_t given() const { return done + waiting.size(); }

    void run_until(uint64_t count) {
        while (done < count) {
            const std::function<void()> work = std::move(waiting.front());
            waiting.pop_front();
            done++;
            work();
        }
    }
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t count;
    std::shared_ptr<Clock::time_point> time;
};

namespace {
std::list<CUstream_st> streams;
std::map<CUcontext, CUstream> default_streams;
int captures;
cuuint64_t captures_begun;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUstream resolve(CUstream stream) {
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return stream;
    CUstream &known = default_streams[current_context()];
    return known ? known : known = &streams.emplace_back();
}

CUresult report_fault() { return std::exchange(fault, CUDA_SUCCESS); }
} // namespace

CUresult emulator::enqueue(CUstream handle, std::function<void()> work) {
    CUstream stream = resolve(handle);
    if (stream->context != current_context())
        return CUDA_ERROR_INVALID_HANDLE;
    if (stream->captured)
        stream->captured->nodes.push_back(std::move(work));
    else
        stream->waiting.push_back(std::move(work));
    return CUDA_SUCCESS;
}

CUgraph emulator::captured_by(CUstream stream) { return resolve(stream)->captured; }
bool emulator::spoils_a_capture() { return captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED; }

CUresult emulator::finish(CUstream stream) {
    resolve(stream)->run_until(resolve(stream)->given());
    return report_fault();
}

CUresult emulator::finish_all() {
    for (CUstream_st &stream : streams)
        if (stream.context == current_context())
            stream.run_until(stream.given());
    return report_fault();
}

CUresult cuCtxSynchronize() {
    ENTER;
    REFUSE_IN_CAPTURE;
    return finish_all();
}

// A blocking stream is ordered against the default one, so it may as well be that one.
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER;
    *stream = flags & CU_STREAM_NON_BLOCKING ? &streams.emplace_back() : resolve(nullptr);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER;
    REFUSE_IN_CAPTURE;
    return finish(stream);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER;
    return resolve(stream)->waiting.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    ENTER;
    if (resolve(stream)->captured != event->stream->captured)
        return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    return enqueue(stream, [other = event->stream, count = event->count] { other->run_until(count); });
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    ENTER;
    *event = new CUevent_st{current_context(), resolve(nullptr), 0, std::make_shared<Clock::time_point>()};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    if (event->context != resolve(stream)->context)
        return CUDA_ERROR_INVALID_HANDLE;
    enqueue(stream, [time = event->time] { *time = Clock::now(); });
    event->stream = resolve(stream);
    event->count = event->stream->given();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER;
    REFUSE_IN_CAPTURE;
    return event->stream->done >= event->count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER;
    event->stream->run_until(event->count);
    return report_fault();
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER;
    *status = captured_by(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *number,
                                              CUgraph *graph, const CUgraphNode **, size_t *) {
    ENTER;
    *graph = resolve(stream)->captured;
    *number = *graph ? (*graph)->capture_number : 0;
    return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER;
    REQUIRE(resolve(stream) != resolve(nullptr) && !stream->captured && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    stream->captured = new CUgraph_st{++captures_begun};
    captures++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER;
    REQUIRE(captured_by(stream));
    *graph = std::exchange(stream->captured, nullptr);
    captures--;
    return CUDA_SUCCESS;
}
