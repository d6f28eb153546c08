"""Lends the threads of Paddle's OpenMP runtime to convgrad, so that one pool serves both.

Paddle's matrix products run on Intel's runtime, and convgrad on GCC's. The idle threads of each spin for milliseconds
or longer, on the cores that the other needs next. So if Paddle has threads, a call's first parallel pass starts a
region of Intel's, which lasts until the call ends. It uses the two halves that GCC once made of a region, which Intel's
runtime has too: they return to the caller in between, as `convgrad_context.lend` must.
"""

from libc.stdint cimport uintptr_t


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define atomic_get(count) __atomic_load_n(count, __ATOMIC_ACQUIRE)
    #define atomic_set(count, value) __atomic_store_n(count, value, __ATOMIC_RELEASE)
    #define atomic_replace(count, old, new) __sync_bool_compare_and_swap(count, old, new)
    """
    int64_t atomic_get(int64_t* count)
    void atomic_set(int64_t* count, int64_t value)
    bint atomic_replace(int64_t* count, int64_t old, int64_t new)

ctypedef int (*CountThreads)() noexcept nogil
ctypedef void (*StartRegion)(void (*work)(void*) noexcept nogil, void* argument, unsigned threads) noexcept nogil
ctypedef void (*EndRegion)() noexcept nogil

SYMBOLS = ("omp_get_max_threads", "GOMP_parallel_start", "GOMP_parallel_end")

# All are NULL for a Paddle that is built without Intel's runtime.
cdef CountThreads count_paddles_threads = NULL
cdef StartRegion start_parallel = NULL
cdef EndRegion end_parallel = NULL


def bind(addresses):
    """Takes the address of each of SYMBOLS in Intel's runtime."""
    global count_paddles_threads, start_parallel, end_parallel
    start_parallel = <StartRegion><uintptr_t>addresses["GOMP_parallel_start"]
    end_parallel = <EndRegion><uintptr_t>addresses["GOMP_parallel_end"]
    count_paddles_threads = <CountThreads><uintptr_t>addresses["omp_get_max_threads"]


cdef bint run_a_task(Region* region) noexcept nogil:
    # Returns False if none was waiting.
    cdef int64_t number = atomic_get(&region.taken)
    if number == atomic_get(&region.posted):
        return False
    cdef Task task = region.ring[number % MOST_WAITING_TASKS]
    if atomic_replace(&region.taken, number, number + 1):  # or else another thread was quicker
        task.run(task.data)
    return True


cdef void serve(void* argument) noexcept nogil:
    cdef Region* region = <Region*>argument
    while not atomic_get(&region.is_ending):
        if not run_a_task(region):
            sched_yield()


cdef int lend(void* argument, void (*run)(void*) noexcept nogil, void* data) noexcept nogil:
    cdef Region* region = <Region*>argument
    if region.posted - atomic_get(&region.taken) == MOST_WAITING_TASKS:
        return 1
    region.ring[region.posted % MOST_WAITING_TASKS] = Task(run, data)
    atomic_set(&region.posted, region.posted + 1)
    if not region.has_started:
        region.has_started = True
        start_parallel(serve, region, region.api.get_num_threads())
    return 0


cdef void offer_threads(Region* region, convgrad_context* context, const convgrad_api* api) noexcept nogil:
    region.api, region.has_started = api, False
    region.posted = region.taken = region.is_ending = 0
    if count_paddles_threads and count_paddles_threads() > 1:
        context.lend, context.lend_argument = lend, region


cdef void end_region(Region* region) noexcept nogil:
    if not region.has_started:
        return
    atomic_set(&region.is_ending, 1)
    end_parallel()
    while run_a_task(region):  # those that came too late for their pass only free its memory
        pass
