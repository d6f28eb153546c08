"""The threads of a call: how many, their scratch, their floating-point mode, and cancelling.

A driver plans every pass and reserves its scratch before it opens the team, so that a failed allocation comes before
the first write:

    init_team(&team, context)
    reserve(&team, shared_bytes, local_bytes)       for each pass
    if not open_team(&team):
        return team.status
    run_tasks(&team, function, &args, ...)          for each pass
    return close_team(&team)

The threads are OpenMP's, unless a caller from C lends those of its own pool through `context.lend`.
"""

from cython.parallel cimport prange, threadid
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, nanosleep, timespec

from convgrad.capi cimport (
    CONVGRAD_CANCELLED, CONVGRAD_MEMORY_ERROR, CONVGRAD_MESSAGE_BYTES, CONVGRAD_OK, CONVGRAD_VALUE_ERROR,
)
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.contention cimport is_contended, note_pass
from convgrad._cpu.runtime.cores cimport (
    MAX_TEAM_SIZE, claim_cores, ends_idle_threads, fair_share, has_fixed_count, max_threads, must_avoid_pool,
    release_cores, startable_threads,
)
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, clamp, round_up
from convgrad._cpu.runtime.processor cimport get_tuning
from convgrad._cpu.runtime.rehearsal cimport is_rehearsing, note_call_edge, note_task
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
    int64_t last_tasks  # see tasks_run
    int last_size  # see last_team_size
    int64_t fetch_and_add(int64_t* count, int64_t change)

cdef enum:
    # The documented bound on memory is 64 MiB, 4 MiB a thread, and 16 times the filter. Scratch gets a little less,
    # which leaves room for stacks and for rounding to pages.
    CALL_ALLOWANCE = 56 << 20
    THREAD_ALLOWANCE = (4 << 20) - (256 << 10)
    FILTER_COPIES = 16

    LONG_TASK_CYCLES = 50000000  # a task beyond this could keep Ctrl-C waiting noticeably
    SHORT_PASS_CYCLES = 30000000  # a few of the scheduler's time slices
    NAP_NANOSECONDS = 200000  # between the caller's checks, while it waits for other threads' long tasks

# The tasks of a pass, which the threads take in order.
cdef struct Queue:
    TaskFunction run
    const void* args
    int64_t tasks
    int64_t tasks_per_grab  # consecutive tasks that a thread takes at once
    int64_t next_task  # atomic: the first that no thread has taken
    int64_t busy_threads  # atomic: those that are still taking or running tasks
    bint caller_polls  # once it has run out of tasks, the caller goes on polling until the others have too

# What lent threads need to join a pass. One may arrive after the pass has ended, so this is on the heap, and whoever
# leaves last frees it. The counts are atomic.
cdef struct LentPass:
    Team* team
    Queue* queue
    int64_t references  # the caller, and each thread that was asked for and has not left
    int64_t arrived  # lent threads that have come; CLOSED is added when the pass ends
    int64_t finished  # those of them that joined the pass and have run out of tasks
    int64_t done  # tasks that they ran

cdef struct Ranges:
    RangeFunction run
    const void* args
    int64_t items
    int64_t length  # of a range

cdef int64_t CLOSED = <int64_t>1 << 32  # more than any count of threads
cdef double POLL_SECONDS = 0.05  # between calls of `context.poll`


