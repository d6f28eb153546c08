"""The CUDA graphs that have captured a call. Each keeps its memory until the driver says that it is gone."""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t

from convgrad._gpu.runtime import driver

cdef dict graphs = {}  # by the number of their capture, which is unique in the process


cdef class Graph:
    """It is destroyed once the graph and every executable made of it are, and their last launch is done."""

    def __init__(self):
        self.blocks = set()


cdef void mark_destroyed(void* graph) noexcept nogil:
    # The driver calls this on a thread of its own, which may neither call the driver nor wait, as for the GIL.
    (<Graph>graph).is_destroyed = True


cpdef Graph graph_captured_on(stream):
    """None unless the stream is capturing. The context must be current."""
    if not driver.is_capturing(stream):
        return None
    number, handle = driver.capture_of(stream)
    cdef Graph graph = graphs.get(number)
    if graph is None:
        graph = Graph()
        Py_INCREF(graph)  # the driver's reference, which outlasts this module if the graph does
        driver.call_when_destroyed(handle, <uintptr_t>mark_destroyed, <uintptr_t><void*>graph)
        graphs[number] = graph
    return graph


cpdef release_destroyed_graphs():
    cdef Graph graph
    if not graphs:
        return
    for number, graph in graphs.copy().items():
        if graph.is_destroyed and graphs.pop(number, None) is not None:
            graph.blocks.clear()
            Py_DECREF(graph)
