cdef bint is_crowded(double now) noexcept nogil
cdef void note_pass(double now, double saved) noexcept nogil
