from convgrad._core.problem cimport View


cdef enum Overlap:
    APART
    SHARED
    UNDECIDED  # the search ran out of work

# Views must have elements, and span under 2^60 bytes so that the search's sums cannot wrap.
cdef Overlap overlap_between(const View* first, const View* second) noexcept nogil
cdef Overlap overlap_within(const View* view) noexcept nogil
