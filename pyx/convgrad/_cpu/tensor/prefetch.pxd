from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport Prefetch
from convgrad._cpu.tensor.loops cimport Loops
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    MAX_STREAMS = 4

# A box as stacks of sheets of evenly spaced runs.
cdef struct Stream:
    const char* data
    int64_t run_bytes, run_step, runs, sheet_step, sheets
    Loops stacks

cdef struct PrefetchQueue:
    Prefetch stack  # what the leaves are working through
    int count, current
    int64_t lines
    Stream streams[MAX_STREAMS]

cdef void clear_queue(PrefetchQueue* ahead) noexcept nogil
cdef void prefetch_box(PrefetchQueue* ahead, const Strided* array, const Box* box) noexcept nogil
cdef void prefetch_range(PrefetchQueue* ahead, const char* data, int64_t size, double work) noexcept nogil
cdef void spread_prefetches(PrefetchQueue* ahead, double work) noexcept nogil
cdef void next_stack(PrefetchQueue* ahead) noexcept nogil


cdef inline Prefetch* current_prefetch(PrefetchQueue* ahead) noexcept nogil:
    if ahead.stack.runs == 0 and ahead.current < ahead.count:
        next_stack(ahead)
    return &ahead.stack
