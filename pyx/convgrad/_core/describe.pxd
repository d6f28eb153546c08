from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_MAX_RANK, convgrad_tensor


# A tensor with room for its shape and strides. It borrows the array's memory.
cdef struct Described:
    convgrad_tensor tensor
    int64_t shape[CONVGRAD_MAX_RANK]
    int64_t strides[CONVGRAD_MAX_RANK]

# Takes an ndarray or a DeviceArray in native byte order, a shape tuple, or None, which gives NULL.
cdef const convgrad_tensor* describe(object value, Described* slot) except? NULL

# An array that does not exist: (shape, strides in elements, dtype).
cdef const convgrad_tensor* describe_outline(tuple outline, Described* slot) except NULL
