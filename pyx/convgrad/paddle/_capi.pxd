# The declarations of paddle_capi.h, which describes them.
from libc.stdint cimport int32_t, int64_t


cdef extern from "paddle_capi.h" nogil:
    ctypedef struct PD_Tensor
    ctypedef struct PD_DeviceContext
    ctypedef struct PD_KernelContext

    ctypedef struct PD_List:
        size_t size
        void* data

    enum:
        PD_INT32, PD_FLOAT32, PD_FLOAT64
        PD_ALL_LAYOUT
        PD_INVALID_ARGUMENT, PD_NOT_FOUND, PD_RESOURCE_EXHAUSTED
        PD_MAX_RANK
        PD_ARG_TYPE_TENSOR, PD_ARG_TYPE_OPTIONAL_TENSOR, PD_ARG_TYPE_BOOL, PD_ARG_TYPE_INT32, PD_ARG_TYPE_FLOAT32
        PD_ARG_TYPE_STRING, PD_ARG_TYPE_INT_ARRAY, PD_ARG_TYPE_LIST_INT32
        PD_EXCEPTION_BYTES
        PADDLE_SYMBOL_COUNT

    ctypedef struct PD_ErrorSummary:
        int code
        const char* message
        size_t length, capacity

    # Any of these may throw a C++ exception, which passes through our frames. So hold no lock or memory across one.
    ctypedef struct PaddleApi:
        void (*PD_RegisterPhiKernel)(const char*, const char*, int, int, size_t, int*, size_t, int*, size_t, int*,
                                     void*, void*, void*) noexcept nogil
        PD_DeviceContext* (*PD_KernelContextGetDeviceContext)(PD_KernelContext*) noexcept nogil
        PD_Tensor* (*PD_KernelContextInputAt)(PD_KernelContext*, size_t) noexcept nogil
        PD_Tensor* (*PD_KernelContextOutputAt)(PD_KernelContext*, size_t) noexcept nogil
        bint (*PD_KernelContextBoolAttrAt)(PD_KernelContext*, size_t) noexcept nogil
        int32_t (*PD_KernelContextInt32AttrAt)(PD_KernelContext*, size_t) noexcept nogil
        float (*PD_KernelContextFloatAttrAt)(PD_KernelContext*, size_t) noexcept nogil
        char* (*PD_KernelContextStringAttrAt)(PD_KernelContext*, size_t) noexcept nogil
        PD_List (*PD_KernelContextListInt32AttrAt)(PD_KernelContext*, size_t) noexcept nogil
        PD_Tensor* (*PD_OptionalTensorGetPointer)(PD_Tensor*) noexcept nogil
        const char* (*PD_StringAttr)(void*) noexcept nogil
        PD_List (*PD_ListInt32Attr)(void*) noexcept nogil
        bint (*PD_TensorIsInitialized)(const PD_Tensor*, int*) noexcept nogil
        int (*PD_TensorGetPDDataType)(const PD_Tensor*, int*) noexcept nogil
        void* (*PD_TensorGetDataPointer)(const PD_Tensor*, int*) noexcept nogil
        int64_t (*PD_TensorGetNumDims)(const PD_Tensor*, int*) noexcept nogil
        int64_t (*PD_TensorGetDim)(const PD_Tensor*, size_t, int*) noexcept nogil
        void (*PD_TensorSetDims)(PD_Tensor*, int64_t, const int64_t*, int*) noexcept nogil
        void* (*PD_DeviceContextAllocateTensor)(const PD_DeviceContext*, PD_Tensor*, size_t, int,
                                                int*) noexcept nogil
        void* (*allocate_exception)(size_t) noexcept nogil
        void (*construct_exception)(void*, const PD_ErrorSummary*, const char*, int) noexcept nogil
        void (*throw_exception)(void*, void*, void*) noexcept nogil
        void* exception_type
        void* destroy_exception

    ctypedef struct PaddleSymbol:
        const char* name
        size_t offset

    const PaddleSymbol PADDLE_SYMBOLS[]
