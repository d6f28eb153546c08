from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport Prefetch
from convgrad._cpu.tensor.loops cimport Loops
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    MAX_QUEUED_BOXES = 4  # any more are not prefetched

# A box of an array, in the terms of a Prefetch, which kernels/simd.h draws. Its three innermost loops make a stack of
# sheets of runs, and any others lead from stack to stack.
cdef struct QueuedBox:
    const char* data  # its first element
    int64_t run_bytes
    int64_t run_step  # in bytes
    int64_t runs  # in a sheet
    int64_t sheet_step  # in bytes
    int64_t sheets  # in a stack
    Loops stacks  # at the next stack to start

cdef struct PrefetchQueue:
    Prefetch stack  # what the SIMD kernels are working through
    int count  # of boxes
    int current  # the box that has the next stack
    int64_t lines  # cache lines in all the boxes, roughly
    QueuedBox boxes[MAX_QUEUED_BOXES]

cdef void clear_queue(PrefetchQueue* queue) noexcept nogil
cdef void prefetch_box(PrefetchQueue* queue, const Strided* array, const Box* box) noexcept nogil
cdef void prefetch_range(PrefetchQueue* queue, const char* data, int64_t size, double work) noexcept nogil
cdef void spread_prefetches(PrefetchQueue* queue, double work) noexcept nogil
cdef void next_stack(PrefetchQueue* queue) noexcept nogil


cdef inline Prefetch* current_prefetch(PrefetchQueue* queue) noexcept nogil:
    # What to give the next call of a SIMD kernel. Moves on to the next stack if the kernels have finished one.
    if queue.stack.runs == 0 and queue.current < queue.count:
        next_stack(queue)
    return &queue.stack
