"""Working memory, kept per calling thread: faulting it in costs more than a small call."""

from libc.stdint cimport int64_t, uintptr_t
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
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
    LARGEST_KEPT = 64 << 20

# Stands in the line before the memory that it describes.
cdef struct Header:
    void* mapping
    int64_t mapped
    int64_t capacity

cdef pthread_key_t kept


cdef inline Header* header_of(void* scratch) noexcept nogil:
    return <Header*>(<char*>scratch - CACHE_LINE)


cdef void unmap(void* scratch) noexcept nogil:
    cdef Header header = header_of(scratch)[0]
    ASAN_UNPOISON_MEMORY_REGION(scratch, header.capacity)
    munmap(header.mapping, header.mapped)


cdef char* map_scratch(int64_t size) noexcept nogil:
    # Huge pages keep a block contiguous in the physically indexed L2, and spare the TLB.
    cdef int64_t alignment = HUGE_PAGE if size >= HUGE_PAGE // 8 else 4096
    cdef int64_t usable = round_up(size + CACHE_LINE, alignment)
    cdef void* mapping = mmap(NULL, usable + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if mapping == MAP_FAILED:
        return NULL
    cdef char* start = <char*>mapping + (-<uintptr_t>mapping) % <uintptr_t>alignment
    prefer_huge_pages(start, usable)
    (<Header*>start)[0] = Header(mapping, usable + alignment, usable - CACHE_LINE)
    return start + CACHE_LINE


cdef char* borrow_scratch(int64_t size) noexcept nogil:
    # The thread gives up its memory for the call's length, since a signal handler may call in again.
    cdef char* scratch = <char*>pthread_getspecific(kept)
    if scratch:
        pthread_setspecific(kept, NULL)
        if header_of(scratch).capacity < size:
            unmap(scratch)
            scratch = NULL
    if not scratch:
        scratch = map_scratch(size)
    if scratch:
        ASAN_UNPOISON_MEMORY_REGION(scratch, size)
        ASAN_POISON_MEMORY_REGION(scratch + size, header_of(scratch).capacity - size)
    return scratch


cdef void return_scratch(char* scratch) noexcept nogil:
    if header_of(scratch).capacity > LARGEST_KEPT or pthread_getspecific(kept) or pthread_setspecific(kept, scratch):
        unmap(scratch)


if pthread_key_create(&kept, unmap):
    raise MemoryError("convgrad could not get a thread-local key")
