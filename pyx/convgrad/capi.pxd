# The declarations of convgrad.h, which describes them. Compile with convgrad.get_include() on the include path.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "convgrad.h" nogil:
    enum: CONVGRAD_API_VERSION
    const char* CONVGRAD_API_CAPSULE

    ctypedef enum convgrad_status:
        CONVGRAD_OK
        CONVGRAD_VALUE_ERROR
        CONVGRAD_TYPE_ERROR
        CONVGRAD_INDEX_ERROR
        CONVGRAD_MEMORY_ERROR
        CONVGRAD_CANCELLED

    enum: CONVGRAD_MESSAGE_BYTES

    ctypedef struct convgrad_context:
        size_t size
        int32_t threads
        int32_t dry_run
        void* scratch
        size_t scratch_bytes
        size_t scratch_needed
        int (*poll)(void* poll_argument) noexcept nogil
        void* poll_argument
        char message[CONVGRAD_MESSAGE_BYTES]
        int (*lend)(void* lend_argument, void (*task)(void* data) noexcept nogil, void* data) noexcept nogil
        void* lend_argument

    enum:
        CONVGRAD_DEVICE_CPU
        CONVGRAD_DEVICE_CUDA
        CONVGRAD_DEVICE_CUDA_HOST

    enum:
        CONVGRAD_INT
        CONVGRAD_UINT
        CONVGRAD_FLOAT
        CONVGRAD_OPAQUE
        CONVGRAD_BFLOAT
        CONVGRAD_COMPLEX
        CONVGRAD_BOOL

    ctypedef struct convgrad_device:
        int32_t device_type
        int32_t device_id

    ctypedef struct convgrad_dtype:
        uint8_t code
        uint8_t bits
        uint16_t lanes

    enum: CONVGRAD_MAX_RANK

    ctypedef struct convgrad_tensor:
        void* data
        convgrad_device device
        int32_t ndim
        convgrad_dtype dtype
        int64_t* shape
        int64_t* strides
        uint64_t byte_offset

    ctypedef struct convgrad_buffer:
        convgrad_tensor tensor
        int64_t shape[CONVGRAD_MAX_RANK]
        int64_t strides[CONVGRAD_MAX_RANK]

    ctypedef struct convgrad_shape:
        int32_t ndim
        int64_t shape[8]

    enum:
        CONVGRAD_CHANNELS_FIRST
        CONVGRAD_CHANNELS_LAST

    enum:
        CONVGRAD_ALGORITHM_AUTO
        CONVGRAD_ALGORITHM_DIRECT
        CONVGRAD_ALGORITHM_FAST

    enum:
        CONVGRAD_PAD_ZEROS
        CONVGRAD_PAD_REFLECT
        CONVGRAD_PAD_SYMMETRIC
        CONVGRAD_PAD_EDGE
        CONVGRAD_PAD_WRAP

    enum:
        CONVGRAD_PRELU_AUTO
        CONVGRAD_PRELU_ALL
        CONVGRAD_PRELU_CHANNEL
        CONVGRAD_PRELU_ELEMENT

    enum:
        CONVGRAD_UNIT_TRAIN
        CONVGRAD_UNIT_FROZEN
        CONVGRAD_UNIT_INFER

    enum:
        CONVGRAD_ACT_NONE
        CONVGRAD_ACT_RELU
        CONVGRAD_ACT_RELU6
        CONVGRAD_ACT_LEAKY_RELU
        CONVGRAD_ACT_SILU
        CONVGRAD_ACT_HARDSWISH
        CONVGRAD_ACT_GELU
        CONVGRAD_ACT_PRELU

    ctypedef struct convgrad_window:
        int64_t stride[3]
        int64_t dilation[3]
        int64_t before[3]
        int64_t after[3]
        int32_t same

    ctypedef struct convgrad_conv_options:
        size_t size
        convgrad_window window
        int64_t groups
        int32_t layout
        int32_t algorithm
        int32_t accumulate
        int64_t padding_mode
        int64_t activation
        double slope
        const convgrad_tensor* alpha
        const convgrad_tensor* added

    ctypedef struct convgrad_columns_options:
        size_t size
        convgrad_window window
        int32_t axes
        int32_t layout
        int32_t accumulate
        int64_t padding_mode

    ctypedef struct convgrad_slice_options:
        size_t size
        const int64_t* start
        const int64_t* step
        int32_t accumulate

    ctypedef struct convgrad_prelu_options:
        size_t size
        int32_t mode
        int32_t layout
        int32_t accumulate

    ctypedef struct convgrad_branch:
        size_t size
        convgrad_window window
        int64_t groups
        const convgrad_tensor* x
        const convgrad_tensor* w
        const convgrad_tensor* scale
        const convgrad_tensor* bias
        const convgrad_tensor* running_mean
        const convgrad_tensor* running_var
        const convgrad_tensor* conv
        const convgrad_tensor* mean
        const convgrad_tensor* invstd
        const convgrad_tensor* dx
        const convgrad_tensor* dw
        const convgrad_tensor* dscale
        const convgrad_tensor* dbias
        const convgrad_tensor* added
        const convgrad_tensor* added_to_dx

    ctypedef struct convgrad_norm:
        size_t size
        int64_t groups
        const convgrad_tensor* x
        const convgrad_tensor* scale
        const convgrad_tensor* bias
        const convgrad_tensor* running_mean
        const convgrad_tensor* running_var
        const convgrad_tensor* mean
        const convgrad_tensor* invstd
        const convgrad_tensor* dx
        const convgrad_tensor* dscale
        const convgrad_tensor* dbias

    ctypedef struct convgrad_unit_options:
        size_t size
        double momentum
        double eps
        int64_t mode
        int64_t layout
        int64_t algorithm
        int64_t accumulate
        int64_t activation
        double slope
        const convgrad_tensor* alpha
        const convgrad_tensor* dalpha

    ctypedef struct convgrad_api:
        uint32_t version
        convgrad_status (*conv)(
            convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
            const convgrad_tensor* y, const convgrad_conv_options* options,
        ) noexcept nogil
        convgrad_status (*conv_transpose)(
            convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
            const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* options,
        ) noexcept nogil
        convgrad_status (*conv_grad)(
            convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
            const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
            const convgrad_conv_options* options,
        ) noexcept nogil
        convgrad_status (*vol2col)(
            convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
            const convgrad_columns_options* options,
        ) noexcept nogil
        convgrad_status (*col2vol)(
            convgrad_context* context, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
            const convgrad_columns_options* options,
        ) noexcept nogil
        convgrad_status (*slice_grad)(
            convgrad_context* context, const convgrad_tensor* dy, const convgrad_tensor* dx,
            const convgrad_slice_options* options,
        ) noexcept nogil
        convgrad_status (*prelu)(
            convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* y,
            const convgrad_prelu_options* options,
        ) noexcept nogil
        convgrad_status (*prelu_grad)(
            convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha,
            const convgrad_tensor* dy, const convgrad_tensor* dx, const convgrad_tensor* dalpha,
            const convgrad_prelu_options* options,
        ) noexcept nogil
        convgrad_status (*resnet_unit)(
            convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut,
            const convgrad_tensor* z, const convgrad_tensor* y, const convgrad_tensor* mask,
            const convgrad_unit_options* options,
        ) noexcept nogil
        convgrad_status (*resnet_unit_grad)(
            convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut,
            const convgrad_tensor* mask, const convgrad_tensor* dy, const convgrad_tensor* dz,
            const convgrad_unit_options* options,
        ) noexcept nogil
        convgrad_status (*conv_shape)(
            convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w,
            const convgrad_conv_options* options, convgrad_shape* shape,
        ) noexcept nogil
        convgrad_status (*conv_transpose_shape)(
            convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
            const convgrad_conv_options* options, convgrad_shape* shape,
        ) noexcept nogil
        convgrad_status (*vol2col_shape)(
            convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel,
            const convgrad_columns_options* options, convgrad_shape* shape,
        ) noexcept nogil
        convgrad_status (*col2vol_shape)(
            convgrad_context* context, const convgrad_tensor* col, const int64_t* size,
            const convgrad_columns_options* options, convgrad_shape* shape,
        ) noexcept nogil
        convgrad_status (*describe_buffer)(
            convgrad_context* context, const Py_buffer* view, int writable, convgrad_buffer* result,
        ) noexcept nogil
        convgrad_status (*normalize)(
            convgrad_context* context, const convgrad_norm* norm, const convgrad_tensor* z, const convgrad_tensor* y,
            const convgrad_tensor* mask, const convgrad_unit_options* options,
        ) noexcept nogil
        convgrad_status (*normalize_grad)(
            convgrad_context* context, const convgrad_norm* norm, const convgrad_tensor* z, const convgrad_tensor* mask,
            const convgrad_tensor* dy, const convgrad_tensor* dz, const convgrad_unit_options* options,
        ) noexcept nogil
        int32_t (*get_num_threads)() noexcept nogil

    convgrad_tensor convgrad_dense(void* data, uint8_t code, uint8_t bits, int32_t ndim, int64_t* shape)
    convgrad_window convgrad_default_window()
    convgrad_context convgrad_default_context()
    convgrad_conv_options convgrad_default_conv_options()
    convgrad_columns_options convgrad_default_columns_options(int32_t axes)
    convgrad_slice_options convgrad_default_slice_options(const int64_t* start, const int64_t* step)
    convgrad_prelu_options convgrad_default_prelu_options()
    convgrad_branch convgrad_default_branch()
    convgrad_unit_options convgrad_default_unit_options()
    convgrad_norm convgrad_default_norm()
    convgrad_unit_options convgrad_default_normalize_options()

cdef extern from "convgrad.h":
    const convgrad_api* convgrad_import() except NULL
