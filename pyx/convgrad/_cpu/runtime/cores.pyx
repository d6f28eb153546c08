"""How many threads a call gets: the user's settings, the process's cores, and its share of them among callers."""

cimport openmp
from cython.parallel cimport prange
from libc.stdlib cimport atoi
from libc.string cimport strstr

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
    #define read_count(count) __atomic_load_n(count, __ATOMIC_RELAXED)
    #define add_to_count(count, change) __atomic_add_fetch(count, change, __ATOMIC_RELAXED)
    """
    int caller_threads
    int pool_workers  # those that OpenMP keeps for this calling thread
    void release_pool()
    bint binds_threads()
    size_t kmp_get_stacksize_s()  # 0 unless the build is for libomp
    int read_count(int* count)
    void add_to_count(int* count, int change)

cdef int process_threads = 0
cdef int quota = min(quota_cores() or LARGEST_TEAM, LARGEST_TEAM)
cdef int openmp_default = find_openmp_default()
# OpenMP reads the variable as it loads. A value that came later, such as the 1 that Paddle leaves, has set nothing.
cdef bint environment_sets_threads = atoi(os.environb.get(b"OMP_NUM_THREADS", b"")) == openmp_default
cdef bint is_libgomp = strstr(runtime_path(), "libgomp") != NULL
# Another library may have started libgomp's pool before a fork that `before_fork` was not there to see.
cdef bint may_inherit_pool = is_libgomp and is_loaded_before_convgrad(runtime_path()) and is_forked()

cdef int running_calls = 0
cdef int claimed_cores = 0

cdef pthread_attr_t worker_attributes
pthread_attr_init(&worker_attributes)
set_worker_stack()


cdef void set_worker_stack():
    # A worker of libomp calls malloc, for which glibc reserves it an arena of 64 MiB.
    if kmp_get_stacksize_s():
        pthread_attr_setstacksize(&worker_attributes, kmp_get_stacksize_s() + (64 << 20))
        return
    # As libgomp does, which has no call that tells the size. One that pthreads refuses leaves the default.
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE", "OMP_STACKSIZE_ALL"):
        setting = re.fullmatch(r"\s*\+?([0-9]+)\s*([bkmg]?)\s*", os.environ.get(name, "").lower())
        if setting:
            size = int(setting[1]) << 10 * "bkmg".index(setting[2] or "k")
            pthread_attr_setstacksize(&worker_attributes, min(size, 1 << 62))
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
    # libomp counts them only as it starts. But where OpenMP binds threads, the caller's affinity is just its own place.
    cdef int cores = 0 if binds_threads() else affinity_cores()
    return min(cores or openmp.omp_get_num_procs(), quota)


cdef int max_threads(int asked) noexcept nogil:
    # OpenMP's settings are read on each call: that is how threadpoolctl's limits and a new affinity arrive.
    cdef int count = asked or caller_threads or process_threads
    if count:
        return count
    count = openmp.omp_get_max_threads()
    if environment_sets_threads:
        return count
    # OpenMP's default is the affinity at the time that it loaded, and so is no limit.
    return usable_cores() if count == openmp_default else min(count, usable_cores())


cdef bint is_kept(int asked) noexcept nogil:
    # A count that was chosen for this call or this thread is never lowered.
    return asked or caller_threads


cdef int fair_share(int asked, int most) noexcept nogil:
    # Callers that race here may take a core too many for the length of one call.
    cdef int others = read_count(&running_calls)
    if is_kept(asked) or others <= 0:
        return most
    cdef int cores = usable_cores()
    return max(1, min(most, (cores + others) // (others + 1), cores - read_count(&claimed_cores)))


cdef void claim_cores(int count) noexcept nogil:
    add_to_count(&running_calls, 1)
    add_to_count(&claimed_cores, count)


cdef void release_cores(int count) noexcept nogil:
    add_to_count(&running_calls, -1)
    add_to_count(&claimed_cores, -count)


cdef void* wait_at(void* gate) noexcept nogil:
    pthread_mutex_lock(<pthread_mutex_t*>gate)
    pthread_mutex_unlock(<pthread_mutex_t*>gate)
    return NULL


cdef int try_threads(int wanted) noexcept nogil:
    # Returns how many more threads with a worker's stack can be alive at once.
    cdef pthread_t trials[LARGEST_TEAM]
    cdef pthread_mutex_t gate
    cdef int started = 0, index
    pthread_mutex_init(&gate, NULL)
    pthread_mutex_lock(&gate)
    while started < wanted and pthread_create(&trials[started], &worker_attributes, wait_at, &gate) == 0:
        started += 1
    pthread_mutex_unlock(&gate)
    for index in range(started):
        pthread_join(trials[index], NULL)
    pthread_mutex_destroy(&gate)
    return started


cdef bint must_avoid_pool() noexcept nogil:
    # An inherited pool has no threads, and libgomp would wait for them for ever. It belongs to the thread that forked.
    return may_inherit_pool and is_first_thread()


cdef int start_pool(int size) noexcept nogil:
    # Returns its workers. The sum keeps the compiler from dropping the region.
    cdef int _member, group_size = 0
    for _member in prange(size, num_threads=size, schedule="static"):
        group_size += 1
    return group_size - 1


cdef int startable_threads(int wanted) noexcept nogil:
    # OpenMP ends the process if it cannot start a thread, as under a limit on address space. So the threads
    # that its pool lacks are tried first. After a shortfall, half of the room is left to the rest of the process.
    global pool_workers
    cdef int possible
    if must_avoid_pool():
        return 1 + try_threads(wanted - 1)
    if wanted - 1 > pool_workers:
        possible = pool_workers + try_threads(wanted - 1 - pool_workers)
        pool_workers = start_pool(wanted if possible == wanted - 1 else 1 + max(pool_workers, possible // 2))
    elif wanted > 1:
        pool_workers = wanted - 1
    return min(wanted, pool_workers + 1)


def set_process_threads(int count):
    global process_threads
    process_threads = count


def set_caller_threads(int count):
    global caller_threads
    previous = caller_threads
    caller_threads = count
    return previous


def thread_count():
    return max_threads(0)


cdef const char* runtime_path() noexcept nogil:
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
