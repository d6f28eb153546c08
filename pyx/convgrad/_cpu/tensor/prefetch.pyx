"""Queues the memory of the next block, which the leaves prefetch while they multiply this one."""

from libc.stdint cimport uintptr_t

from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.tensor.loops cimport Loop, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, offset_of


cdef void clear_queue(PrefetchQueue* ahead) noexcept nogil:
    ahead.count = ahead.current = 0
    ahead.lines = ahead.stack.runs = ahead.stack.owed = ahead.stack.rate = 0


cdef void prefetch_box(PrefetchQueue* ahead, const Strided* array, const Box* box) noexcept nogil:
    # Queues a box, unless it is so scattered that most of each line would be wasted.
    cdef Stream* stream = &ahead.streams[ahead.count]
    cdef int axis
    if ahead.count == MAX_STREAMS:
        return
    begin_loops(&stream.stacks)
    for axis in range(AXES - 1, -1, -1):
        if box.count[axis] <= 0:
            return
        add_loop(&stream.stacks, box.count[axis], array.step[axis], 0)
    merge_loops(&stream.stacks)
    cdef Loop run = take_loop(&stream.stacks, 0)
    cdef Loop runs = take_loop(&stream.stacks, 0)
    cdef Loop sheets = take_loop(&stream.stacks, 0)
    stream.data = array.data + offset_of(array, box.start)
    stream.run_bytes = (run.count - 1) * run.step[0] + array.itemsize
    stream.run_step, stream.runs = runs.step[0], runs.count
    stream.sheet_step, stream.sheets = sheets.step[0], sheets.count
    if not 0 < run.step[0] <= CACHE_LINE or stream.run_bytes < CACHE_LINE // 2:
        return
    if 0 < stream.run_step < stream.run_bytes + CACHE_LINE:
        stream.run_bytes, stream.runs = stream.run_bytes + (runs.count - 1) * stream.run_step, 1
    cdef bint aligned = (<uintptr_t>stream.data | stream.run_step) % CACHE_LINE == 0
    cdef int64_t lines = stream.sheets * stream.runs * (ceil_div(stream.run_bytes, CACHE_LINE) + (not aligned))
    for axis in range(stream.stacks.rank):
        lines *= stream.stacks.each[axis].count
    ahead.lines += lines
    ahead.count += 1


cdef inline void start_stack(PrefetchQueue* ahead, const char* data, int64_t run_bytes, int64_t run_step,
                             int64_t runs) noexcept nogil:
    ahead.stack.next, ahead.stack.run_end = <uintptr_t>data // CACHE_LINE * CACHE_LINE, <uintptr_t>data + run_bytes
    ahead.stack.run_bytes, ahead.stack.run_step, ahead.stack.runs = run_bytes, run_step, runs
    ahead.stack.sheet_runs, ahead.stack.later_sheets = runs, 0


cdef void prefetch_range(PrefetchQueue* ahead, const char* data, int64_t size, double work) noexcept nogil:
    # Replaces the queue with one range of bytes.
    clear_queue(ahead)
    start_stack(ahead, data, size, 0, 1)
    ahead.lines = ceil_div(size, CACHE_LINE)
    spread_prefetches(ahead, work)


cdef void spread_prefetches(PrefetchQueue* ahead, double work) noexcept nogil:
    # Spreads what is queued over this many vectors of products, ending a little early.
    ahead.stack.rate = <int64_t>min(1.1 * 65536 * ahead.lines / max(work, 1.0) + 1, 1e7)


cdef void next_stack(PrefetchQueue* ahead) noexcept nogil:
    cdef Stream* stream = &ahead.streams[ahead.current]
    start_stack(ahead, stream.data + stream.stacks.offset[0], stream.run_bytes, stream.run_step, stream.runs)
    ahead.stack.sheet_gap = stream.sheet_step - stream.runs * stream.run_step
    ahead.stack.later_sheets = stream.sheets - 1
    if not advance(&stream.stacks):
        ahead.current += 1
