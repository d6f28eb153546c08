"""Counts and times the kernels' calls while a report is open. They run without the GIL, so Python collects later."""

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from convgrad._adapter.records import Entry


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, const void* attributes)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

cdef enum:
    BUCKETS = 1021  # of the hash table; a prime

cdef struct Tally:
    Key key
    int64_t calls
    double seconds
    Tally* next  # in its bucket

cdef pthread_mutex_t mutex  # guards both of the following
cdef Tally* buckets[BUCKETS]
cdef int open_reports = 0


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, unlock, unlock)


cdef bint is_counting() noexcept nogil:
    lock()
    cdef bint is_open = open_reports > 0
    unlock()
    return is_open


cdef double seconds_now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef size_t bucket_of(const Key* key) noexcept nogil:
    cdef uint64_t mixed = <uint64_t>key.kernel
    cdef int tensor, axis
    for tensor in range(key.tensor_count):
        for axis in range(key.ranks[tensor]):
            mixed = 31 * mixed + <uint64_t>key.shapes[tensor][axis]
    return mixed % <uint64_t>BUCKETS


cdef void count_call(const Key* key, double seconds) noexcept nogil:
    lock()
    cdef Tally** link = &buckets[bucket_of(key)]
    while link[0] and memcmp(&link[0].key, key, sizeof(Key)) != 0:
        link = &link[0].next
    if not link[0]:
        link[0] = <Tally*>calloc(1, sizeof(Tally))
    if link[0]:
        link[0].key = key[0]
        link[0].calls += 1
        link[0].seconds += seconds
    unlock()


def count_reports(int change):
    """A report opens with 1, and closes with -1."""
    global open_reports
    lock()
    open_reports += change
    unlock()


cdef object entry_of(const Tally* tally):
    cdef const Key* key = &tally.key
    shapes = [tuple([key.shapes[index][axis] for axis in range(key.ranks[index])]) for index in range(key.tensor_count)]
    reason = (<const char*>key.reason).decode("utf-8", "replace")
    return Entry(key.kernel.decode(), tuple(shapes), reason or None, tally.calls, tally.seconds)


def take_entries():
    """The calls since the last time."""
    cdef Tally* taken[BUCKETS]
    cdef Tally* tally
    cdef int bucket
    lock()
    memcpy(taken, buckets, sizeof(buckets))
    memset(buckets, 0, sizeof(buckets))
    unlock()
    entries = []
    for bucket in range(BUCKETS):
        while taken[bucket]:
            tally = taken[bucket]
            entries.append(entry_of(tally))
            taken[bucket] = tally.next
            free(tally)
    return entries
