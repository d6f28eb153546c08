// Loads what the stand-in for nvcc made, and checks launches as an H100's driver would.
#include "driver.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

using namespace emulator;

struct CUmod_st {
    CUcontext context;
    const Module *module;
};

struct CUfunc_st {
    CUcontext context;
    const Module *module;
    const Kernel *kernel;
    size_t most_dynamic_shared = 48 << 10;
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    const struct Header {
        char magic[8];
        ssize_t bytes;
    } *header = static_cast<const Header *>(image);
    if (memcmp(header->magic, "EMULATED", sizeof header->magic) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    // The descriptor stays open, since dlopen would take a second library under the same name for the first.
    const int file = memfd_create("module", MFD_CLOEXEC);
    REQUIRE(write(file, header + 1, header->bytes) == header->bytes);
    void *library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) {
        fault_message = dlerror();
        return CUDA_ERROR_SHARED_OBJECT_INIT_FAILED;
    }
    *module = new CUmod_st{current_context(), static_cast<const Module *>(dlsym(library, "emulated_module"))};
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    for (unsigned index = 0; index < count; index++)
        if (options[index] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[index] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[index] = nullptr; // the logs are empty
    return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    ENTER;
    const Module *module = handle->module;
    for (const Kernel *kernel = module->kernels; kernel->name; kernel++)
        if (strcmp(kernel->name, name) == 0) {
            *function = new CUfunc_st{handle->context, module, kernel};
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && size_t(value) <= MOST_DYNAMIC_SHARED);
    function->most_dynamic_shared = value;
    return CUDA_SUCCESS;
}

// Arguments come as one buffer, which is how PyCUDA passes them.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **,
                        void **extra) {
    ENTER;
    const uint64_t threads = uint64_t(block_x) * block_y * block_z;
    REQUIRE(grid_x > 0 && grid_y > 0 && grid_z > 0 && grid_x < 1u << 31 && grid_y < 1u << 16 && grid_z < 1u << 16);
    REQUIRE(threads > 0 && threads <= 1024 && block_z <= 64 && shared_bytes <= function->most_dynamic_shared);
    REQUIRE(extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    const size_t bytes = *static_cast<size_t *>(extra[3]);
    REQUIRE(bytes == function->kernel->argument_bytes && bytes <= 32764);
    if (function->context != current_context())
        return CUDA_ERROR_INVALID_HANDLE;
    Launch launch = {function->context,
                     function->module,
                     function->kernel,
                     {grid_x, grid_y, grid_z},
                     {block_x, block_y, block_z},
                     shared_bytes,
                     std::vector<uint64_t>(bytes / 8 + 1)};
    memcpy(launch.arguments.data(), extra[1], bytes);
    return enqueue(stream, [launch] { run_launch(launch); });
}
