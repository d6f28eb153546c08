"""Prefetches the next block a few lines at a time between tiles, so that memory and arithmetic overlap."""

from libc.stdint cimport int64_t, uintptr_t

from convgrad._cpu.field cimport AXES, Box, Field, offset_of
from convgrad._cpu.integers cimport LINE, ceil_div
from convgrad._cpu.leaves cimport prefetch_to_l2
from convgrad._cpu.nest cimport Loop, add_loop, advance, begin_nest, merge_loops, take_loop


cdef void clear_lookahead(Lookahead* ahead) noexcept nogil:
    ahead.count = ahead.current = 0
    ahead.lines = ahead.run_offset = 0
    ahead.owed = ahead.lines_per_work = 0


cdef void expect(Lookahead* ahead, const Field* field, const Box* box) noexcept nogil:
    # Queues a box, unless it is so scattered that most of each line would be wasted.
    cdef Stream* stream = &ahead.streams[ahead.count]
    cdef int64_t runs = 1
    cdef int axis
    if ahead.count == MOST_STREAMS:
        return
    begin_nest(&stream.runs)
    for axis in range(AXES - 1, -1, -1):
        if box.count[axis] <= 0:
            return
        add_loop(&stream.runs, box.count[axis], field.step[axis], 0)
    merge_loops(&stream.runs)
    cdef Loop run = take_loop(&stream.runs, 0)
    stream.data, stream.run_bytes = field.data + offset_of(field, box.start), run.count * run.step[0]
    if run.step[0] > LINE or stream.run_bytes < LINE // 2:
        return
    for axis in range(stream.runs.rank):
        runs *= stream.runs.loops[axis].count
    ahead.lines += runs * ceil_div(stream.run_bytes + <int64_t>(<uintptr_t>stream.data % LINE), LINE)
    ahead.count += 1


cdef void expect_only(Lookahead* ahead, const char* data, int64_t size, double work) noexcept nogil:
    # Replaces the queue with one range of bytes.
    clear_lookahead(ahead)
    begin_nest(&ahead.streams[0].runs)
    ahead.streams[0].data, ahead.streams[0].run_bytes = data, size
    ahead.count, ahead.lines = 1, ceil_div(size, LINE)
    pace(ahead, work)


cdef void pace(Lookahead* ahead, double work) noexcept nogil:
    # Spreads what is queued over the work that note_work is about to hear of, ending a little early.
    ahead.lines_per_work = 1.1 * ahead.lines / max(work, 1.0)


cdef void prefetch_owed(Lookahead* ahead) noexcept nogil:
    cdef int64_t lines = <int64_t>ahead.owed
    cdef int64_t offset = ahead.run_offset
    cdef int64_t end
    cdef Stream* stream
    cdef const char* run
    ahead.owed -= lines
    while lines > 0 and ahead.current < ahead.count:
        stream = &ahead.streams[ahead.current]
        run = stream.data + stream.runs.offset[0]
        end = stream.run_bytes + <int64_t>(<uintptr_t>run % LINE)
        while lines > 0 and offset < end:
            prefetch_to_l2(run + offset)
            offset += LINE
            lines -= 1
        if offset >= end:
            offset = 0
            if not advance(&stream.runs):
                ahead.current += 1
    ahead.run_offset = offset
