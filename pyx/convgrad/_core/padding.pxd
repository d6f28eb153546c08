from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis


cdef void shorten_padding(Axis* conv, int64_t mode) noexcept nogil
