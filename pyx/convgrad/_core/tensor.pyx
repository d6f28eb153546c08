"""Reads one convgrad_tensor, and checks its type and shape."""

from libc.stdint cimport INT64_MAX

from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA_HOST, CONVGRAD_FLOAT,
    CONVGRAD_TYPE_ERROR, CONVGRAD_VALUE_ERROR,
)
from convgrad._core.problem cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MAX_RANK, OPAQUE
from convgrad._core.status cimport dtype_text, refuse, shape_text


cdef extern from * nogil:
    bint product_overflows "__builtin_mul_overflow" (int64_t a, int64_t b, int64_t* product)

# Beyond any address space, and low enough that sums of a few spans cannot wrap.
cdef int64_t SPAN_LIMIT = <int64_t>1 << 60


cdef Kind kind_of(convgrad_dtype dtype) noexcept nogil:
    if dtype.lanes == 1 and dtype.code == CONVGRAD_FLOAT:
        if dtype.bits == 32:
            return FLOAT32
        if dtype.bits == 64:
            return FLOAT64
        if dtype.bits == 16:
            return FLOAT16
    if dtype.lanes == 1 and dtype.code == CONVGRAD_BFLOAT and dtype.bits == 16:
        return BFLOAT16
    return OPAQUE


cdef int64_t count_elements(
    Verdict* verdict, const char* name, int rank, const int64_t* shape, int64_t itemsize
) noexcept nogil:
    """Refuses a shape whose non-zero lengths make 2^63 bytes, so that no partial product can wrap."""
    cdef int64_t size = itemsize, elements = 1
    cdef int axis
    for axis in range(rank):
        if shape[axis] < 0:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has shape %s; expected no negative length",
                   name, shape_text(rank, shape).chars)
            return 0
        if product_overflows(size, max(shape[axis], 1), &size):
            refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has shape %s, which is too large; expected under 2^63 bytes",
                   name, shape_text(rank, shape).chars)
            return 0
        elements *= shape[axis]
    return elements


cdef void read_shape(Verdict* verdict, const convgrad_tensor* tensor, Operand* operand) noexcept nogil:
    cdef View* view = &operand.view
    cdef int axis
    if not 0 <= tensor.ndim <= MAX_RANK:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has %d axes; expected 0 to %d", operand.name, tensor.ndim, MAX_RANK)
        return
    if tensor.ndim > 0 and tensor.shape == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has a NULL shape; expected %d lengths", operand.name, tensor.ndim)
        return
    operand.dtype = tensor.dtype
    view.kind = kind_of(tensor.dtype)
    view.itemsize = max(<int64_t>tensor.dtype.bits * tensor.dtype.lanes // 8, 1)
    view.rank = tensor.ndim
    for axis in range(view.rank):
        view.shape[axis] = tensor.shape[axis]
    operand.elements = count_elements(verdict, operand.name, view.rank, view.shape, view.itemsize)


cdef void read_steps(Verdict* verdict, const convgrad_tensor* tensor, Operand* operand) noexcept nogil:
    cdef View* view = &operand.view
    cdef int64_t dense_stride = 1, span = 0, stride, reach
    cdef int axis
    if tensor.dtype.bits < 8 or tensor.dtype.bits * tensor.dtype.lanes not in (8, 16, 32, 64, 128, 256):
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s has type %s; expected elements of 1, 2, 4, 8, 16 or 32 bytes",
               operand.name, dtype_text(tensor.dtype).chars)
        return
    for axis in range(view.rank - 1, -1, -1):
        view.step[axis] = 0
        if operand.elements == 0 or view.shape[axis] == 1:
            continue
        stride = dense_stride if tensor.strides == NULL else tensor.strides[axis]
        dense_stride *= view.shape[axis]
        if (product_overflows(stride, view.itemsize, &view.step[axis])
                or product_overflows(view.step[axis], view.shape[axis] - 1, &reach)
                or not span - SPAN_LIMIT < reach < SPAN_LIMIT - span):
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "%s has a stride of %lld elements on axis %d; expected it to stay within addressable memory",
                   operand.name, stride, axis)
            return
        span += max(reach, -reach)
    view.present = True


