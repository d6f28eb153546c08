"""One call of a kernel: its arguments by name, and Paddle's tensors described for the C table without a copy.

Paddle makes a kernel's inputs contiguous, and gives its outputs their shapes but no memory. A function here that cannot
do its part declines the call, and once that has happened none allocates. So an operation reads and allocates all that
it needs, tests `call.status` once, and only then calls the C table: Paddle's functions may throw, and no exception may
pass once that has started threads.
"""

from libc.stdio cimport snprintf
from libc.string cimport strcmp

from convgrad._paddle_conventions cimport UNKNOWN, layout_of
from convgrad._pages cimport prefer_huge_pages
from convgrad.capi cimport CONVGRAD_FLOAT, CONVGRAD_INT, CONVGRAD_MESSAGE_BYTES, CONVGRAD_VALUE_ERROR, convgrad_dense
from convgrad.paddle._capi cimport PD_FLOAT32, PD_FLOAT64, PD_INT32


cdef void decline(Call* call, const char* reason) noexcept nogil:
    # The first reason stands.
    if not call.status:
        call.status = CONVGRAD_VALUE_ERROR
        snprintf(call.context.message, CONVGRAD_MESSAGE_BYTES, "%s", reason)


cdef void ignore(Call* call) noexcept nogil:
    call.status, call.is_ignored = CONVGRAD_VALUE_ERROR, True


cdef int read_layout(Call* call) noexcept nogil:
    cdef int layout = layout_of(argument(call, DATA_FORMAT).text)
    if layout == UNKNOWN:
        decline(call, "the data format is not one of Paddle's")
    return layout


cdef int read_plain_layout(Call* call) noexcept nogil:
    # Other kernels than the convolutions' each read the remaining spellings in a way of their own. Paddle's layers pass
    # them only these two, at any rank.
    cdef const char* data_format = argument(call, DATA_FORMAT).text
    if strcmp(data_format, "NCHW") != 0 and strcmp(data_format, "NHWC") != 0:
        decline(call, 'the data format is neither "NCHW" nor "NHWC"')
    return read_layout(call)


cdef int read_shape(const Call* call, Name name, int64_t* shape) noexcept nogil:
    # Returns the rank. `shape` has room for PD_MAX_RANK lengths.
    cdef const PD_Tensor* tensor = call.arguments[<int>name].tensor
    cdef int rank = <int>call.paddle.PD_TensorGetNumDims(tensor, NULL)
    cdef int axis
    for axis in range(rank):
        shape[axis] = call.paddle.PD_TensorGetDim(tensor, axis, NULL)
    return rank


cdef convgrad_tensor* describe(Call* call, Name name, int dtype) noexcept nogil:
    # All but the address of its data.
    cdef Argument* given = argument(call, name)
    cdef int rank = read_shape(call, name, given.shape)
    given.described = convgrad_dense(NULL, CONVGRAD_INT if dtype == PD_INT32 else CONVGRAD_FLOAT,
                                     64 if dtype == PD_FLOAT64 else 32, rank, given.shape)
    return &given.described


cdef convgrad_tensor* read_any(Call* call, Name name) noexcept nogil:
    # An input of any type that these kernels have, which may be empty. NULL if it is left out.
    cdef const PD_Tensor* tensor = argument(call, name).tensor
    if not tensor:
        return NULL
    cdef int dtype = call.paddle.PD_TensorGetPDDataType(tensor, NULL)
    cdef convgrad_tensor* described = describe(call, name, dtype)
    if dtype not in (PD_FLOAT32, PD_FLOAT64, PD_INT32):
        decline(call, "an operand is neither float32 nor float64")
    elif call.paddle.PD_TensorIsInitialized(tensor, NULL):
        described.data = call.paddle.PD_TensorGetDataPointer(tensor, NULL)
    elif count_elements(described) != 0:
        decline(call, "an operand has no memory")
    return described


cdef convgrad_tensor* read(Call* call, Name name) noexcept nogil:
    # An input of a kernel that Paddle has too. That refuses a second type, and its answer to an empty tensor depends on
    # its version.
    cdef convgrad_tensor* described = read_any(call, name)
    if described and call.paddle.PD_TensorGetPDDataType(argument(call, name).tensor, NULL) != call.dtype:
        decline(call, "the operands have different types")
    if described and count_elements(described) == 0:
        decline(call, "an operand is empty")
    return described


cdef void resize(Call* call, Name name, int rank, const int64_t* shape) noexcept nogil:
    # Sets the shape of an output, before it is allocated.
    if is_given(call, name) and not call.status:
        call.paddle.PD_TensorSetDims(argument(call, name).tensor, rank, shape, NULL)


cdef convgrad_tensor* allocate_as(Call* call, Name name, int dtype) noexcept nogil:
    # An output. NULL if it is not wanted, or the call is declined. One that has its memory already keeps it.
    cdef PD_Tensor* tensor = argument(call, name).tensor
    if not tensor or call.status:
        return NULL
    cdef convgrad_tensor* described = describe(call, name, dtype)
    described.data = call.paddle.PD_DeviceContextAllocateTensor(call.device, tensor, 0, dtype, NULL)
    prefer_huge_pages(described.data, count_elements(described) * (described.dtype.bits // 8))
    return described


cdef convgrad_tensor* allocate(Call* call, Name name) noexcept nogil:
    return allocate_as(call, name, call.dtype)
