cdef enum:
    MAX_TEAM_SIZE = 1024  # threads

# `asked` is the thread count that was given for one call, or 0 if none was.
cdef bint has_fixed_count(int asked) noexcept nogil
cdef int max_threads(int asked) noexcept nogil
cdef int fair_share(int asked, int wanted) noexcept nogil
cdef void claim_cores(int count) noexcept nogil
cdef void release_cores(int count) noexcept nogil
cdef bint ends_idle_threads() noexcept nogil
cdef int startable_threads(int wanted) noexcept nogil
cdef bint must_avoid_pool() noexcept nogil
