"""vol[n][c][i] = the sum of col[n][c][tap][o] over the taps and outputs with o * stride - before + tap * dilation = i.

Write i = cell * stride + residue. Each tap then feeds one residue, at cell = o + shift, so its entries are added to the
sums in whole rows. With stride 2, 3 taps, 3 outputs and no padding:

    i                       0   1   2   3   4   5   6
    tap 0, at shift 0       o0      o1      o2              residue 0
    tap 1, at shift 0           o0      o1      o2          residue 1
    tap 2, at shift 1               o0      o1      o2      residue 0

A task owns a block of cells, for one residue in depth and in height and for several along the row. It writes each of
its entries of vol once. Its sums are planes of reals, with the row's residues where an array has its groups:
[residue][channel][batch][depth][height][width].
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Mode
from convgrad._cpu.ops.columns cimport (
    BYTES_PER_CYCLE, MOVE_CYCLES, ROW_AXIS, Columns, begin_columns, place_task, plan_tasks, tap_step,
)
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, clamp, round_up
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, init_team, keep_going_at, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.blocking cimport Footprint
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, keep_within
from convgrad._cpu.tensor.border_sums cimport add_from_totals, add_to_totals, needs_totals, totals_like
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, HEIGHT, PACK, PLANAR, UNPACK, WIDTH, Box, Strided, array_at, array_in, is_planar,
    lay_out, move, pixels_of, real_array, set_real,
)

cdef enum:
    MAX_RESIDUES = 16  # of the row, in one task
    FLUSH_TERMS = 512  # taps that are summed as reals, before the sums are flushed to float64 totals
    ROWS_AHEAD = 8  # how far ahead vol is prefetched while it is written; a tuning value

cdef double CHUNK_SHARE = 0.125  # see plan_tasks; a tuning value

# Along an axis, every `period`-th tap feeds the same residue.
cdef struct TapCycle:
    int64_t divisor  # gcd(stride, dilation); only every divisor-th residue is fed at all
    int64_t period  # in taps: stride / divisor
    int64_t shift_step  # cells by which the shift grows from one such tap to the next: dilation / divisor
    int64_t inverse  # of `shift_step`, modulo `period`

cdef struct Col2vol:
    const ColumnsProblem* problem
    Axis axes[3]  # over vol itself, also where it has a border
    Columns work  # its blocks are of cells
    Strided sums  # their layout; they start a thread's scratch
    TapCycle cycles[3]
    int64_t residues[3]  # how many a task takes along each axis, at most
    double task_cycles  # a generous guess at the longest task
    bint long_sums  # an entry may have more than FLUSH_TERMS terms
    bint wide_border  # the padding's entries go to the totals of border_sums.pyx
    int64_t sums_bytes
    int64_t totals_at  # the byte offset in a thread's scratch of a double for each sum, if `long_sums`
    int64_t border_totals_at  # and of an extended total for each, if `wide_border`
    Mode mode  # for vol

# The taps of one axis that feed a residue: first + index * period, for each index below `count`.
cdef struct Taps:
    int64_t first
    int64_t count
    int64_t shift  # of the first, in cells
    int64_t low  # the first index whose tap reaches the block
    int64_t high  # one past the last such index


cdef TapCycle find_tap_cycle(const Axis* conv) noexcept nogil:
    # The extended Euclidean algorithm: each remainder stays equal to its factor times the dilation, modulo the stride.
    cdef int64_t divisor = conv.stride, rest = conv.dilation % conv.stride
    cdef int64_t factor = 0, next_factor = 1
    while rest:
        factor, next_factor = next_factor, factor - divisor // rest * next_factor
        divisor, rest = rest, divisor % rest
    cdef int64_t period = conv.stride // divisor
    return TapCycle(divisor=divisor, period=period, shift_step=conv.dilation // divisor,
                    inverse=factor + period if factor < 0 else factor)


cdef inline int64_t totals_bytes(const Col2vol* args) noexcept nogil:
    # A double takes at most twice a real's bytes.
    return 2 * args.sums_bytes if args.long_sums else 0


cdef inline int64_t border_totals_bytes(const Col2vol* args) noexcept nogil:
    return args.sums_bytes // args.sums.itemsize * totals_like(&args.sums).itemsize if args.wide_border else 0


cdef void lay_out_sums(Col2vol* args, Team* team) noexcept nogil:
    # Lays out a thread's scratch, and reserves it.
    cdef int64_t lanes = args.work.simd.lanes
    cdef int64_t local_bytes = 0
    cdef int64_t extent[AXES]
    extent = args.work.blocks.extent
    extent[GROUP], extent[CHANNEL] = args.residues[ROW_AXIS], args.work.chunk
    if extent[WIDTH] > lanes // 2:
        # A row's last vector would otherwise overlap the next row's first, which then waits for its store.
        extent[WIDTH] = round_up(extent[WIDTH], lanes)
    args.sums = real_array(args.work.simd, NULL)
    args.sums_bytes = lay_out(&args.sums, PLANAR, extent, lanes)
    add_buffer(&local_bytes, args.sums_bytes)
    args.totals_at = add_buffer(&local_bytes, totals_bytes(args))
    args.border_totals_at = add_buffer(&local_bytes, border_totals_bytes(args))
    reserve(team, 0, local_bytes)


cdef void plan_col2vol(Col2vol* args, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef Columns* work = &args.work
    cdef int64_t cells[3]
    cdef double written_bytes = <double>problem.geometry.batch * problem.geometry.in_channels * problem.itemsize
    cdef double read_bytes = written_bytes
    cdef double terms_per_entry = 1
    cdef Axis* conv
    cdef Footprint footprint
    cdef int axis
    for axis in range(3):
        conv = &args.axes[axis]
        conv[0] = problem.geometry.axis[axis]
        if problem.geometry.border.mode:
            conv.before, conv.input = problem.geometry.border.before[axis], problem.geometry.border.size[axis]
        args.residues[axis] = min(conv.stride, conv.input, <int64_t>MAX_RESIDUES) if axis == ROW_AXIS else 1
        work.classes[axis] = ceil_div(min(conv.stride, conv.input), args.residues[axis])
        cells[axis], args.cycles[axis] = ceil_div(conv.input, conv.stride), find_tap_cycle(conv)
        footprint.density[axis], footprint.halo[axis], footprint.taps[axis] = 1, 0, 1
        written_bytes *= conv.input
        read_bytes *= <double>conv.kernel * conv.output
        terms_per_entry *= ceil_div(conv.kernel, args.cycles[axis].period)
    begin_columns(work, problem, problem.vol.kind, cells)
    args.problem, args.mode = problem, write_mode(written_bytes, problem.accumulate)
    args.long_sums = terms_per_entry > FLUSH_TERMS
    args.wide_border = needs_totals(&problem.geometry, terms_per_entry)
    cdef bint rows_start_on_lines = (<uintptr_t>work.vol.data | work.vol.step[HEIGHT]) % CACHE_LINE == 0
    if args.mode == STREAM and is_planar(&work.vol) and not rows_start_on_lines:
        args.mode = WRITE  # a task's rows are short, and few of their lines would be whole
    footprint.per_source = args.residues[ROW_AXIS] * work.simd.real_bytes
    work.cycles = (read_bytes + written_bytes) / BYTES_PER_CYCLE
    plan_tasks(work, &footprint, CHUNK_SHARE, useful_threads(team, work.cycles))
    args.task_cycles = (terms_per_entry * args.residues[ROW_AXIS]
                        * (pixels_of(work.blocks.extent) * work.chunk + MOVE_CYCLES))
    lay_out_sums(args, team)


cdef Taps taps_for(const Col2vol* args, int axis, int64_t residue, const Box* box) noexcept nogil:
    # Finds a residue's taps by solving tap * dilation = before + residue, modulo the stride, so that no others are
    # visited. Of those, a tap reaches the block if one of its cells, shift to shift + output - 1, lies in it.
    cdef const Axis* conv = &args.axes[axis]
    cdef const TapCycle* cycle = &args.cycles[axis]
    cdef int64_t start = box.start[DEPTH + axis]
    cdef int64_t place = conv.before + residue
    cdef int64_t first = place // cycle.divisor % cycle.period * cycle.inverse % cycle.period
    cdef Taps taps = Taps(first=first, count=0, shift=0, low=0, high=0)
    if place % cycle.divisor or taps.first >= conv.kernel:
        return taps
    taps.count = ceil_div(conv.kernel - taps.first, cycle.period)
    taps.shift = (taps.first * conv.dilation - place) // conv.stride
    taps.low = clamp(ceil_div(start - conv.output + 1 - taps.shift, cycle.shift_step), 0, taps.count)
    taps.high = clamp(ceil_div(start + box.count[DEPTH + axis] - taps.shift, cycle.shift_step), 0, taps.count)
    return taps


cdef int64_t tap_offset_in_col(const Col2vol* args, const Taps* taps, const int64_t* index) noexcept nogil:
    # In bytes, of the tap that has this `index` among a residue's along each axis.
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(3):
        offset += (taps[axis].first + index[axis] * args.cycles[axis].period) * tap_step(args.problem, axis)
    return offset


cdef bint next_tap(const Taps* taps, int64_t* index) noexcept nogil:
    # Moves to the next tap that reaches the block, or back to the first and returns False.
    cdef int axis
    for axis in range(2, -1, -1):
        index[axis] += 1
        if index[axis] < taps[axis].high:
            return True
        index[axis] = taps[axis].low
    return False


cdef bint add_tap(const Col2vol* args, const Box* box, const Taps* taps, int64_t* index, char* sums) noexcept nogil:
    # Adds the tap at `index` to the block's sums. Also moves `index` on to the tap that follows, which is prefetched
    # meanwhile, and returns whether there is one.
    cdef Strided target = array_in(&args.sums, sums)
    cdef int64_t place = tap_offset_in_col(args, taps, index)
    cdef Box part = box[0]
    cdef int64_t shift, first
    cdef int axis
    for axis in range(DEPTH, AXES):
        shift = taps[axis - DEPTH].shift + index[axis - DEPTH] * args.cycles[axis - DEPTH].shift_step
        first = box.start[axis] - shift  # the output that would feed the block's first cell
        part.start[axis] = max(first, 0)
        part.count[axis] = min(first + box.count[axis], args.axes[axis - DEPTH].output) - max(first, 0)
        target.data += (part.start[axis] - first) * target.step[axis]
    cdef Strided col = array_at(&args.work.col, part.start)
    cdef bint has_next = next_tap(taps, index)
    col.data += place
    # After the last comes the first of the next residue, most often one tap further along the row.
    col.ahead = tap_offset_in_col(args, taps, index) - place + (0 if has_next else tap_step(args.problem, ROW_AXIS))
    move(args.work.simd, &col, &target, part.count, PACK, ADD)
    return has_next


cdef inline int64_t flush_interval_of(const Taps* taps, const int64_t* index) noexcept nogil:
    # The sums are flushed whenever this changes. It counts the taps that miss the block as well, or the bits would
    # depend on the block.
    return ((index[0] * taps[1].count + index[1]) * taps[2].count + index[2]) // FLUSH_TERMS


cdef void add_taps(const Col2vol* args, const Box* box, const Taps* taps, char* local, int64_t offset, Team* team,
                   int thread) noexcept nogil:
    # Sums all the taps of one residue of the row, whose sums lie `offset` bytes into the thread's scratch.
    cdef int64_t size = args.work.simd.real_bytes
    cdef int64_t cells = args.sums.step[GROUP] // size
    cdef double* totals = <double*>(local + args.totals_at) + offset // size
    cdef int64_t index[3]
    cdef int64_t interval, cell
    cdef int64_t added = 0
    cdef bint has_next = True
    cdef int axis
    for axis in range(3):
        if taps[axis].low >= taps[axis].high:
            return
        index[axis] = taps[axis].low
    while has_next and keep_going_at(team, thread, added):
        interval, added = flush_interval_of(taps, index), added + 1
        has_next = add_tap(args, box, taps, index, local + offset)
        if args.long_sums and (not has_next or flush_interval_of(taps, index) != interval):
            args.work.simd.flush_sums(totals, local + offset, cells)
    if args.long_sums:
        for cell in range(cells):
            set_real(args.work.simd, local + offset, cell, totals[cell])


cdef void add_border(const Col2vol* args, int axis, const Box* box, const int64_t* residue, int64_t residues,
                     Strided col, Strided sums, int64_t* count, bint is_inside) noexcept nogil:
    # Adds the entries of col that were read from the padding to the cells that the padding repeats. It takes one tap
    # and one CellRun of `axis` at a time. Those of the axes before it are already chosen: both arrays point at their
    # start, `count` has their lengths, and `is_inside` says whether they all lie in the image itself.
    cdef const Axis* conv = &args.axes[axis]
    cdef int at = DEPTH + axis
    cdef Strided entries = col, cells = sums
    cdef int64_t tap, done, output, which
    cdef CellRun run
    for tap in range(conv.kernel):
        done = 0
        while done < conv.output:
            run = cell_run_at(&args.problem.geometry.border, axis, done * conv.stride + tap * conv.dilation,
                              conv.stride, conv.output - done)
            output, done = done, done + run.count
            which = run.first % conv.stride - residue[axis]  # among the task's residues
            if not 0 <= which < (residues if at == WIDTH else 1):
                continue
            if at == WIDTH and is_inside and run.is_inside:
                continue  # no padding along any axis, so add_taps has added these
            run.first, run.step = run.first // conv.stride, run.step // conv.stride
            output += keep_within(&run, box.start[at], box.start[at] + box.count[at])
            if not run.count:
                continue
            count[at], entries.step[at], cells.step[at] = run.count, col.step[at], sums.step[at] * run.step
            entries.data = col.data + tap * tap_step(args.problem, axis) + output * col.step[at]
            cells.data = sums.data + which * sums.step[GROUP] + (run.first - box.start[at]) * sums.step[at]
            if at == WIDTH and args.wide_border:
                add_to_totals(&entries, &cells, count)
            elif at == WIDTH:
                move(args.work.simd, &entries, &cells, count, PACK, ADD)
            else:
                add_border(args, axis + 1, box, residue, residues, entries, cells, count,
                           is_inside and run.is_inside)


cdef void store_sums(const Col2vol* args, const Box* box, const int64_t* residue, int64_t residues,
                     char* local) noexcept nogil:
    # Interleaves the residues' sums into vol. The last cell of a row may hold only its first few residues, so those are
    # stored first, and then the others for one cell fewer.
    cdef const Axis* axes = args.axes
    cdef Strided vol = args.work.vol
    cdef Strided sums = array_in(&args.sums, local)
    cdef Box part = box[0]
    cdef int64_t cells
    cdef int axis

    # View vol as the sums are: by cell, with the row's residues as groups.
    vol.step[GROUP] = vol.step[WIDTH]
    for axis in range(3):
        vol.data += residue[axis] * vol.step[DEPTH + axis]
        vol.step[DEPTH + axis] *= min(axes[axis].stride, axes[axis].input)
        cells = ceil_div(axes[axis].input - residue[axis], axes[axis].stride)
        part.count[DEPTH + axis] = min(box.count[DEPTH + axis], cells - box.start[DEPTH + axis])
    vol = array_at(&vol, box.start)
    vol.ahead = ROWS_AHEAD * vol.step[HEIGHT]

    cdef int64_t last_cell = box.start[WIDTH] + part.count[WIDTH] - 1
    part.count[GROUP] = min(residues, axes[ROW_AXIS].input - residue[ROW_AXIS] - last_cell * axes[ROW_AXIS].stride)
    move(args.work.simd, &vol, &sums, part.count, UNPACK, args.mode)
    vol.data += part.count[GROUP] * vol.step[GROUP]
    sums.data += part.count[GROUP] * sums.step[GROUP]
    part.count[GROUP], part.count[WIDTH] = residues - part.count[GROUP], part.count[WIDTH] - 1
    move(args.work.simd, &vol, &sums, part.count, UNPACK, args.mode)


cdef void col2vol_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Col2vol* args = <const Col2vol*>plan
    cdef const Axis* axes = args.axes
    cdef int64_t residue[3]
    cdef Taps taps[3]
    cdef int64_t index
    cdef Box box
    cdef int axis
    place_task(&args.work, task, &box, residue)
    residue[ROW_AXIS] *= args.residues[ROW_AXIS]  # from the class to its first residue
    cdef int64_t row_residues = min(axes[ROW_AXIS].stride, axes[ROW_AXIS].input)
    cdef int64_t residues = min(args.residues[ROW_AXIS], row_residues - residue[ROW_AXIS])

    # Add the entries that were read from the image itself.
    memset(local, 0, args.totals_at + totals_bytes(args) if args.long_sums else args.sums_bytes)
    for axis in range(ROW_AXIS):
        taps[axis] = taps_for(args, axis, residue[axis], &box)
    for index in range(residues):
        taps[ROW_AXIS] = taps_for(args, ROW_AXIS, residue[ROW_AXIS] + index, &box)
        add_taps(args, &box, taps, local, index * args.sums.step[GROUP], team, thread)

    # Add those from a border: straight to the sums, or by way of extended totals if it is wide.
    cdef Box corner = box
    corner.start[DEPTH] = corner.start[HEIGHT] = corner.start[WIDTH] = 0
    cdef Strided sums = array_in(&args.sums, local)
    cdef Strided totals = sums
    if args.wide_border:
        totals = totals_like(&sums)
        totals.data = local + args.border_totals_at
        memset(totals.data, 0, border_totals_bytes(args))
    if args.problem.geometry.border.mode:
        add_border(args, 0, &box, residue, residues, array_at(&args.work.col, corner.start), totals, corner.count, True)
    if args.wide_border:
        corner.count = box.count
        corner.count[GROUP] = residues
        add_from_totals(args.work.simd, &totals, &sums, corner.count)

    store_sums(args, &box, residue, residues, local)


cdef convgrad_status run_col2vol(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Col2vol args
    cdef Team team
    cdef int axis
    for axis in range(2 + 3):  # the batch, the channels and the spatial axes
        if problem.vol.shape[axis] == 0:
            return CONVGRAD_OK
    init_team(&team, context)
    plan_col2vol(&args, problem, &team)
    if not open_team(&team):
        return team.status
    cdef int threads = threads_for(&team, args.work.tasks, args.work.cycles)
    run_tasks(&team, col2vol_task, &args, args.work.tasks, 1, threads, args.task_cycles)
    return close_team(&team)
