cdef int affinity_cores() noexcept nogil
cdef bint is_first_thread() noexcept nogil
cdef bint is_loaded_before_convgrad(const char* library) noexcept nogil
