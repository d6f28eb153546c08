"""Working memory. Each calling thread keeps its last mapping, since faulting one in costs more than a small call.

    mapping    aligned to a page, or to a huge one
    |          |
    [ unused  ][ Header, in one cache line ][ scratch: `capacity` bytes ][ unused ]
"""

from libc.stdint cimport int64_t, uintptr_t
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.cores cimport max_threads
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, round_up
from convgrad._pages cimport HUGE_PAGE, prefer_huge_pages


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned int pthread_key_t
    int pthread_key_create(pthread_key_t*, void (*destructor)(void*) noexcept nogil)
    void* pthread_getspecific(pthread_key_t)
    int pthread_setspecific(pthread_key_t, const void*)

cdef extern from * nogil:
    """
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(start, size)
    #define ASAN_UNPOISON_MEMORY_REGION(start, size)
    #endif
    """
    void ASAN_POISON_MEMORY_REGION(void* start, size_t size)
    void ASAN_UNPOISON_MEMORY_REGION(void* start, size_t size)

cdef enum:
    # The most that is cached. It exceeds the first two terms of the documented bound on memory, since a large team may
    # use some of what that allows for the filter.
    CACHED_BYTES = 64 << 20
    CACHED_BYTES_PER_THREAD = 6 << 20
    PAGE_BYTES = 4096
    MAX_HUGE_PAGE_GROWTH = 8  # scratch is rounded up to a huge page if that makes it at most this many times as large

cdef struct Header:
    void* mapping  # as mmap returned it
    int64_t mapped_bytes
    int64_t capacity  # the bytes of scratch that follow the header's line

cdef pthread_key_t cached_scratch  # a thread's scratch between its calls, which is unmapped when the thread ends


cdef inline Header* header_of(void* scratch) noexcept nogil:
    return <Header*>(<char*>scratch - CACHE_LINE)


cdef void unmap(void* scratch) noexcept nogil:
    cdef Header header = header_of(scratch)[0]
    ASAN_UNPOISON_MEMORY_REGION(scratch, header.capacity)
    munmap(header.mapping, header.mapped_bytes)


cdef char* map_scratch(int64_t size) noexcept nogil:
    # Huge pages keep a block contiguous in the physically indexed L2, and spare the TLB.
    cdef int64_t alignment = HUGE_PAGE if size >= HUGE_PAGE // MAX_HUGE_PAGE_GROWTH else PAGE_BYTES
    cdef int64_t usable = round_up(size + CACHE_LINE, alignment)
    cdef void* mapping = mmap(NULL, usable + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if mapping == MAP_FAILED:
        return NULL
    cdef char* start = <char*>mapping + (-<uintptr_t>mapping) % <uintptr_t>alignment
    prefer_huge_pages(start, usable)
    (<Header*>start)[0] = Header(mapping, usable + alignment, usable - CACHE_LINE)
    return start + CACHE_LINE


cdef char* borrow_scratch(int64_t size) noexcept nogil:
    # Takes the thread's cached scratch, or maps more. The cache is empty for the length of the call, since a signal
    # handler may call in again. The sanitizer build makes the bytes past `size` an error to touch.
    require(size >= 0)
    cdef char* scratch = <char*>pthread_getspecific(cached_scratch)
    if scratch:
        pthread_setspecific(cached_scratch, NULL)
        if header_of(scratch).capacity < size:
            unmap(scratch)
            scratch = NULL
    if not scratch:
        scratch = map_scratch(size)
    if scratch:
        ASAN_UNPOISON_MEMORY_REGION(scratch, size)
        ASAN_POISON_MEMORY_REGION(scratch + size, header_of(scratch).capacity - size)
    return scratch


cdef bint is_small_enough_to_cache(int64_t capacity, int threads) noexcept nogil:
    # The next call may get more threads than this one. Asking how many is a system call, so it comes second.
    cdef int64_t threads_needed = ceil_div(capacity - CACHED_BYTES, CACHED_BYTES_PER_THREAD)
    return threads_needed <= threads or threads_needed <= max_threads(0)


cdef void return_scratch(char* scratch, int threads) noexcept nogil:
    # Caches it for the thread's next call, unless it is too large or a nested call has left its own there.
    require(scratch != NULL)
    cdef bint may_cache = (is_small_enough_to_cache(header_of(scratch).capacity, threads)
                           and not pthread_getspecific(cached_scratch))
    if not may_cache or pthread_setspecific(cached_scratch, scratch) != 0:
        unmap(scratch)


if pthread_key_create(&cached_scratch, unmap):
    raise MemoryError("convgrad could not get a thread-local key")
