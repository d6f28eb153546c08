from convgrad.capi cimport convgrad_buffer, convgrad_context, convgrad_status


cdef convgrad_status describe_buffer(
    convgrad_context* context, const Py_buffer* view, int writable, convgrad_buffer* result
) noexcept nogil
