"""The gradient of a slice: dx[start + i * stride] = dy[i], and 0 elsewhere.

dx is put together a cache-sized part at a time, so each of its bytes is written once.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport MAX_RANK
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Mode, Simd
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, open_team, reserve, run_tasks, threads_for
from convgrad._cpu.tensor.linear cimport Linear, add_axis, begin_linear, move_range, order_axes, read_range, view_array
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops
from convgrad._cpu.tensor.strided cimport PACK, UNPACK, Strided, kind_to_copy, move_loops

cdef enum:
    PART_BYTES = 65536  # at most 2 ** MAX_LOOPS, so that one Loops can hold a part of any rank
    PARTS_PER_TASK = 8

cdef struct SliceAxis:
    int64_t size, start, stride, count
    int64_t dy_step

# Axes are in dx's memory order. A part is `rows` entries of axis `split`, with all of the axes after it.
cdef struct Slicing:
    const Simd* simd
    int rank, split
    SliceAxis axes[MAX_RANK + 1]
    int64_t rows, row_size, parts_per_line, parts
    int64_t total  # the entries that are written
    Linear dx, selected, dy
    Mode mode


cdef void plan_slicing(Slicing* args, const SliceProblem* problem) noexcept nogil:
    cdef Strided dx = view_array(&problem.dx)
    cdef Strided dy = view_array(&problem.dy)
    cdef int order[MAX_RANK]
    cdef int place, axis
    if not problem.accumulate:
        dx.kind = dy.kind = kind_to_copy(dx.itemsize)
    args.simd = simd_for(dx.kind)
    begin_linear(&args.dx, &dx)
    begin_linear(&args.selected, &dx)
    begin_linear(&args.dy, &dy)
    order_axes(&problem.dx, order)
    args.rank, args.axes[0] = problem.dx.rank + 1, SliceAxis(1, 0, 1, 1, 0)
    for place in range(problem.dx.rank):
        axis = order[place]
        args.axes[place + 1] = SliceAxis(problem.dx.shape[axis], problem.start[axis], problem.stride[axis],
                                         problem.dy.shape[axis], problem.dy.step[axis])
        add_axis(&args.dx, problem.dx.shape[axis], problem.dx.step[axis])
        add_axis(&args.selected, problem.dy.shape[axis], problem.dx.step[axis] * problem.stride[axis])
        add_axis(&args.dy, problem.dy.shape[axis], problem.dy.step[axis])
        args.selected.array.data += problem.start[axis] * problem.dx.step[axis]
    cdef int64_t most = PART_BYTES // dx.itemsize
    args.split, args.row_size = args.rank - 1, 1
    while args.split > 0 and args.axes[args.split].size <= most // args.row_size:
        args.row_size *= args.axes[args.split].size
        args.split -= 1
    args.rows = most // args.row_size
    args.parts = args.parts_per_line = ceil_div(args.axes[args.split].size, args.rows)
    for place in range(args.split):
        args.parts *= args.axes[place].size


cdef void place_dy(const Slicing* args, int64_t line, int64_t first_row, int64_t rows, char* part,
                   char* spare) noexcept nogil:
    # Copies into a part what dy has of it.
    cdef const SliceAxis* along
    cdef Strided dy = args.dy.array
    cdef Strided cells = dy
    cdef Strided dense = dy
    cdef int64_t cell_step = dy.itemsize
    cdef int64_t dense_step = dy.itemsize
    cdef int64_t low, high, first, count
    cdef bint adjacent = args.axes[args.rank - 1].stride == 1
    cdef Loops reading, spreading
    cdef int axis
    cells.data, dense.data = part, spare
    begin_loops(&reading)
    begin_loops(&spreading)
    for axis in range(args.rank - 1, -1, -1):
        along = &args.axes[axis]
        low, high = 0, along.size
        if axis == args.split:
            low, high = first_row, first_row + rows
        elif axis < args.split:
            low, line = line % along.size, line // along.size
            high = low + 1
        first = max(ceil_div(low - along.start, along.stride), 0)
        count = min(ceil_div(high - along.start, along.stride), along.count) - first
        if count <= 0:
            return
        dy.data += first * along.dy_step
        cells.data += (along.start + first * along.stride - low) * cell_step
        add_loop(&reading, count, along.dy_step, cell_step * along.stride if adjacent else dense_step)
        add_loop(&spreading, count, cell_step * along.stride, dense_step)
        cell_step, dense_step = cell_step * (high - low), dense_step * count
    move_loops(args.simd, &reading, &dy, &cells if adjacent else &dense, PACK, WRITE)
    if not adjacent:
        move_loops(args.simd, &spreading, &cells, &dense, UNPACK, WRITE)


cdef void write_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Slicing* args = <const Slicing*>plan
    cdef int64_t size = args.axes[args.split].size
    cdef int64_t part, line, first_row, rows
    for part in range(task * PARTS_PER_TASK, min((task + 1) * PARTS_PER_TASK, args.parts)):
        line, first_row = part // args.parts_per_line, part % args.parts_per_line * args.rows
        rows = min(args.rows, size - first_row)
        memset(local, 0, rows * args.row_size * args.dx.array.itemsize)
        place_dy(args, line, first_row, rows, local, local + PART_BYTES + CACHE_LINE)
        move_range(args.simd, &args.dx, (line * size + first_row) * args.row_size, rows * args.row_size, local, UNPACK,
                   args.mode)


cdef void add_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # Accumulating touches the selected entries alone.
    cdef const Slicing* args = <const Slicing*>plan
    cdef int64_t most = PART_BYTES // sizeof(double)
    cdef int64_t part, count
    for part in range(task * PARTS_PER_TASK, min((task + 1) * PARTS_PER_TASK, args.parts)):
        count = min(most, args.total - part * most)
        move_range(args.simd, &args.selected, part * most, count,
                   <char*>read_range(args.simd, &args.dy, part * most, count, local), UNPACK, ADD)


cdef convgrad_status run_slice_grad(convgrad_context* context, const SliceProblem* problem) noexcept nogil:
    cdef int64_t total = 1
    cdef int axis
    cdef Slicing args
    cdef Team team
    for axis in range(problem.dx.rank):
        total *= problem.dy.shape[axis] if problem.accumulate else problem.dx.shape[axis]
    if total == 0:
        return CONVGRAD_OK
    plan_slicing(&args, problem)
    args.total, args.mode = total, write_mode(<double>total * problem.dx.itemsize, False)
    if problem.accumulate:
        args.parts = ceil_div(total, PART_BYTES // sizeof(double))
    form_team(&team, context)
    reserve(&team, 0, 2 * (PART_BYTES + CACHE_LINE))
    if not open_team(&team):
        return team.status
    cdef int64_t tasks = ceil_div(args.parts, PARTS_PER_TASK)
    run_tasks(&team, add_task if problem.accumulate else write_task, &args, tasks, 1, threads_for(&team, tasks),
               PARTS_PER_TASK * PART_BYTES)
    return close_team(&team)
