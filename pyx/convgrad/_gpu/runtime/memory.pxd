cdef class Memory:
    cdef readonly tuple users  # the stream that wrote it last, and those that have read it since
    cdef public bint is_lent  # another library may use it, on streams that convgrad does not know
    cdef bint is_in_graph

    cpdef read_on(self, stream)
    cdef write_on(self, stream)


cdef class Loan(Memory):
    cdef readonly object owner, producer


cdef class Block(Memory):
    cdef readonly object address, size
    cdef list returned


cdef class Pool:
    cdef public object limit
    cdef object context
    cdef dict idle  # addresses, by their size and the one stream that may still be using them; with None, any may
    cdef list returned

    cpdef Block allocate(self, size, stream)
    cdef find_room(self, size, stream)
    cdef free_idle(self)
