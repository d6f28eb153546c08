"""The threads of a call: how many, their scratch, their floating-point mode, and cancelling.

A driver plans every pass and reserves its scratch, then opens the team, so that a failed allocation
comes before the first write. Each pass is one call of run_tasks.
"""

from cython.parallel cimport prange, threadid
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, nanosleep, timespec

from convgrad.capi cimport (
    CONVGRAD_CANCELLED, CONVGRAD_MEMORY_ERROR, CONVGRAD_MESSAGE_BYTES, CONVGRAD_OK, CONVGRAD_VALUE_ERROR,
)
from convgrad._cpu.runtime.contention cimport is_crowded, note_pass
from convgrad._cpu.runtime.cores cimport (
    LARGEST_TEAM, claim_cores, fair_share, is_kept, max_threads, must_avoid_pool, release_cores, startable_threads,
)
from convgrad._cpu.runtime.integers cimport CACHE_LINE, clamp, round_up
from convgrad._cpu.runtime.processor cimport get_tuning
from convgrad._cpu.runtime.scratch cimport borrow_scratch, return_scratch
from convgrad._cpu.runtime.tuning cimport Tuning


cdef extern from "runtime/never_gil.h":
    pass

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "runtime/platform.h" nogil:
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)
    void finish_streaming()

cdef extern from * nogil:
    """
    static _Thread_local int64_t last_tasks;
    static _Thread_local int last_size;
    #define fetch_and_add(count, change) __atomic_fetch_add(count, change, __ATOMIC_SEQ_CST)
    """
    int64_t last_tasks
    int last_size
    int64_t fetch_and_add(int64_t* count, int64_t change)

cdef enum:
    # The documented bound is 64 MiB and 4 MiB a thread; the rest is for page rounding and stacks.
    CALL_ALLOWANCE = 56 << 20
    THREAD_ALLOWANCE = (4 << 20) - (256 << 10)
    FILTER_COPIES = 16
    CYCLES_WORTH_WATCHING = 50000000
    SHORT_PASS_CYCLES = 30000000  # a few of the scheduler's time slices
    NAP_NANOSECONDS = 200000

# The tasks of a pass, which the threads take in turn.
cdef struct Queue:
    TaskFunction run
    const void* args
    int64_t tasks, turn, taken, busy_threads
    bint watched

# What lent threads need to join a pass. One may come after its end, so whoever leaves last frees this.
cdef struct Loan:
    Team* team
    Queue* queue
    int64_t holders, arrived, finished, done

cdef int64_t CLOSED = <int64_t>1 << 32  # added to `arrived` when the pass ends
cdef double POLL_SECONDS = 0.05


