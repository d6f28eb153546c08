// What the parts of the driver share. One lock guards it all.
#pragma once

#include "../abi.h"

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

struct CUgraph_st {
    cuuint64_t capture_number;
    std::vector<std::function<void()>> nodes = {};
    std::vector<std::shared_ptr<void>> owned = {}; // its executables and their launches share these
};

namespace emulator {

extern std::recursive_mutex lock;
CUcontext current_context();
int ordinal_of(CUcontext context);

// Every entry point that needs a context starts with this.
#define ENTER                                                                                                          \
    std::lock_guard<std::recursive_mutex> guard(emulator::lock);                                                       \
    if (!emulator::current_context())                                                                                  \
    return CUDA_ERROR_INVALID_CONTEXT
#define REFUSE_IN_CAPTURE                                                                                              \
    if (emulator::spoils_a_capture())                                                                                  \
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define REQUIRE(condition)                                                                                             \
    if (!(condition))                                                                                                  \
    return CUDA_ERROR_INVALID_VALUE

// memory.cpp
bool is_allocated(uintptr_t address, size_t bytes, CUcontext context);

// streams.cpp. Finishing reports a fault of any kernel that has run since the last report.
CUresult enqueue(CUstream stream, std::function<void()> work);
CUresult finish(CUstream stream);
CUresult finish_all();
CUgraph captured_by(CUstream stream); // or null
bool spoils_a_capture();              // for the calls that no thread may make while a graph is captured

// blocks.cpp
struct Launch {
    CUcontext context;
    const Module *module;
    const Kernel *kernel;
    Triple grid_size, block_size;
    size_t dynamic_shared_bytes;
    std::vector<uint64_t> arguments;
};

struct Running {
    const Launch *launch;
    int thread;
    uintptr_t stack;
    uint32_t first_interval, interval; // the block's first and its current stretch between barriers
};

constexpr size_t STACK_BYTES = 256 << 10;
extern Running running;
extern std::string fault_message;
extern CUresult fault;

void run_launch(const Launch &launch);
[[noreturn]] void fail(CUresult error, const std::string &what); // on a kernel's thread

// traffic.cpp
extern bool is_counting;
void note_access(const void *instruction, uintptr_t address, size_t bytes, bool writes, bool is_shared);
void count_warp(); // once it has reached a barrier, or its end
void count_launch(const Launch &launch);

} // namespace emulator
