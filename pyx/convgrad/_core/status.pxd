from libc.stdint cimport int32_t, int64_t

from convgrad.capi cimport convgrad_context, convgrad_dtype, convgrad_status


# The first refusal sticks. So checks run on in a straight line, and look at `status` only before
# they rely on what an earlier one established.
cdef struct Verdict:
    convgrad_status status
    int32_t device  # the DLPack device type that every operand must have
    convgrad_context context  # a copy of the caller's, or the defaults; receives the message
    convgrad_context* caller  # NULL if there is none

# Part of a message, returned by value.
cdef struct Text:
    char chars[112]

cdef Verdict* open_verdict(Verdict* verdict, convgrad_context* context, int32_t device) noexcept nogil
# Hands the context back to a caller from C, and returns `status`.
cdef convgrad_status close_verdict(Verdict* verdict, convgrad_status status) noexcept nogil

# Formats are printf's; an int64_t takes %lld.
cdef void refuse(Verdict* verdict, convgrad_status status, const char* format, ...) noexcept nogil

# Copies a caller's struct, whose first field must be `size`. If it is refused, `copy` is left as it was.
cdef void read_struct(Verdict* verdict, const char* name, const void* given, void* copy, size_t size) noexcept nogil
cdef void expect_choice(Verdict* verdict, const char* name, int64_t choice, int64_t last) noexcept nogil
cdef void expect_activation(Verdict* verdict, int64_t activation, double slope) noexcept nogil

cdef Text shape_text(int rank, const int64_t* shape) noexcept nogil
cdef Text dtype_text(convgrad_dtype dtype) noexcept nogil
