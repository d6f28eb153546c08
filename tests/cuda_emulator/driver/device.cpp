// Devices and contexts. CUDA_EMULATOR_GPUS lists the devices' capabilities, as in "75,90".
#include "driver.h"

#include <cstdio>
#include <map>

struct CUctx_st {
    int ordinal;
};

namespace {
CUctx_st primary_contexts[] = {{0}, {1}, {2}};
thread_local std::vector<CUcontext> contexts;

std::vector<int> capabilities() {
    const char *listed = getenv("CUDA_EMULATOR_GPUS");
    std::vector<int> found(3);
    found.resize(sscanf(listed ? listed : "90", "%d,%d,%d", &found[0], &found[1], &found[2]));
    return found;
}
} // namespace

std::recursive_mutex emulator::lock;

CUcontext emulator::current_context() { return contexts.empty() ? nullptr : contexts.back(); }
int emulator::ordinal_of(CUcontext context) { return context->ordinal; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    static const std::map<CUresult, const char *> known = {
        {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
        {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
        {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
        {CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"},
        {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
        {CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"},
        {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"},
        {CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream"},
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
    const char *claimed = getenv("CUDA_EMULATOR_DRIVER_VERSION");
    *version = claimed ? atoi(claimed) : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = capabilities().size();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(size_t(ordinal) < capabilities().size());
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice) {
    snprintf(name, room, "CUDA emulator");
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    *major = capabilities()[device] / 10;
    *minor = capabilities()[device] % 10;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    const std::map<CUdevice_attribute, int> known = {
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 64 << 10},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, emulator::WARP},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capabilities()[device] / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capabilities()[device] % 10},
    };
    REQUIRE(known.count(attribute));
    *value = known.at(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &primary_contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
#else
CUresult cuCtxCreate(CUcontext *context, unsigned, CUdevice device) {
#endif
    *context = new CUctx_st{device};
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

CUresult cuCtxSetCurrent(CUcontext context) {
    cuCtxPopCurrent(nullptr);
    return cuCtxPushCurrent(context);
}

CUresult cuCtxDetach(CUcontext) { return cuCtxPopCurrent(nullptr); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = emulator::current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER;
    *device = emulator::current_context()->ordinal;
    return CUDA_SUCCESS;
}
