cdef bint is_contended(double now) noexcept nogil
cdef void note_pass(double now, double saved) noexcept nogil
