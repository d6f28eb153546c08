from libc.stdint cimport int64_t

from convgrad._gpu.runtime.graphs cimport Graph


cdef class Memory:
    cdef readonly object address  # of memory that convgrad asked for
    cdef readonly tuple users  # the stream that wrote it last, and those that have read it since
    cdef public bint is_lent  # another library may use it, on streams that convgrad does not know
    cdef dict graphs  # for each graph that uses it, whether that writes it; or None

    cpdef bint use_on(self, stream, bint writes, Graph capture) except -1
    cpdef bint meet_graphs(self, bint writes, Graph capture) except -1


cdef class ForeignMemory(Memory):
    cdef readonly object owner, producer


cdef class Pool:
    cdef int64_t limit
    cdef object context, lock
    # Unused addresses, by their shelf: their size, and the one stream that may still be using them, or None if any may.
    cdef dict idle
    cdef list returned  # what has yet to be put among the idle
    cdef int64_t idle_bytes, returned_bytes

    cpdef Memory allocate(self, size, stream)
    cdef find_room(self, size, stream)
    cdef take(self, tuple shelf)
    cdef keep_to_limit(self)
    cdef shelve_returned(self)
    cdef shrink_to(self, int64_t most_bytes)


cdef class Block(Memory):
    cdef object size
    cdef Pool pool
