from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport Prefetch
from convgrad._cpu.tensor.loops cimport Loops
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    MOST_STREAMS = 4

# A box as stacks of sheets of evenly spaced runs.
cdef struct Stream:
    const char* data
    int64_t run_bytes, run_step, runs, sheet_step, sheets
    Loops stacks

cdef struct PrefetchQueue:
    Prefetch stack  # what the leaves are working through
    int count, current
    int64_t lines
    Stream streams[MOST_STREAMS]

cdef void clear_queue(PrefetchQueue* ahead) noexcept nogil
cdef void expect(PrefetchQueue* ahead, const Strided* array, const Box* box) noexcept nogil
cdef void expect_only(PrefetchQueue* ahead, const char* data, int64_t size, double work) noexcept nogil
cdef void pace(PrefetchQueue* ahead, double work) noexcept nogil
cdef void next_stack(PrefetchQueue* ahead) noexcept nogil


cdef inline Prefetch* stack_of(PrefetchQueue* ahead) noexcept nogil:
    if ahead.stack.runs == 0 and ahead.current < ahead.count:
        next_stack(ahead)
    return &ahead.stack
