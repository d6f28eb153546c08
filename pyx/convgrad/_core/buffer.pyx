"""Describes a Py_buffer as a tensor. It only reads the struct, so it needs no GIL."""

from libc.stdint cimport uint16_t
from libc.string cimport strchr

from convgrad._core.status cimport Verdict, close_verdict, open_verdict, refuse
from convgrad.capi cimport (
    CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_FLOAT, CONVGRAD_INT, CONVGRAD_MAX_RANK,
    CONVGRAD_OPAQUE, CONVGRAD_TYPE_ERROR, CONVGRAD_UINT, CONVGRAD_VALUE_ERROR, convgrad_tensor,
)


cdef inline bint is_one_of(char letter, const char* letters) noexcept nogil:
    return letter != 0 and strchr(letters, letter) != NULL


cdef int code_of(const char* letters) noexcept nogil:
    if letters[0] == c'Z' and is_one_of(letters[1], "fd") and letters[2] == 0:
        return CONVGRAD_COMPLEX
    if letters[0] == 0 or letters[1] != 0:
        return CONVGRAD_OPAQUE
    if is_one_of(letters[0], "efd"):
        return CONVGRAD_FLOAT
    if is_one_of(letters[0], "bhilqn"):
        return CONVGRAD_INT
    if is_one_of(letters[0], "BHILQN"):
        return CONVGRAD_UINT
    return CONVGRAD_BOOL if letters[0] == c'?' else CONVGRAD_OPAQUE


cdef int read_format(Verdict* verdict, const Py_buffer* view) noexcept nogil:
    cdef uint16_t one = 1
    cdef const char* swapped = "<"
    cdef const char* format = view.format
    if (<char*>&one)[0]:
        swapped = ">!"
    if format == NULL:
        format = "B"
    cdef int code = code_of(format + is_one_of(format[0], "@=^<>!"))
    if view.format == NULL and view.itemsize != 1:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "the buffer has no format; expected one asked for with PyBUF_FORMAT")
    elif code == CONVGRAD_OPAQUE or view.itemsize not in (1, 2, 4, 8, 16):
        refuse(verdict, CONVGRAD_TYPE_ERROR, "the buffer has format '%.32s'; expected one number or bool", format)
    elif view.itemsize > 1 and is_one_of(format[0], swapped):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "the buffer is byte-swapped ('%s'); expected native byte order", format)
    return code


cdef void read_axes(Verdict* verdict, const Py_buffer* view, convgrad_buffer* result) noexcept nogil:
    cdef int axis
    if view.shape == NULL:
        # Without PyBUF_ND, NumPy reports no axes for any array, and Cython all of them but not their lengths.
        if view.ndim > 1 or (view.ndim == 0 and view.len != view.itemsize):
            refuse(verdict, CONVGRAD_VALUE_ERROR, "the buffer has no shape; expected one asked for with PyBUF_ND")
        result.shape[0] = view.len // view.itemsize
        return
    for axis in range(view.ndim):
        result.shape[axis] = view.shape[axis]
        if view.suboffsets != NULL and view.suboffsets[axis] >= 0:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "the buffer has suboffsets; expected plain strides")
        if view.strides == NULL:
            continue
        result.tensor.strides = result.strides
        result.strides[axis] = view.strides[axis] // view.itemsize
        if view.shape[axis] > 1 and view.strides[axis] % view.itemsize:
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "the buffer has a stride of %zd bytes on axis %d; expected a multiple of its item size, %zd",
                   view.strides[axis], axis, view.itemsize)


cdef convgrad_status describe_buffer(
    convgrad_context* context, const Py_buffer* view, int writable, convgrad_buffer* result
) noexcept nogil:
    cdef Verdict verdict
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    if view == NULL or result == NULL:
        refuse(&verdict, CONVGRAD_VALUE_ERROR, "view or result is NULL; expected a struct for each")
        return close_verdict(&verdict, verdict.status)
    cdef int code = read_format(&verdict, view)
    if writable and view.readonly:
        refuse(&verdict, CONVGRAD_VALUE_ERROR, "the buffer is read-only; expected a writable one")
    if not 0 <= view.ndim <= CONVGRAD_MAX_RANK:
        refuse(&verdict, CONVGRAD_VALUE_ERROR, "the buffer has %d axes; expected 0 to %d", view.ndim, CONVGRAD_MAX_RANK)
    if verdict.status:
        return close_verdict(&verdict, verdict.status)
    cdef convgrad_tensor* tensor = &result.tensor
    tensor.data, tensor.byte_offset = view.buf, 0
    tensor.device.device_type, tensor.device.device_id = CONVGRAD_DEVICE_CPU, 0
    tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes = code, 8 * view.itemsize, 1
    tensor.ndim, tensor.shape, tensor.strides = view.ndim, &result.shape[0], NULL
    read_axes(&verdict, view, result)
    return close_verdict(&verdict, verdict.status)
