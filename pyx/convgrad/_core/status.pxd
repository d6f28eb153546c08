from libc.stdint cimport int32_t, int64_t

from convgrad.capi cimport convgrad_context, convgrad_dtype, convgrad_status


# The first refusal sticks. So checks run on in a straight line, and look at `status` only before
# they rely on what an earlier one established.
cdef struct Verdict:
    convgrad_context* context  # receives the message, unless it is NULL
    convgrad_status status

# Part of a message, returned by value.
cdef struct Text:
    char chars[112]

cdef void open_verdict(Verdict* verdict, convgrad_context* context) noexcept nogil

# Formats are printf's; an int64_t takes %lld.
cdef void refuse(Verdict* verdict, convgrad_status status, const char* format, ...) noexcept nogil

cdef void expect_struct(Verdict* verdict, const char* name, const void* sized, size_t size) noexcept nogil
cdef void expect_choice(Verdict* verdict, const char* name, int32_t choice, int32_t last) noexcept nogil

cdef Text shape_text(int rank, const int64_t* shape) noexcept nogil
cdef Text dtype_text(convgrad_dtype dtype) noexcept nogil
