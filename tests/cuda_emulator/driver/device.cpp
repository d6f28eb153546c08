// The one device, and contexts.
#include "driver.h"

#include <cstdio>
#include <map>

namespace {
char primary_context;
thread_local std::vector<CUcontext> contexts;
} // namespace

std::recursive_mutex emulator::lock;

CUcontext emulator::current_context() { return contexts.empty() ? nullptr : contexts.back(); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    static const std::map<CUresult, const char *> known = {
        {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
        {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
        {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
        {CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"},
        {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
        {CUDA_ERROR_NOT_FOUND, "named symbol not found"},
        {CUDA_ERROR_NOT_SUPPORTED, "not supported by the emulator"},
    };
    *text = known.count(error) ? known.at(error) : emulator::fault_message.c_str();
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && *visible != '0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(ordinal == 0);
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice) {
    snprintf(name, room, "CUDA emulator");
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice) {
    *major = 9;
    *minor = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    static const std::map<CUdevice_attribute, int> known = {
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 64 << 10},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, emulator::WARP},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
    };
    REQUIRE(known.count(attribute));
    *value = known.at(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    *context = reinterpret_cast<CUcontext>(&primary_context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice) {
#else
CUresult cuCtxCreate(CUcontext *context, unsigned, CUdevice) {
#endif
    *context = reinterpret_cast<CUcontext>(new char);
    return cuCtxPushCurrent(*context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
    contexts.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER;
    if (context)
        *context = contexts.back();
    contexts.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxDetach(CUcontext) { return cuCtxPopCurrent(nullptr); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = emulator::current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER;
    *device = 0;
    return CUDA_SUCCESS;
}
