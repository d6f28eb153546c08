from libc.stdint cimport int64_t


cdef bint is_rehearsing() noexcept nogil
# These note the time, and may be called only in a rehearsal.
cdef void note_call_edge(double now) noexcept nogil
cdef void note_task(int64_t task, int64_t tasks_per_grab, int threads, double seconds) noexcept nogil
