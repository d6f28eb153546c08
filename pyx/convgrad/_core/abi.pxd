# The declarations of convgrad.h.
from libc.stdint cimport int32_t


cdef extern from "convgrad.h" nogil:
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
        void* scratch
        size_t scratch_bytes
        int (*poll)(void* poll_argument) noexcept nogil
        void* poll_argument
        char message[CONVGRAD_MESSAGE_BYTES]
