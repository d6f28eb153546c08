"""How many threads a call gets: the user's settings, the process's cores, and its share of them among callers.

The limit is the first of these that is set: the call's own count, its thread's, the process's, OpenMP's, and the cores
that the affinity and the container's quota allow. Calls that run at once then divide the cores, and none waits for one.
This module also keeps OpenMP's pool safe across a fork, and where threads cannot be started.
"""

cimport openmp
from cython.parallel cimport prange
from libc.stdlib cimport atoi
from libc.string cimport strstr

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.system cimport affinity_cores, is_first_thread, is_loaded_before_convgrad

import os
import re

from convgrad._cpu.runtime.system import is_forked, quota_cores


cdef extern from "runtime/never_gil.h":
    pass

cdef extern from "<dlfcn.h>" nogil:
    ctypedef struct Dl_info:
        const char* dli_fname
    int dladdr(const void* address, Dl_info* info)

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    ctypedef struct pthread_attr_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_attr_init(pthread_attr_t*)
    int pthread_attr_setstacksize(pthread_attr_t*, size_t size)
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)
    int pthread_create(pthread_t*, const pthread_attr_t*, void* (*run)(void*) noexcept nogil, void* argument)
    int pthread_join(pthread_t, void** result)
    int pthread_mutex_init(pthread_mutex_t*, const void* attributes)
    int pthread_mutex_destroy(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef extern from * nogil:
    """
    static _Thread_local int caller_threads;
    static _Thread_local int pool_workers;
    #define release_pool() omp_pause_resource_all(omp_pause_soft)
    #define binds_threads() (omp_get_proc_bind() != omp_proc_bind_false)
    #ifndef KMP_VERSION_MAJOR
    #define kmp_get_stacksize_s() 0
    #endif
    #define atomic_read(count) __atomic_load_n(count, __ATOMIC_RELAXED)
    #define atomic_add(count, change) __atomic_add_fetch(count, change, __ATOMIC_RELAXED)
    """
    int caller_threads  # the count that was set for this calling thread, or 0
    int pool_workers  # the threads that OpenMP keeps for this calling thread, besides itself
    void release_pool()
    bint binds_threads()
    size_t kmp_get_stacksize_s()  # 0 unless the build is for libomp
    int atomic_read(int* count)
    void atomic_add(int* count, int change)

cdef enum:
    MALLOC_ARENA_BYTES = 64 << 20  # the address space that glibc reserves for a thread when it first calls malloc

cdef int process_threads = 0  # the count that was set for the whole process, or 0
cdef int quota = min(quota_cores() or MAX_TEAM_SIZE, MAX_TEAM_SIZE)  # the container's limit, in cores
cdef int openmp_default = find_openmp_default()
# OpenMP reads the variable as it loads. A value that came later, such as the 1 that Paddle leaves, has set nothing.
cdef bint environment_sets_threads = atoi(os.environb.get(b"OMP_NUM_THREADS", b"")) == openmp_default
cdef bint is_libgomp = strstr(runtime_path(), "libgomp") != NULL
# Another library may have started libgomp's pool before a fork that `before_fork` was not there to see.
cdef bint may_inherit_pool = is_libgomp and is_loaded_before_convgrad(runtime_path()) and is_forked()

# Over the whole process, and atomic.
cdef int running_calls = 0
cdef int claimed_cores = 0  # the sum of those calls' threads

cdef pthread_attr_t worker_attributes
pthread_attr_init(&worker_attributes)
set_worker_stack()


cdef void set_worker_stack():
    # Makes a trial thread take as much address space as one of OpenMP's workers. Those of libomp call malloc.
    if kmp_get_stacksize_s():
        pthread_attr_setstacksize(&worker_attributes, kmp_get_stacksize_s() + MALLOC_ARENA_BYTES)
        return
    # libgomp has no call that tells the size, so this reads the variables as it does. A size that pthreads refuses
    # leaves the default.
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE", "OMP_STACKSIZE_ALL"):
        setting = re.fullmatch(r"\s*\+?([0-9]+)\s*([bkmg]?)\s*", os.environ.get(name, "").lower())
        if setting:
            size = int(setting[1]) << 10 * "bkmg".index(setting[2] or "k")
            pthread_attr_setstacksize(&worker_attributes, min(size, 1 << 62))  # so that it fits a size_t
            return


cdef void* read_max_threads(void* count) noexcept nogil:
    (<int*>count)[0] = openmp.omp_get_max_threads()
    return NULL


cdef int find_openmp_default() noexcept nogil:
    # The count that OpenMP chose as it loaded. Only a new thread is sure to be under no limit of its own.
    cdef int count = openmp.omp_get_max_threads()
    cdef pthread_t reader
    if pthread_create(&reader, NULL, read_max_threads, &count) == 0:
        pthread_join(reader, NULL)
    return count


cdef int usable_cores() noexcept nogil:
    # The cores that the process may use now. libomp counts them only as it starts, so the affinity is read again. But
    # where OpenMP binds threads, the caller's affinity is just its own place, and OpenMP's count is the better one.
    cdef int cores = 0 if binds_threads() else affinity_cores()
    return min(cores or openmp.omp_get_num_procs(), quota)


cdef int max_threads(int asked) noexcept nogil:
    # The most threads that a call may have. OpenMP's settings are read on each call: that is how threadpoolctl's limits
    # and a new affinity arrive.
    cdef int count = asked or caller_threads or process_threads
    if count:
        return count
    count = openmp.omp_get_max_threads()
    if environment_sets_threads:
        return count
    # OpenMP's default is the affinity at the time that it loaded, and so is no limit.
    return usable_cores() if count == openmp_default else min(count, usable_cores())


cdef bint has_fixed_count(int asked) noexcept nogil:
    # Whether a count was chosen for this call or this thread. Such a count is not lowered to make room for others.
    return asked or caller_threads


cdef int fair_share(int asked, int wanted) noexcept nogil:
    # Lowers `wanted` to an equal share of the cores among the running calls and this one, and to the cores that are
    # unclaimed, but not below 1. Callers that race here may take a core too many for the length of one call.
    cdef int others = atomic_read(&running_calls)
    if has_fixed_count(asked) or others <= 0:
        return wanted
    cdef int cores = usable_cores()
    cdef int equal_share = (cores + others) // (others + 1)  # rounded up
    return max(1, min(wanted, equal_share, cores - atomic_read(&claimed_cores)))


cdef void claim_cores(int count) noexcept nogil:
    atomic_add(&running_calls, 1)
    atomic_add(&claimed_cores, count)


cdef void release_cores(int count) noexcept nogil:
    atomic_add(&running_calls, -1)
    atomic_add(&claimed_cores, -count)


cdef void* wait_at_gate(void* gate) noexcept nogil:
    pthread_mutex_lock(<pthread_mutex_t*>gate)
    pthread_mutex_unlock(<pthread_mutex_t*>gate)
    return NULL


cdef int try_threads(int wanted) noexcept nogil:
    # Returns how many more threads with a worker's stack can be alive at once, up to `wanted`. The trial threads wait
    # at a locked mutex until all have been started.
    require(wanted <= MAX_TEAM_SIZE)
    cdef pthread_t trials[MAX_TEAM_SIZE]
    cdef pthread_mutex_t gate
    cdef int started = 0, index
    pthread_mutex_init(&gate, NULL)
    pthread_mutex_lock(&gate)
    while started < wanted and pthread_create(&trials[started], &worker_attributes, wait_at_gate, &gate) == 0:
        started += 1
    pthread_mutex_unlock(&gate)
    for index in range(started):
        pthread_join(trials[index], NULL)
    pthread_mutex_destroy(&gate)
    return started


cdef bint must_avoid_pool() noexcept nogil:
    # An inherited pool has no threads, and libgomp would wait for them for ever. It belongs to the thread that forked.
    return may_inherit_pool and is_first_thread()


cdef bint ends_idle_threads() noexcept nogil:
    # Whether OpenMP ends the threads of its pool that a smaller region leaves out. libomp lets them sleep.
    return is_libgomp


cdef int start_pool(int size) noexcept nogil:
    # Grows OpenMP's pool with an empty region of `size` threads, and returns its workers. The sum keeps the compiler
    # from dropping the region.
    cdef int _member, group_size = 0
    for _member in prange(size, num_threads=size, schedule="static"):
        group_size += 1
    return group_size - 1


cdef int startable_threads(int wanted) noexcept nogil:
    # Returns how many of `wanted` threads, the caller among them, a parallel region can safely ask for.
    #
    # OpenMP ends the process if it cannot start a thread, as under a limit on address space. So the threads that its
    # pool lacks are tried first. After a shortfall, half of the room is left to the rest of the process.
    global pool_workers
    cdef int possible
    if must_avoid_pool():
        return 1 + try_threads(wanted - 1)
    if wanted - 1 > pool_workers:
        possible = pool_workers + try_threads(wanted - 1 - pool_workers)
        pool_workers = start_pool(wanted if possible == wanted - 1 else 1 + max(pool_workers, possible // 2))
    elif wanted > 1 and ends_idle_threads():
        pool_workers = wanted - 1
    return min(wanted, pool_workers + 1)


def set_process_threads(int count):
    """Sets the count for threads that have none of their own. 0 unsets it."""
    global process_threads
    process_threads = count


def set_caller_threads(int count):
    """Sets the count for calls from this thread, and returns the previous one. 0 unsets it."""
    global caller_threads
    previous = caller_threads
    caller_threads = count
    return previous


def thread_count():
    return max_threads(0)


cdef const char* runtime_path() noexcept nogil:
    # The file of the OpenMP library that this module is linked to.
    cdef Dl_info info
    if not dladdr(<void*>openmp.omp_get_max_threads, &info):
        return "unknown"
    return info.dli_fname


def openmp_runtime():
    return runtime_path().decode(errors="replace")


cdef void before_fork() noexcept nogil:
    # A child would wait for ever on libgomp's pool, whose threads it does not inherit.
    global pool_workers
    pool_workers = 0
    if is_libgomp and not must_avoid_pool():
        release_pool()


cdef void in_child() noexcept nogil:
    # The other threads' calls do not go on in the child.
    global running_calls, claimed_cores
    running_calls = claimed_cores = 0


pthread_atfork(before_fork, NULL, in_child)
