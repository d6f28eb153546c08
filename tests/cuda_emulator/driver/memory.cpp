// Device memory: host mappings with unused address space between them.
#include "driver.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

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

const Allocation *find(uintptr_t address) {
    const auto next = allocations.upper_bound(address);
    return next != allocations.end() && next->second.start <= address ? &next->second : nullptr;
}

void *pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }
} // namespace

bool emulator::is_allocated(uintptr_t address, size_t bytes) {
    static unsigned turn;
    for (const Allocation &known : recent)
        if (known.start <= address && address < known.end)
            return bytes <= known.end - address;
    const Allocation *found = find(address);
    if (found)
        recent[turn++ % 4] = *found;
    return found && bytes <= found->end - address;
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

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER;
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

CUresult cuMemFree(CUdeviceptr address) {
    ENTER;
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

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER;
    const Allocation *found = find(address);
    REQUIRE(found);
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        *static_cast<CUcontext *>(value) = found->context;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *static_cast<int *>(value) = 0;
    else
        return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t bytes) {
    ENTER;
    REQUIRE(is_allocated(target, bytes));
    const CUresult status = finish(nullptr);
    memcpy(pointer(target), source, bytes);
    return status;
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t bytes) {
    ENTER;
    REQUIRE(is_allocated(source, bytes));
    const CUresult status = finish(nullptr);
    memcpy(target, pointer(source), bytes);
    return status;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(is_allocated(target, bytes) && is_allocated(source, bytes));
    enqueue(stream, [=] { memmove(pointer(target), pointer(source), bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
    return cuMemcpyDtoDAsync(target, source, bytes, nullptr);
}
