cdef class Graph:
    cdef volatile bint is_destroyed
    cdef set blocks  # the pool's memory that its kernels use


cpdef Graph graph_captured_on(stream)
cpdef release_destroyed_graphs()
