"""Runs a call's kernels on the current stream, in order with all else that uses its arrays.

A plan serves every call with the same options, on arrays of the same shapes, strides, types and alignment.
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from convgrad._gpu.runtime.memory cimport Loan, Memory, Pool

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


cdef class Call:
    """Fill `launches`, unless it is None because such a call has been made before; then `run`.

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
        if self.launches is not None:
            if len(plans) >= MOST_PLANS:
                plans.clear()
            plans[self.key] = self.launches
        device, choice = self.plan.device, chosen.get()
        stream = choice or LEGACY
        loans = [memory for memory in self.memories if type(memory) is Loan]
        with device:
            capturing = choice is not None and driver.is_capturing(stream)
            if device.held and not capturing:
                device.release_finished()
            try:
                with device.lock:
                    self.order_streams(stream)
                    self.capture(stream) if capturing else self.launch(stream, device.pool)
            finally:
                if loans:
                    self.give_back(loans, stream, capturing, choice is None)

    cdef order_streams(self, stream):
        cdef Memory memory
        for array, memory in zip(self.arrays, self.memories):
            memory.read_on(stream) if place_in(self.written, array) < 0 else memory.write_on(stream)

    cdef launch(self, stream, Pool pool):
        scratch = [pool.allocate(size, stream) for size in self.plan.scratch_sizes]
        self.replay([block.address for block in scratch], stream)

    cdef capture(self, stream):
        """The graph gets scratch of its own."""
        cdef Memory memory
        for memory in self.memories:
            memory.is_in_graph = True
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
        for function, blocks, shared_bytes, packed, pointers in self.plan.queue:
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

    cdef give_back(self, list loans, stream, bint capturing, bint may_wait):
        for producer in {loan.producer for loan in loans} - {None}:
            driver.order_streams(stream, producer)
        if may_wait and [array for array in self.written if array is not None and type(array.base) is Loan]:
            driver.finish_stream(stream)
        elif not capturing:
            self.plan.device.hold(loans, stream)


cdef Py_ssize_t place_in(list arrays, object array):
    """By identity, as == would launch a kernel."""
    cdef Py_ssize_t place
    for place in range(len(arrays)):
        if arrays[place] is array:
            return place
    return -1
