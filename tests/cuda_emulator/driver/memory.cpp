// Device memory: host mappings with unused address space between them.
#include "driver.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <utility>

using namespace emulator;

namespace {
constexpr size_t CAPACITY = 64ul << 30, GAP = 1 << 20;
constexpr size_t MOST_FILLED = 64 << 20; // larger allocations stay untouched, and so cost nothing

struct Allocation {
    uintptr_t start, end;
    CUcontext context;
};

std::map<uintptr_t, Allocation> allocations; // by their end
Allocation recent[4];
size_t used;
std::vector<CUdeviceptr> left_by_graphs;

const Allocation *find(uintptr_t address) {
    const auto next = allocations.upper_bound(address);
    return next != allocations.end() && next->second.start <= address ? &next->second : nullptr;
}

void *pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }
} // namespace

bool emulator::is_allocated(uintptr_t address, size_t bytes, CUcontext context) {
    static unsigned turn;
    for (const Allocation &known : recent)
        if (known.start <= address && address < known.end)
            return bytes <= known.end - address && known.context == context;
    const Allocation *found = find(address);
    if (found)
        recent[turn++ % 4] = *found;
    return found && bytes <= found->end - address && found->context == context;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    *bytes = CAPACITY;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    ENTER;
    *free = CAPACITY - used;
    *total = CAPACITY;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes) {
    REQUIRE(bytes > 0);
    if (bytes > CAPACITY - used)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *start =
        mmap(nullptr, bytes + GAP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (bytes <= MOST_FILLED)
        memset(start, 0xFF, bytes);
    *address = reinterpret_cast<uintptr_t>(start);
    allocations[*address + bytes] = {*address, *address + bytes, current_context()};
    used += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER;
    REFUSE_IN_CAPTURE;
    return allocate(address, bytes);
}

// Only as nodes of a graph, which keeps the addresses. What they hold is lost between its launches. The memory outlasts
// the graph, until it is trimmed.
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(captured_by(stream));
    const CUresult status = allocate(address, bytes);
    if (status == CUDA_SUCCESS)
        captured_by(stream)->owned.emplace_back(pointer(*address),
                                                [](void *left) { left_by_graphs.push_back(uintptr_t(left)); });
    return status;
}

CUresult cuDeviceGraphMemTrim(CUdevice) {
    ENTER;
    for (CUdeviceptr address : std::exchange(left_by_graphs, {}))
        cuMemFree(address);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    ENTER;
    const Allocation *found = find(address);
    REQUIRE(captured_by(stream) && found && found->start == address);
    return enqueue(stream, [address, bytes = found->end - address] { memset(pointer(address), 0xFF, bytes); });
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER;
    REFUSE_IN_CAPTURE;
    const Allocation *found = find(address);
    REQUIRE(found && found->start == address);
    const size_t bytes = found->end - address;
    const CUresult status = finish_all();
    munmap(pointer(address), bytes + GAP);
    allocations.erase(address + bytes);
    memset(recent, 0, sizeof recent);
    used -= bytes;
    return status;
}

// Kernels may then use these bytes of the host's.
CUresult cuMemHostRegister(void *start, size_t bytes, unsigned) {
    ENTER;
    const uintptr_t address = uintptr_t(start);
    REQUIRE(bytes > 0 && !find(address) && !find(address + bytes - 1));
    allocations[address + bytes] = {address, address + bytes, current_context()};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    ENTER;
    const Allocation *found = find(uintptr_t(start));
    REQUIRE(found && found->start == uintptr_t(start));
    allocations.erase(uintptr_t(found->end));
    memset(recent, 0, sizeof recent);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER;
    const Allocation *found = find(address);
    REQUIRE(found);
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        *static_cast<CUcontext *>(value) = found->context;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *static_cast<int *>(value) = ordinal_of(found->context);
    else
        return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t bytes) {
    ENTER;
    REFUSE_IN_CAPTURE;
    REQUIRE(is_allocated(target, bytes, current_context()));
    const CUresult status = finish(nullptr);
    memcpy(pointer(target), source, bytes);
    return status;
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t bytes) {
    ENTER;
    REFUSE_IN_CAPTURE;
    REQUIRE(is_allocated(source, bytes, current_context()));
    const CUresult status = finish(nullptr);
    memcpy(target, pointer(source), bytes);
    return status;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(is_allocated(target, bytes, current_context()));
    return enqueue(stream, [=] { memcpy(pointer(target), source, bytes); });
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(is_allocated(source, bytes, current_context()));
    return enqueue(stream, [=] { memcpy(target, pointer(source), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(is_allocated(target, bytes, current_context()) && is_allocated(source, bytes, current_context()));
    return enqueue(stream, [=] { memmove(pointer(target), pointer(source), bytes); });
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned word, size_t count, CUstream stream) {
    ENTER;
    REQUIRE(target % 4 == 0 && is_allocated(target, 4 * count, current_context()));
    return enqueue(stream, [=] { std::fill_n(static_cast<unsigned *>(pointer(target)), count, word); });
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
    return cuMemcpyDtoDAsync(target, source, bytes, nullptr);
}
