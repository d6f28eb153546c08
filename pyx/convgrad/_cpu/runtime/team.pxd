from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_context, convgrad_status


cdef extern from * nogil:
    """
    #define read_flag(flag) __atomic_load_n(flag, __ATOMIC_RELAXED)
    #define raise_flag(flag) __atomic_store_n(flag, 1, __ATOMIC_RELAXED)
    """
    int read_flag(int* flag)
    void raise_flag(int* flag)

cdef enum:
    STEPS_PER_POLL = 64  # of keep_going_at

# The threads and scratch of one call. The scratch is one allocation, in which each part is whole cache lines:
#
#     [ kept ][ shared ][ local of thread 0 ][ local of thread 1 ] ...
#
# `kept` lasts for the whole call. `shared` and `local` belong to one pass at a time, and so are sized for the largest.
cdef struct Team:
    convgrad_context* context  # the caller's options and callbacks
    convgrad_status status  # why the team did not open
    int size  # threads, the caller among them
    int64_t kept_bytes
    int64_t shared_bytes
    int64_t local_bytes  # for each thread
    # A plan may depend on the operands' values. These two are the most that any values could make of the last two.
    int64_t max_shared_bytes
    int64_t max_local_bytes
    int64_t filter_bytes  # the filter's size in the sum type, which raises the bound on scratch
    char* borrowed  # what borrow_scratch returned; NULL if the caller gave the scratch
    char* kept
    char* shared
    char* local  # thread 0's
    unsigned long long float_mode  # the caller's floating-point mode
    double next_poll  # the time, in seconds on the monotonic clock, at which the caller next polls for cancelling
    bint is_awake  # threads_for has given a pass of this call several threads, so others get them cheaply
    int cancelled  # a flag that all threads read
    Team* parent  # NULL unless this is a team of one inside a task of another team; see open_subteam
    int parent_thread  # its thread's number in that team

# Runs one task of a pass. `thread` is from 0 to the team's size, and `local` is that thread's scratch.
ctypedef void (*TaskFunction)(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil

# Works on items `first` to `end` of many that are all alike, and independent.
ctypedef void (*RangeFunction)(const void* args, int64_t first, int64_t end) noexcept nogil

cdef void init_team(Team* team, convgrad_context* context) noexcept nogil
cdef int64_t useful_threads(const Team* team, double cycles) noexcept nogil
cdef void reserve(Team* team, int64_t shared_bytes, int64_t local_bytes) noexcept nogil
cdef int64_t scratch_for(const Team* team, int threads) noexcept nogil
cdef int64_t fit_team(Team* team) noexcept nogil
cdef bint open_team(Team* team) noexcept nogil
cdef convgrad_status close_team(Team* team) noexcept nogil
cdef void open_subteam(Team* alone, Team* parent, int thread, char* scratch) noexcept nogil
cdef int threads_for(Team* team, int64_t tasks, double cycles) noexcept nogil
cdef bint keep_going(Team* team, int thread) noexcept nogil
cdef int64_t run_tasks(Team* team, TaskFunction run, const void* args, int64_t tasks, int64_t tasks_per_grab,
                       int threads, double task_cycles) noexcept nogil
cdef void run_ranges(Team* team, RangeFunction run, const void* args, int64_t items, double item_cycles) noexcept nogil
cdef void count_tasks(int64_t tasks) noexcept nogil


cdef inline bint keep_going_at(Team* team, int thread, int64_t step) noexcept nogil:
    # keep_going, for a loop whose steps are too short to read the clock at each.
    return step % STEPS_PER_POLL != STEPS_PER_POLL - 1 or keep_going(team, thread)