cdef double seconds_on(int clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef inline double seconds_now() noexcept nogil:
    return seconds_on(CLOCK_MONOTONIC)


cdef void init_team(Team* team, convgrad_context* context) noexcept nogil:
    # Starts a team for planning, with the most threads that it may get. It holds no memory or cores until open_team.
    global last_tasks
    memset(team, 0, sizeof(Team))
    team.context, team.local_bytes, team.max_local_bytes = context, CACHE_LINE, CACHE_LINE
    team.size = min(max_threads(context.threads), MAX_TEAM_SIZE)
    # The caller's scratch is sized beforehand, so there the plan must not depend on who else is running.
    if not (context.scratch or context.dry_run):
        team.size = fair_share(context.threads, team.size)
    last_tasks = 0
    if is_rehearsing():
        note_call_edge(seconds_now())


cdef int64_t useful_threads(const Team* team, double cycles) noexcept nogil:
    # How many of the team's threads this much work pays for.
    cdef const Tuning* tuning = get_tuning()
    return 1 if cycles < tuning.team_cycles else <int64_t>min(<double>team.size, cycles / tuning.thread_cycles)


cdef void reserve(Team* team, int64_t shared_bytes, int64_t local_bytes) noexcept nogil:
    # Makes sure that the scratch will be enough for a pass with these needs.
    require(shared_bytes >= 0 and local_bytes >= 0)
    team.shared_bytes = max(team.shared_bytes, round_up(shared_bytes, CACHE_LINE))
    team.local_bytes = max(team.local_bytes, round_up(local_bytes, CACHE_LINE))
    team.max_shared_bytes = max(team.max_shared_bytes, team.shared_bytes)
    team.max_local_bytes = max(team.max_local_bytes, team.local_bytes)


cdef int64_t scratch_for(const Team* team, int threads) noexcept nogil:
    # The bytes that have been reserved, for this many threads.
    return round_up(team.kept_bytes, CACHE_LINE) + team.shared_bytes + threads * team.local_bytes


cdef void place_scratch(Team* team, char* memory) noexcept nogil:
    team.kept = memory
    team.shared = team.kept + round_up(team.kept_bytes, CACHE_LINE)
    team.local = team.shared + team.shared_bytes


cdef inline int64_t scratch_allowed(const Team* team) noexcept nogil:
    return CALL_ALLOWANCE + <int64_t>THREAD_ALLOWANCE * team.size + FILTER_COPIES * team.filter_bytes


cdef int64_t fit_team(Team* team) noexcept nogil:
    # Lowers the team's size until its scratch fits the bound on memory, but not below 1, and returns the bytes needed.
    # They include a line for aligning the start.
    cdef int64_t common = scratch_for(team, 0) + CACHE_LINE
    team.size = clamp((scratch_allowed(team) - common) // team.local_bytes, 1, team.size)
    return common + team.size * team.local_bytes


cdef int64_t scratch_for_any_values(const Team* team) noexcept nogil:
    # The bytes that a caller is told to provide. It may ask with no data at hand, so this covers every plan that values
    # could lead to. fit_team never returns more.
    cdef int64_t common = round_up(team.kept_bytes, CACHE_LINE) + team.max_shared_bytes + CACHE_LINE
    return clamp(scratch_allowed(team), common + team.max_local_bytes, common + team.size * team.max_local_bytes)


cdef bint open_team(Team* team) noexcept nogil:
    # Settles the team's size, gets its scratch and claims its cores. Returns False if the call ends here, with
    # `team.status`, which for a dry run is CONVGRAD_OK. After True the driver must call close_team.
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
    # Gives back what open_team took, and returns the call's status.
    release_cores(team.size)
    set_float_mode(team.float_mode)
    if team.borrowed:
        return_scratch(team.borrowed, team.size)
    if is_rehearsing():
        note_call_edge(seconds_now())
    if team.cancelled:
        snprintf(team.context.message, CONVGRAD_MESSAGE_BYTES, "the call was cancelled")
        return CONVGRAD_CANCELLED
    return CONVGRAD_OK


cdef void open_subteam(Team* alone, Team* parent, int thread, char* scratch) noexcept nogil:
    # Opens `alone`, on which passes were planned, as a team of one inside a task that `thread` of `parent` is running.
    # `scratch` has scratch_for(alone, 1) bytes. It needs no closing.
    require(0 <= thread < parent.size)
    alone.size, alone.parent, alone.parent_thread, alone.float_mode = 1, parent, thread, parent.float_mode
    place_scratch(alone, scratch)


cdef int threads_for(Team* team, int64_t tasks, double cycles) noexcept nogil:
    # The threads to give run_tasks, for a pass of so many cycles that has work for no more than `tasks` of them.
    cdef int usable = <int>min(tasks, useful_threads(team, cycles))
    if usable <= 1 or team.parent:
        return 1
    if ends_idle_threads() and not team.context.lend:
        # Those would have to be started again, so a pass gets the whole team or none. Waking it has to pay.
        if not team.is_awake and cycles - cycles / usable < get_tuning().thread_cycles * (team.size - 1):
            return 1
        usable = team.size
    team.is_awake = True
    return usable if team.context.lend or is_rehearsing() else startable_threads(usable)


cdef bint keep_going(Team* team, int thread) noexcept nogil:
    # False once the call is cancelled. Thread 0 is the caller, and the only one that may poll, which it does here.
    if team.parent:
        return keep_going(team.parent, team.parent_thread)
    if thread == 0 and team.context.poll and not team.cancelled and seconds_now() >= team.next_poll:
        if team.context.poll(team.context.poll_argument):
            raise_flag(&team.cancelled)
        set_float_mode(team.float_mode)  # which a signal handler may have changed
        team.next_poll = seconds_now() + POLL_SECONDS
    return not read_flag(&team.cancelled)


cdef int64_t take_tasks(Team* team, Queue* queue, int thread) noexcept nogil:
    # One thread's part in a pass: runs tasks until none is left, and returns how many it ran. It takes on the caller's
    # floating-point mode meanwhile, or the bits would depend on who ran a task.
    cdef uint64_t previous_mode = get_float_mode()
    cdef timespec nap = timespec(0, NAP_NANOSECONDS)
    cdef int64_t done = 0
    cdef int64_t task = 0
    fetch_and_add(&queue.busy_threads, 1)
    set_float_mode(team.float_mode)
    while True:
        if done % queue.tasks_per_grab:
            task += 1
        else:
            task = fetch_and_add(&queue.next_task, queue.tasks_per_grab)
        if task >= queue.tasks or not keep_going(team, thread):
            break
        queue.run(queue.args, team, task, team.local + thread * team.local_bytes, thread)
        done += 1
    finish_streaming()
    set_float_mode(previous_mode)
    fetch_and_add(&queue.busy_threads, -1)
    # At OpenMP's barrier the caller could not poll, however long the others' tasks went on.
    if thread == 0 and queue.caller_polls:
        while fetch_and_add(&queue.busy_threads, 0) and keep_going(team, thread):
            nanosleep(&nap, NULL)
    return done


cdef int64_t run_on_openmp(Team* team, Queue* queue, int threads, bint yields_cores) noexcept nogil:
    # A pass that `yields_cores` is timed for contention.pyx, and stays on the caller while other work holds the cores.
    cdef double began = seconds_now()
    cdef double cpu_seconds = 0
    cdef int64_t done = 0
    cdef int _thread
    if yields_cores and is_contended(began):
        return take_tasks(team, queue, 0)
    for _thread in prange(threads, num_threads=threads, schedule="static"):
        cpu_seconds += -seconds_on(CLOCK_THREAD_CPUTIME_ID) if yields_cores else 0
        done += take_tasks(team, queue, threadid())
        cpu_seconds += seconds_on(CLOCK_THREAD_CPUTIME_ID) if yields_cores else 0
    cdef double ended = seconds_now()
    if yields_cores:
        note_pass(ended, cpu_seconds - (ended - began))
    return done


cdef int64_t run_on_nested_openmp(Team* team, Queue* queue, int threads, bint yields_cores) noexcept nogil:
    # For a forked child whose pool is dead. libgomp starts new threads for a region within another, and needs none for
    # an outer region of one.
    cdef int64_t done = 0
    cdef int _only
    for _only in prange(1, num_threads=1, schedule="static"):
        done += run_on_openmp(team, queue, threads, yields_cores)
    return done


cdef void release_lent_pass(LentPass* lent) noexcept nogil:
    if fetch_and_add(&lent.references, -1) == 1:
        free(lent)


cdef void join_pass(void* data) noexcept nogil:
    # What a lent thread runs. Its order of arrival gives it its number, after the caller's 0.
    cdef LentPass* lent = <LentPass*>data
    cdef int64_t earlier = fetch_and_add(&lent.arrived, 1)
    if earlier < CLOSED:
        fetch_and_add(&lent.done, take_tasks(lent.team, lent.queue, earlier + 1))
        fetch_and_add(&lent.finished, 1)
    release_lent_pass(lent)


cdef int64_t run_on_lent_threads(Team* team, Queue* queue, int threads) noexcept nogil:
    # Never waits for a thread that has not arrived, so a pool that is busy, even with such calls, cannot hang it.
    cdef LentPass* lent = <LentPass*>malloc(sizeof(LentPass))
    cdef int _thread
    if not lent:
        return take_tasks(team, queue, 0)
    lent[0] = LentPass(team=team, queue=queue, references=threads, arrived=0, finished=0, done=0)
    for _thread in range(1, threads):
        if team.context.lend(team.context.lend_argument, join_pass, lent):
            release_lent_pass(lent)  # the pool refused, so no thread will drop this reference
    cdef int64_t done = take_tasks(team, queue, 0)
    cdef int64_t arrived = fetch_and_add(&lent.arrived, CLOSED)
    while fetch_and_add(&lent.finished, 0) < arrived:
        sched_yield()
    done += lent.done
    release_lent_pass(lent)
    return done


cdef int64_t rehearse_pass(Team* team, const Queue* queue, int threads) noexcept nogil:
    # The time that it takes to note a task goes to the next, and so is not mistaken for serial work.
    cdef double ended = seconds_now()
    cdef double began
    cdef int64_t task
    for task in range(queue.tasks):
        queue.run(queue.args, team, task, team.local, 0)
        began, ended = ended, seconds_now()
        note_task(task, queue.tasks_per_grab, threads, ended - began)
    finish_streaming()
    return queue.tasks


cdef int64_t run_tasks(Team* team, TaskFunction run, const void* args, int64_t tasks, int64_t tasks_per_grab,
                       int threads, double task_cycles) noexcept nogil:
    # Runs a pass until it ends or the call is cancelled, and returns the number of tasks done. `threads` comes from
    # threads_for. A thread takes `tasks_per_grab` tasks in a row. `task_cycles` is a generous guess at the longest.
    require(tasks >= 0 and tasks_per_grab > 0)
    require(1 <= threads <= team.size)
    require(team.local != NULL)  # the team is open
    cdef bint caller_polls = threads > 1 and team.context.poll != NULL and task_cycles > LONG_TASK_CYCLES
    cdef Queue queue = Queue(run=run, args=args, tasks=tasks, tasks_per_grab=tasks_per_grab, next_task=0,
                             busy_threads=0, caller_polls=caller_polls)
    if is_rehearsing() and not team.parent:
        return rehearse_pass(team, &queue, threads)
    if threads == 1:
        return take_tasks(team, &queue, 0)
    if team.context.lend:
        return run_on_lent_threads(team, &queue, threads)
    cdef bint yields_cores = tasks * task_cycles < SHORT_PASS_CYCLES and not has_fixed_count(team.context.threads)
    if must_avoid_pool():
        return run_on_nested_openmp(team, &queue, threads, yields_cores)
    return run_on_openmp(team, &queue, threads, yields_cores)


cdef void run_range(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Ranges* ranges = <const Ranges*>args
    ranges.run(ranges.args, task * ranges.length, min((task + 1) * ranges.length, ranges.items))


cdef void run_ranges(Team* team, RangeFunction run, const void* args, int64_t items, double item_cycles) noexcept nogil:
    # For the short steps between passes, such as merging each channel's partial sums. Some write what a cancelled call
    # must leave whole, so once begun they are not cancelled.
    cdef int threads = threads_for(team, items, items * item_cycles)
    if threads == 1 or team.cancelled:
        run(args, 0, items)
        return
    cdef Ranges ranges = Ranges(run, args, items, ceil_div(items, threads))
    cdef double next_poll = team.next_poll
    team.next_poll = INFINITY
    run_tasks(team, run_range, &ranges, ceil_div(items, ranges.length), 1, threads, ranges.length * item_cycles)
    team.next_poll = next_poll


cdef void count_tasks(int64_t tasks) noexcept nogil:
    # Adds to what tasks_run reports.
    global last_tasks
    last_tasks += tasks


def tasks_run():
    """The tasks of convolution that this thread's last call executed."""
    return last_tasks


def last_team_size():
    """The threads that this thread's last call claimed."""
    return last_size
