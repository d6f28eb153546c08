// Streams and events. Work is put off until something waits for it, which is the worst that a GPU may do.
#include "driver.h"

#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <utility>

using namespace emulator;
using Clock = std::chrono::steady_clock;

struct CUstream_st {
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
    CUstream stream;
    uint64_t count;
    std::shared_ptr<Clock::time_point> time;
};

namespace {
std::list<CUstream_st> streams(1); // the first is the default stream

CUstream resolve(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? &streams.front() : stream;
}

CUresult report_fault() { return std::exchange(fault, CUDA_SUCCESS); }
} // namespace

void emulator::enqueue(CUstream stream, std::function<void()> work) {
    resolve(stream)->waiting.push_back(std::move(work));
}

CUresult emulator::finish(CUstream stream) {
    resolve(stream)->run_until(resolve(stream)->given());
    return report_fault();
}

CUresult emulator::finish_all() {
    for (CUstream_st &stream : streams)
        stream.run_until(stream.given());
    return report_fault();
}

CUresult cuCtxSynchronize() {
    ENTER;
    return finish_all();
}

// A blocking stream is ordered against the default one, so it may as well be that one.
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER;
    *stream = flags & CU_STREAM_NON_BLOCKING ? &streams.emplace_back() : &streams.front();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER;
    return finish(stream);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER;
    return resolve(stream)->waiting.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    ENTER;
    enqueue(stream, [other = event->stream, count = event->count] { other->run_until(count); });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    ENTER;
    *event = new CUevent_st{&streams.front(), 0, std::make_shared<Clock::time_point>()};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    enqueue(stream, [time = event->time] { *time = Clock::now(); });
    event->stream = resolve(stream);
    event->count = event->stream->given();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER;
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
