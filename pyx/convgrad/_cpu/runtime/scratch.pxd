from libc.stdint cimport int64_t


cdef char* borrow_scratch(int64_t size) noexcept nogil
cdef void return_scratch(char* scratch) noexcept nogil
