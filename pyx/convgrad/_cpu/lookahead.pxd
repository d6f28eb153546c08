from libc.stdint cimport int64_t

from convgrad._cpu.field cimport Box, Field
from convgrad._cpu.nest cimport Nest


cdef enum:
    MOST_STREAMS = 4

cdef struct Stream:
    const char* data
    int64_t run_bytes
    Nest runs

cdef struct Lookahead:
    int count, current
    int64_t lines
    int64_t run_offset
    double lines_per_work, owed
    Stream streams[MOST_STREAMS]

cdef void clear_lookahead(Lookahead* ahead) noexcept nogil
cdef void expect(Lookahead* ahead, const Field* field, const Box* box) noexcept nogil
cdef void expect_only(Lookahead* ahead, const char* data, int64_t size, double work) noexcept nogil
cdef void pace(Lookahead* ahead, double work) noexcept nogil
cdef void prefetch_owed(Lookahead* ahead) noexcept nogil


cdef inline void note_work(Lookahead* ahead, int64_t work) noexcept nogil:
    if ahead.current < ahead.count:
        ahead.owed += work * ahead.lines_per_work
        if ahead.owed >= 4:
            prefetch_owed(ahead)
