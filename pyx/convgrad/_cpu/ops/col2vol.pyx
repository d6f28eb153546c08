"""vol[n][c][i] = the sum of col[n][c][tap][o] over the taps and outputs with o * stride - before + tap * dilation = i.

Write i = cell * stride + residue. Each tap then feeds one residue, at cell = o + shift, so its entries are
added to the sums in whole rows. A task owns a block of cells of one residue in depth and height and of
several along the row, and writes each of its entries of vol once. The sums are
[channel][residue][batch][depth][height][width], with the residues where an array has its groups.
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Mode
from convgrad._cpu.ops.columns cimport Columns, begin_columns, cut_columns, place_task
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, clamp, round_up
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going_at, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.blocking cimport Footprint
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, keep_within
from convgrad._cpu.tensor.border_sums cimport add_from_totals, add_to_totals, needs_totals, totals_like
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, HEIGHT, PACK, PLANAR, UNPACK, WIDTH, Box, Strided, array_at, array_in, is_planar,
    lay_out, move, pixels_of, real_array, set_real,
)

cdef enum:
    MAX_RESIDUES = 16
    FOLD_TERMS = 512
    MOVE_CYCLES = 200

# Along an axis, every `period`-th tap feeds the same residue, `hop` cells further on.
cdef struct Cycle:
    int64_t common  # the greatest divisor of the stride and the dilation
    int64_t period, hop
    int64_t inverse  # of `hop`, modulo `period`

cdef struct Folding:
    const ColumnsProblem* problem
    Axis axes[3]  # over vol itself, also where it has a border
    Columns work
    Strided sums
    Cycle cycles[3]
    int64_t residues[3]  # that a task takes along each axis
    double task_cycles
    bint long_sums
    bint wide_border  # whose entries go to the totals of border_sums.pyx
    int64_t sums_bytes, totals_at, border_totals_at
    Mode mode

# The taps of one axis that feed a residue.
cdef struct Taps:
    int64_t first, count
    int64_t shift  # of the first
    int64_t low, high  # the range of them that reaches the block


cdef Cycle find_cycle(const Axis* conv) noexcept nogil:
    # Euclid's algorithm, in which each remainder stays equal to its factor times the dilation, modulo the stride.
    cdef int64_t common = conv.stride, rest = conv.dilation % conv.stride
    cdef int64_t factor = 0, next_factor = 1
    while rest:
        factor, next_factor = next_factor, factor - common // rest * next_factor
        common, rest = rest, common % rest
    cdef int64_t period = conv.stride // common
    return Cycle(common, period, conv.dilation // common, factor + period if factor < 0 else factor)


cdef void lay_out_sums(Folding* args, Team* team) noexcept nogil:
    cdef int64_t lanes = args.work.simd.lanes
    cdef int64_t local_bytes = 0
    cdef int64_t extent[AXES]
    extent = args.work.blocks.extent
    extent[GROUP], extent[CHANNEL] = args.residues[2], args.work.chunk
    if extent[WIDTH] > lanes // 2:
        # A row's last vector would otherwise overlap the next row's first, which then waits for its store.
        extent[WIDTH] = round_up(extent[WIDTH], lanes)
    args.sums = real_array(args.work.simd, NULL)
    args.sums_bytes = lay_out(&args.sums, PLANAR, extent, lanes)
    add_buffer(&local_bytes, args.sums_bytes)
    args.totals_at = add_buffer(&local_bytes, 2 * args.sums_bytes if args.long_sums else 0)
    args.border_totals_at = add_buffer(&local_bytes, args.wide_border * args.sums_bytes // args.sums.itemsize
                                  * totals_like(&args.sums).itemsize)
    reserve(team, 0, local_bytes)


cdef void plan_folding(Folding* args, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef Columns* work = &args.work
    cdef int64_t cells[3]
    cdef double written = <double>problem.geometry.batch * problem.geometry.in_channels * problem.itemsize
    cdef double read = written
    cdef double overlaps = 1
    cdef Axis* conv
    cdef Footprint footprint
    cdef int axis
    for axis in range(3):
        conv = &args.axes[axis]
        conv[0] = problem.geometry.axis[axis]
        if problem.geometry.border.mode:
            conv.before, conv.input = problem.geometry.border.before[axis], problem.geometry.border.size[axis]
        args.residues[axis] = min(conv.stride, conv.input, <int64_t>MAX_RESIDUES) if axis == 2 else 1
        work.classes[axis] = ceil_div(min(conv.stride, conv.input), args.residues[axis])
        cells[axis], args.cycles[axis] = ceil_div(conv.input, conv.stride), find_cycle(conv)
        footprint.density[axis], footprint.halo[axis], footprint.taps[axis] = 1, 0, 1
        written *= conv.input
        read *= <double>conv.kernel * conv.output
        overlaps *= ceil_div(conv.kernel, args.cycles[axis].period)
    begin_columns(work, problem, problem.vol.kind, cells)
    args.problem, args.mode, args.long_sums = problem, write_mode(written, problem.accumulate), overlaps > FOLD_TERMS
    args.wide_border = needs_totals(&problem.geometry, overlaps)
    if args.mode == STREAM and is_planar(&work.vol) and (<uintptr_t>work.vol.data | work.vol.step[HEIGHT]) % CACHE_LINE:
        args.mode = WRITE  # a task's rows are short, and few of their lines would be whole
    footprint.per_source = args.residues[2] * work.simd.real_bytes
    cut_columns(work, &footprint, 0.125, useful_threads(team, (read + written) / 8))
    args.task_cycles = overlaps * args.residues[2] * (pixels_of(work.blocks.extent) * work.chunk + MOVE_CYCLES)
    lay_out_sums(args, team)


cdef Taps taps_for(const Folding* args, int axis, int64_t residue, const Box* box) noexcept nogil:
    # Solves tap * dilation = before + residue, modulo the stride.
    cdef const Axis* conv = &args.axes[axis]
    cdef const Cycle* cycle = &args.cycles[axis]
    cdef int64_t start = box.start[DEPTH + axis]
    cdef int64_t place = conv.before + residue
    cdef Taps taps = Taps(place // cycle.common % cycle.period * cycle.inverse % cycle.period, 0, 0, 0, 0)
    if place % cycle.common or taps.first >= conv.kernel:
        return taps
    taps.count = ceil_div(conv.kernel - taps.first, cycle.period)
    taps.shift = (taps.first * conv.dilation - place) // conv.stride
    taps.low = clamp(ceil_div(start - conv.output + 1 - taps.shift, cycle.hop), 0, taps.count)
    taps.high = clamp(ceil_div(start + box.count[DEPTH + axis] - taps.shift, cycle.hop), 0, taps.count)
    return taps


cdef int64_t tap_place(const Folding* args, const Taps* taps, const int64_t* index) noexcept nogil:
    # The offset in col of the tap that is `index` among a residue's.
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(3):
        offset += (taps[axis].first + index[axis] * args.cycles[axis].period) * args.problem.col_step[2 + axis]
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


cdef bint add_tap(const Folding* args, const Box* box, const Taps* taps, int64_t* index, char* sums) noexcept nogil:
    # Also moves `index` on to the tap that follows, which is prefetched meanwhile. Returns whether there is one.
    cdef Strided target = array_in(&args.sums, sums)
    cdef int64_t place = tap_place(args, taps, index)
    cdef Box part = box[0]
    cdef int64_t first
    cdef int axis
    for axis in range(DEPTH, AXES):
        first = box.start[axis] - taps[axis - DEPTH].shift - index[axis - DEPTH] * args.cycles[axis - DEPTH].hop
        part.start[axis] = max(first, 0)
        part.count[axis] = min(first + box.count[axis], args.axes[axis - DEPTH].output) - max(first, 0)
        target.data += (part.start[axis] - first) * target.step[axis]
    cdef Strided col = array_at(&args.work.col, part.start)
    cdef bint more = next_tap(taps, index)
    col.data += place
    # After the last comes the first of the next residue, most often one tap further along the row.
    col.ahead = tap_place(args, taps, index) - place + (0 if more else args.problem.col_step[4])
    move(args.work.simd, &col, &target, part.count, PACK, ADD)
    return more


cdef inline int64_t fold_of(const Taps* taps, const int64_t* index) noexcept nogil:
    # Counts the taps that miss the block as well, or the bits would depend on the block.
    return ((index[0] * taps[1].count + index[1]) * taps[2].count + index[2]) // FOLD_TERMS


cdef void add_taps(const Folding* args, const Box* box, const Taps* taps, char* local, int64_t offset, Team* team,
                   int thread) noexcept nogil:
    # Sums one residue of the row, which lies at `offset` in the sums.
    cdef int64_t size = args.work.simd.real_bytes
    cdef int64_t cells = args.sums.step[GROUP] // size
    cdef double* totals = <double*>(local + args.totals_at) + offset // size
    cdef int64_t index[3]
    cdef int64_t fold, cell
    cdef int64_t added = 0
    cdef bint more = True
    cdef int axis
    for axis in range(3):
        if taps[axis].low >= taps[axis].high:
            return
        index[axis] = taps[axis].low
    while more and keep_going_at(team, thread, added):
        fold, added = fold_of(taps, index), added + 1
        more = add_tap(args, box, taps, index, local + offset)
        if args.long_sums and (not more or fold_of(taps, index) != fold):
            args.work.simd.flush_sums(totals, local + offset, cells)
    if args.long_sums:
        for cell in range(cells):
            set_real(args.work.simd, local + offset, cell, totals[cell])


cdef void add_border(const Folding* args, int axis, const Box* box, const int64_t* residue, int64_t residues,
                     Strided col, Strided sums, int64_t* count, bint is_inside) noexcept nogil:
    # Adds the entries that were taken from the padding, a stretch of each axis at a time. `is_inside` is whether
    # the stretches so far are, and the arrays point at those.
    cdef const Axis* conv = &args.axes[axis]
    cdef int at = DEPTH + axis
    cdef Strided entries = col, cells = sums
    cdef int64_t tap, done, output, which
    cdef CellRun stretch
    for tap in range(conv.kernel):
        done = 0
        while done < conv.output:
            stretch = cell_run_at(&args.problem.geometry.border, axis, done * conv.stride + tap * conv.dilation,
                                 conv.stride, conv.output - done)
            output, done, which = done, done + stretch.count, stretch.first % conv.stride - residue[axis]
            if not 0 <= which < (residues if at == WIDTH else 1) or (at == WIDTH and is_inside and stretch.is_inside):
                continue
            stretch.first, stretch.step = stretch.first // conv.stride, stretch.step // conv.stride
            output += keep_within(&stretch, box.start[at], box.start[at] + box.count[at])
            if not stretch.count:
                continue
            count[at], entries.step[at], cells.step[at] = stretch.count, col.step[at], sums.step[at] * stretch.step
            entries.data = col.data + tap * args.problem.col_step[2 + axis] + output * col.step[at]
            cells.data = sums.data + which * sums.step[GROUP] + (stretch.first - box.start[at]) * sums.step[at]
            if at == WIDTH and args.wide_border:
                add_to_totals(&entries, &cells, count)
            elif at == WIDTH:
                move(args.work.simd, &entries, &cells, count, PACK, ADD)
            else:
                add_border(args, axis + 1, box, residue, residues, entries, cells, count,
                           is_inside and stretch.is_inside)


cdef void store_sums(const Folding* args, const Box* box, const int64_t* residue, int64_t residues,
                     char* local) noexcept nogil:
    # The last cell of a row may hold only its first few residues.
    cdef const Axis* axes = args.axes
    cdef Strided vol = args.work.vol
    cdef Strided sums = array_in(&args.sums, local)
    cdef Box part = box[0]
    cdef int axis
    vol.step[GROUP] = vol.step[WIDTH]
    for axis in range(3):
        vol.data += residue[axis] * vol.step[DEPTH + axis]
        vol.step[DEPTH + axis] *= min(axes[axis].stride, axes[axis].input)
        part.count[DEPTH + axis] = min(box.count[DEPTH + axis], ceil_div(
            axes[axis].input - residue[axis], axes[axis].stride) - box.start[DEPTH + axis])
    vol = array_at(&vol, box.start)
    vol.ahead = 8 * vol.step[HEIGHT]
    cdef int64_t last_cell = box.start[WIDTH] + part.count[WIDTH] - 1
    part.count[GROUP] = min(residues, axes[2].input - residue[2] - last_cell * axes[2].stride)
    move(args.work.simd, &vol, &sums, part.count, UNPACK, args.mode)
    vol.data += part.count[GROUP] * vol.step[GROUP]
    sums.data += part.count[GROUP] * sums.step[GROUP]
    part.count[GROUP], part.count[WIDTH] = residues - part.count[GROUP], part.count[WIDTH] - 1
    move(args.work.simd, &vol, &sums, part.count, UNPACK, args.mode)


cdef void fold_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Folding* args = <const Folding*>plan
    cdef const Axis* axes = args.axes
    cdef int64_t residue[3]
    cdef Taps taps[3]
    cdef int64_t index
    cdef Box box
    cdef int axis
    place_task(&args.work, task, &box, residue)
    residue[2] *= args.residues[2]
    for axis in range(2):
        taps[axis] = taps_for(args, axis, residue[axis], &box)
    memset(local, 0, args.totals_at + 2 * args.sums_bytes if args.long_sums else args.sums_bytes)
    cdef int64_t residues = min(args.residues[2], min(axes[2].stride, axes[2].input) - residue[2])
    for index in range(residues):
        taps[2] = taps_for(args, 2, residue[2] + index, &box)
        add_taps(args, &box, taps, local, index * args.sums.step[GROUP], team, thread)
    cdef Box corner = box
    corner.start[DEPTH] = corner.start[HEIGHT] = corner.start[WIDTH] = 0
    cdef Strided sums = array_in(&args.sums, local)
    cdef Strided totals = sums
    if args.wide_border:
        totals = totals_like(&sums)
        totals.data = <char*>memset(local + args.border_totals_at, 0, args.sums_bytes // sums.itemsize * totals.itemsize)
    if args.problem.geometry.border.mode:
        add_border(args, 0, &box, residue, residues, array_at(&args.work.col, corner.start), totals, corner.count, True)
    if args.wide_border:
        corner.count = box.count
        corner.count[GROUP] = residues
        add_from_totals(args.work.simd, &totals, &sums, corner.count)
    store_sums(args, &box, residue, residues, local)


cdef convgrad_status run_col2vol(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Folding args
    cdef Team team
    cdef int axis
    for axis in range(5):
        if problem.vol.shape[axis] == 0:
            return CONVGRAD_OK
    form_team(&team, context)
    plan_folding(&args, problem, &team)
    if not open_team(&team):
        return team.status
    run_tasks(&team, fold_task, &args, args.work.tasks, 1, threads_for(&team, args.work.tasks), args.task_cycles)
    return close_team(&team)
