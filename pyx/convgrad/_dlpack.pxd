# DLPack's structs, under the names of dlpack.h. Its DLTensor is convgrad_tensor, which has the same layout.
from libc.stdint cimport uint32_t, uint64_t

from convgrad.capi cimport convgrad_tensor


cdef enum:
    DLPACK_MAJOR_VERSION = 1  # another one may lay these structs out differently

# The bits of `flags`.
cdef enum:
    DLPACK_READ_ONLY = 1
    DLPACK_IS_COPIED = 2  # writes would not reach the producer

cdef struct DLPackVersion:
    uint32_t major
    uint32_t minor

# In a capsule named "dltensor".
cdef struct DLManagedTensor:
    convgrad_tensor dl_tensor
    void* manager_ctx
    void (*deleter)(DLManagedTensor* managed) noexcept

# In a capsule named "dltensor_versioned".
cdef struct DLManagedTensorVersioned:
    DLPackVersion version
    void* manager_ctx
    void (*deleter)(DLManagedTensorVersioned* versioned) noexcept
    uint64_t flags
    convgrad_tensor dl_tensor

# The start of the table in a tensor class's `__dlpack_c_exchange_api__`. Functions that we never call are void*.
cdef struct DLPackExchangeAPI:
    DLPackVersion version
    void* prev_api
    void* managed_tensor_allocator
    void* managed_tensor_from_py_object_no_sync
    void* managed_tensor_to_py_object_no_sync
    # Describes a tensor with no capsule. The result points at the tensor's own shape and strides. It may be NULL.
    int (*dltensor_from_py_object_no_sync)(void* tensor, convgrad_tensor* result) except -1
