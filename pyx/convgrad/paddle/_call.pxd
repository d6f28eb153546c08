from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_api, convgrad_context, convgrad_status, convgrad_tensor
from convgrad.paddle._capi cimport PD_MAX_RANK, PaddleApi, PD_DeviceContext, PD_List, PD_Tensor


# The arguments of all kernels, which _kernels.py lists in lower case. Tensors have convgrad's names, and attributes
# Paddle's. A name that ends in _Z belongs to the fused unit's shortcut.
cpdef enum Name:
    X, W, Y, Z, W_Z, ALPHA, MASK, CONV, CONV_Z
    SCALE, BIAS, RUNNING_MEAN, RUNNING_VAR, NEW_MEAN, NEW_VAR, MEAN, INVSTD, RESERVE
    SCALE_Z, BIAS_Z, RUNNING_MEAN_Z, RUNNING_VAR_Z, NEW_MEAN_Z, NEW_VAR_Z, MEAN_Z, INVSTD_Z
    DX, DW, DY, DZ, DW_Z, DALPHA, DSCALE, DBIAS, DSCALE_Z, DBIAS_Z
    STRIDES, PADDINGS, DILATIONS, PADDING_ALGORITHM, GROUPS, DATA_FORMAT, MODE, AXIS
    MOMENTUM, EPSILON, IS_TEST, USE_GLOBAL_STATS, TRAINABLE_STATISTICS
    STRIDE, STRIDE_Z, PADDING, DILATION, FUSE_ADD, HAS_SHORTCUT, USE_ADDTO, ACT_TYPE
    NAME_COUNT

# One argument. Only the field for its type is set; all are zero if the kernel has no such argument.
cdef struct Argument:
    PD_Tensor* tensor  # NULL too for an input that is left out, and for a gradient that is not wanted
    PD_List ints  # of int32
    const char* text
    int64_t integer  # or a bool
    double real
    # The tensor as the C table takes it, once it has been read or allocated.
    convgrad_tensor described
    int64_t shape[PD_MAX_RANK]

cdef struct Call:
    const PaddleApi* paddle
    const convgrad_api* api
    const PD_DeviceContext* device
    int dtype  # the kernel's: PD_FLOAT32 or PD_FLOAT64
    int algorithm
    # Once this is not CONVGRAD_OK the call is declined, `context.message` says why, and no result has been touched
    # that Paddle's own kernel would read.
    convgrad_status status
    convgrad_context context
    bint is_ignored  # declined as none of convgrad's business, and so left out of reports
    Argument arguments[<int>NAME_COUNT]

ctypedef void (*Operation)(Call* call) noexcept nogil

cdef void decline(Call* call, const char* reason) noexcept nogil
cdef void ignore(Call* call) noexcept nogil
cdef int read_layout(Call* call) noexcept nogil
cdef int read_plain_layout(Call* call) noexcept nogil
cdef int read_shape(const Call* call, Name name, int64_t* shape) noexcept nogil
cdef convgrad_tensor* read_any(Call* call, Name name) noexcept nogil
cdef convgrad_tensor* read(Call* call, Name name) noexcept nogil
cdef void resize(Call* call, Name name, int rank, const int64_t* shape) noexcept nogil
cdef convgrad_tensor* allocate_as(Call* call, Name name, int dtype) noexcept nogil
cdef convgrad_tensor* allocate(Call* call, Name name) noexcept nogil


cdef inline Argument* argument(Call* call, Name name) noexcept nogil:
    return &call.arguments[<int>name]


cdef inline bint is_given(Call* call, Name name) noexcept nogil:
    return argument(call, name).tensor != NULL


cdef inline bint is_set(Call* call, Name name) noexcept nogil:
    return argument(call, name).integer != 0


cdef inline int64_t count_elements(const convgrad_tensor* tensor) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(tensor.ndim):
        count *= tensor.shape[axis]
    return count


cdef inline double get_value(const convgrad_tensor* vector, int64_t index) noexcept nogil:
    return (<const float*>vector.data)[index] if vector.dtype.bits == 32 else (<const double*>vector.data)[index]


cdef inline void set_value(const convgrad_tensor* vector, int64_t index, double value) noexcept nogil:
    if vector.dtype.bits == 32:
        (<float*>vector.data)[index] = <float>value
    else:
        (<double*>vector.data)[index] = value
