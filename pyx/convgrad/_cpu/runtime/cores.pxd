cdef enum:
    LARGEST_TEAM = 1024

# `asked` is a call's own thread count, or 0.
cdef bint is_kept(int asked) noexcept nogil
cdef int max_threads(int asked) noexcept nogil
cdef int fair_share(int asked, int most) noexcept nogil
cdef void claim_cores(int count) noexcept nogil
cdef void release_cores(int count) noexcept nogil
cdef int startable_threads(int wanted) noexcept nogil
cdef bint must_avoid_pool() noexcept nogil
