"""The gradient of a slice: dx[start + i * stride] = dy[i], and 0 elsewhere.

dx is put together one cache-sized part at a time, so each of its bytes is written once. A part is a range of dx in its
memory order: some rows of one axis, the `cut_axis`, where a row is all of the axes after it. For a float32 dx of
[3][100][1000], a row is 1000 elements and a part is 16 rows. Each of the 3 indices before the cut axis has 7 parts.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport MAX_RANK
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Mode, Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, init_team, open_team, reserve, run_tasks, threads_for
from convgrad._cpu.tensor.linear cimport Linear, add_axis, begin_linear, move_range, order_axes, read_range, view_array
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops
from convgrad._cpu.tensor.strided cimport PACK, UNPACK, Strided, kind_to_copy, move_loops

cdef enum:
    PART_BYTES = 65536  # at most 2 ** MAX_LOOPS, so that one Loops can hold a part of any rank
    PARTS_PER_TASK = 8
    BYTES_PER_CYCLE = 8  # that one thread writes, roughly
    BUFFER_BYTES = PART_BYTES + CACHE_LINE  # a thread's scratch is two: the part, and dy's entries for it

cdef struct SliceAxis:
    int64_t size  # of dx
    int64_t start  # the index in dx of dy's first entry
    int64_t stride  # indices of dx from one entry of dy to the next
    int64_t count  # entries of dy
    int64_t dy_step  # in bytes

cdef struct SliceGrad:
    const Simd* simd
    int rank  # of `axes`
    int cut_axis
    SliceAxis axes[MAX_RANK + 1]  # in dx's memory order, after one of size 1, so that even a scalar has a cut axis
    int64_t rows  # in a part, at most
    int64_t row_size  # in elements
    int64_t parts_per_outer  # for each index of the axes before the cut axis
    int64_t parts
    int64_t total  # the entries that are written
    Linear dx  # in its memory order
    Linear selected  # the entries of dx that the slice selects, in the same order
    Linear dy  # in that order too
    Mode mode  # for dx, unless the call accumulates


cdef void plan_slice_grad(SliceGrad* args, const SliceProblem* problem) noexcept nogil:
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
    args.rank, args.axes[0] = problem.dx.rank + 1, SliceAxis(size=1, start=0, stride=1, count=1, dy_step=0)
    for place in range(problem.dx.rank):
        axis = order[place]
        args.axes[place + 1] = SliceAxis(size=problem.dx.shape[axis], start=problem.start[axis],
                                         stride=problem.stride[axis], count=problem.dy.shape[axis],
                                         dy_step=problem.dy.step[axis])
        add_axis(&args.dx, problem.dx.shape[axis], problem.dx.step[axis])
        add_axis(&args.selected, problem.dy.shape[axis], problem.dx.step[axis] * problem.stride[axis])
        add_axis(&args.dy, problem.dy.shape[axis], problem.dy.step[axis])
        args.selected.array.data += problem.start[axis] * problem.dx.step[axis]

    # The cut axis is the innermost that does not fit whole in a part.
    cdef int64_t part_size = PART_BYTES // dx.itemsize
    args.cut_axis, args.row_size = args.rank - 1, 1
    while args.cut_axis > 0 and args.axes[args.cut_axis].size <= part_size // args.row_size:
        args.row_size *= args.axes[args.cut_axis].size
        args.cut_axis -= 1
    args.rows = part_size // args.row_size
    args.parts = args.parts_per_outer = ceil_div(args.axes[args.cut_axis].size, args.rows)
    for place in range(args.cut_axis):
        args.parts *= args.axes[place].size


cdef void place_dy(const SliceGrad* args, int64_t outer, int64_t first_row, int64_t rows, char* part,
                   char* buffer) noexcept nogil:
    # Copies dy's entries into a part, which is `rows` rows from `first_row` on, at the index `outer` of the axes before
    # the cut axis. A SIMD kernel needs one side's elements adjacent. So if the innermost axis has a stride, the entries
    # are first gathered densely in `buffer`, and then spread out.
    require(0 < rows <= args.rows)
    cdef const SliceAxis* along
    cdef Strided dy = args.dy.array
    cdef Strided spread = dy
    cdef Strided dense = dy
    cdef int64_t spread_step = dy.itemsize
    cdef int64_t dense_step = dy.itemsize
    cdef int64_t low, high, first, count
    cdef bint adjacent = args.axes[args.rank - 1].stride == 1
    cdef Loops reading, spreading
    cdef int axis
    spread.data, dense.data = part, buffer
    begin_loops(&reading)
    begin_loops(&spreading)
    for axis in range(args.rank - 1, -1, -1):
        along = &args.axes[axis]
        # The part has the indices [low, high) of dx, and `count` of dy from `first` on.
        low, high = 0, along.size
        if axis == args.cut_axis:
            low, high = first_row, first_row + rows
        elif axis < args.cut_axis:
            low, outer = outer % along.size, outer // along.size
            high = low + 1
        first = max(ceil_div(low - along.start, along.stride), 0)
        count = min(ceil_div(high - along.start, along.stride), along.count) - first
        if count <= 0:
            return
        dy.data += first * along.dy_step
        spread.data += (along.start + first * along.stride - low) * spread_step
        add_loop(&reading, count, along.dy_step, spread_step * along.stride if adjacent else dense_step)
        add_loop(&spreading, count, spread_step * along.stride, dense_step)
        spread_step, dense_step = spread_step * (high - low), dense_step * count
    move_loops(args.simd, &reading, &dy, &spread if adjacent else &dense, PACK, WRITE)
    if not adjacent:
        move_loops(args.simd, &spreading, &spread, &dense, UNPACK, WRITE)


cdef void write_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # Each part is zeroed in the thread's scratch, gets its entries of dy there, and is then stored.
    cdef const SliceGrad* args = <const SliceGrad*>plan
    cdef int64_t size = args.axes[args.cut_axis].size
    cdef int64_t part, outer, first_row, rows
    for part in range(task * PARTS_PER_TASK, min((task + 1) * PARTS_PER_TASK, args.parts)):
        outer, first_row = part // args.parts_per_outer, part % args.parts_per_outer * args.rows
        rows = min(args.rows, size - first_row)
        memset(local, 0, rows * args.row_size * args.dx.array.itemsize)
        place_dy(args, outer, first_row, rows, local, local + BUFFER_BYTES)
        move_range(args.simd, &args.dx, (outer * size + first_row) * args.row_size, rows * args.row_size, local,
                   UNPACK, args.mode)


cdef void add_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # Accumulating touches only the selected entries, so here a part is a range of dy, sized for the widest real.
    cdef const SliceGrad* args = <const SliceGrad*>plan
    cdef int64_t part_size = PART_BYTES // sizeof(double)
    cdef int64_t part, count
    for part in range(task * PARTS_PER_TASK, min((task + 1) * PARTS_PER_TASK, args.parts)):
        count = min(part_size, args.total - part * part_size)
        move_range(args.simd, &args.selected, part * part_size, count,
                   <char*>read_range(args.simd, &args.dy, part * part_size, count, local), UNPACK, ADD)


cdef convgrad_status run_slice_grad(convgrad_context* context, const SliceProblem* problem) noexcept nogil:
    cdef int64_t total = 1
    cdef int axis
    cdef SliceGrad args
    cdef Team team
    for axis in range(problem.dx.rank):
        total *= problem.dy.shape[axis] if problem.accumulate else problem.dx.shape[axis]
    if total == 0:
        return CONVGRAD_OK
    plan_slice_grad(&args, problem)
    args.total, args.mode = total, write_mode(<double>total * problem.dx.itemsize, False)
    if problem.accumulate:
        args.parts = ceil_div(total, PART_BYTES // sizeof(double))
    init_team(&team, context)
    reserve(&team, 0, 2 * BUFFER_BYTES)
    if not open_team(&team):
        return team.status
    cdef int64_t tasks = ceil_div(args.parts, PARTS_PER_TASK)
    cdef int threads = threads_for(&team, tasks, <double>total * problem.dx.itemsize / BYTES_PER_CYCLE)
    run_tasks(&team, add_task if problem.accumulate else write_task, &args, tasks, 1, threads,
              task_cycles=PARTS_PER_TASK * PART_BYTES)
    return close_team(&team)
