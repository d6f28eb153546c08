from libc.stdint cimport int64_t

from convgrad._cpu.tensor.strided cimport Box, Field
from convgrad._cpu.kernels.leaves cimport Prefetch
from convgrad._cpu.tensor.loops cimport Nest


cdef enum:
    MOST_STREAMS = 4

# A box as sheets of evenly spaced runs.
cdef struct Stream:
    const char* data
    int64_t run_bytes, run_step, runs
    Nest sheets

cdef struct Lookahead:
    Prefetch sheet  # what the leaves are working through
    int count, current
    int64_t lines
    Stream streams[MOST_STREAMS]

cdef void clear_lookahead(Lookahead* ahead) noexcept nogil
cdef void expect(Lookahead* ahead, const Field* field, const Box* box) noexcept nogil
cdef void expect_only(Lookahead* ahead, const char* data, int64_t size, double work) noexcept nogil
cdef void pace(Lookahead* ahead, double work) noexcept nogil
cdef void next_sheet(Lookahead* ahead) noexcept nogil


cdef inline Prefetch* sheet_of(Lookahead* ahead) noexcept nogil:
    if ahead.sheet.runs == 0 and ahead.current < ahead.count:
        next_sheet(ahead)
    return &ahead.sheet
