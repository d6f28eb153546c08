"""Imports a DLPack capsule as a NumPy array. NumPy's own importer refuses bfloat16."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA_HOST, CONVGRAD_FLOAT,
    CONVGRAD_INT, CONVGRAD_MAX_RANK, CONVGRAD_UINT, convgrad_tensor,
)

import numpy as np


cdef struct Managed:
    convgrad_tensor tensor
    void* manager
    void (*deleter)(Managed* managed) noexcept

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* manager
    void (*deleter)(Versioned* versioned) noexcept
    uint64_t flags
    convgrad_tensor tensor

cdef enum:
    READ_ONLY = 1
    COPIED = 2  # writes would not reach the producer

cdef dict DTYPES = {
    (CONVGRAD_BOOL, 8): np.dtype(np.bool_),
    **{(CONVGRAD_INT, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(CONVGRAD_UINT, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(CONVGRAD_FLOAT, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{(CONVGRAD_COMPLEX, bits): np.dtype(f"complex{bits}") for bits in (64, 128)},
}


cdef class Loan:
    """The base of an imported array: gives the memory back when the last view of it goes."""

    cdef Managed* managed
    cdef Versioned* versioned
    cdef readonly dict __array_interface__

    def __dealloc__(self):
        if self.managed != NULL and self.managed.deleter != NULL:
            self.managed.deleter(self.managed)
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)


cdef object bfloat16():
    import ml_dtypes  # only now, as it can take a second
    return np.dtype(ml_dtypes.bfloat16)


cdef object view_of(const convgrad_tensor* tensor, bint read_only, Loan loan):
    if tensor.device.device_type not in (CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA_HOST):
        raise BufferError(f"it is on DLPack device type {tensor.device.device_type}")
    if not 0 <= tensor.ndim <= CONVGRAD_MAX_RANK:
        raise BufferError(f"it has {tensor.ndim} axes")
    code_and_bits = tensor.dtype.code, tensor.dtype.bits
    dtype = bfloat16() if code_and_bits == (CONVGRAD_BFLOAT, 16) else DTYPES.get(code_and_bits)
    if dtype is None or tensor.dtype.lanes != 1:
        raise BufferError(f"its DLPack type (code {tensor.dtype.code}, {tensor.dtype.bits} bits) is not supported")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = None
    if tensor.strides != NULL:
        strides = tuple([tensor.strides[axis] * dtype.itemsize if shape[axis] > 1 else 0 for axis in range(len(shape))])
    loan.__array_interface__ = {
        "version": 3,
        "data": (<uintptr_t>tensor.data + tensor.byte_offset, read_only),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(loan).view(dtype)


def import_capsule(capsule):
    """Takes over a capsule of host memory, versioned or not. Raises BufferError if it cannot be used."""
    cdef Loan loan = Loan()
    cdef Versioned* versioned
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise BufferError(f"it uses version {versioned.major} of DLPack")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        loan.versioned = versioned
        return view_of(&versioned.tensor, versioned.flags & (READ_ONLY | COPIED) != 0, loan)
    if PyCapsule_IsValid(capsule, "dltensor"):
        loan.managed = <Managed*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        return view_of(&loan.managed.tensor, False, loan)
    raise BufferError("its __dlpack__ returned no unused DLPack capsule")
