# Faulting new memory in by small pages can take longer than computing what goes there.
from libc.stdint cimport uintptr_t


cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define ask_for_huge_pages(start, size) madvise(start, size, MADV_HUGEPAGE)
    #else
    #define ask_for_huge_pages(start, size)
    #endif
    """
    void ask_for_huge_pages(void* start, size_t size)

cdef enum:
    HUGE_PAGE = 2 << 20


cdef inline void prefer_huge_pages(void* start, size_t size) noexcept nogil:
    # For those that lie wholly within the range, as NumPy does for its arrays.
    cdef uintptr_t lead = -<uintptr_t>start % <uintptr_t>HUGE_PAGE
    if size >= lead + HUGE_PAGE:
        ask_for_huge_pages(<char*>start + lead, (size - lead) // HUGE_PAGE * HUGE_PAGE)
