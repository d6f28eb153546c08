"""The handler that XLA calls: one entry of convgrad's C table, on XLA's buffers and threads, without Python."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint32_t

from convgrad._pages cimport prefer_huge_pages
from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_FLOAT, CONVGRAD_MEMORY_ERROR, CONVGRAD_OK, convgrad_api, convgrad_context,
    convgrad_conv_options, convgrad_default_context, convgrad_default_conv_options, convgrad_dense, convgrad_import,
    convgrad_status, convgrad_tensor,
)


cdef extern from "xla_ffi.h" nogil:
    enum:
        XLA_METADATA_EXTENSION
        XLA_ARRAY_ATTRIBUTE
        XLA_INVALID_ARGUMENT
        XLA_RESOURCE_EXHAUSTED
        XLA_S64
        XLA_F16
        XLA_F32
        XLA_F64
        XLA_BF16

    ctypedef struct XlaVersion:
        size_t struct_size
        void* extension_start
        int major_version, minor_version

    ctypedef struct XlaMetadata:
        XlaVersion api_version
        uint32_t traits

    ctypedef struct XlaExtension:
        int type
        XlaMetadata* metadata

    ctypedef struct XlaErrorRequest:
        size_t struct_size
        void* extension_start
        const char* message
        int errc

    ctypedef struct XlaErrorRelease:
        size_t struct_size
        void* extension_start
        void* error

    ctypedef struct XlaTask:
        size_t struct_size
        void* extension_start
        void* ctx
        void (*task)(void* data) noexcept nogil
        void* data

    ctypedef struct XlaThreadQuery:
        size_t struct_size
        void* extension_start
        void* ctx
        int64_t* num_threads

    ctypedef struct XlaApi:
        void* (*create_error)(XlaErrorRequest*) noexcept nogil
        void (*destroy_error)(XlaErrorRelease*) noexcept nogil
        void* (*schedule)(XlaTask*) noexcept nogil
        void* (*count_threads)(XlaThreadQuery*) noexcept nogil

    ctypedef struct XlaBuffer:
        int dtype
        void* data
        int64_t rank
        int64_t* dims

    ctypedef struct XlaBuffers:
        int64_t size
        XlaBuffer** buffers

    ctypedef struct XlaArray:
        int dtype
        size_t size
        void* data

    ctypedef struct XlaAttributes:
        int64_t size
        int* types
        void** attrs

    ctypedef struct XlaFrame:
        XlaExtension* extension_start
        const XlaApi* api
        void* ctx
        XlaBuffers args, rets
        XlaAttributes attrs

cdef enum:
    CONV
    CONV_TRANSPOSE
    FILTER_GRAD

# In elements, from the start of its buffer.
cdef struct View:
    int64_t offset
    int64_t shape[5]
    int64_t strides[5]

# The call's one attribute, as _calls.py writes it. The views are of the two operands and the result.
cdef struct Plan:
    int64_t operation, algorithm, groups, rank
    int64_t stride[3]
    int64_t dilation[3]
    int64_t before[3]
    int64_t after[3]
    View views[3]

cdef const convgrad_api* api = convgrad_import()
cdef XlaVersion version


cdef void* fail(const XlaFrame* frame, int code, const char* message) noexcept nogil:
    cdef XlaErrorRequest request = XlaErrorRequest(sizeof(XlaErrorRequest), NULL, message, code)
    return frame.api.create_error(&request)


cdef bint has_failed(const XlaFrame* frame, void* error) noexcept nogil:
    cdef XlaErrorRelease release = XlaErrorRelease(sizeof(XlaErrorRelease), NULL, error)
    if error:
        frame.api.destroy_error(&release)
    return error != NULL


cdef int lend_thread(void* argument, void (*task)(void*) noexcept nogil, void* data) noexcept nogil:
    cdef const XlaFrame* frame = <const XlaFrame*>argument
    cdef XlaTask request = XlaTask(sizeof(XlaTask), NULL, frame.ctx, task, data)
    return has_failed(frame, frame.api.schedule(&request))


cdef int count_threads(const XlaFrame* frame) noexcept nogil:
    cdef int64_t count = 1
    cdef XlaThreadQuery query = XlaThreadQuery(sizeof(XlaThreadQuery), NULL, frame.ctx, &count)
    return 1 if has_failed(frame, frame.api.count_threads(&query)) else max(count, 1)  # XLA may have no pool


cdef int64_t count_elements(const XlaBuffer* buffer) noexcept nogil:
    cdef int64_t count = 1
    cdef int64_t axis
    for axis in range(buffer.rank):
        count *= buffer.dims[axis]
    return count


cdef bint describe(const XlaBuffer* buffer, View* view, int rank, convgrad_tensor* tensor) noexcept nogil:
    # False unless the view is of floats, and lies within the buffer.
    cdef int bits = 64 if buffer.dtype == XLA_F64 else 32 if buffer.dtype == XLA_F32 else 16
    cdef double low = view.offset
    cdef double high = view.offset
    cdef int axis
    for axis in range(rank):
        low += min((view.shape[axis] - 1.0) * view.strides[axis], 0)
        high += max((view.shape[axis] - 1.0) * view.strides[axis], 0)
    if buffer.dtype not in (XLA_F16, XLA_F32, XLA_F64, XLA_BF16) or low < 0 or high >= count_elements(buffer):
        return False
    tensor[0] = convgrad_dense(buffer.data, CONVGRAD_BFLOAT if buffer.dtype == XLA_BF16 else CONVGRAD_FLOAT, bits, rank,
                               view.shape)
    tensor.strides, tensor.byte_offset = view.strides, view.offset * (bits // 8)
    return True


cdef Plan* read_call(const XlaFrame* frame, convgrad_tensor* tensors) noexcept nogil:
    if (frame.args.size != 2 or frame.rets.size != 1 or frame.attrs.size != 1
            or frame.attrs.types[0] != XLA_ARRAY_ATTRIBUTE):
        return NULL
    cdef const XlaArray* attribute = <const XlaArray*>frame.attrs.attrs[0]
    cdef Plan* plan = <Plan*>attribute.data
    cdef int index
    if attribute.dtype != XLA_S64 or attribute.size * sizeof(int64_t) != sizeof(Plan) or not 3 <= plan.rank <= 5:
        return NULL
    for index in range(3):
        if not describe(frame.args.buffers[index] if index < 2 else frame.rets.buffers[0], &plan.views[index],
                        plan.rank, &tensors[index]):
            return NULL
    return plan


cdef convgrad_status run(convgrad_context* context, const Plan* plan, const convgrad_tensor* t) noexcept nogil:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    cdef int axis
    options.groups, options.algorithm = plan.groups, plan.algorithm
    for axis in range(3):
        options.window.stride[axis], options.window.dilation[axis] = plan.stride[axis], plan.dilation[axis]
        options.window.before[axis], options.window.after[axis] = plan.before[axis], plan.after[axis]
    if plan.operation == CONV:
        return api.conv(context, &t[0], &t[1], NULL, &t[2], &options)
    if plan.operation == CONV_TRANSPOSE:
        return api.conv_transpose(context, &t[0], &t[1], NULL, NULL, &t[2], &options)
    cdef convgrad_tensor shape_of_w = t[2]
    shape_of_w.data = NULL
    return api.conv_grad(context, &t[0], &shape_of_w, &t[1], NULL, &t[2], NULL, &options)


cdef void* handle(XlaFrame* frame) noexcept nogil:
    cdef convgrad_tensor tensors[3]
    cdef convgrad_context context = convgrad_default_context()
    cdef XlaMetadata* metadata
    if frame.extension_start and frame.extension_start.type == XLA_METADATA_EXTENSION:
        metadata = frame.extension_start.metadata
        metadata.api_version, metadata.traits = version, 0
        return NULL
    cdef const Plan* plan = read_call(frame, tensors)
    if not plan:
        return fail(frame, XLA_INVALID_ARGUMENT, "convgrad: the call's plan does not fit its buffers")
    context.threads, context.lend, context.lend_argument = count_threads(frame), lend_thread, frame
    prefer_huge_pages(tensors[2].data, count_elements(frame.rets.buffers[0]) * (tensors[2].dtype.bits // 8))
    cdef convgrad_status status = run(&context, plan, tensors)
    if status == CONVGRAD_OK:
        return NULL
    return fail(frame, XLA_RESOURCE_EXHAUSTED if status == CONVGRAD_MEMORY_ERROR else XLA_INVALID_ARGUMENT,
                context.message)


def make_handler(int major, int minor):
    """It claims this version of the FFI. XLA drops old minor ones, and nothing here depends on which it is."""
    global version
    version = XlaVersion(sizeof(XlaVersion), NULL, major, minor)
    return PyCapsule_New(<void*>handle, NULL, NULL)
