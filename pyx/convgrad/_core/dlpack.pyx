"""Takes and makes DLPack capsules. NumPy's own functions refuse bfloat16, and device memory."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t

from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA,
    CONVGRAD_DEVICE_CUDA_HOST, CONVGRAD_FLOAT, CONVGRAD_INT, CONVGRAD_MAX_RANK, CONVGRAD_OPAQUE, CONVGRAD_UINT,
    convgrad_tensor,
)
from convgrad._dlpack cimport (
    DLPACK_IS_COPIED, DLPACK_MAJOR_VERSION, DLPACK_READ_ONLY, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion,
)
from convgrad._core.describe cimport Described, describe

import numpy as np


# What an exported capsule points into. Only one of its two headers is used.
cdef struct Export:
    DLManagedTensor managed
    DLManagedTensorVersioned versioned
    Described described
    void* array

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

CUDA = CONVGRAD_DEVICE_CUDA
HOST_DEVICES = (CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA_HOST, 11)  # the last is ROCm's pinned memory
CUDA_DEVICES = (CONVGRAD_DEVICE_CUDA, 13)  # the latter is managed memory

cdef dict DTYPES = {
    (CONVGRAD_BOOL, 8): np.dtype(np.bool_),
    **{(CONVGRAD_INT, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(CONVGRAD_UINT, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(CONVGRAD_FLOAT, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{(CONVGRAD_COMPLEX, bits): np.dtype(f"complex{bits}") for bits in (64, 128)},
}


cdef class ImportedTensor:
    """The base of an imported array: gives the memory back when the last view of it goes."""

    cdef DLManagedTensor* managed
    cdef DLManagedTensorVersioned* versioned
    cdef readonly dict __array_interface__

    def __dealloc__(self):
        if self.managed != NULL and self.managed.deleter != NULL:
            self.managed.deleter(self.managed)
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)


cdef object bfloat16():
    import ml_dtypes  # only now, as it can take a second
    return np.dtype(ml_dtypes.bfloat16)


cdef tuple read_tensor(const convgrad_tensor* tensor, bint read_only, ImportedTensor owner, tuple devices):
    if tensor.device.device_type not in devices:
        raise BufferError(f"it is on DLPack device type {tensor.device.device_type}")
    if not 0 <= tensor.ndim <= CONVGRAD_MAX_RANK:
        raise BufferError(f"it has {tensor.ndim} axes")
    code_and_bits = tensor.dtype.code, tensor.dtype.bits
    dtype = bfloat16() if code_and_bits == (CONVGRAD_BFLOAT, 16) else DTYPES.get(code_and_bits)
    if dtype is None or tensor.dtype.lanes != 1:
        raise BufferError(f"its DLPack type (code {tensor.dtype.code}, {tensor.dtype.bits} bits) is not supported")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    strides = None
    if tensor.strides != NULL:
        strides = tuple([tensor.strides[axis] * dtype.itemsize if shape[axis] > 1 else 0 for axis in range(len(shape))])
    return owner, dtype, {
        "version": 3,
        "data": (<uintptr_t>tensor.data + tensor.byte_offset, read_only),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
    }


def request_capsule(producer, **options):
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # it predates versioned capsules
        return producer.__dlpack__(**options)


def open_capsule(capsule, tuple devices):
    """Takes over a capsule, versioned or not: (owner, dtype, array interface). Raises BufferError if it cannot."""
    cdef ImportedTensor owner = ImportedTensor()
    cdef DLManagedTensorVersioned* versioned
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.version.major != DLPACK_MAJOR_VERSION:
            raise BufferError(f"it uses version {versioned.version.major} of DLPack")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        owner.versioned = versioned
        read_only = versioned.flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED) != 0
        return read_tensor(&versioned.dl_tensor, read_only, owner, devices)
    if PyCapsule_IsValid(capsule, "dltensor"):
        owner.managed = <DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        return read_tensor(&owner.managed.dl_tensor, False, owner, devices)
    raise BufferError("its __dlpack__ returned no unused DLPack capsule")


def import_capsule(capsule):
    """An ndarray over a capsule of host memory."""
    cdef ImportedTensor owner
    owner, dtype, interface = open_capsule(capsule, HOST_DEVICES)
    if 0 in interface["shape"]:
        return np.empty(interface["shape"], dtype)
    owner.__array_interface__ = interface
    return np.asarray(owner).view(dtype)


cdef void release(Export* export) noexcept nogil:
    # A consumer may do this on any thread, even after Python has ended.
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>export.array)
            PyMem_Free(export)


cdef void release_managed(DLManagedTensor* managed) noexcept nogil:
    release(<Export*>managed.manager_ctx)


cdef void release_versioned(DLManagedTensorVersioned* versioned) noexcept nogil:
    release(<Export*>versioned.manager_ctx)


cdef void release_if_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        release_versioned(<DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        release_managed(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))


def export_capsule(array, bint versioned, bint read_only):
    """A capsule that keeps a DeviceArray alive."""
    cdef Described described
    cdef const convgrad_tensor* tensor = describe(array, &described)
    if tensor.dtype.code == CONVGRAD_OPAQUE or array.dtype.char in "gG":
        raise BufferError(f"DLPack has no type for {array.dtype}")
    cdef Export* export = <Export*>PyMem_Malloc(sizeof(Export))
    if export == NULL:
        raise MemoryError()
    Py_INCREF(array)
    export.array, export.described = <void*>array, described
    export.described.tensor.shape, export.described.tensor.strides = export.described.shape, export.described.strides
    export.managed = DLManagedTensor(export.described.tensor, export, release_managed)
    export.versioned = DLManagedTensorVersioned(
        DLPackVersion(DLPACK_MAJOR_VERSION, 0), export, release_versioned, DLPACK_READ_ONLY * read_only,
        export.described.tensor)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", release_if_unused)
    return PyCapsule_New(&export.managed, "dltensor", release_if_unused)