cdef const char* memory_name(int32_t device) noexcept nogil:
    if device == CONVGRAD_DEVICE_CPU:
        return "host"
    return "device"


cdef void read_data(Verdict* verdict, const convgrad_tensor* tensor, int32_t device, bint takes_any_address,
                    Operand* operand) noexcept nogil:
    cdef View* view = &operand.view
    cdef uintptr_t address = <uintptr_t>tensor.data + tensor.byte_offset
    cdef int alignment = tensor.dtype.bits // (16 if tensor.dtype.code == CONVGRAD_COMPLEX else 8)
    cdef int32_t found = tensor.device.device_type
    cdef int axis
    if found in (CONVGRAD_DEVICE_CUDA_HOST, 11):  # pinned host memory: the latter is ROCm's
        found = CONVGRAD_DEVICE_CPU
    if found != device:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s is in %s memory (DLPack device type %d); expected it in %s memory",
               operand.name, memory_name(found), tensor.device.device_type, memory_name(device))
    view.data = <char*>address
    if operand.elements == 0:
        return
    if tensor.data == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has NULL data; expected %lld elements",
               operand.name, operand.elements)
    if alignment > 1 and address & (alignment - 1) and not (takes_any_address and device == CONVGRAD_DEVICE_CPU):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is misaligned; expected an address that is a multiple of %d",
               operand.name, alignment)
    operand.low = address
    operand.high = address + view.itemsize
    for axis in range(view.rank):
        operand.low += min(view.step[axis], 0) * (view.shape[axis] - 1)
        operand.high += max(view.step[axis], 0) * (view.shape[axis] - 1)
    if not operand.low <= address < operand.high <= <uintptr_t>INT64_MAX:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has an offset or strides that leave the address space; expected them to stay within it",
               operand.name)


cdef void expect_float(Verdict* verdict, const Operand* operand) noexcept nogil:
    if operand.view.present and operand.view.kind == OPAQUE:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s has type %s; expected float32, float64, float16 or bfloat16",
               operand.name, dtype_text(operand.dtype).chars)


cdef void expect_type_of(Verdict* verdict, const Operand* operand, const Operand* model) noexcept nogil:
    cdef convgrad_dtype found = operand.dtype, wanted = model.dtype
    if operand.view.present and (found.code != wanted.code or found.bits != wanted.bits or found.lanes != wanted.lanes):
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s has type %s; expected %s",
               operand.name, dtype_text(found).chars, dtype_text(wanted).chars)


cdef void expect_sum_type_of(Verdict* verdict, const Operand* operand, const Operand* model) noexcept nogil:
    """A parameter's gradient has the data's type, or float32 for 16-bit data."""
    if model.view.kind != FLOAT16 and model.view.kind != BFLOAT16:
        expect_type_of(verdict, operand, model)
    elif operand.view.present and operand.view.kind != FLOAT32 and operand.view.kind != model.view.kind:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s has type %s; expected %s or float32",
               operand.name, dtype_text(operand.dtype).chars, dtype_text(model.dtype).chars)


cdef void expect_kind(Verdict* verdict, const Operand* operand, Kind kind) noexcept nogil:
    """`kind` is FLOAT32 or FLOAT64."""
    if operand.view.present and operand.view.kind != kind:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "%s has type %s; expected float%d",
               operand.name, dtype_text(operand.dtype).chars, <int>(64 if kind == FLOAT64 else 32))


cdef bint has_shape(const View* view, int rank, const int64_t* shape) noexcept nogil:
    cdef int axis
    if view.rank != rank:
        return False
    for axis in range(rank):
        if view.shape[axis] != shape[axis]:
            return False
    return True


cdef void expect_shape(
    Verdict* verdict, const Operand* operand, int rank, const int64_t* shape, const char* reason
) noexcept nogil:
    if operand.view.present and not has_shape(&operand.view, rank, shape):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has shape %s; expected %s, %s", operand.name,
               shape_text(operand.view.rank, operand.view.shape).chars, shape_text(rank, shape).chars, reason)
