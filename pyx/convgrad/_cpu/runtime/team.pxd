from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_context, convgrad_status


cdef extern from * nogil:
    """
    #define read_flag(flag) __atomic_load_n(flag, __ATOMIC_RELAXED)
    #define raise_flag(flag) __atomic_store_n(flag, 1, __ATOMIC_RELAXED)
    """
    int read_flag(int* flag)
    void raise_flag(int* flag)

# The threads and scratch of one call. Scratch is `kept` for the whole call, `shared` by the threads
# of one pass, or a thread's own.
cdef struct Team:
    convgrad_context* context
    convgrad_status status  # why the team did not open
    int size
    int64_t kept_bytes, shared_bytes, local_bytes
    int64_t max_shared_bytes, max_local_bytes  # also over the plans that other values would have got
    int64_t filter_bytes  # in the sum type; it widens the memory bound
    char* borrowed
    char* kept
    char* shared
    char* local
    unsigned long long float_mode
    double next_poll
    int cancelled
    Team* whole  # NULL unless this is one thread of another team, at work alone
    int member  # its number there

ctypedef void (*TaskFunction)(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil

cdef void form_team(Team* team, convgrad_context* context) noexcept nogil
cdef int64_t useful_threads(const Team* team, double cycles) noexcept nogil
cdef void reserve(Team* team, int64_t shared_bytes, int64_t local_bytes) noexcept nogil
cdef int64_t scratch_for(const Team* team, int threads) noexcept nogil
cdef int64_t fit_team(Team* team) noexcept nogil
cdef bint open_team(Team* team) noexcept nogil
cdef convgrad_status close_team(Team* team) noexcept nogil
cdef void work_alone(Team* alone, Team* whole, int thread, char* scratch) noexcept nogil
cdef int threads_for(const Team* team, int64_t tasks) noexcept nogil
cdef bint keep_going(Team* team, int thread) noexcept nogil
cdef int64_t run_tasks(Team* team, TaskFunction run, const void* args, int64_t tasks, int64_t turn, int threads,
                       double task_cycles) noexcept nogil
cdef void count_tasks(int64_t tasks) noexcept nogil


cdef inline bint keep_going_at(Team* team, int thread, int64_t step) noexcept nogil:
    # For a loop whose steps are too short to read the clock at each.
    return step % 64 != 63 or keep_going(team, thread)
