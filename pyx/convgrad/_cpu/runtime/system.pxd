cdef int affinity_cores() noexcept nogil
