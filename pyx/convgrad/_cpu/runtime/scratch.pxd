from libc.stdint cimport int64_t


cdef char* borrow_scratch(int64_t size) noexcept nogil  # aligned to a cache line, and not cleared; NULL on failure
cdef void return_scratch(char* scratch, int threads) noexcept nogil
