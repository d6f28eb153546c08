"""Queues the memory of the next block, which the SIMD kernels prefetch while they compute this one.

For each block, a driver calls clear_queue, then prefetch_box for each operand, and then spread_prefetches. It passes
current_prefetch to each call of a kernel.
"""

from libc.stdint cimport uintptr_t

from convgrad._cpu.kernels.simd cimport PREFETCH_FRACTION_BITS
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.tensor.loops cimport Loop, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, offset_of

cdef double RATE_MARGIN = 1.1  # so that the prefetches end a little before the work does
cdef double MAX_RATE = 1e7  # a cap for blocks with hardly any work: about 150 lines for each vector of products


cdef void clear_queue(PrefetchQueue* queue) noexcept nogil:
    queue.count = queue.current = 0
    queue.lines = queue.stack.runs = queue.stack.lines_due = queue.stack.rate = 0


cdef void prefetch_box(PrefetchQueue* queue, const Strided* array, const Box* box) noexcept nogil:
    # Queues a box, unless it is so scattered that most of each line would be wasted.
    cdef QueuedBox* queued = &queue.boxes[queue.count]
    cdef int axis
    if queue.count == MAX_QUEUED_BOXES:
        return
    begin_loops(&queued.stacks)
    for axis in range(AXES - 1, -1, -1):
        if box.count[axis] <= 0:
            return
        add_loop(&queued.stacks, box.count[axis], array.step[axis], 0)
    merge_loops(&queued.stacks)
    cdef Loop run = take_loop(&queued.stacks, 0)
    cdef Loop runs = take_loop(&queued.stacks, 0)
    cdef Loop sheets = take_loop(&queued.stacks, 0)
    queued.data = array.data + offset_of(array, box.start)
    queued.run_bytes = (run.count - 1) * run.step[0] + array.itemsize
    queued.run_step, queued.runs = runs.step[0], runs.count
    queued.sheet_step, queued.sheets = sheets.step[0], sheets.count
    cdef bint is_scattered = not 0 < run.step[0] <= CACHE_LINE or queued.run_bytes < CACHE_LINE // 2
    if is_scattered:
        return

    # Runs with less than a line between them become one.
    if 0 < queued.run_step < queued.run_bytes + CACHE_LINE:
        queued.run_bytes, queued.runs = queued.run_bytes + (runs.count - 1) * queued.run_step, 1

    # A run that does not start on a line may touch one more.
    cdef bint aligned = (<uintptr_t>queued.data | queued.run_step) % CACHE_LINE == 0
    cdef int64_t lines = queued.sheets * queued.runs * (ceil_div(queued.run_bytes, CACHE_LINE) + (not aligned))
    for axis in range(queued.stacks.rank):
        lines *= queued.stacks.nest[axis].count
    queue.lines += lines
    queue.count += 1


cdef inline void start_stack(PrefetchQueue* queue, const char* data, int64_t run_bytes, int64_t run_step,
                             int64_t runs) noexcept nogil:
    # Points the kernels' cursor at a stack of one sheet.
    queue.stack.next, queue.stack.run_end = <uintptr_t>data // CACHE_LINE * CACHE_LINE, <uintptr_t>data + run_bytes
    queue.stack.run_bytes, queue.stack.run_step, queue.stack.runs = run_bytes, run_step, runs
    queue.stack.sheet_runs, queue.stack.later_sheets = runs, 0


cdef void prefetch_range(PrefetchQueue* queue, const char* data, int64_t size, double work) noexcept nogil:
    # Replaces the queue with one range of `size` bytes, spread over `work` vectors of products.
    clear_queue(queue)
    start_stack(queue, data, size, 0, 1)
    queue.lines = ceil_div(size, CACHE_LINE)
    spread_prefetches(queue, work)


cdef void spread_prefetches(PrefetchQueue* queue, double work) noexcept nogil:
    # Sets the rate that spreads what is queued over `work` vectors of products.
    cdef double one_line = 1 << PREFETCH_FRACTION_BITS
    queue.stack.rate = <int64_t>min(RATE_MARGIN * one_line * queue.lines / max(work, 1.0) + 1, MAX_RATE)


cdef void next_stack(PrefetchQueue* queue) noexcept nogil:
    # Points the kernels' cursor at the next stack of the queue.
    require(queue.current < queue.count)
    cdef QueuedBox* queued = &queue.boxes[queue.current]
    start_stack(queue, queued.data + queued.stacks.offset[0], queued.run_bytes, queued.run_step, queued.runs)
    queue.stack.sheet_gap = queued.sheet_step - queued.runs * queued.run_step
    queue.stack.later_sheets = queued.sheets - 1
    if not advance(&queued.stacks):
        queue.current += 1
