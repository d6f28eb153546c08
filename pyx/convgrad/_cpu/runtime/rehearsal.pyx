"""For the benchmark's model of a large team: a call is planned as usual, but its caller runs and times every task."""

from libc.stdlib cimport free, malloc


cdef extern from * nogil:
    """
    static _Thread_local void *current_log;
    """
    void* current_log  # this thread's Log, or NULL

cdef enum:
    MAX_TASKS = 1 << 18

cdef struct TimedTask:
    int64_t task  # 0 begins a pass
    int64_t tasks_per_grab
    int threads
    double seconds

cdef struct Log:
    double began  # the time at which the first team was set up, or 0
    double ended  # and at which the last was closed
    int64_t count  # of tasks, also of those that have no room
    TimedTask tasks[MAX_TASKS]


cdef bint is_rehearsing() noexcept nogil:
    return current_log != NULL


cdef void note_call_edge(double now) noexcept nogil:
    cdef Log* log = <Log*>current_log
    log.began, log.ended = log.began or now, now


cdef void note_task(int64_t task, int64_t tasks_per_grab, int threads, double seconds) noexcept nogil:
    cdef Log* log = <Log*>current_log
    if log.count < MAX_TASKS:
        log.tasks[log.count] = TimedTask(task, tasks_per_grab, threads, seconds)
    log.count += 1


def rehearse(call):
    """Makes the call on this thread alone.

    Returns its seconds in the engine, and for each pass the threads that it would have had, the tasks that one of them
    takes at a time, and the seconds of each task.
    """
    global current_log
    cdef Log* log = <Log*>malloc(sizeof(Log))
    cdef TimedTask timed
    if not log:
        raise MemoryError
    log.began = log.ended = log.count = 0
    current_log = log
    try:
        call()
        if log.count > MAX_TASKS:
            raise OverflowError(f"the call has {log.count} tasks; expected at most {MAX_TASKS}")
        passes = []
        for timed in log.tasks[:log.count]:
            if timed.task == 0:
                passes.append((timed.threads, timed.tasks_per_grab, []))
            passes[len(passes) - 1][2].append(timed.seconds)
        return log.ended - log.began, passes
    finally:
        current_log = NULL
        free(log)
