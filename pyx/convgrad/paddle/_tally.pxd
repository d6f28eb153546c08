from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_MESSAGE_BYTES
from convgrad.paddle._capi cimport PD_MAX_RANK


cdef enum:
    SHOWN_TENSORS = 3

# What the calls of one entry of a report have in common. It is compared byte by byte, so start from zeros.
cdef struct Key:
    const char* kernel  # its name, which lasts as long as the process
    int64_t tensor_count
    int64_t ranks[SHOWN_TENSORS]
    int64_t shapes[SHOWN_TENSORS][PD_MAX_RANK]
    char reason[CONVGRAD_MESSAGE_BYTES]  # empty for calls that ran on convgrad

cdef bint is_counting() noexcept nogil
cdef double seconds_now() noexcept nogil
cdef void count_call(const Key* key, double seconds) noexcept nogil
