// What the parts of the driver share. One lock guards it all.
#pragma once

#include "../abi.h"

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace emulator {

extern std::recursive_mutex lock;
CUcontext current_context();

// Every entry point that needs a context starts with this.
#define ENTER                                                                                                          \
    std::lock_guard<std::recursive_mutex> guard(emulator::lock);                                                       \
    if (!emulator::current_context())                                                                                  \
    return CUDA_ERROR_INVALID_CONTEXT
#define REQUIRE(condition)                                                                                             \
    if (!(condition))                                                                                                  \
    return CUDA_ERROR_INVALID_VALUE

// memory.cpp
bool is_allocated(uintptr_t address, size_t bytes);

// streams.cpp. Finishing reports a fault of any kernel that has run since the last report.
void enqueue(CUstream stream, std::function<void()> work);
CUresult finish(CUstream stream);
CUresult finish_all();

// blocks.cpp
struct Launch {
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

} // namespace emulator
