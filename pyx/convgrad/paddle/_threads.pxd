from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_api, convgrad_context


cdef enum:
    MOST_WAITING_TASKS = 512

cdef struct Task:
    void (*run)(void* data) noexcept nogil
    void* data

# The parallel region of one call. The caller posts tasks, and the region's other threads take them.
cdef struct Region:
    const convgrad_api* api
    bint has_started
    # These three are atomic.
    int64_t posted, taken  # counts of tasks; a task's place in the ring is its number modulo the ring's length
    int64_t is_ending
    Task ring[MOST_WAITING_TASKS]

# No exception may pass between the first call of the C table with that context and `end_region`.
cdef void offer_threads(Region* region, convgrad_context* context, const convgrad_api* api) noexcept nogil
cdef void end_region(Region* region) noexcept nogil
