"""Runs a call's kernels on the current stream, in order with all else that uses its arrays.

A plan serves every call with the same options, on arrays of the same shapes, strides, types and alignment.
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from convgrad._gpu.runtime.graphs cimport Graph, graph_captured_on, release_destroyed_graphs
from convgrad._gpu.runtime.memory cimport ForeignMemory, Memory, Pool

from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.launches import THREADS, Launches
from convgrad._gpu.runtime.streams import LEGACY, chosen

ctypedef int (*LaunchKernel)(
    void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra,
) noexcept nogil

cdef enum:
    END, BUFFER_POINTER, BUFFER_SIZE  # as in cuda.h
    MOST_WORDS = 4096  # nvcc refuses a larger argument
    MOST_PLANS = 4096

cdef LaunchKernel launch_kernel = <LaunchKernel><uintptr_t>driver.LAUNCH_KERNEL
cdef unsigned threads = THREADS
plans = {}


cdef class PlanExecution:
    """One run of a plan, on the arrays of one call.

    Fill `launches`, unless it is None because the plan is in the cache already; then `run`.

    `options` holds all that the plan depends on but for the arrays. An entry of `read` or `written` is a device array,
    a shape or None, and at least one is an array.
    """

    cdef readonly object launches
    cdef object plan
    cdef tuple key
    cdef list arrays, memories, written

    def __init__(self, options, read, written):
        cdef list key = [options]
        cdef Py_ssize_t place
        self.arrays, self.memories, self.written = [], [], list(written)
        for entry in (*read, *written):
            if entry is not None and type(entry) is not tuple:
                place = place_in(self.arrays, entry)
                if place < 0:
                    self.arrays.append(entry)
                    self.memories.append(entry.base)
                entry = entry.flags if place < 0 else place  # that is its Form
            key.append(entry)
        self.key = tuple(key)
        self.plan = plans.get(self.key)
        if self.plan is None:
            ordinals = sorted({array._device.ordinal for array in self.arrays})
            if len(ordinals) > 1:
                raise TypeError(f"the arrays are on GPUs {ordinals}; expected them on one")
            operands = [(id(array), array.gpudata) for array in self.arrays]
            self.plan = self.launches = Launches(self.arrays[0]._device, operands)

    def run(self):
        cdef Graph capture
        cdef bint meets_graph = False
        if self.launches is not None:
            self.launches.load_kernels()
            if len(plans) >= MOST_PLANS:
                plans.clear()
            plans[self.key] = self.launches
        device, choice = self.plan.device, chosen.get()
        stream = choice or LEGACY
        foreign = [memory for memory in self.memories if type(memory) is ForeignMemory]
        release_destroyed_graphs()
        with device:
            capture = None if choice is None else graph_captured_on(stream)
            if device.held and capture is None:
                device.release_finished()
            try:
                with device.lock:
                    meets_graph = self.order_streams(stream, capture)
                    if capture is None or stream.allocator is not None:
                        self.launch(stream, device.pool)
                    else:
                        self.launch_with_scratch_of_graph(stream)
            finally:
                if foreign:
                    for producer in {memory.producer for memory in foreign} - {None}:
                        driver.order_streams(stream, producer)
                # Neither another library nor a graph knows of this work. A caller who chose the stream does.
                if choice is None and (meets_graph or (foreign and self.writes_foreign_memory())):
                    driver.finish_stream(stream)
                elif foreign and capture is None and stream.allocator is None:
                    device.hold(foreign, stream)

    cdef bint order_streams(self, stream, Graph capture) except -1:
        """Returns whether the call conflicts with a graph."""
        cdef Memory memory
        cdef bint meets_graph = False
        for array, memory in zip(self.arrays, self.memories):
            meets_graph |= memory.use_on(stream, place_in(self.written, array) >= 0, capture)
        return meets_graph

    cdef bint writes_foreign_memory(self) except -1:
        return any([array is not None and type(array.base) is ForeignMemory for array in self.written])

    cdef launch(self, stream, Pool pool):
        scratch = [pool.allocate(size, stream) for size in self.plan.scratch_sizes]
        self.replay([memory.address for memory in scratch], stream)

    cdef launch_with_scratch_of_graph(self, stream):
        scratch = [driver.allocate_in_graph(size, stream) for size in self.plan.scratch_sizes]
        self.replay(scratch, stream)
        for address in scratch:
            driver.free_in_graph(address, stream)

    cdef replay(self, list scratch, uintptr_t stream):
        cdef list buffers = [array.gpudata for array in self.arrays] + scratch, pointers
        cdef int64_t words[MOST_WORDS]
        cdef size_t size = 0
        cdef void* extra[5]
        cdef uintptr_t function
        cdef unsigned blocks, shared_bytes
        cdef bytes packed
        cdef Py_ssize_t place, buffer
        cdef int status
        extra[:] = [<void*>BUFFER_POINTER, <void*>words, <void*>BUFFER_SIZE, <void*>&size, <void*>END]
        for function, (blocks, shared_bytes, packed, pointers) in zip(self.plan.functions, self.plan.queue):
            size = len(packed)
            memcpy(words, <const char*>packed, size)
            for place, buffer in pointers:
                words[place] += <int64_t>buffers[buffer]
            with nogil:  # it blocks when the stream's queue is full
                status = launch_kernel(
                    <void*>function, blocks, 1, 1, threads, 1, 1, shared_bytes, <void*>stream, NULL, extra
                )
            if status:
                driver.check(status)


cdef Py_ssize_t place_in(list arrays, object array):
    """By identity, as == would launch a kernel."""
    cdef Py_ssize_t place
    for place in range(len(arrays)):
        if arrays[place] is array:
            return place
    return -1