cdef double seconds_on(int clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef inline double seconds_now() noexcept nogil:
    return seconds_on(CLOCK_MONOTONIC)


cdef void form_team(Team* team, convgrad_context* context) noexcept nogil:
    global last_tasks
    memset(team, 0, sizeof(Team))
    team.context, team.local_bytes, team.max_local_bytes = context, CACHE_LINE, CACHE_LINE
    team.size = min(max_threads(context.threads), LARGEST_TEAM)
    # The caller's scratch is sized beforehand, so there the plan must not depend on who else is running.
    if not (context.scratch or context.dry_run):
        team.size = fair_share(context.threads, team.size)
    last_tasks = 0


cdef int64_t useful_threads(const Team* team, double cycles) noexcept nogil:
    cdef const Tuning* tuning = get_tuning()
    return 1 if cycles < tuning.team_cycles else <int64_t>min(<double>team.size, cycles / tuning.thread_cycles)


cdef void reserve(Team* team, int64_t shared_bytes, int64_t local_bytes) noexcept nogil:
    team.shared_bytes = max(team.shared_bytes, round_up(shared_bytes, CACHE_LINE))
    team.local_bytes = max(team.local_bytes, round_up(local_bytes, CACHE_LINE))
    team.max_shared_bytes = max(team.max_shared_bytes, team.shared_bytes)
    team.max_local_bytes = max(team.max_local_bytes, team.local_bytes)


cdef int64_t scratch_for(const Team* team, int threads) noexcept nogil:
    return round_up(team.kept_bytes, CACHE_LINE) + team.shared_bytes + threads * team.local_bytes


cdef void place_scratch(Team* team, char* memory) noexcept nogil:
    team.kept = memory
    team.shared = team.kept + round_up(team.kept_bytes, CACHE_LINE)
    team.local = team.shared + team.shared_bytes


cdef inline int64_t scratch_allowed(const Team* team) noexcept nogil:
    return CALL_ALLOWANCE + <int64_t>THREAD_ALLOWANCE * team.size + FILTER_COPIES * team.filter_bytes


cdef int64_t fit_team(Team* team) noexcept nogil:
    # Leaves out the threads that the memory bound has no room for, and returns the scratch needed.
    cdef int64_t common = scratch_for(team, 0) + CACHE_LINE
    team.size = clamp((scratch_allowed(team) - common) // team.local_bytes, 1, team.size)
    return common + team.size * team.local_bytes


cdef int64_t scratch_for_any_values(const Team* team) noexcept nogil:
    # What a caller is told, who may size scratch with no data at hand. `fit_team` never returns more.
    cdef int64_t common = round_up(team.kept_bytes, CACHE_LINE) + team.max_shared_bytes + CACHE_LINE
    return clamp(scratch_allowed(team), common + team.max_local_bytes, common + team.size * team.max_local_bytes)


cdef bint open_team(Team* team) noexcept nogil:
    # False if the call ends here, with `team.status`.
    global last_size
    cdef convgrad_context* context = team.context
    cdef char* memory = <char*>context.scratch
    context.scratch_needed = scratch_for_any_values(team)
    cdef int64_t needed = fit_team(team)
    if context.dry_run:
        return False
    if not memory:
        memory = team.borrowed = borrow_scratch(needed)
    elif context.scratch_bytes < context.scratch_needed:
        snprintf(context.message, CONVGRAD_MESSAGE_BYTES, "scratch has %zu bytes; expected at least %zu",
                 context.scratch_bytes, context.scratch_needed)
        team.status = CONVGRAD_VALUE_ERROR
        return False
    if not memory:
        snprintf(context.message, CONVGRAD_MESSAGE_BYTES, "could not allocate %zu bytes of scratch", <size_t>needed)
        team.status = CONVGRAD_MEMORY_ERROR
        return False
    place_scratch(team, memory + (-<uintptr_t>memory) % CACHE_LINE)
    team.float_mode = get_float_mode()
    team.next_poll = seconds_now() + POLL_SECONDS
    last_size = team.size = fair_share(context.threads, team.size)
    claim_cores(team.size)
    return True


cdef convgrad_status close_team(Team* team) noexcept nogil:
    release_cores(team.size)
    set_float_mode(team.float_mode)
    if team.borrowed:
        return_scratch(team.borrowed)
    if team.cancelled:
        snprintf(team.context.message, CONVGRAD_MESSAGE_BYTES, "the call was cancelled")
        return CONVGRAD_CANCELLED
    return CONVGRAD_OK


cdef void work_alone(Team* alone, Team* whole, int thread, char* scratch) noexcept nogil:
    # Opens `alone`, on which passes were planned, as a team of one within a task of `whole`.
    alone.size, alone.whole, alone.member, alone.float_mode = 1, whole, thread, whole.float_mode
    place_scratch(alone, scratch)


cdef int threads_for(const Team* team, int64_t tasks) noexcept nogil:
    # One or all: libgomp ends the threads that a smaller team leaves out, and must start them again.
    if tasks <= 1 or team.whole:
        return 1
    return team.size if team.context.lend else startable_threads(team.size)


cdef bint keep_going(Team* team, int thread) noexcept nogil:
    # Thread 0 is the caller, the only one that may poll.
    if team.whole:
        return keep_going(team.whole, team.member)
    if thread == 0 and team.context.poll and not team.cancelled and seconds_now() >= team.next_poll:
        if team.context.poll(team.context.poll_argument):
            raise_flag(&team.cancelled)
        set_float_mode(team.float_mode)  # which a signal handler may have changed
        team.next_poll = seconds_now() + POLL_SECONDS
    return not read_flag(&team.cancelled)


cdef int64_t take_tasks(Team* team, Queue* queue, int thread) noexcept nogil:
    # Workers take the caller's floating-point mode, or the bits would depend on who ran a task.
    cdef uint64_t own_mode = get_float_mode()
    cdef timespec nap = timespec(0, NAP_NANOSECONDS)
    cdef int64_t done = 0
    cdef int64_t task = 0
    fetch_and_add(&queue.busy_threads, 1)
    set_float_mode(team.float_mode)
    while True:
        task = task + 1 if done % queue.turn else fetch_and_add(&queue.taken, queue.turn)
        if task >= queue.tasks or not keep_going(team, thread):
            break
        queue.run(queue.args, team, task, team.local + thread * team.local_bytes, thread)
        done += 1
    finish_streaming()
    set_float_mode(own_mode)
    fetch_and_add(&queue.busy_threads, -1)
    # At OpenMP's barrier the caller could not poll, however long the others' tasks went on.
    while thread == 0 and queue.watched and fetch_and_add(&queue.busy_threads, 0) and keep_going(team, thread):
        nanosleep(&nap, NULL)
    return done


cdef int64_t share_tasks(Team* team, Queue* queue, int threads, bint gives_way) noexcept nogil:
    cdef double began = seconds_now()
    cdef double computed = 0
    cdef int64_t done = 0
    cdef int _member
    if gives_way and is_crowded(began):
        return take_tasks(team, queue, 0)
    for _member in prange(threads, num_threads=threads, schedule="static"):
        computed += -seconds_on(CLOCK_THREAD_CPUTIME_ID) if gives_way else 0
        done += take_tasks(team, queue, threadid())
        computed += seconds_on(CLOCK_THREAD_CPUTIME_ID) if gives_way else 0
    cdef double ended = seconds_now()
    if gives_way:
        note_pass(ended, computed - (ended - began))
    return done


cdef int64_t share_without_pool(Team* team, Queue* queue, int threads, bint gives_way) noexcept nogil:
    # libgomp starts new threads for a region within another, and needs none for an outer region of one.
    cdef int64_t done = 0
    cdef int _only
    for _only in prange(1, num_threads=1, schedule="static"):
        done += share_tasks(team, queue, threads, gives_way)
    return done


cdef void leave_loan(Loan* loan) noexcept nogil:
    if fetch_and_add(&loan.holders, -1) == 1:
        free(loan)


cdef void join_pass(void* data) noexcept nogil:
    cdef Loan* loan = <Loan*>data
    cdef int64_t earlier = fetch_and_add(&loan.arrived, 1)
    if earlier < CLOSED:
        fetch_and_add(&loan.done, take_tasks(loan.team, loan.queue, earlier + 1))
        fetch_and_add(&loan.finished, 1)
    leave_loan(loan)


cdef int64_t borrow_threads(Team* team, Queue* queue, int threads) noexcept nogil:
    # Never waits for a thread that has not come, so a pool that is busy, even with such calls, cannot hang it.
    cdef Loan* loan = <Loan*>malloc(sizeof(Loan))
    cdef int _member
    if not loan:
        return take_tasks(team, queue, 0)
    loan[0] = Loan(team, queue, threads, 0, 0, 0)
    for _member in range(1, threads):
        if team.context.lend(team.context.lend_argument, join_pass, loan):
            leave_loan(loan)
    cdef int64_t done = take_tasks(team, queue, 0)
    cdef int64_t arrived = fetch_and_add(&loan.arrived, CLOSED)
    while fetch_and_add(&loan.finished, 0) < arrived:
        sched_yield()
    done += loan.done
    leave_loan(loan)
    return done


cdef int64_t run_tasks(Team* team, TaskFunction run, const void* args, int64_t tasks, int64_t turn, int threads,
                       double task_cycles) noexcept nogil:
    # Runs a pass until it ends or the call is cancelled, and returns the tasks done. A thread takes `turn` of them
    # in a row. `task_cycles` is a generous guess at the longest.
    cdef Queue queue = Queue(run, args, tasks, turn, 0, 0, threads > 1 and team.context.poll
                             and task_cycles > CYCLES_WORTH_WATCHING)
    if threads == 1:
        return take_tasks(team, &queue, 0)
    if team.context.lend:
        return borrow_threads(team, &queue, threads)
    cdef bint gives_way = tasks * task_cycles < SHORT_PASS_CYCLES and not is_kept(team.context.threads)
    return (share_without_pool if must_avoid_pool() else share_tasks)(team, &queue, threads, gives_way)


cdef void count_tasks(int64_t tasks) noexcept nogil:
    global last_tasks
    last_tasks += tasks


def tasks_run():
    """The tasks of convolution that this thread's last call executed."""
    return last_tasks


def last_team_size():
    """The threads that this thread's last call claimed."""
    return last_size
