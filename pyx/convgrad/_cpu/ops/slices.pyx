"""The gradient of a slice: dx[start + i * stride] = dy[i], and 0 elsewhere.

dx is put together a cache-sized part at a time, so each of its bytes is written once.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport MAX_RANK
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Leaves, Mode
from convgrad._cpu.runtime.integers cimport LINE, ceil_div
from convgrad._cpu.runtime.processor cimport leaves_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, open_team, reserve, run_pieces, threads_for
from convgrad._cpu.tensor.linear cimport Linear, add_axis, begin_linear, move_range, order_axes, read_range, view_array
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops
from convgrad._cpu.tensor.strided cimport PACK, UNPACK, Strided, kind_to_copy, move_loops

cdef enum:
    PART_BYTES = 65536  # at most 2 ** MOST_LOOPS, so that one Loops can hold a part of any rank
    PARTS_PER_PIECE = 8

cdef struct SliceAxis:
    int64_t size, start, stride, count
    int64_t dy_step

# Axes are in dx's memory order. A part is `rows` entries of axis `split`, with all of the axes after it.
cdef struct Slicing:
    const Leaves* leaves
    int rank, split
    SliceAxis axes[MAX_RANK + 1]
    int64_t rows, row_size, parts_per_line, parts
    int64_t total  # the entries that are written
    Linear dx, selected, dy
    Mode mode


cdef void plan_slicing(Slicing* task, const SliceProblem* problem) noexcept nogil:
    cdef Strided dx = view_array(&problem.dx)
    cdef Strided dy = view_array(&problem.dy)
    cdef int order[MAX_RANK]
    cdef int place, axis
    if not problem.accumulate:
        dx.kind = dy.kind = kind_to_copy(dx.itemsize)
    task.leaves = leaves_for(dx.kind)
    begin_linear(&task.dx, &dx)
    begin_linear(&task.selected, &dx)
    begin_linear(&task.dy, &dy)
    order_axes(&problem.dx, order)
    task.rank, task.axes[0] = problem.dx.rank + 1, SliceAxis(1, 0, 1, 1, 0)
    for place in range(problem.dx.rank):
        axis = order[place]
        task.axes[place + 1] = SliceAxis(problem.dx.shape[axis], problem.start[axis], problem.stride[axis],
                                         problem.dy.shape[axis], problem.dy.step[axis])
        add_axis(&task.dx, problem.dx.shape[axis], problem.dx.step[axis])
        add_axis(&task.selected, problem.dy.shape[axis], problem.dx.step[axis] * problem.stride[axis])
        add_axis(&task.dy, problem.dy.shape[axis], problem.dy.step[axis])
        task.selected.array.data += problem.start[axis] * problem.dx.step[axis]
    cdef int64_t most = PART_BYTES // dx.itemsize
    task.split, task.row_size = task.rank - 1, 1
    while task.split > 0 and task.axes[task.split].size <= most // task.row_size:
        task.row_size *= task.axes[task.split].size
        task.split -= 1
    task.rows = most // task.row_size
    task.parts = task.parts_per_line = ceil_div(task.axes[task.split].size, task.rows)
    for place in range(task.split):
        task.parts *= task.axes[place].size


cdef void place_dy(const Slicing* task, int64_t line, int64_t first_row, int64_t rows, char* part,
                   char* spare) noexcept nogil:
    # Copies into a part what dy has of it.
    cdef const SliceAxis* along
    cdef Strided dy = task.dy.array
    cdef Strided cells = dy
    cdef Strided dense = dy
    cdef int64_t cell_step = dy.itemsize
    cdef int64_t dense_step = dy.itemsize
    cdef int64_t low, high, first, count
    cdef bint adjacent = task.axes[task.rank - 1].stride == 1
    cdef Loops reading, spreading
    cdef int axis
    cells.data, dense.data = part, spare
    begin_loops(&reading)
    begin_loops(&spreading)
    for axis in range(task.rank - 1, -1, -1):
        along = &task.axes[axis]
        low, high = 0, along.size
        if axis == task.split:
            low, high = first_row, first_row + rows
        elif axis < task.split:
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
    move_loops(task.leaves, &reading, &dy, &cells if adjacent else &dense, PACK, WRITE)
    if not adjacent:
        move_loops(task.leaves, &spreading, &cells, &dense, UNPACK, WRITE)


cdef void write_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Slicing* task = <const Slicing*>plan
    cdef int64_t size = task.axes[task.split].size
    cdef int64_t part, line, first_row, rows
    for part in range(piece * PARTS_PER_PIECE, min((piece + 1) * PARTS_PER_PIECE, task.parts)):
        line, first_row = part // task.parts_per_line, part % task.parts_per_line * task.rows
        rows = min(task.rows, size - first_row)
        memset(own, 0, rows * task.row_size * task.dx.array.itemsize)
        place_dy(task, line, first_row, rows, own, own + PART_BYTES + LINE)
        move_range(task.leaves, &task.dx, (line * size + first_row) * task.row_size, rows * task.row_size, own, UNPACK,
                   task.mode)


cdef void add_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    # Accumulating touches the selected entries alone.
    cdef const Slicing* task = <const Slicing*>plan
    cdef int64_t most = PART_BYTES // sizeof(double)
    cdef int64_t part, count
    for part in range(piece * PARTS_PER_PIECE, min((piece + 1) * PARTS_PER_PIECE, task.parts)):
        count = min(most, task.total - part * most)
        move_range(task.leaves, &task.selected, part * most, count,
                   <char*>read_range(task.leaves, &task.dy, part * most, count, own), UNPACK, ADD)


cdef convgrad_status run_slice_grad(convgrad_context* context, const SliceProblem* problem) noexcept nogil:
    cdef int64_t total = 1
    cdef int axis
    cdef Slicing task
    cdef Team team
    for axis in range(problem.dx.rank):
        total *= problem.dy.shape[axis] if problem.accumulate else problem.dx.shape[axis]
    if total == 0:
        return CONVGRAD_OK
    plan_slicing(&task, problem)
    task.total, task.mode = total, write_mode(<double>total * problem.dx.itemsize, False)
    if problem.accumulate:
        task.parts = ceil_div(total, PART_BYTES // sizeof(double))
    form_team(&team, context)
    reserve(&team, 0, 2 * (PART_BYTES + LINE))
    if not open_team(&team):
        return team.status
    cdef int64_t pieces = ceil_div(task.parts, PARTS_PER_PIECE)
    run_pieces(&team, add_piece if problem.accumulate else write_piece, &task, pieces, 1, threads_for(&team, pieces),
               PARTS_PER_PIECE * PART_BYTES)
    return close_team(&team)
