"""Describes host and device arrays as convgrad_tensors, without NumPy's headers."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport intptr_t, uintptr_t

from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA, CONVGRAD_FLOAT,
    CONVGRAD_INT, CONVGRAD_OPAQUE, CONVGRAD_UINT, convgrad_device, convgrad_dtype,
)

from numpy import ndarray


# The start of NumPy's PyArrayInterface, which `__array_struct__` holds.
cdef struct ArrayStruct:
    int two
    int nd
    char typekind
    int itemsize
    int flags
    intptr_t* shape
    intptr_t* strides
    void* data


cdef convgrad_dtype dtype_of(object dtype, char kind, int itemsize) except *:
    cdef int code = CONVGRAD_OPAQUE
    if itemsize == 2 and dtype.type.__name__ == "bfloat16":
        code = CONVGRAD_BFLOAT
    elif kind == b"f":
        code = CONVGRAD_FLOAT
    elif kind == b"i":
        code = CONVGRAD_INT
    elif kind == b"u":
        code = CONVGRAD_UINT
    elif kind == b"c":
        code = CONVGRAD_COMPLEX
    elif kind == b"b":
        code = CONVGRAD_BOOL
    if itemsize > 16:  # too many bits for one lane
        return convgrad_dtype(code, 128, itemsize // 16)
    return convgrad_dtype(code, 8 * itemsize, 1)


cdef convgrad_tensor* open_slot(Described* slot, Py_ssize_t rank) except NULL:
    if rank > CONVGRAD_MAX_RANK:
        raise ValueError(f"a shape has {rank} axes; expected at most {CONVGRAD_MAX_RANK}")
    slot.tensor.data = NULL
    slot.tensor.device = convgrad_device(CONVGRAD_DEVICE_CPU, 0)
    slot.tensor.ndim = rank
    slot.tensor.dtype = convgrad_dtype(CONVGRAD_OPAQUE, 8, 1)
    slot.tensor.shape = slot.shape
    slot.tensor.strides = NULL
    slot.tensor.byte_offset = 0
    return &slot.tensor


cdef convgrad_tensor* describe_shape(tuple shape, Described* slot) except NULL:
    cdef convgrad_tensor* tensor = open_slot(slot, len(shape))
    cdef int axis
    for axis in range(tensor.ndim):
        slot.shape[axis] = shape[axis]
    return tensor


cdef const convgrad_tensor* describe(object value, Described* slot) except? NULL:
    cdef const ArrayStruct* array
    cdef convgrad_tensor* tensor
    cdef int axis
    if value is None:
        return NULL
    if type(value) is tuple:
        return describe_shape(value, slot)
    if type(value) is not ndarray:
        view = value.flags.view
        tensor = <convgrad_tensor*>describe_outline((view.shape, view.steps, view.dtype), slot)
        tensor.data = <void*><uintptr_t>value.gpudata
        tensor.device = convgrad_device(CONVGRAD_DEVICE_CUDA, value._device.ordinal)
        return tensor
    capsule = value.__array_struct__
    array = <const ArrayStruct*>PyCapsule_GetPointer(capsule, NULL)
    tensor = open_slot(slot, array.nd)
    tensor.data = array.data
    tensor.dtype = dtype_of(value.dtype, array.typekind, array.itemsize)
    tensor.strides = slot.strides
    for axis in range(array.nd):
        slot.shape[axis] = array.shape[axis]
        slot.strides[axis] = array.strides[axis] // array.itemsize
    return tensor


cdef const convgrad_tensor* describe_outline(tuple outline, Described* slot) except NULL:
    shape, strides, dtype = outline
    cdef convgrad_tensor* tensor = describe_shape(shape, slot)
    cdef int axis
    tensor.dtype = dtype_of(dtype, ord(dtype.kind), dtype.itemsize)
    tensor.strides = slot.strides
    for axis in range(tensor.ndim):
        slot.strides[axis] = strides[axis]
    return tensor


def address_of(array):
    """The address of an ndarray's first element."""
    cdef Described slot
    return <uintptr_t>describe(array, &slot).data
